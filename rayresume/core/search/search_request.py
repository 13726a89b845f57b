"""Requests whose sequences compete: what they all have in common inside the engine, and the one for beam search."""

from rayresume.core.request import Output
from rayresume.core.request_state import Changes, RequestState, SequenceState
from rayresume.core.runner import OutputKind, Sample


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
