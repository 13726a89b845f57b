"""Requests whose sequences compete, such as a beam search."""

from collections.abc import Sequence
from typing import Literal, Self

from rayresume.core.detokenizer import Detokenizer
from rayresume.core.request import Json, Output
from rayresume.core.request_state import Changes, ForkPoint, RequestState, SequenceState
from rayresume.core.runner import Sample
from rayresume.core.search.beams import BeamSearch

CHECKPOINT_GROWTH = 1.25


class SearchRequest(RequestState):
    """Sequences that compete. When each has its answer, some end and others fork.

    No sequence's tokens are the answer until the search ends, so what is stored and sent is a checkpoint of it all.
    """

    _answers: dict[int, Sample]  # of the present step, by the sequence's index

    def begin(self, checkpoint: Json | None = None) -> Self:
        """Start from the beginning, or from a checkpoint."""
        raise NotImplementedError

    def checkpoint(self) -> Json:
        raise NotImplementedError

    @property
    def progress(self) -> int:
        """A count that grows as the search does."""
        raise NotImplementedError

    def runs_ahead(self, seq: SequenceState) -> bool:
        return False

    def checkpoint_is_due(self, last_progress: int) -> bool:
        """Spacing checkpoints out keeps their total size in proportion to the search."""
        return self.progress > last_progress * CHECKPOINT_GROWTH

    def restart(self, share_prompt: bool) -> None:
        super().restart(share_prompt)
        self._answers = {}


class BeamRequest(SearchRequest):
    def begin(self, checkpoint: Json | None = None) -> Self:
        self.search = BeamSearch(self.options, checkpoint)
        self.sequences = [self._new_sequence(index, beam) for index, beam in enumerate(self.search.beams)]
        self._answers = {}
        self._texts: dict[tuple[int, ...], Detokenizer] = {}  # for stop strings, by a beam's new tokens
        return self

    def checkpoint(self) -> Json:
        return self.search.to_json()

    @property
    def progress(self) -> int:
        """The new tokens of each live beam."""
        return len(self.sequences[0].tokens) - len(self.prompt) if self.sequences else 0

    def add_sample(self, seq: SequenceState, sample: Sample) -> Changes | None:
        self._answers[seq.index] = sample
        if len(self._answers) < len(self.sequences):
            return None
        old = self.sequences
        parents = self.search.advance([self._answers[seq.index].candidates for seq in old], self._ends)
        self._answers = {}
        if self.options.stop:
            self._texts = {beam: self._text_of(beam) for beam in map(tuple, self.search.beams)}
        self.sequences = []
        reopened = []
        childless = dict.fromkeys(old)
        for index, (at, beam) in enumerate(zip(parents, self.search.beams, strict=False)):
            child = parent = old[at]
            if parent in childless:  # a beam's first child takes over its caches
                del childless[parent]
                if child.index != index:
                    reopened.append(child)
            else:
                length = len(parent.tokens) - 1
                child = SequenceState(
                    self, index, [], parent.names.copy(length), fork_from=ForkPoint(parent, length), num_computed=length
                )
            child.index = index
            child.tokens = self.prompt + beam
            self.sequences.append(child)
        return Changes(list(childless), reopened)

    def _text_of(self, new_tokens: Sequence[int]) -> Detokenizer:
        """Usually one token more than that of a beam of the step before."""
        parent = self._texts.get(tuple(new_tokens[:-1]))
        return parent.after(new_tokens[-1:]) if parent else self._detokenizer.after(new_tokens)

    def _ends(self, new_tokens: list[int]) -> Literal["stop", "length"] | None:
        detokenizer = self._text_of(new_tokens) if self.options.stop else None
        if self._ends_in_a_stop(self.prompt + new_tokens, detokenizer):
            return "stop"
        return "length" if len(self.prompt) + len(new_tokens) >= self.max_length else None

    def outputs(self) -> list[Output]:
        if self.sequences:
            return [self._output([], [], "cancelled")]
        return [self._output(*hypothesis) for hypothesis in self.search.best()]
