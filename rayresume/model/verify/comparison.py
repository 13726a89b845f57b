"""Compares a split model with the whole stock one, which decides how an architecture is run, if at all."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from rayresume.core.runner import CacheKind, WorkerConfig
from rayresume.errors import ModelError
from rayresume.model.split.architecture import Architecture, build, quiet, trace_architecture
from rayresume.model.split.token_types import UNKNOWN_TYPE, possible_prefix_types
from rayresume.model.verify.chain import Chain, span_of
from rayresume.model.verify.support import Method, NotPageableError, Support
from rayresume.model.verify.tiny import randomize, shrink

LENGTH, PREFIX = 21, 4  # past a tiny copy's windows, and past one block
TOLERANCE = 2e-4  # of the largest logit
MOST_PARAMETERS = 200_000_000

Assemble = Callable[[Architecture, Mapping[str, Any], WorkerConfig, Support], Any]  # builds the runner to check


def check_tiny_copy(config: Any, assemble: Assemble, trust_remote_code: bool = False) -> Support:
    """Judge an unknown architecture by a small random model that has all of its config's features."""
    try:
        with quiet():
            fields = {name: value for name, value in config.to_dict().items() if name != "quantization_config"}
            small = type(config).from_dict(shrink(fields) | {"dtype": "float32"})
            small.name_or_path = config.name_or_path  # where remote code is found
            architecture = trace_architecture(small, trust_remote_code)
            if architecture.model.num_parameters() > MOST_PARAMETERS:
                return Support(reason="it is not in the table, and no small copy of it could be made to check.")
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                model = build(small, trust_remote_code, attn_implementation="eager")
            randomize(model)
            return compare(model, architecture, model.state_dict(), assemble)
    except ModelError as error:
        return Support(reason=str(error))
    except Exception as error:  # from the model's own code, so of any kind
        return Support(reason=f"it is not in the table, and a small copy of it failed to run: {error!r:.200}")


def compare(model: Any, architecture: Architecture, tensors: Mapping[str, Any], assemble: Assemble) -> Support:
    """Find the fastest right methods with a cut wherever one is allowed, or failing that with no cut."""
    comparison = Comparison(model, architecture, tensors, assemble)
    split = comparison.best(architecture.cuts)
    if split.paged or split.general or not split.splits:
        return split
    return comparison.best([0])._replace(reason=split.reason)


