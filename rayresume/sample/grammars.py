"""Compiled grammars, and where each sequence is in its own. That place is a function of the output so far."""

import copy
import re
import threading
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import Self, TypeVar

import numpy as np
import xxhash
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from rayresume.core.runner import SequenceInfo
from rayresume.sample.trial import trials

T = TypeVar("T")

KEPT = 64  # compiled grammars
KEPT_VERDICTS = 1 << 16
SPECIAL = b"\xff"  # starts the bytes of a token that no text matches
LONGEST_PIECE = 32  # bytes, of a token that spells a text in place of the tokenizer's own
TRIAL_FROM = 1000  # characters, below which no grammar is deep or slow
LIMITS = LLParserLimits(verbose_errors=False)
# For one step of a lexer that has cached nothing. It takes about a second.
COLD_LIMITS = LLParserLimits(step_lexer_fuel=100 * LIMITS.step_lexer_fuel, verbose_errors=False)
NO_TEXT = "no text of this model's tokens matches it"
REWORDED = {
    r"Unimplemented keys: \[(.*)\]": r"these keywords can't be enforced: \1",
    r"oneOf constraints are not supported.*": "oneOf can't be enforced where its choices may overlap. Use anyOf",
    r"Resource ('.*') is not present in a registry.*": r"the $ref \1 is outside the schema, and nothing is fetched",
    r"Pointer ('.*') does not exist": r"the $ref \1 does not exist",
    r"regex parse error:.*error: ": "a pattern is not valid: ",
    r"lexer (precomputation failed|error: too many).*": "it has a pattern that is too complex",
    r"NoExtension.*": NO_TEXT,
    r"\s*<non-verbose/>": "",
}


class CompiledGrammar:
    """Copies of one of llguidance's matchers share a lexer: its cache of states, their limit, and any error.

    Sharing makes masks quick. But a sequence must not fail for what the others have used up, so its error counts only
    if a lexer that nothing else has used gives it too.
    """

    def __init__(self, tokenizer: LLTokenizer, grammar: str) -> None:
        self.tokenizer = tokenizer
        self._grammar = grammar
        self._shared = self._compile(LIMITS)

    def _compile(self, limits: LLParserLimits) -> LLMatcher:
        return LLMatcher(self.tokenizer, self._grammar, log_level=0, limits=limits)

    def start(self) -> LLMatcher:
        return self._shared.deep_copy()

    def restarts(self) -> Iterator[LLMatcher]:
        """What to try after an error, cheapest first."""
        yield self.start()  # another sequence may have replaced the shared lexer
        self._shared = self._compile(LIMITS)
        yield self.start()
        yield self._compile(COLD_LIMITS)


class Grammars:
    """`vocabulary` gives each token's bytes, or None for a special token. It is called with the first grammar.

    `spell` gives the tokenizer's own tokens for a text that a grammar fixes.
    """

    def __init__(self, vocabulary: Callable[[], list[bytes | None]], spell: Callable[[str], list[int] | None]) -> None:
        self._vocabulary = vocabulary
        self._spell = spell
        self._lock = threading.Lock()
        self._built: LLTokenizer | None = None
        self._compiler = ThreadPoolExecutor(1, "rayresume-grammars")
        self._compiled = lru_cache(KEPT)(self._compile)
        self._verdicts: dict[bytes, str | None] = {}  # by a digest of the grammar

    @property
    def _tokenizer(self) -> LLTokenizer:
        with self._lock:
            if self._built is None:
                self._built = LLTokenizer(TokenizerWrapper(_Tokens(self._vocabulary(), self._spell)))
            return self._built

    def _compile(self, grammar: str) -> CompiledGrammar:
        return CompiledGrammar(self._tokenizer, grammar)

    def problem(self, grammar: str, is_flat: bool = False) -> str | None:
        """Why a grammar can't be used. Only one that has passed here may reach the other methods.

        A large grammar is first tried in a process of its own, unless it `is_flat`.
        """
        key = xxhash.xxh3_128_digest(grammar.encode())
        verdicts = self._verdicts
        if key not in verdicts:
            needs_trial = len(grammar) >= TRIAL_FROM and not is_flat
            verdicts[key] = (trials.problem(grammar) if needs_trial else None) or self._first_error(grammar)
        if len(verdicts) > KEPT_VERDICTS:
            self._verdicts = {}
        return verdicts[key]

    def _first_error(self, grammar: str) -> str | None:
        matcher = self._compile(grammar).start()
        if self._tokenizer.eos_token in matcher.compute_ff_tokens():  # it stands for a byte that no token has
            return NO_TEXT
        matcher.compute_bitmask()
        return _error_of(matcher)

    def accepts(self, grammar: str, text: str) -> bool:
        matcher = Matcher(self._compiler.submit(self._compiled, grammar), eos=())
        return matcher.seek(self._tokenizer.greedy_tokenize(text)).is_accepting()

    def matcher(self, context: SequenceInfo) -> "Matcher":
        """Returns at once. The grammar is compiled while the sequence's prompt runs."""
        options = context.options
        eos = () if options.ignore_eos else options.eos_token_id
        return Matcher(self._compiler.submit(self._compiled, context.grammar), eos)


