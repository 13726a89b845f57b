"""Prompt lookup: a guess at a sequence's next tokens from those so far. Whatever it guesses, the output is the same."""

from rayresume.core.options import Options

REACH = 8192  # tokens searched, from the end
TRIES = 64  # earlier places compared


def prompt_lookup(tokens: list[int], options: Options, limit: int = 64) -> list[int]:
    """Find where the last tokens occurred before, and guess that they go on as they did then.

    A wrong guess costs a row of every layer, and short matches are mostly chance. So a guess needs a match of
    `max_matching_ngram_size` tokens, and the longer the match, the longer the guess.
    """
    limit, shortest = min(limit, options.prompt_lookup_num_tokens), options.max_matching_ngram_size
    if limit <= 0 or len(tokens) <= shortest:
        return []
    back, matched = _longest_match(tokens[: -REACH - 1 : -1], shortest + limit)
    count = min(limit, 2 * (matched - shortest) + 1)
    source = tokens[-back:][:count] if count > 0 else []
    # A guess that runs past the end of the tokens goes on with its own start.
    return [source[i % back] for i in range(count)]


def _longest_match(latest_first: list[int], enough: int) -> tuple[int, int]:
    """How far back the latest tokens occurred before, and how many of them. The nearest place wins a tie."""
    best, back = (0, 0), 0
    for _ in range(TRIES):
        try:
            back = latest_first.index(latest_first[0], back + 1)
        except ValueError:
            break
        matched, most = 1, min(enough, len(latest_first) - back)
        while matched < most and latest_first[back + matched] == latest_first[matched]:
            matched += 1
        if matched > best[1]:
            best = back, matched
        if matched == enough:
            break
    return best
