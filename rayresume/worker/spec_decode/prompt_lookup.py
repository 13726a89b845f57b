"""Prompt lookup guesses a sequence's next tokens from its earlier ones. Whatever it guesses, the output is the same."""

from rayresume.core.options import Options

REACH = 8192  # only this many of the latest tokens are searched
TRIES = 64  # the most earlier places that are compared


def prompt_lookup(tokens: list[int], options: Options, limit: int = 64) -> list[int]:
    """Find where the last tokens occurred before, and guess that they go on as they did then.

    A wrong guess costs a row of every layer, and short matches are mostly chance. So a guess needs a match of
    `max_matching_ngram_size` tokens, and the longer the match, the longer the guess.
    """
    limit = min(limit, options.prompt_lookup_num_tokens)
    shortest_match = options.max_matching_ngram_size
    if limit <= 0 or len(tokens) <= shortest_match:
        return []
    latest_first = tokens[: -REACH - 1 : -1]
    distance, matched = _longest_match(latest_first, enough=shortest_match + limit)
    if matched < shortest_match:
        return []
    count = min(limit, 2 * (matched - shortest_match) + 1)
    continuation = tokens[-distance:][:count]
    # A guess that runs past the end of the tokens goes on with its own start.
    return [continuation[index % distance] for index in range(count)]


def _longest_match(latest_first: list[int], enough: int) -> tuple[int, int]:
    """How far back the latest tokens occurred before, and how many of them match there. The nearest place wins ties."""
    best_distance = 0
    best_matched = 0
    distance = 0
    for _ in range(TRIES):
        try:
            distance = latest_first.index(latest_first[0], distance + 1)
        except ValueError:
            break
        most = min(enough, len(latest_first) - distance)
        matched = 1
        while matched < most and latest_first[distance + matched] == latest_first[matched]:
            matched += 1
        if matched > best_matched:
            best_distance = distance
            best_matched = matched
        if matched == enough:
            break
    return best_distance, best_matched