class _Tokens:
    """A tokenizer as llguidance takes it."""

    bos_token_id = None

    def __init__(self, vocabulary: list[bytes | None], spell: Callable[[str], list[int] | None]) -> None:
        # llguidance wants one EOS token, and each request has its own. So it gets one that no model has.
        self.eos_token_id = len(vocabulary)
        self.tokens = [piece or SPECIAL + b"<[%d]>" % id for id, piece in enumerate([*vocabulary, None])]
        self._spell = spell

    def __call__(self, text: bytes) -> list[int]:
        ids = self._spell(text.decode())
        if ids is not None and b"".join(self.tokens[id] for id in ids) == text:
            return ids
        return self._longest_first(text)

    def _longest_first(self, text: bytes) -> list[int]:
        """For a text that the tokenizer would change, such as one that begins inside a word of T5's."""
        ids: list[int] = []
        while text:
            heads = (text[:length] for length in range(min(len(text), LONGEST_PIECE), 0, -1))
            head = next((head for head in heads if head in self._ids), None)
            if head is None:  # no token has this byte. The special one is never valid, so the grammar fails here.
                return [*ids, self.eos_token_id]
            ids.append(self._ids[head])
            text = text[len(head) :]
        return ids

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        return {piece: id for id, piece in enumerate(self.tokens)}


class Matcher:
    """One sequence's place in its grammar."""

    def __init__(self, compiled: Future[CompiledGrammar], eos: Collection[int]) -> None:
        self._compiled = compiled
        self._eos = eos
        self._state: LLMatcher | None = None
        self._tokens: list[int] = []
        self._is_guess = False

    def copy(self, is_guess: bool = False) -> Self:
        """A copy that `is_guess` will be given drafts. An error then only rejects a draft, and is not worth a retry."""
        other = copy.copy(self)
        other._state = self._state and self._state.deep_copy()
        other._is_guess = is_guess
        return other

    def seek(self, tokens: list[int]) -> Self:
        """Go to the place after this output. Usually it is there already. After a fault it starts from nothing."""
        if self._state is None or tokens[: len(self._tokens)] != self._tokens:
            self._state = self._compiled.result().start()
            self._tokens = []
        if new := tokens[len(self._tokens) :]:
            self._state.consume_tokens(new)
        self._tokens = tokens
        return self

    def _ask(self, question: Callable[[LLMatcher], T]) -> T:
        """The answer at the present place, from a lexer that has not failed if there can be one."""
        assert self._state is not None
        answer = question(self._state)
        restarts = iter(()) if self._is_guess else self._compiled.result().restarts()
        while self._state.is_error() and (restart := next(restarts, None)):
            self._state = restart
            restart.consume_tokens(self._tokens)
            answer = question(restart)
        return answer

    def is_accepting(self) -> bool:
        return self._ask(LLMatcher.is_accepting)

    def allowed(self, size: int) -> NDArray[np.bool_]:
        """For each of the model's `size` tokens, whether it may come next."""
        bits = np.frombuffer(self._ask(LLMatcher.compute_bitmask), np.uint8)
        allowed = np.unpackbits(bits, count=size, bitorder="little").view(np.bool_)
        allowed[self._compiled.result().tokenizer.eos_token :] = False
        allowed[[token for token in self._eos if token < size]] = not self.error and self.is_accepting()
        return allowed

    def forced(self) -> list[int]:
        """The next tokens, as far as the grammar fixes them. Only the first is binding."""
        tokens = self._ask(LLMatcher.compute_ff_tokens)
        return list(takewhile(self._compiled.result().tokenizer.eos_token.__gt__, tokens))

    def likely(self) -> list[int]:
        """A guess at the next tokens, where the text is fixed but a longer token could take it in, as in ` "$`."""
        text = self._ask(LLMatcher.compute_ff_bytes)
        tokenizer = self._compiled.result().tokenizer
        tokens = tokenizer.tokenize_bytes(text) if text and SPECIAL not in text else []
        return list(takewhile(tokenizer.eos_token.__gt__, tokens))

    def ends_with(self, token: int) -> bool:
        """Take one more token, which the grammar allows, and say whether nothing can follow it."""
        assert self._state is not None
        self._is_guess = False
        if token not in self._eos:
            self._tokens = [*self._tokens, token]
            self._state.consume_token(token)
        return self._ask(LLMatcher.is_stopped) and not self.error

    @property
    def error(self) -> str | None:
        return _error_of(self._state) if self._state and self._state.is_error() else None


def _error_of(matcher: LLMatcher) -> str | None:
    error = matcher.get_error()
    for pattern, ours in REWORDED.items():
        error = re.sub(pattern, ours, error, flags=re.DOTALL)
    return error.partition("\n")[0][:300] or None
