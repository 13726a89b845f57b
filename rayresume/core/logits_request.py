"""The request behind a plain forward pass, which wants logits and no tokens."""

import numpy as np
from numpy.typing import NDArray

from rayresume.core.options import Options
from rayresume.core.prompt import Prompt
from rayresume.core.recovery import common_prefix
from rayresume.core.request_state import Changes, ForkPoint, RequestState, SequenceState
from rayresume.core.runner import OutputKind, Sample


class LogitsRequest(RequestState):
    """One forward pass, for the logits of the last `keep` positions.

    Its caches stay after it has finished, so that a later pass can name it as its `parent` and start from them. A pass
    with a parent ignores `salt`, and takes its parent's.
    """

    output_kind = OutputKind.LOGITS
    keeps_cache = True

    def __init__(self, tokens: list[int], keep: int, parent: "LogitsRequest | None", salt: str | None) -> None:
        if parent is not None:
            salt = parent.options.cache_salt
        super().__init__(Prompt.of(tokens), Options(max_new_tokens=0, cache_salt=salt))
        self.first_unscored = len(tokens) - keep
        self._logits: list[NDArray[np.float32]] = []
        if parent is not None:
            length = min(common_prefix(tokens, parent.prompt.tokens), len(tokens) - keep)
            self.sequences[0].fork_from = ForkPoint(parent.sequences[0], length)

    def restart(self, share_prompt: bool) -> None:
        """There is nothing to forget: it has no samples, and it still forks from its parent."""

    def add_prompt_scores(self, first: int, sample: Sample) -> None:
        assert self.first_unscored is not None and sample.logits is not None
        new_logits = sample.logits[self.first_unscored - first :]
        self._logits.append(new_logits)
        self.first_unscored += len(new_logits)

    def add_sample(self, seq: SequenceState, sample: Sample) -> Changes | None:
        seq.finish_reason = "length"
        return Changes()  # the sequence is not listed as ended, so its caches are not freed

    def take_logits(self) -> NDArray[np.float32]:
        """Hand over the logits, with the shape `[keep, vocabulary]`. The request no longer holds them afterwards."""
        parts = self._logits
        self._logits = []
        return np.concatenate(parts) if parts else np.empty((0, 0), np.float32)