class Comparison:
    def __init__(self, model: Any, architecture: Architecture, tensors: Mapping[str, Any], assemble: Assemble) -> None:
        self._architecture, self._tensors, self._assemble = architecture, tensors, assemble
        self._prefix = PREFIX if architecture.encoder else 0
        self._tokens = torch.randint(3, 100, (2, LENGTH), generator=torch.Generator().manual_seed(0)).tolist()
        with quiet():
            self._expected = [stock_logits(model, each, self._prefix) for each in self._tokens]
            if (marked := architecture.prefix_type) is not None:  # the first sequence has a prefix, and the other none
                types = [marked] * PREFIX + [1 - marked] * (LENGTH - PREFIX)
                self._expected[0] = stock_logits(model, self._tokens[0], token_types=types)
            elif not architecture.encoder:
                _require_causal(model, self._tokens)

    def best(self, cuts: Sequence[int]) -> Support:
        reasons = []

        def attempt(support: Support) -> bool | None:
            try:
                return self.run(cuts, support)
            except Exception as error:  # from the model's own code, so of any kind
                reason = error.__cause__ if isinstance(error.__cause__, NotPageableError) else error
                name = support.general.value if support.general and not support.paged else "paged"
                reasons.append(f"{name}: {' '.join(str(reason).split()):.120}")
                return None

        methods = [Method.CHUNKED] if self._architecture.encoder else Method
        general = next((method for method in methods if attempt(Support(general=method)) is not None), None)
        exact = None if self._architecture.encoder else attempt(Support(paged=True, general=general))
        return Support(exact is not None, general, bool(exact), len(cuts) > 1, reason="; ".join(reasons))

    def run(self, cuts: Sequence[int], support: Support, **worker_config: Any) -> bool:
        """Raise unless every way to the logits gives the stock ones. Returns whether all gave the same bits."""
        stages = Chain(
            self._assemble(
                self._architecture, self._tensors, WorkerConfig(range(*each), max_sequences=8, **worker_config), support
            )
            for each in pairwise([*cuts, self._architecture.size])
        )
        if support.paged and (refusal := next(filter(None, (stage.why_not_paged for stage in stages)), None)):
            raise NotPageableError(refusal)
        seen: dict[tuple[int, int], Tensor] = {}
        with quiet():
            same = [self._step(stages, seen, *pieces) for pieces in self._script(stages)]
        # Recurrent code sums a prompt in another order than single positions, even where a tiny copy hides it.
        return all(same) and all(stage.info.cache_kind is not CacheKind.STATE for stage in stages)

    def _script(self, stages: Chain) -> Iterator[list[tuple[int, int, int]]]:
        """Micro-batches, as each span's sequence, start and stop."""
        short = self._prefix + 1
        yield [(0, 0, 7), (1, 0, short)]  # prefills, side by side
        yield [(0, 7, 8), (1, short, 9)]  # a cached step beside a second chunk
        yield [(1, 9, 10), (0, 8, 17)]
        stages.fork(2, 0, 17)
        yield [(0, 17, 18)]
        yield [(2, 17, 20), (0, 18, 19)]
        if all(stage.info.cache_kind is not CacheKind.STATE for stage in stages):
            yield [(0, 11, 13)]  # cut back, as after rejected drafts
        yield [(1, 0, LENGTH)]  # a replay

    def _step(self, stages: Chain, seen: dict[Any, Tensor], *pieces: tuple[int, int, int]) -> bool:
        prefix, same = self._prefix, True
        spans = [span_of(key, self._tokens[key % 2], start, stop, prefix + 1, prefix) for key, start, stop in pieces]
        for span in spans if self._architecture.prefix_type is not None else ():
            span.context = replace(span.context, bidirectional=0 if span.key % 2 else PREFIX)
        places = [(span.key % 2, at) for span in spans for at in range(span.stop - span.scored, span.stop)]
        for (which, at), row in zip(places, stages.logits(spans), strict=True):
            expected = self._expected[which][at - prefix]
            if not (row - expected).abs().max() <= TOLERANCE * expected.abs().max():
                raise ValueError(f"the logits differ at position {at}")
            same &= torch.equal(seen.setdefault((which, at), row), row)
        return same


def _require_causal(model: Any, tokens: Sequence[Sequence[int]]) -> None:
    """Catch a prefix-LM that its masks did not show: there, the first position depends on the second token."""

    def sees_ahead(types: Sequence[int]) -> bool:
        try:
            one, other = (stock_logits(model, [3, *each[:3]], token_types=types)[0] for each in tokens)
        except UNKNOWN_TYPE:
            return False
        return bool((one - other).abs().max() > TOLERANCE * one.abs().max())

    for kind in possible_prefix_types(model):
        if sees_ahead([kind] * 4) and not sees_ahead(()):  # if it always does, its logits differ anyway
            raise ModelError(f"its tokens of type {kind} attend to later ones, but no mask of its layers shows that.")


@torch.no_grad()
def stock_logits(model: Any, tokens: Sequence[int], prefix: int = 0, token_types: Sequence[int] = ()) -> Tensor:
    """With no cache and no chunks: what the model was trained to give."""
    ids = torch.tensor([tokens], device=model.device)
    inputs = {"input_ids": ids[:, :prefix], "decoder_input_ids": ids[:, prefix:]} if prefix else {"input_ids": ids}
    inputs |= {"token_type_ids": torch.tensor([token_types], device=model.device)} if token_types else {}
    return model(**inputs, use_cache=False).logits[0]
