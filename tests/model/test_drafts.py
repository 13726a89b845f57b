import random

from hypothesis import given
from hypothesis import strategies as st

from rayresume.core.options import Options
from rayresume.worker.spec_decode.prompt_lookup import prompt_lookup

OPTIONS = Options(prompt_lookup_num_tokens=8)


def test_a_guess_grows_with_its_match():
    text = list(range(100, 140))
    guesses = [prompt_lookup([*text, 0, *text[:copied]], OPTIONS, 64) for copied in range(1, 9)]
    assert [len(guess) for guess in guesses] == [0, 0, 1, 3, 5, 7, 8, 8]
    assert guesses[-1] == text[8:16]


def test_the_longest_match_wins_and_then_the_nearest():
    assert prompt_lookup([1, 2, 3, 4, 50, 2, 3, 4, 60, 1, 2, 3, 4], OPTIONS, 1) == [50]
    assert prompt_lookup([2, 3, 4, 50, 2, 3, 4, 60, 2, 3, 4], OPTIONS, 1) == [60]


def test_a_loop_is_continued():
    assert prompt_lookup([1, 2] * 8, OPTIONS, 5) == [1, 2, 1, 2, 1]


def test_no_guess_unless_asked_or_in_unrepeated_text():
    assert prompt_lookup([1, 2] * 8, Options(), 5) == []
    tokens = random.Random(0).choices(range(500), k=20_000)
    assert sum(bool(prompt_lookup(tokens[:stop], OPTIONS, 8)) for stop in range(19_000, 20_000)) <= 2


@given(st.lists(st.integers(0, 2), max_size=30), st.integers(-1, 10), st.integers(1, 4))
def test_a_guess_keeps_to_its_limits_and_follows_an_earlier_match(tokens, limit, size):
    before = list(tokens)
    guess = prompt_lookup(tokens, Options(prompt_lookup_num_tokens=6, max_matching_ngram_size=size), limit)
    assert tokens == before and len(guess) <= max(0, min(limit, 6))
    places = [stop for stop in range(size, len(tokens)) if tokens[stop - size : stop] == tokens[-size:]]
    assert bool(guess) == bool(places and limit > 0)
    assert not guess or any((tokens + guess)[stop : stop + len(guess)] == guess for stop in places)
