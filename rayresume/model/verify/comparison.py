"""Compares a split model with the whole stock one, which decides how an architecture is run, if at all."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rayresume.core.prompt import PromptLayout, Segment
from rayresume.core.runner import CacheKind, Span, WorkerConfig
from rayresume.errors import ModelError
from rayresume.model.split.architecture import Architecture, build, quiet, trace_architecture
from rayresume.model.split.token_types import UNKNOWN_TYPE, possible_prefix_types
from rayresume.model.verify.chain import Chain, span_of
from rayresume.model.verify.support import Method, NotPageableError, Support
from rayresume.model.verify.tiny import randomize, shrink

LENGTH = 21  # past a tiny copy's windows, and past one block
PREFIX = 4  # the positions of an encoder's input, or of a prefix-LM's prefix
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


class _Piece(NamedTuple):
    """Positions of a sequence. Sequences with an even key have one list of tokens, and the others another."""

    key: int
    start: int
    stop: int


class Comparison:
    def __init__(self, model: Any, architecture: Architecture, tensors: Mapping[str, Any], assemble: Assemble) -> None:
        self._architecture = architecture
        self._tensors = tensors
        self._assemble = assemble
        self._encoder_length = PREFIX if architecture.encoder else 0
        self._tokens = torch.randint(3, 100, (2, LENGTH), generator=torch.Generator().manual_seed(0)).tolist()
        with quiet():
            self._expected = [stock_logits(model, tokens, self._encoder_length) for tokens in self._tokens]
            marked = architecture.prefix_type
            if marked is not None:  # the first sequence has a prefix, and the other none
                types = [marked] * PREFIX + [1 - marked] * (LENGTH - PREFIX)
                self._expected[0] = stock_logits(model, self._tokens[0], token_types=types)
            elif not architecture.encoder:
                _require_causal(model, self._tokens)

    def best(self, cuts: Sequence[int]) -> Support:
        reasons = []

        def attempt(support: Support) -> bool | None:
            """None if this way is wrong. Otherwise, whether it is bit-exact."""
            try:
                return self.run(cuts, support)
            except Exception as error:  # from the model's own code, so of any kind
                reason = error.__cause__ if isinstance(error.__cause__, NotPageableError) else error
                name = support.general.value if support.general and not support.paged else "paged"
                reasons.append(f"{name}: {' '.join(str(reason).split()):.120}")
                return None

        methods = [Method.CHUNKED] if self._architecture.encoder else Method
        general = next((method for method in methods if attempt(Support(general=method)) is not None), None)
        exact = attempt(Support(paged=True, general=general, exact=True))
        return Support(
            paged=exact is not None, general=general, exact=bool(exact), splits=len(cuts) > 1, reason="; ".join(reasons)
        )

    def run(self, cuts: Sequence[int], support: Support, **worker_config: Any) -> bool:
        """Raise unless every way to the logits gives the stock ones. Returns whether all gave the same bits."""
        stages = Chain(
            self._assemble(self._architecture, self._tensors, config, support)
            for config in self._worker_configs(cuts, worker_config)
        )
        refusals = [stage.why_not_paged for stage in stages if stage.why_not_paged]
        if support.paged and refusals:
            raise NotPageableError(refusals[0])
        first_logits: dict[tuple[int, int], Tensor] = {}  # by list of tokens and position
        with quiet():
            same = [self._step(stages, pieces, first_logits) for pieces in self._script(stages)]
        # A model's own recurrent code sums a prompt in another order than single positions. A tiny copy may hide that.
        return all(same) and (not _has_state(stages) or all(stage.info.exact for stage in stages))

    def _worker_configs(self, cuts: Sequence[int], settings: dict[str, Any]) -> list[WorkerConfig]:
        edges = pairwise([*cuts, self._architecture.size])
        return [WorkerConfig(range(start, stop), max_sequences=8, **settings) for start, stop in edges]

    def _script(self, stages: Chain) -> Iterator[list[_Piece]]:
        """The batches to run."""
        short = self._encoder_length + 1
        yield [_Piece(0, 0, 7), _Piece(1, 0, short)]  # prefills, side by side
        yield [_Piece(0, 7, 8), _Piece(1, short, 9)]  # a cached step beside a second chunk
        yield [_Piece(1, 9, 10), _Piece(0, 8, 17)]
        stages.fork(child=2, parent=0, length=17)
        yield [_Piece(0, 17, 18)]
        yield [_Piece(2, 17, 20), _Piece(0, 18, 19)]
        if not _has_state(stages):
            yield [_Piece(0, 11, 13)]  # cut back, as after rejected drafts
        yield [_Piece(1, 0, LENGTH)]  # a replay

    def _step(self, stages: Chain, pieces: list[_Piece], first_logits: dict[tuple[int, int], Tensor]) -> bool:
        """Raise unless the logits are the stock ones. Returns whether each position has the bits of its first run."""
        spans = [self._span(piece) for piece in pieces]
        places = [(span.key % 2, position) for span in spans for position in range(span.stop - span.scored, span.stop)]
        same = True
        for (which, position), logits in zip(places, stages.logits(spans), strict=True):
            expected = self._expected[which][position - self._encoder_length]
            if not (logits - expected).abs().max() <= TOLERANCE * expected.abs().max():
                raise ValueError(f"the logits differ at position {position}")
            same &= torch.equal(first_logits.setdefault((which, position), logits), logits)
        return same

    def _span(self, piece: _Piece) -> Span:
        which = piece.key % 2
        prompt_length = self._encoder_length + 1
        span = span_of(piece.key, self._tokens[which], piece.start, piece.stop, prompt_length, self._encoder_length)
        if self._architecture.prefix_type is not None and which == 0:
            prefix = Segment(0, PREFIX, bidirectional=True)
            span.context = replace(span.context, prompt=PromptLayout(prompt_length, (prefix,)))
        return span


def _has_state(stages: Chain) -> bool:
    return any(stage.info.cache_kind is CacheKind.STATE for stage in stages)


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
def stock_logits(model: Any, tokens: Sequence[int], encoder_length: int = 0, token_types: Sequence[int] = ()) -> Tensor:
    """The logits with no cache and no chunks, which is what the model was trained to give."""
    ids = torch.tensor([tokens], device=model.device)
    inputs = {"input_ids": ids}
    if encoder_length:
        inputs = {"input_ids": ids[:, :encoder_length], "decoder_input_ids": ids[:, encoder_length:]}
    if token_types:
        inputs["token_type_ids"] = torch.tensor([token_types], device=model.device)
    return model(**inputs, use_cache=False).logits[0]
