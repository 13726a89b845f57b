"""From what a caller asks for to a request that the engine can run: tokens, options and limits."""

import hashlib
import json
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from rayresume.core.detokenizer import Decode, Detokenizer, OutputParser
from rayresume.core.options import NO_WINDOW, TEMPLATE_OPTIONS, Options
from rayresume.core.planning.shape import ModelShape
from rayresume.core.request import Json, Prompt, Request
from rayresume.core.request_state import RequestState
from rayresume.core.rules import CURRENT_RULES, FIRST_RULES
from rayresume.core.search.label_request import LabelRequest, Labels
from rayresume.core.search.labels import trie_of
from rayresume.core.search.search_request import BeamRequest
from rayresume.core.validation import FieldError
from rayresume.errors import ErrorCode, PromptTooLongError, UsageError
from rayresume.inputs.grammar.grammar import CallOpening, Reasoning, grammar_of, invalid_grammar, reasoning_grammar
from rayresume.inputs.options import resolve

TOO_LONG = "The prompt is too long"
SAMPLING_SETTINGS = ("typical_p", "epsilon_cutoff", "eta_cutoff", "top_h")  # greedy decoding ignores these
STEERING = ("logit_bias", "sequence_bias", "logits_processor", "stopping_criteria")  # they act on single tokens
PROMPT_END = 16  # tokens, within which a chat template opens the model's reasoning


class Admission(NamedTuple):
    """A request with nothing left to decide. It has either options or an error."""

    number: int  # its place in the input
    id: str | int
    prompt: list[int]
    options: Options | None = None
    error: str | None = None
    source: Json | None = None  # the `fingerprint`, `line` and `file` of a batch job's row
    error_code: ErrorCode | None = None


