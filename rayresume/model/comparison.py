"""Compares a split model with the whole stock one, which decides how an architecture is run, if at all."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from rayresume.core.compute import Memory, Placement
from rayresume.model.anatomy import Anatomy, build, dissect, quiet
from rayresume.model.assembly import assemble
from rayresume.model.chain import logits, span_of
from rayresume.model.executor import Executor
from rayresume.model.miniature import randomize, shrink
from rayresume.model.support import Method, Support

LENGTH, PREFIX = 21, 4  # past a miniature's windows, and past one page
TOLERANCE = 2e-4  # of the largest logit
MOST_PARAMETERS = 200_000_000


def check_miniature(config: Any, trust_remote_code: bool = False) -> Support:
    """Judge an unknown architecture by a small random model that has all of its config's features."""
    try:
        with quiet():
            fields = {name: value for name, value in config.to_dict().items() if name != "quantization_config"}
            small = type(config).from_dict(shrink(fields) | {"dtype": "float32"})
            small.name_or_path = config.name_or_path  # where remote code is found
            anatomy = dissect(small, trust_remote_code)
            if anatomy.model.num_parameters() > MOST_PARAMETERS:
                return Support(reason="it is not in the table, and no small copy of it could be made to check.")
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                model = build(small, trust_remote_code, attn_implementation="eager")
            randomize(model)
            return compare(model, anatomy, model.state_dict())
    except Exception as error:  # from the model's own code, so of any kind
        return Support(reason=f"it is not in the table, and a small copy of it failed to run: {error!r:.200}")


def compare(model: Any, anatomy: Anatomy, tensors: Mapping[str, Any]) -> Support:
    """Try each method with a cut wherever one is allowed, and if none is right, with no cut."""
    prefix = PREFIX if anatomy.encoder else 0
    tokens = torch.randint(3, 100, (2, LENGTH), generator=torch.Generator().manual_seed(0)).tolist()
    with quiet():
        expected = [stock_logits(model, each, prefix) for each in tokens]
    whole = None
    for cuts in dict.fromkeys([anatomy.cuts, (0,)]):
        right: list[Method] = []
        reasons, exact = [], False
        for method in list(Method)[1:2] if anatomy.encoder else Method:
            support = Support(packed=True) if method is Method.PACKED else Support(general=method)
            try:
                places = [Placement(range(*each), max_sequences=8) for each in pairwise([*cuts, anatomy.size])]
                stages = [assemble(anatomy, tensors, place, support) for place in places]
                with quiet():
                    exact |= _exercise(stages, tokens, expected, prefix) and method is Method.PACKED
            except Exception as error:  # from the model's own code, so of any kind
                reasons.append(f"{method.value}: {' '.join(str(error).split()):.120}")
                continue
            right.append(method)
            if method is not Method.PACKED:
                break
        general = next((method for method in right if method is not Method.PACKED), None)
        support = Support(Method.PACKED in right, general, exact, len(cuts) > 1, "; ".join(reasons))
        if right:
            return support._replace(reason=whole.reason) if whole else support
        whole = whole or support
    assert whole
    return whole


@torch.no_grad()
def stock_logits(model: Any, tokens: Sequence[int], prefix: int = 0) -> Tensor:
    """With no cache and no chunks: what the model was trained to give."""
    ids = torch.tensor([tokens], device=model.device)
    inputs = {"input_ids": ids[:, :prefix], "decoder_input_ids": ids[:, prefix:]} if prefix else {"input_ids": ids}
    return model(**inputs, use_cache=False).logits[0]


def _exercise(stages: Sequence[Executor], tokens: list[list[int]], expected: list[Tensor], prefix: int) -> bool:
    """Raise unless every way to the logits gives the expected ones. Returns whether all gave the same bits."""
    seen: dict[tuple[int, int], Tensor] = {}
    exact = True

    def run(*pieces: tuple[int, int, int]) -> None:
        nonlocal exact
        spans = [span_of(key, tokens[key % 2], start, stop, prefix + 1, prefix) for key, start, stop in pieces]
        places = [(span.key % 2, at - prefix) for span in spans for at in range(span.stop - span.scored, span.stop)]
        for (which, at), row in zip(places, logits(stages, spans), strict=True):
            if not (row - expected[which][at]).abs().max() <= TOLERANCE * expected[which][at].abs().max():
                raise ValueError(f"the logits differ at position {at + prefix}")
            exact &= torch.equal(seen.setdefault((which, at), row), row)

    run((0, 0, 7), (1, 0, prefix + 1))  # prefills, side by side
    run((0, 7, 8), (1, prefix + 1, 9))  # a cached step beside a second chunk
    run((1, 9, 10), (0, 8, 17))
    for stage in stages:
        stage.fork(2, 0, 17)
    run((0, 17, 18))
    run((2, 17, 20), (0, 18, 19))
    if all(stage.traits.memory is not Memory.STATE for stage in stages):
        run((0, 11, 13))  # cut back, as after rejected drafts
    run((1, 0, LENGTH))  # a replay
    return exact
