"""How a prompt's tokens become positions in the engine, and how much room they leave for new tokens."""

from collections.abc import Mapping, Sequence

from rayresume.core.options import Options
from rayresume.core.planning.shape import ModelShape
from rayresume.core.prompt import Prompt, PromptLayout, Segment, SegmentKind, encoder_input
from rayresume.core.validation import FieldError
from rayresume.errors import PromptTooLongError, UsageError

TOO_LONG = "The prompt is too long"

Adapters = Mapping[str, int]  # each adapter's number of virtual tokens, by its name


def lay_out(given: list[int], options: Options, shape: ModelShape, adapters: Adapters) -> Prompt:
    """From an admitted prompt's tokens to the prompt that the engine runs."""
    segments: list[Segment] = []
    if shape.encoder_layers:
        tokens = given + options.decoder_prompt  # The caller's prompt is the encoder's input.
        segments += encoder_input(len(given))
    else:
        # An adapter's virtual tokens come first. In a prefix-LM they are part of the prefix.
        num_virtual = virtual_tokens(options, adapters)
        num_bidirectional = _bidirectional_length(given, options, shape)
        tokens = [0] * num_virtual + given if num_virtual else given
        if num_virtual:
            segments.append(Segment(0, num_virtual, SegmentKind.VIRTUAL, bidirectional=num_bidirectional > 0))
        if num_bidirectional:
            segments.append(Segment(num_virtual, num_virtual + num_bidirectional, bidirectional=True))
    token_types = options.token_type_ids if shape.embedded_types else None
    layout = PromptLayout(
        length=len(tokens),
        segments=tuple(segments),
        token_types=token_types or (),
        rope_length=shape.rope_length(len(tokens)),
    )
    return Prompt(tokens, layout)


def virtual_tokens(options: Options, adapters: Adapters) -> int:
    """The number of positions that the request's adapter puts before the prompt. Only prompt tuning has any."""
    return adapters.get(options.adapter or "", 0)


def allowed_new_tokens(
    prompt: Sequence[int], options: Options, shape: ModelShape, adapters: Adapters, max_model_len: int
) -> int:
    """How many tokens a request may generate: what it asks for, as far as the model's length allows."""
    taken = len(prompt) + virtual_tokens(options, adapters)
    if shape.encoder_layers:
        # The decoder has a length of its own.
        start_length = len(options.decoder_prompt)
        room = max_model_len - start_length
        fits = taken <= max_model_len and room > 0
        taken = max(taken, start_length)
    else:
        room = max_model_len - taken
        needed = 0 if options.max_new_tokens == 0 else 1
        fits = room >= needed
        start_length = len(prompt)  # `max_length` does not count virtual tokens
    if not fits:
        raise PromptTooLongError(f"{TOO_LONG}: {taken} tokens leave no room within {max_model_len}.")
    if options.max_new_tokens is not None:
        return min(room, options.max_new_tokens)
    if options.max_length is None:
        return room
    if options.max_length <= start_length:
        raise PromptTooLongError(f"{TOO_LONG}: {start_length} tokens, with max_length={options.max_length}.")
    return min(room, options.max_length - start_length)


def check_token_types(options: Options, shape: ModelShape, adapters: Adapters) -> None:
    """Refuse `token_type_ids` that this model can't take."""
    if options.token_type_ids is None:
        return
    is_prefix_lm = shape.prefix_type is not None
    type_count = 2 if is_prefix_lm else shape.embedded_types
    if not type_count:
        raise FieldError("This model takes no token_type_ids.", "token_type_ids")
    highest = max(options.token_type_ids, default=0)
    if highest >= type_count:
        raise FieldError(f"token_type_ids has the type {highest}, but this model has {type_count}.", "token_type_ids")
    if shape.embedded_types and virtual_tokens(options, adapters):
        raise FieldError(
            "token_type_ids can't be combined with prompt tuning, whose tokens have no type.", "token_type_ids"
        )


def check_bidirectional_prefix(prompt: Sequence[int], options: Options, shape: ModelShape, adapters: Adapters) -> None:
    """Refuse token types that don't fit the prompt, and a prefix-LM's prefix that doesn't fit the window."""
    length = _bidirectional_length(prompt, options, shape)
    if not length or not options.window:
        return
    if length + virtual_tokens(options, adapters) > options.window.size:
        raise UsageError(f"The prefix of {length} tokens must fit within max_attention_window_size.")


def _bidirectional_length(prompt: Sequence[int], options: Options, shape: ModelShape) -> int:
    """How many of a prompt's first tokens attend to each other in both directions.

    For a prefix-LM that is the whole prompt, unless the token types mark less. For other models it is 0.
    """
    types = options.token_type_ids
    if types is not None and len(types) != len(prompt):
        raise UsageError(f"There are {len(types)} token_type_ids for a prompt of {len(prompt)} tokens.")
    prefix_type = shape.prefix_type
    if prefix_type is None:
        return 0
    if types is None:
        # A prompt that is scored has no prefix by default, as each position would see the token that it predicts.
        return len(prompt) if options.prompt_logprobs is None else 0
    length = types.count(prefix_type)
    if prefix_type in types[length:]:
        raise UsageError(f"In token_type_ids, every {prefix_type} must come first, as they mark the prefix.")
    return length