@dataclass(frozen=True)
class InputProcessor:
    shape: ModelShape
    max_model_len: int
    defaults: Json = field(default_factory=dict)
    encode: Callable[[Any, datetime | None, Options | None, int], list[int]] | None = None
    decode: Decode = lambda _: ""
    adapters: Mapping[str, int] = field(default_factory=dict)  # name to the count of its virtual tokens
    special_tokens: Mapping[int, str] = field(default_factory=dict)  # the text that `decode` leaves out
    marks_responses: bool = False  # the first rules knew how the model sets reasoning or tool calls apart
    reasoning: Reasoning | None = None
    call_opening: CallOpening | None = None
    drops_space: bool = False  # as in `grammar_of`
    rules: int = CURRENT_RULES  # of the run that the requests are for
    tokenizer_eos: int | None = None
    lacking: Json = field(default_factory=dict)  # what the model's generation_config sets and we can't apply
    spell: Callable[[str], list[int] | None] = lambda _: None  # a text's tokens, where it continues another
    # Like `encode`, an engine in another process has no use for these.
    grammar_problem: Callable[[str, bool], str | None] | None = None
    parser: Callable[[list[int], Options, Reasoning | None], OutputParser] | None = None

    def options(self, *layers: Mapping[str, Any]) -> Options:
        """Resolve options, and refuse those that this model can't honour."""
        options = resolve(self.defaults, *layers, rules=self.rules)
        for name, tokens in options.token_ids().items():
            if (highest := max(tokens, default=0)) >= self.shape.vocab_size:
                raise FieldError(
                    f"{name} has the token {highest}, but the vocabulary has {self.shape.vocab_size}.", name
                )
        if options.stop and self.encode is None:
            raise FieldError("stop needs a tokenizer, and this model has none. Use stop_token_sequences.", "stop")
        if options.constraint and self.encode is None:
            raise FieldError(f"{options.constraint} needs a tokenizer, and this model has none.", options.constraint)
        if options.constraint and options.may_call and (not self.call_opening or options.parse_response is False):
            raise FieldError(
                "json_schema leaves no way to call tools unless the model's own calls are read, so set tool_choice.",
                "json_schema",
                others=("tools", "tool_choice"),
            )
        if options.adapter is not None and options.adapter not in self.adapters:
            raise FieldError(
                f"Unknown adapter {options.adapter!r}. This pipeline has {sorted(self.adapters)}.", "adapter"
            )
        if options.token_type_ids is not None:
            self._check_types(options.token_type_ids, options)
        if options.num_draft_tokens and not self.shape.has_speculator:
            raise FieldError("num_draft_tokens needs a pipeline with a speculator.", "num_draft_tokens")
        if options.window and not self.shape.paged:
            raise FieldError(NO_WINDOW, "max_attention_window_size")
        if self.shape.encoder_layers and options.prompt_logprobs is not None:
            raise FieldError(
                "prompt_logprobs needs a decoder-only model: an encoder predicts no tokens.", "prompt_logprobs"
            )
        if self.shape.encoder_layers and options.decoder_start_token_id is None:
            raise FieldError(
                "This encoder-decoder model names no decoder_start_token_id. Pass one.", "decoder_start_token_id"
            )
        return options

    def check_generation_config(self, options: Options) -> None:
        """Refuse a request that transformers would answer otherwise, through a setting of the model's that we lack."""
        if self.rules == FIRST_RULES:
            return
        for name, value in self.lacking.items():
            if options.do_sample or name not in SAMPLING_SETTINGS:
                raise UsageError(
                    f"The model's generation_config sets {name}={value!r:.80}, which rayresume can't apply. To go "
                    f"without it, use the setting override_generation_config={json.dumps({name: False})}."
                )

    def _check_types(self, types: Sequence[int], options: Options) -> None:
        if not (count := self.shape.embedded_types if self.shape.prefix_type is None else 2):
            raise FieldError("This model takes no token_type_ids.", "token_type_ids")
        if (highest := max(types, default=0)) >= count:
            raise FieldError(f"token_type_ids has the type {highest}, but this model has {count}.", "token_type_ids")
        if self.shape.embedded_types and self.adapters.get(options.adapter or ""):
            raise FieldError(
                "token_type_ids can't be combined with prompt tuning, whose tokens have no type.", "token_type_ids"
            )

    def admit(
        self,
        number: int,
        request: Request,
        given: Mapping[str, Any],
        shared: Options,
        seed: int,
        now: datetime | None = None,
        parses_chats: bool = True,
    ) -> Admission:
        """`shared` is `options(given)`, and `seed` the run's. Whatever is wrong with the request fails it alone."""
        id, prompt = number if request.id is None else request.id, []
        try:
            options = self.options(given, request.options) if request.options else shared
            self.check_generation_config(options)
            prompt = self.tokens(request.prompt, now, options)
            own_seed = options.seed if request.options.get("seed") is not None else _derive(seed, id)
            settled: Json = {"seed": own_seed, "max_new_tokens": self._allowance(prompt, options), "max_length": None}
            settled["min_new_tokens"] = min(options.min_new_tokens, settled["max_new_tokens"] or 0)
            settled |= self._parsing(request.prompt, options, parses_chats)
            if given.get("eos_token_id") is None and request.options.get("eos_token_id") is None:
                settled["eos_token_id"] = self._eos_tokens(options)
            if options.constraint or self.shape.rope_switch:
                settled["rules"] = self.rules
            if options.constraint:
                settled["forced_eos_token_id"] = ()  # it would pass a cut output off as whole
            options = options.model_copy(update=settled)
            self.check_grammar(options, prompt)
            self._check_labels(prompt, options)
            self._check_prefix(prompt, options)
            return Admission(number, id, prompt, options)
        except UsageError as error:
            return Admission(number, id, prompt, error=str(error), error_code=error.error_code)

    def _parsing(self, prompt: Prompt, options: Options, parses_chats: bool) -> Json:
        """The options that say how a request's outputs are read. They are stored, and its messages are not."""
        settled: Json = {}
        messages: Any = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if self.rules == FIRST_RULES:
            is_split = self.marks_responses and parses_chats and _is_chat(prompt)
        else:
            is_split = parses_chats and _is_chat(messages)
        if options.parse_response is None and (is_split or (options.constraint and options.may_call)):
            settled["parse_response"] = True
        if (is_split or options.parse_response is not None) and not options.constraint:
            settled["rules"] = self.rules
        if options.continue_final_message is True and self.reasoning and self.reasoning.is_open_in(messages[-1]):
            settled["continue_final_message"] = "reasoning_content"
        return settled

    def _eos_tokens(self, options: Options) -> tuple[int, ...]:
        """The model's, and the tokenizer's. A fine-tuned model often ends its turn with one that its config lacks."""
        token = self.tokenizer_eos
        if self.rules == FIRST_RULES or token is None or token in options.eos_token_id:
            return options.eos_token_id
        return (*options.eos_token_id, token)

    def check_grammar(self, options: Options, prompt: Sequence[int] = ()) -> None:
        """Compile the options' grammar, if they have one, or raise `FieldError`."""
        if (name := options.constraint) and self.grammar_problem:
            options = options.model_copy(update={"rules": self.rules})  # a call's shared options are not admitted
            grammar = grammar_of(options, self._reasoning(prompt, options), self.drops_space, self.call_opening)
            if problem := self.grammar_problem(grammar or "", name == "choice"):
                raise invalid_grammar(name, problem)

    def _labels(self, prompt: Sequence[int], options: Options) -> Labels | None:
        """None unless the request compares whole labels. Otherwise a grammar has it write one token by token."""
        if not options.choice or options.rules == FIRST_RULES or not options.max_new_tokens:
            return None
        if any(getattr(options, name) for name in STEERING):
            return None
        reasoning = self._reasoning(prompt, options)
        if reasoning and options.width > 1:
            return None
        is_first = self.shape.encoder_layers or len(prompt) == 1
        start = (options.forced_bos_token_id,) if is_first and options.forced_bos_token_id is not None else ()
        banned = (*options.bad_words_ids, *((token,) for token in options.suppress_tokens))
        trie = trie_of(options.choice, self.spell, " " if self.drops_space else "", start, banned)
        if trie is None:
            return None
        if reasoning is None:
            return Labels(trie)
        if reasoning.is_required:
            return Labels(trie, must_reason=True)
        marks = [token for mark, token in reasoning.tokens if reasoning.open.startswith(mark)]
        opening = marks or self.spell(reasoning.open)
        return Labels(trie, opener=opening[0]) if opening else None

    def _check_labels(self, prompt: Sequence[int], options: Options) -> None:
        labels = self._labels(prompt, options)
        if labels and labels.trie.longest > (options.max_new_tokens or 0):
            raise UsageError(
                f"The longest label has {labels.trie.longest} tokens, and there is room for {options.max_new_tokens}. "
                "Raise max_new_tokens, or leave it out. If the model's length is the limit, shorten the prompt."
            )

    def _reasoning(self, prompt: Sequence[int], options: Options) -> Reasoning | None:
        if not (self.reasoning and options.parse_response):
            return None
        if options.continue_final_message:
            return None if options.continue_final_message is True else self.reasoning.opened()
        end = (self.special_tokens.get(token) or self.decode([token]) for token in prompt[-PROMPT_END:])
        return self.reasoning.after("".join(end))

    def tokens(self, prompt: Prompt, now: datetime | None = None, options: Options | None = None) -> list[int]:
        """`now` is the time that a chat template sees."""
        if hasattr(prompt, "tolist"):
            prompt = prompt.tolist()
        if not isinstance(prompt, str | list | tuple):
            raise UsageError(f"A prompt is a string, chat messages or token ids, not {prompt!r:.40}.")
        for name in TEMPLATE_OPTIONS if options and not _is_chat(prompt) else ():
            if options and getattr(options, name) and name != options.constraint:
                raise UsageError(f"{name} goes to the chat template, so the prompt must be a list of messages.")
        if prompt and (isinstance(prompt, str) or _is_chat(prompt)):
            if self.encode is None:
                raise UsageError("This model has no tokenizer, so its prompts must be token ids.")
            prompt = self.encode(prompt, now, options, self.rules)
        if not prompt:
            raise UsageError("The prompt is empty.")
        try:
            tokens = list(map(operator.index, prompt))
        except TypeError:
            raise UsageError(f"Token ids must be integers: {prompt!r:.40}.") from None
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < self.shape.vocab_size:
                raise UsageError(f"The prompt has the token {token}, but the vocabulary has {self.shape.vocab_size}.")
        return tokens

    def _allowance(self, prompt: Sequence[int], options: Options) -> int:
        """How many tokens a request may generate: what it asks for, as far as the model's length goes."""
        taken = len(prompt) + self.adapters.get(options.adapter or "", 0)
        seq2seq = bool(self.shape.encoder_layers)
        if taken + (not seq2seq and options.max_new_tokens != 0) > self.max_model_len:
            raise PromptTooLongError(f"{TOO_LONG}: {taken} tokens leave no room within {self.max_model_len}.")
        text, room = (1, self.max_model_len - 1) if seq2seq else (len(prompt), self.max_model_len - taken)
        if options.max_new_tokens is not None:
            return min(room, options.max_new_tokens)
        if options.max_length is not None and options.max_length <= text:
            raise PromptTooLongError(f"{TOO_LONG}: {text} tokens, with max_length={options.max_length}.")
        return room if options.max_length is None else min(room, options.max_length - text)

    def _bidirectional(self, prompt: Sequence[int], options: Options) -> int:
        """How much of a prompt attends to itself both ways: for a prefix-LM all of it, unless the types say less.

        A prompt that is scored has no prefix by default, as each position would see the token that it predicts.
        """
        marked, types = self.shape.prefix_type, options.token_type_ids
        if types is not None and len(types) != len(prompt):
            raise UsageError(f"There are {len(types)} token_type_ids for a prompt of {len(prompt)} tokens.")
        if marked is None or types is None:
            return len(prompt) if marked is not None and options.prompt_logprobs is None else 0
        if marked in types[(count := types.count(marked)) :]:
            raise UsageError(f"In token_type_ids, every {marked} must come first, as they mark the prefix.")
        return count

    def _check_prefix(self, prompt: Sequence[int], options: Options) -> None:
        length = self._bidirectional(prompt, options)
        if length and options.window and length + self.adapters.get(options.adapter or "", 0) > options.window.size:
            raise UsageError(f"The prefix of {length} tokens must fit within max_attention_window_size.")

    def prompt_length(self, prompt: list[int], options: Options) -> int:
        """Its positions in the engine: with a decoder's start token, or an adapter's virtual tokens."""
        return len(prompt) + (1 if self.shape.encoder_layers else self.adapters.get(options.adapter or "", 0))

    def request(self, prompt: list[int], options: Options, checkpoint: Json | None = None) -> RequestState:
        atomic, prefix = self._bidirectional(prompt, options), 0
        context = () if self.shape.encoder_layers else prompt  # a decoder's text does not continue an encoder's
        text = Detokenizer(self.decode, options.stop, context, self.special_tokens)
        reasoning = self._reasoning(prompt, options)
        is_structured = options.constraint or options.parse_response is not None or options.tools
        labels = self._labels(prompt, options)
        if labels:
            layout: Json = {"grammar": reasoning and reasoning_grammar(reasoning)}
        else:
            layout = {"grammar": grammar_of(options, reasoning, self.drops_space, self.call_opening)}
        layout["parser"] = self.parser(prompt, options, reasoning) if self.parser and is_structured else None
        if self.shape.encoder_layers:
            atomic = prefix = len(prompt)
            prompt = [*prompt, options.decoder_start_token_id or 0]
        elif options.adapter:
            prefix = self.adapters[options.adapter]
            prompt, atomic = [0] * prefix + prompt, atomic and prefix + atomic
        layout |= {"prefix": prefix, "atomic": atomic, "rope_length": self.shape.rope_length(len(prompt))}
        layout["rope_switch"] = self.shape.rope_switch if options.rules > FIRST_RULES else None
        layout["token_types"] = (options.token_type_ids or ()) if self.shape.embedded_types else ()
        if labels:
            return LabelRequest(prompt, options, text, **layout).with_labels(labels).begin(checkpoint)
        if options.num_beams > 1 and options.max_new_tokens:
            return BeamRequest(prompt, options, text, **layout).begin(checkpoint)
        return RequestState(prompt, options, text, **layout)


def _is_chat(prompt: Prompt) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def _derive(seed: int, id: str | int) -> int:
    """A request's seed. Part of the stored format: a resumed run derives those of its later requests."""
    text = f"{seed}/{id}".encode(errors="backslashreplace")
    return int.from_bytes(hashlib.sha256(text).digest()[:8], "little") >> 1
