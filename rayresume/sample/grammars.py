"""Compiled grammars, and each sequence's place in its grammar.

That place depends only on the sequence's output so far, so it can be found again after a fault.
"""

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

KEPT = 64  # compiled grammars that are cached
KEPT_VERDICTS = 1 << 16  # answers of `Grammars.problem` that are cached
SPECIAL = b"\xff"  # in llguidance, this starts the bytes of a token that no text matches
LONGEST_PIECE = 32  # bytes of the longest token that `_Tokens._longest_first` looks for
TRIAL_FROM = 1000  # a grammar with fewer characters is never too deep or too slow to compile
LIMITS = LLParserLimits(verbose_errors=False)
# These limits allow one step of a lexer that has cached nothing. Such a step may take about a second.
COLD_LIMITS = LLParserLimits(step_lexer_fuel=100 * LIMITS.step_lexer_fuel, verbose_errors=False)
NO_TEXT = "no text of this model's tokens matches it"
# Patterns in llguidance's errors, and what users are told instead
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
    """One grammar, from which each sequence gets a copy of llguidance's matcher.

    The copies share a lexer: its cache of states, the limit on those, and any error. Sharing makes masks quick. But a
    sequence must not fail because others have used up the limit. So its error counts only if a lexer that nothing
    else has used gives that error too.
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
        """New matchers to try after an error, cheapest first."""
        yield self.start()  # another sequence may have replaced the shared lexer
        self._shared = self._compile(LIMITS)
        yield self.start()
        yield self._compile(COLD_LIMITS)


class Grammars:
    """Checks, compiles and caches the grammars for one tokenizer.

    `vocabulary` gives each token's bytes, or None for a special token. It is not called until a grammar needs it.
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
        """Why a grammar can't be used, or None. Only a grammar that has passed here may reach the other methods.

        A large grammar is first tried in a separate process, unless it `is_flat`, as a list of labels is.
        """
        key = xxhash.xxh3_128_digest(grammar.encode())
        verdicts = self._verdicts  # another thread may replace the attribute
        if key not in verdicts:
            needs_trial = len(grammar) >= TRIAL_FROM and not is_flat
            trial_problem = trials.problem(grammar) if needs_trial else None
            verdicts[key] = trial_problem or self._first_error(grammar)
        if len(verdicts) > KEPT_VERDICTS:
            self._verdicts = {}
        return verdicts[key]

    def _first_error(self, grammar: str) -> str | None:
        """The error of compiling the grammar, or of finding the tokens that it may begin with."""
        matcher = self._compile(grammar).start()
        if self._tokenizer.eos_token in matcher.compute_ff_tokens():  # here EOS stands for a byte that no token has
            return NO_TEXT
        matcher.compute_bitmask()
        return _error_of(matcher)

    def accepts(self, grammar: str, text: str) -> bool:
        matcher = Matcher(self._compiler.submit(self._compiled, grammar), eos=())
        return matcher.seek(self._tokenizer.greedy_tokenize(text)).is_accepting()

    def matcher(self, context: SequenceInfo) -> "Matcher":
        """This returns at once. The grammar is compiled while the sequence's prompt runs."""
        options = context.options
        eos = () if options.ignore_eos else options.eos_token_id
        return Matcher(self._compiler.submit(self._compiled, context.grammar), eos)


class _Tokens:
    """A tokenizer as llguidance takes it."""

    bos_token_id = None

    def __init__(self, vocabulary: list[bytes | None], spell: Callable[[str], list[int] | None]) -> None:
        # llguidance wants one EOS token, and each request has its own. So it gets one that no model has.
        self.eos_token_id = len(vocabulary)
        self.tokens = [piece or _special_bytes(id) for id, piece in enumerate(vocabulary)]
        self.tokens.append(_special_bytes(self.eos_token_id))
        self._spell = spell

    def __call__(self, text: bytes) -> list[int]:
        ids = self._spell(text.decode())
        if ids is not None and b"".join(self.tokens[id] for id in ids) == text:
            return ids
        return self._longest_first(text)

    def _longest_first(self, text: bytes) -> list[int]:
        """Spell a text by always taking the longest token that fits.

        This is for a text that the tokenizer would change, such as one that begins inside a word of T5's.
        """
        ids: list[int] = []
        while text:
            piece = self._longest_piece(text)
            if piece is None:  # no token has this byte. Our EOS token is never valid, so the grammar fails here.
                return [*ids, self.eos_token_id]
            ids.append(self._ids[piece])
            text = text[len(piece) :]
        return ids

    def _longest_piece(self, text: bytes) -> bytes | None:
        for length in range(min(len(text), LONGEST_PIECE), 0, -1):
            if text[:length] in self._ids:
                return text[:length]
        return None

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        return {piece: id for id, piece in enumerate(self.tokens)}


