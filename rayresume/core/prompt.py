"""A prompt as the engine runs it: its tokens, and what is special about some of their positions."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum


class SegmentKind(Enum):
    TEXT = "text"
    ENCODER_INPUT = "encoder input"  # It goes through the encoder. The decoder's start token follows it.
    VIRTUAL = "virtual"  # Its tokens are placeholders for a prompt-tuning adapter's rows.


@dataclass(frozen=True, slots=True)
class Segment:
    """Positions `start..stop` of a prompt, where these are more than causal text."""

    start: int
    stop: int
    kind: SegmentKind = SegmentKind.TEXT
    # Its positions attend to each other in both directions. Such segments that follow each other count as one.
    bidirectional: bool = False
    # A hash of its content, if its tokens alone don't determine that. It enters the names of the blocks and records
    # from `start` on, so what comes before the segment can still be shared.
    digest: bytes | None = None


@dataclass(frozen=True, slots=True)
class PromptLayout:
    """All about a prompt but its tokens. Most prompts have only a length."""

    length: int
    segments: tuple[Segment, ...] = ()  # in order
    token_types: Sequence[int] = ()  # of each token, if the model embeds types. New tokens get the last.
    # Its positions get the rotary frequencies of a prompt that has at least this length. Only a few models have
    # frequencies that depend on a length, and then only prompts with the same `rope_length` can share blocks.
    rope_length: int = 0

    # These follow from the segments. Each counts leading positions.
    encoder_length: int = field(init=False)  # an encoder's input
    text_start: int = field(init=False)  # those that decoding rules don't see: an encoder's input, or virtual tokens
    unsplittable_length: int = field(init=False)  # those that attend in both directions, and so must run in one step

    def __post_init__(self) -> None:
        encoder_length = 0
        text_start = 0
        unsplittable_length = 0
        for segment in self.segments:
            if segment.kind is not SegmentKind.TEXT:
                assert segment.start == text_start, "only text can follow text"
                text_start = segment.stop
            if segment.kind is SegmentKind.ENCODER_INPUT:
                encoder_length = segment.stop
            if segment.bidirectional:
                assert segment.start == unsplittable_length, "the kernels attend both ways only at a prompt's start"
                unsplittable_length = segment.stop
        object.__setattr__(self, "encoder_length", encoder_length)
        object.__setattr__(self, "text_start", text_start)
        object.__setattr__(self, "unsplittable_length", unsplittable_length)

    @property
    def bidirectional_length(self) -> int:
        """The leading positions that attend in both directions inside the decoder, as in a prefix-LM."""
        return 0 if self.encoder_length else self.unsplittable_length

    @property
    def digests(self) -> dict[int, bytes]:
        """The digests of the segments that have one, by their first position."""
        return {segment.start: segment.digest for segment in self.segments if segment.digest}

    def given_tokens(self, tokens: list[int]) -> list[int]:
        """The prompt as the caller gave it, out of a sequence's tokens: no decoder's start token, no virtual tokens."""
        if self.encoder_length:
            return tokens[: self.encoder_length]
        return tokens[self.text_start : self.length]


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: list[int]
    layout: PromptLayout

    def __post_init__(self) -> None:
        assert len(self.tokens) == self.layout.length

    def __len__(self) -> int:
        return self.layout.length

    @classmethod
    def of(cls, tokens: list[int], *segments: Segment) -> "Prompt":
        return cls(tokens, PromptLayout(len(tokens), segments))

    def with_rope_length(self, rope_length: int) -> "Prompt":
        return Prompt(self.tokens, replace(self.layout, rope_length=rope_length))


def encoder_input(length: int) -> tuple[Segment, ...]:
    """The segments of a prompt whose first `length` positions go through an encoder. There are none for 0."""
    if not length:
        return ()
    return (Segment(0, length, SegmentKind.ENCODER_INPUT, bidirectional=True),)
