"""Requests whose sequences compete: what they all have in common inside the engine, and the one for beam search."""

from collections.abc import Sequence
from typing import Self

from rayresume.core.detokenizer import Detokenizer
from rayresume.core.request import Json, Output
from rayresume.core.request_state import Changes, ForkPoint, RequestState, SequenceState
from rayresume.core.runner import OutputKind, Sample
from rayresume.core.search.beams import BeamSearch, Ending


class SearchRequest(RequestState):
    """A request whose sequences compete. In each step, once all of them have an answer, some end and others fork.

    No sequence's tokens are the output until the search ends. So what is stored, and sent to other processes, is a
    checkpoint of the whole search.
    """

    output_kind = OutputKind.CANDIDATES
    _answers: dict[int, Sample]  # those that have come in the present step, by the sequence's index

    # What a subclass supplies, beside `begin`, `checkpoint` and `progress`

    def _advance(self, answers: list[Sample]) -> Changes:
        """Take a step, given each sequence's answer. This replaces `sequences`, with none if the search is over."""
        raise NotImplementedError

    def _final_outputs(self) -> list[Output]:
        """The outputs of a search that is over."""
        raise NotImplementedError

    # What they share

    def runs_ahead(self, seq: SequenceState) -> bool:
        """A sequence's next token depends on the answers to the other sequences, so it always waits."""
        return False

    def restart(self, share_prompt: bool) -> None:
        super().restart(share_prompt)
        self._answers = {}

    def add_sample(self, seq: SequenceState, sample: Sample) -> Changes | None:
        self._answers[seq.index] = sample
        if len(self._answers) < len(self.sequences):
            return None
        answers = [self._answers[answered.index] for answered in self.sequences]
        self._answers = {}
        return self._advance(answers)

    def outputs(self) -> list[Output]:
        if self.sequences:  # the search has not ended, so it has nothing to show
            return [self._output([], [], "cancelled")]
        return self._final_outputs()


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
