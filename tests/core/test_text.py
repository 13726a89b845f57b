import re

from hypothesis import given, settings
from hypothesis import strategies as st

from rayresume.core.text import Detokenizer, final_text

PIECES = [b"a", b"b", b" ", b" ab", b"\xc3", b"\xa9", b"\xf0\x9f", b"\x98", b"\x80a", b"b\xc3", b""]


def byte_level(tokens):
    return b"".join(PIECES[token] for token in tokens).decode(errors="replace")


def sentencepiece(tokens):
    """Drops the leading space, and spoils a whole run of bytes if any of it is invalid."""

    def run(match):
        try:
            return match[0].encode("latin-1").decode()
        except UnicodeDecodeError:
            return "\ufffd" * len(match[0])

    return re.sub("[\x80-\xff]+", run, b"".join(PIECES[t] for t in tokens).decode("latin-1")).removeprefix(" ")


TOKENS = st.lists(st.integers(0, len(PIECES) - 1), max_size=14)
STOPS = st.lists(st.text("ab é😀", min_size=1, max_size=3), max_size=2)


@settings(max_examples=500)
@given(TOKENS, STOPS, st.sampled_from([byte_level, sentencepiece]))
def test_what_is_streamed_is_never_taken_back(tokens, stops, decode):
    text, streamed = Detokenizer(decode, stops), ""
    for count, token in enumerate(tokens, 1):
        text.push(token)
        assert text.safe.startswith(streamed)
        streamed = text.safe
        assert final_text(decode, stops, tokens[:count]).startswith(streamed)


@settings(max_examples=500)
@given(TOKENS, STOPS)
def test_the_text_is_the_tokenizers_up_to_the_first_stop_string(tokens, stops):
    text = Detokenizer(byte_level, stops)
    for count, token in enumerate(tokens, 1):
        text.push(token)
        whole = byte_level(tokens[:count])
        found = [whole.find(stop) for stop in stops if stop in whole]
        assert (text.final, text.stopped) == (whole[: min(found, default=None)], bool(found))
        if found:
            break


def test_half_a_character_and_the_start_of_a_stop_string_are_held_back():
    text, seen = Detokenizer(byte_level, ["b a"]), []
    for token in (0, 4, 5, 1, 2, 1):
        text.push(token)
        seen.append(text.safe)
    assert seen == ["a", "a", "aé", "aé", "aé", "aéb "]
