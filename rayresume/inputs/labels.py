"""Decides whether a request with `choice` compares whole labels, and spells those labels in tokens."""

from collections.abc import Sequence

from rayresume.core.options import Options
from rayresume.core.rules import edition
from rayresume.core.search.label_request import Labels
from rayresume.core.search.labels import trie_of
from rayresume.errors import UsageError
from rayresume.inputs.grammar.grammar import Reasoning
from rayresume.inputs.spelling import Spell

# These options act on single tokens, so they have no meaning for whole labels.
STEERING_OPTIONS = ("logit_bias", "sequence_bias", "logits_processor", "stopping_criteria")


def compares_whole_labels(options: Options) -> bool:
    """If a request with `choice` does not, a grammar makes it write one label token by token."""
    if not options.choice or not options.max_new_tokens:
        return False
    if not edition(options.rules).compares_whole_labels:
        return False
    return not any(getattr(options, name) for name in STEERING_OPTIONS)


def labels_of(
    prompt: Sequence[int],
    options: Options,
    reasoning: Reasoning | None,
    spell: Spell,
    is_seq2seq: bool,
    drops_space: bool,
) -> Labels | None:
    """The labels of a request that `compares_whole_labels`. None if it needs a grammar after all."""
    assert options.choice
    if reasoning and options.width > 1:
        return None
    # transformers forces this token only after a sequence of one token, such as a decoder's start token.
    start: tuple[int, ...] = ()
    if options.forced_bos_token_id is not None and (is_seq2seq or len(prompt) == 1):
        start = (options.forced_bos_token_id,)
    suppressed = tuple((token,) for token in options.suppress_tokens)
    space = " " if drops_space else ""
    trie = trie_of(options.choice, spell, space, start, options.bad_words_ids + suppressed)
    if trie is None:
        return None
    if reasoning is None:
        return Labels(trie)
    if reasoning.is_required:
        return Labels(trie, must_reason=True)
    opener = _opening_token(reasoning, spell)
    return None if opener is None else Labels(trie, opener=opener)


def check_room_for(labels: Labels, options: Options) -> None:
    if labels.trie.longest > (options.max_new_tokens or 0):
        raise UsageError(
            f"The longest label has {labels.trie.longest} tokens, and there is room for {options.max_new_tokens}. "
            "Raise max_new_tokens, or leave it out. If the model's length is the limit, shorten the prompt."
        )


def _opening_token(reasoning: Reasoning, spell: Spell) -> int | None:
    """The first token that the model writes if it chooses to reason."""
    for mark, token in reasoning.tokens:
        if reasoning.open.startswith(mark):
            return token
    tokens = spell(reasoning.open)
    return tokens[0] if tokens else None
