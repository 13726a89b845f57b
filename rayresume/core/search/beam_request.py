"""A beam search inside the engine."""

from collections.abc import Sequence
from typing import Self

from rayresume.core.detokenizer import Detokenizer
from rayresume.core.request import Json, Output
from rayresume.core.request_state import Changes, ForkPoint, SequenceState
from rayresume.core.runner import Sample
from rayresume.core.search.beams import BeamSearch, Ending
from rayresume.core.search.search_request import SearchRequest


class BeamRequest(SearchRequest):
    """A beam search, with one sequence for each live beam.

    After each step, a beam's first child takes over its caches. Its other children fork from it.
    """

    def begin(self, checkpoint: Json | None = None) -> Self:
        self._search = BeamSearch(self.options, checkpoint)
        self.sequences = [self._new_sequence(index, beam) for index, beam in enumerate(self._search.beams)]
        self._answers = {}
        self._texts: dict[tuple[int, ...], Detokenizer] = {}  # by a beam's new tokens. Only stop strings need them.
        return self

    def checkpoint(self) -> Json:
        return self._search.to_json()

    @property
    def progress(self) -> int:
        """The number of new tokens that each live beam has."""
        if not self.sequences:
            return 0
        return len(self.sequences[0].tokens) - len(self.prompt)

    def _advance(self, answers: list[Sample]) -> Changes:
        parent_indices = self._search.advance([answer.candidates for answer in answers], self._ending)
        beams = self._search.beams
        if self.options.stop:
            self._texts = {tuple(beam): self._text_of(beam) for beam in beams}

        childless = dict.fromkeys(self.sequences)  # an ordered set
        children = []
        renumbered = []
        for index, parent_index in enumerate(parent_indices):
            parent = self.sequences[parent_index]
            if parent in childless:
                del childless[parent]
                child = parent
                if child.index != index:
                    renumbered.append(child)
                child.index = index
                child.tokens = self.prompt.tokens + beams[index]
            else:
                child = self._fork_of(parent, index, self.prompt.tokens + beams[index])
            children.append(child)
        self.sequences = children
        return Changes(ended=list(childless), reopened=renumbered)

    def _fork_of(self, parent: SequenceState, index: int, tokens: list[int]) -> SequenceState:
        """A new sequence that differs from `parent` only in its last token."""
        length = len(tokens) - 1
        return SequenceState(
            request=self,
            index=index,
            tokens=tokens,
            names=parent.names.copy(length),
            fork_from=ForkPoint(parent, length),
            num_computed=length,
        )

    def _text_of(self, new_tokens: Sequence[int]) -> Detokenizer:
        """A beam's text. Usually this decodes only one token, because the text of the beam's parent is known."""
        parent_text = self._texts.get(tuple(new_tokens[:-1]))
        if parent_text:
            return parent_text.after(new_tokens[-1:])
        return self._detokenizer.after(new_tokens)

    def _ending(self, new_tokens: list[int]) -> Ending | None:
        """Why a beam with these tokens ends, or None if it goes on."""
        tokens = self.prompt.tokens + new_tokens
        detokenizer = self._text_of(new_tokens) if self.options.stop else None
        if self._ends_in_a_stop(tokens, detokenizer):
            return "stop"
        if len(tokens) >= self.max_length:
            return "length"
        return None

    def _final_outputs(self) -> list[Output]:
        return [self._output(tokens, scores, ending) for tokens, scores, ending in self._search.best()]
