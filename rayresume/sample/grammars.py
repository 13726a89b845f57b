"""Compiled grammars, and where each sequence is in its own. That place is a function of the output so far."""

import copy
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from rayresume.core.runner import SequenceInfo

KEPT = 64  # compiled grammars
SPECIAL = b"\xff"  # starts the bytes of a token that no text matches
TRIAL_FROM, TRIAL_SECONDS = 1000, 2  # characters, below which no grammar is deep or slow; and CPU time
# With a quarter of a thread's stack, so that what passes here is safe anywhere.
TRIAL = """
import resource, signal, sys, threading
from llguidance import LLMatcher
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
threading.stack_size(2 << 20)
grammar = sys.stdin.read()
signal.setitimer(signal.ITIMER_PROF, float(sys.argv[1]))
threading.Thread(target=LLMatcher.validate_grammar, args=[grammar]).start()
"""
REWORDED = {
    r"Unimplemented keys: \[(.*)\]": r"these keywords can't be enforced: \1",
    r"oneOf constraints are not supported.*": "oneOf can't be enforced where its choices may overlap. Use anyOf",
    r"Resource ('.*') is not present in a registry.*": r"the $ref \1 is outside the schema, and nothing is fetched",
    r"Pointer ('.*') does not exist": r"the $ref \1 does not exist",
    r"regex parse error:.*error: ": "a pattern is not valid: ",
    r"lexer (precomputation failed|error: too many).*": "it has a pattern that is too complex",
    r"NoExtension.*": "no text of this model's tokens matches it",
    r"\s*<non-verbose/>": "",
}


class Grammars:
    """`vocabulary` gives each token's bytes, or None for a special token. It is called with the first grammar."""

    def __init__(self, vocabulary: Callable[[], list[bytes | None]]) -> None:
        self._vocabulary, self._lock = vocabulary, threading.Lock()
        self._built: LLTokenizer | None = None
        self._compiler = ThreadPoolExecutor(1, "rayresume-grammars")
        self._compiled, self.problem = lru_cache(KEPT)(self._compile), lru_cache(KEPT)(self._problem)

    @property
    def _tokenizer(self) -> LLTokenizer:
        with self._lock:
            if self._built is None:
                # llguidance wants one EOS token, and each request has its own. So it gets one that no model has.
                tokens = [piece or SPECIAL + b"<[%d]>" % id for id, piece in enumerate([*self._vocabulary(), None])]
                self._built = LLTokenizer(TokenizerWrapper(_Tokens(tokens=tokens, eos_token_id=len(tokens) - 1)))
            return self._built

    def _compile(self, grammar: str) -> LLMatcher:
        return LLMatcher(self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))

    def _problem(self, grammar: str, is_flat: bool = False) -> str | None:
        """Why a grammar can't be used. Only one that has passed here may reach the other methods.

        llguidance overflows its stack on a long chain of references, and takes minutes over some patterns. So a large
        grammar is first tried in a process of its own, unless it `is_flat`.
        """
        if len(grammar) >= TRIAL_FROM and not is_flat:
            command = [sys.executable, "-c", TRIAL, str(TRIAL_SECONDS)]
            trial = subprocess.run(command, input=grammar.encode(), capture_output=True)
            if trial.returncode == -signal.SIGPROF:
                return f"compiling it takes more than the limit of {TRIAL_SECONDS} s of CPU time"
            if trial.returncode in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT):
                return "its references are nested too deeply to compile"
            trial.check_returncode()  # that is this machine's fault, and must not become the request's answer
        (matcher := self._compiled(grammar).deep_copy()).compute_bitmask()
        return _error_of(matcher)

    def accepts(self, grammar: str, text: str) -> bool:
        matcher = self._compiled(grammar).deep_copy()
        return matcher.consume_tokens(self._tokenizer.greedy_tokenize(text)) and matcher.is_accepting()

    def matcher(self, context: SequenceInfo) -> "Matcher":
        """Returns at once. The grammar is compiled while the sequence's prompt runs."""
        options = context.options
        eos = () if options.ignore_eos else options.eos_token_id
        return Matcher(self._compiler.submit(lambda: (self._compiled(context.grammar), self._tokenizer.eos_token)), eos)


class _Tokens(SimpleNamespace):
    bos_token_id = None

    def __call__(self, text: Any) -> list[int]:
        return []  # only a grammar that forces tokens would ask


class Matcher:
    """One sequence's place in its grammar."""

    def __init__(self, compiled: Future[tuple[LLMatcher, int]], eos: Collection[int]) -> None:
        self._compiled, self._eos = compiled, eos
        self._state: LLMatcher | None = None
        self._tokens: list[int] = []

    def copy(self) -> Self:
        other = copy.copy(self)
        other._state = self._state and self._state.deep_copy()
        return other

    def seek(self, tokens: list[int]) -> Self:
        """Go to the place after this output. Usually it is there already. After a fault it starts from nothing."""
        if self._state is None or tokens[: len(self._tokens)] != self._tokens:
            self._state, self._tokens = self._compiled.result()[0].deep_copy(), []
        if new := tokens[len(self._tokens) :]:
            self._state.consume_tokens(new)
        self._tokens = tokens
        return self

    def allowed(self, size: int) -> NDArray[np.bool_]:
        """For each of the model's `size` tokens, whether it may come next."""
        assert self._state is not None
        bits = np.frombuffer(self._state.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, count=size, bitorder="little").view(np.bool_)
        allowed[self._compiled.result()[1] :] = False
        allowed[[token for token in self._eos if token < size]] = self._state.is_accepting()
        return allowed

    def ends_with(self, token: int) -> bool:
        """Take one more token, and say whether nothing can follow it."""
        assert self._state is not None
        if token not in self._eos:
            self._tokens = [*self._tokens, token]
            self._state.consume_token(token)
        return self._state.is_stopped() and not self._state.is_error()

    @property
    def error(self) -> str | None:
        return self._state and _error_of(self._state)  # type: ignore[return-value]


def _error_of(matcher: LLMatcher) -> str | None:
    error = matcher.get_error()
    for pattern, ours in REWORDED.items():
        error = re.sub(pattern, ours, error, flags=re.DOTALL)
    return error.partition("\n")[0][:300] or None
