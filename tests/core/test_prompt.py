"""A prompt's segments, and what their digests do to the names of blocks and records."""

import pytest

from rayresume.core.options import Options
from rayresume.core.prompt import Prompt, PromptLayout, Segment, SegmentKind, encoder_input
from rayresume.core.request_state import RequestState

TOKENS = list(range(64))


def sequence(*segments):
    return RequestState(Prompt.of(TOKENS, *segments), Options(max_new_tokens=1)).sequences[0]


def names(*segments):
    seq = sequence(*segments)
    return [seq.names.of(seq.tokens, index) for index in range(4)]


def virtual(stop, **fields):
    return Segment(0, stop, SegmentKind.VIRTUAL, **fields)


@pytest.mark.parametrize(
    ("segments", "text_start", "unsplittable", "bidirectional", "given"),
    [
        ((), 0, 0, 0, range(9)),
        (encoder_input(8), 8, 8, 0, range(8)),
        ((virtual(3),), 3, 0, 0, range(3, 9)),
        ((Segment(0, 5, bidirectional=True),), 0, 5, 5, range(9)),
        ((virtual(3, bidirectional=True), Segment(3, 5, bidirectional=True)), 3, 5, 5, range(3, 9)),
    ],
)
def test_what_follows_from_the_segments(segments, text_start, unsplittable, bidirectional, given):
    layout = PromptLayout(9, segments)
    assert (layout.text_start, layout.unsplittable_length) == (text_start, unsplittable)
    assert (layout.bidirectional_length, layout.given_tokens(TOKENS)) == (bidirectional, list(given))


def test_attention_both_ways_in_the_middle_of_a_prompt_is_not_run_causally():
    with pytest.raises(AssertionError, match="only at a prompt's start"):
        PromptLayout(9, (Segment(2, 5, bidirectional=True),))


@pytest.mark.parametrize(("start", "shared"), [(0, 0), (15, 0), (16, 1), (37, 2)])
def test_a_digest_changes_the_names_of_blocks_from_its_segment_on(start, shared):
    plain, one, other = (names(Segment(start, start + 5, digest=digest)) for digest in (None, b"one", b"other"))
    assert plain == names() and one == names(Segment(start, start + 5, digest=b"one"))
    assert plain[:shared] == one[:shared] == other[:shared]
    assert len({*plain[shared:], *one[shared:], *other[shared:]}) == 3 * (4 - shared)


def test_a_digest_that_earlier_positions_attend_to_changes_their_names_too():
    text = Segment(0, 20, bidirectional=True)
    one, other = (names(text, Segment(20, 30, bidirectional=True, digest=digest)) for digest in (b"one", b"other"))
    assert set(one).isdisjoint(other)
