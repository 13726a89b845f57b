"""A run's requests between admission and commit: the engine's state on one side, log records on the other."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from rayresume.core.options import Options
from rayresume.core.request import Json, Result, Score, failure
from rayresume.core.request_state import RequestState
from rayresume.core.search.search_request import SearchRequest
from rayresume.errors import JournalError
from rayresume.inputs.admission import Admission, InputProcessor
from rayresume.journal.format import finish_record, scores_to_json
from rayresume.journal.state import Live, State
from rayresume.outputs.chunks import StreamChunker
from rayresume.outputs.schema_check import checked

# Gives the error of a result that its caller counts as failed. The result keeps its outputs.
ResultCheck = Callable[[Options, Result], str | None]


@dataclass(slots=True)
class TrackedRequest:
    admission: Admission
    state: RequestState | None  # None if it failed at admission
    chunker: StreamChunker | None = None

    def result(self, check: ResultCheck | None) -> Result:
        admission, state = self.admission, self.state
        if state is None:
            return failure(admission.id, admission.error or "", admission.prompt, admission.error_code)
        if state.error:
            return failure(admission.id, state.error, admission.prompt, state.error_code)
        scores = state.prompt_scores if state.options.prompt_logprobs is not None else None
        result = Result(admission.id, admission.prompt, state.outputs(), None, scores, state.cached_tokens)
        result = checked(result, state.options)
        error = check(state.options, result) if check and not result.error else None
        return replace(result, error=error) if error else result


class RequestTracker:
    def __init__(self, processor: InputProcessor, check: ResultCheck | None = None) -> None:
        self._processor = processor
        self._check = check
        self.live: dict[int, TrackedRequest] = {}
        self.by_state: dict[RequestState, TrackedRequest] = {}  # the same, for the engine's callbacks
        self.finished: list[TrackedRequest] = []  # and not yet committed
        self._admitted: list[Admission] = []  # likewise

    def admit(self, admission: Admission) -> TrackedRequest:
        self._admitted.append(admission)
        return self._track(admission)

    def restore(self, live: Live, code: Json) -> TrackedRequest:
        """Take up a request where the log has it. `code` is those of its options that are never stored."""
        record = live.admit
        options = None
        if record["options"] is not None:
            if unknown := sorted(record["options"].keys() - Options.model_fields.keys()):
                raise JournalError(f"The run uses the option {unknown[0]!r}, from a later release. Please upgrade.")
            options = Options(**record["options"], **code)
        admission = Admission(
            record["request"], record["id"], record["prompt"], options, record["error"], record.get("source")
        )
        tracked = self._track(admission, live.beams and live.beams["state"])
        if tracked.state is not None:
            tracked.state.has_run = True
        for index, tokens in live.sequences.items():
            assert tracked.state is not None
            tracked.state.restore(index, tokens["ids"], list(map(Score.from_json, tokens["scores"])), tokens["finish"])
        return tracked

    def _track(self, admission: Admission, beams: Json | None = None) -> TrackedRequest:
        state = self._processor.request(admission.prompt, admission.options, beams) if admission.options else None
        self.live[admission.number] = tracked = TrackedRequest(admission, state)
        if state is not None:
            self.by_state[state] = tracked
        return tracked

    def finish(self, tracked: TrackedRequest) -> None:
        self.finished.append(self.live.pop(tracked.admission.number))
        if tracked.state is not None:
            del self.by_state[tracked.state]

    def collect(self, committed: State, final: bool) -> tuple[list[Json], list[tuple[TrackedRequest, Result]]]:
        """The records of all that has happened since `committed`, and the results that they finish."""
        records = [_admit_record(admission) for admission in self._admitted]
        for number, tracked in self.live.items():
            if tracked.state is not None:
                records += _progress_records(number, tracked.state, committed.live.get(number) or Live({}), final)
        results = [(tracked, tracked.result(self._check)) for tracked in self.finished]
        records += [finish_record(each.admission.number, result) | _source(each.admission) for each, result in results]
        self._admitted, self.finished = [], []
        return records, results


def _admit_record(admission: Admission) -> Json:
    number, id, prompt, options, error, *_ = admission
    stored = options.to_json() if options else None
    record = {"type": "admit", "request": number, "id": id, "prompt": prompt, "options": stored, "error": error}
    return record | _source(admission)


def _source(admission: Admission) -> Json:
    return {"source": admission.source} if admission.source else {}


def _progress_records(number: int, state: RequestState, committed: Live, final: bool) -> list[Json]:
    if isinstance(state, SearchRequest):
        # No beam's tokens are the answer until the search ends, so this is only a checkpoint.
        length, last = state.progress, (committed.beams or {}).get("length", 0)
        if not (length > last if final else state.checkpoint_is_due(last)):
            return []
        return [{"type": "beams", "request": number, "length": length, "state": state.checkpoint()}]
    records = []
    for seq in state.sequences:
        offset = len(committed.sequences[seq.index]["ids"]) if seq.index in committed.sequences else 0
        if ids := seq.tokens[len(state.prompt) + offset :]:
            where = {"type": "tokens", "request": number, "sequence": seq.index, "offset": offset}
            scores = scores_to_json(seq.scores[offset:])
            records.append(where | {"ids": ids, "scores": scores, "finish": seq.finish_reason})
    return records
