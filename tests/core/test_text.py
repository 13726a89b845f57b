import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rayresume.core.detokenizer import Detokenizer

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


SPECIAL = len(PIECES) - 1
TOKENS = st.lists(st.integers(0, len(PIECES) - 1), max_size=14)
STOPS = st.lists(st.text("ab é😀", min_size=1, max_size=3), max_size=4)


@settings(max_examples=500)
@given(TOKENS, TOKENS, STOPS, st.sampled_from([byte_level, sentencepiece]), st.sampled_from([{}, {SPECIAL: "a "}]))
def test_what_is_streamed_is_never_taken_back(prompt, tokens, stops, decode, special):
    start = Detokenizer(decode, stops, prompt, special)
    text = start.after([])
    streamed = ""
    for count, token in enumerate(tokens, 1):
        text.push(token)
        assert text.safe.startswith(streamed)
        streamed = text.safe
        assert start.final_after(tokens[:count]) == text.final
        assert text.final.startswith(streamed)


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
    text = Detokenizer(byte_level, ["b a"])
    seen = []
    for token in (0, 4, 5, 1, 2, 1):
        text.push(token)
        seen.append(text.safe)
    assert seen == ["a", "a", "aé", "aé", "aé", "aéb "]


def test_the_first_new_token_keeps_its_space():
    assert Detokenizer(sentencepiece, prompt=[0]).final_after([3, 3]) == " ab ab"
    assert Detokenizer(sentencepiece, [" ab"], [0]).after([3]).stopped
    assert Detokenizer(sentencepiece, prompt=[SPECIAL], special={SPECIAL: "<s>"}).final_after([3]) == "ab"


def test_a_stop_string_does_not_start_in_the_prompt():
    assert Detokenizer(byte_level, ["ab"], [0]).final_after([1, 1]) == "bb"


@pytest.mark.parametrize(
    ("stop", "expected"),
    [("<end>", "ab"), ("b<end>", "a"), ("<end> a", "ab"), ("end", "ab"), ("b a", "a"), ("<end>b", None)],
)
def test_stop_strings_see_special_tokens(stop, expected):
    text = Detokenizer(byte_level, [stop], special={SPECIAL: "<end>"}).after([0, 1, SPECIAL, 3])
    assert (text.final, text.stopped) == (expected or "ab ab", expected is not None)


def test_a_token_is_compared_with_few_of_many_stop_strings():
    compared = set()

    class Stop(str):
        def __lt__(self, other):
            compared.add(self)
            return str.__lt__(self, other)

        def __gt__(self, other):
            compared.add(self)
            return str.__gt__(self, other)

    text = Detokenizer(byte_level, [*(Stop(f"a{number}") for number in range(5000)), Stop("ab" * 50_000)])
    compared.clear()
    text = text.after([1, 0, 1, 0, 1])
    assert (text.safe, text.final) == ("b", "babab")
    assert 0 < len(compared) < 100