def _special_bytes(id: int) -> bytes:
    return SPECIAL + b"<[%d]>" % id


class Matcher:
    """One sequence's place in its grammar."""

    def __init__(self, compiled: Future[CompiledGrammar], eos: Collection[int]) -> None:
        self._compiled = compiled
        self._eos = eos
        self._state: LLMatcher | None = None
        self._tokens: list[int] = []  # the output that `_state` has consumed
        self._is_guess = False

    def copy(self, is_guess: bool = False) -> Self:
        """A copy that `is_guess` will be given drafts. An error there only rejects a draft, so it is not retried."""
        other = copy.copy(self)
        if self._state is not None:
            other._state = self._state.deep_copy()
        other._is_guess = is_guess
        return other

    def seek(self, tokens: list[int]) -> Self:
        """Move to the place after this output. Usually the matcher is there already, but not after a fault."""
        if self._state is None or tokens[: len(self._tokens)] != self._tokens:
            self._state = self._compiled.result().start()
            self._tokens = []
        new_tokens = tokens[len(self._tokens) :]
        if new_tokens:
            self._state.consume_tokens(new_tokens)
        self._tokens = tokens
        return self

    def _ask(self, question: Callable[[LLMatcher], T]) -> T:
        """Ask llguidance's matcher at the present place. If that fails, ask again with a fresher lexer."""
        assert self._state is not None
        answer = question(self._state)
        if self._is_guess or not self._state.is_error():
            return answer
        for restart in self._compiled.result().restarts():
            self._state = restart
            restart.consume_tokens(self._tokens)
            answer = question(restart)
            if not restart.is_error():
                break
        return answer

    def is_accepting(self) -> bool:
        return self._ask(LLMatcher.is_accepting)

    def allowed(self, size: int) -> NDArray[np.bool_]:
        """For each of the model's `size` tokens, whether it may come next."""
        bits = np.frombuffer(self._ask(LLMatcher.compute_bitmask), np.uint8)
        allowed = np.unpackbits(bits, count=size, bitorder="little").view(np.bool_)
        # Rule out llguidance's EOS token, and the logits beyond the vocabulary. The request has EOS tokens of its own.
        allowed[self._tokenizer.eos_token :] = False
        eos_tokens = [token for token in self._eos if token < size]
        may_end = not self.error and self.is_accepting()
        allowed[eos_tokens] = may_end
        return allowed

    def forced(self) -> list[int]:
        """The next tokens, as far as the grammar fixes them. Only the first is binding."""
        return self._real_tokens(self._ask(LLMatcher.compute_ff_tokens))

    def likely(self) -> list[int]:
        """A guess at the next tokens, where the grammar fixes the text but not the tokens.

        That is so where one longer token could hold both the fixed text and what follows it, as ` "$` does.
        """
        text = self._ask(LLMatcher.compute_ff_bytes)
        if not text or SPECIAL in text:
            return []
        return self._real_tokens(self._tokenizer.tokenize_bytes(text))

    def _real_tokens(self, tokens: list[int]) -> list[int]:
        """The tokens before the first that the model lacks, which is llguidance's EOS token."""
        if not tokens:
            return tokens
        vocab_size = self._tokenizer.eos_token
        return list(takewhile(lambda token: token < vocab_size, tokens))

    @property
    def _tokenizer(self) -> LLTokenizer:
        return self._compiled.result().tokenizer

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
        if self._state is None or not self._state.is_error():
            return None
        return _error_of(self._state)


def _error_of(matcher: LLMatcher) -> str | None:
    error = matcher.get_error()
    for pattern, ours in REWORDED.items():
        error = re.sub(pattern, ours, error, flags=re.DOTALL)
    first_line, _, _ = error.partition("\n")
    return first_line[:300] or None
