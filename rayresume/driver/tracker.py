"""A run's requests between admission and commit: the engine's state on one side, log records on the other."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from rayresume.core.options import Options
from rayresume.core.request import Json, Result, Score, failure
from rayresume.core.request_state import RequestState
from rayresume.core.runner import OutputKind
from rayresume.errors import JournalError
from rayresume.inputs.admission import Admission, InputProcessor
from rayresume.journal.format import finish_record, scores_to_json
from rayresume.journal.state import Live, State
from rayresume.outputs.chunks import StreamChunker
from rayresume.outputs.schema_check import checked

# A caller's own check of a result. If it returns an error, the result gets that error and keeps its outputs.
ResultCheck = Callable[[Options, Result], str | None]


@dataclass(slots=True)
class TrackedRequest:
    admission: Admission
    state: RequestState | None  # None if it failed at admission
    chunker: StreamChunker | None = None

    def result(self, check: ResultCheck | None) -> Result:
        admission = self.admission
        state = self.state
        if state is None:
            return failure(admission.id, admission.error or "", admission.prompt, admission.error_code)
        if state.error:
            return failure(admission.id, state.error, admission.prompt, state.error_code)
        result = Result(
            id=admission.id,
            prompt_token_ids=admission.prompt,
            outputs=state.outputs(),
            _prompt_scores=None if state.options.prompt_logprobs is None else state.prompt_scores,
            cached_tokens=state.cached_tokens,
        )
        result = checked(result, state.options)
        if check and not result.error:
            error = check(state.options, result)
            if error:
                return replace(result, error=error)
        return result


class RequestTracker:
    def __init__(self, processor: InputProcessor, check: ResultCheck | None = None) -> None:
        self._processor = processor
        self._check = check
        self.live: dict[int, TrackedRequest] = {}  # the unfinished requests, by number
        self.by_state: dict[RequestState, TrackedRequest] = {}  # the same, for the engine's callbacks
        self.finished: list[TrackedRequest] = []  # whose results are not yet committed
        self._admitted: list[Admission] = []  # whose admissions are not yet committed

    def admit(self, admission: Admission) -> TrackedRequest:
        self._admitted.append(admission)
        return self._track(admission)

    def restore(self, live: Live, code: Json) -> TrackedRequest:
        """Take up a request where the log has it. `code` has those of its options that are never stored."""
        checkpoint = live.beams["state"] if live.beams else None
        tracked = self._track(_admission_of(live.admit, code), checkpoint)
        if tracked.state is not None:
            tracked.state.has_run = True
        for index, sequence in live.sequences.items():
            assert tracked.state is not None
            scores = [Score.from_json(score) for score in sequence["scores"]]
            tracked.state.restore(index, sequence["ids"], scores, sequence["finish"])
        return tracked

    def _track(self, admission: Admission, beams: Json | None = None) -> TrackedRequest:
        state = None
        if admission.options:
            state = self._processor.request(admission.prompt, admission.options, beams)
        tracked = TrackedRequest(admission, state)
        self.live[admission.number] = tracked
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
                logged = committed.live.get(number) or Live({})
                records += _progress_records(number, tracked.state, logged, final)
        results = []
        for tracked in self.finished:
            result = tracked.result(self._check)
            results.append((tracked, result))
            records.append(finish_record(tracked.admission.number, result) | _source(tracked.admission))
        self._admitted = []
        self.finished = []
        return records, results


def _admit_record(admission: Admission) -> Json:
    record = {
        "type": "admit",
        "request": admission.number,
        "id": admission.id,
        "prompt": admission.prompt,
        "options": admission.options.to_json() if admission.options else None,
        "error": admission.error,
    }
    return record | _source(admission)


def _admission_of(record: Json, code: Json) -> Admission:
    options = None
    if record["options"] is not None:
        unknown = record["options"].keys() - Options.model_fields.keys()
        if unknown:
            raise JournalError(f"The run uses the option {min(unknown)!r}, from a later release. Please upgrade.")
        options = Options(**record["options"], **code)
    return Admission(
        number=record["request"],
        id=record["id"],
        prompt=record["prompt"],
        options=options,
        error=record["error"],
        source=record.get("source"),
    )


def _source(admission: Admission) -> Json:
    return {"source": admission.source} if admission.source else {}


def _progress_records(number: int, state: RequestState, committed: Live, final: bool) -> list[Json]:
    """The records of an unfinished request's new tokens. `final` says that this driver will commit no more."""
    if state.output_kind is OutputKind.CANDIDATES:
        return _checkpoint_records(number, state, committed, final)
    records = []
    for seq in state.sequences:
        offset = len(committed.sequences[seq.index]["ids"]) if seq.index in committed.sequences else 0
        ids = seq.tokens[len(state.prompt) + offset :]
        if not ids:
            continue
        record = {
            "type": "tokens",
            "request": number,
            "sequence": seq.index,
            "offset": offset,
            "ids": ids,
            "scores": scores_to_json(seq.scores[offset:]),
            "finish": seq.finish_reason,
        }
        records.append(record)
    return records


def _checkpoint_records(number: int, search: RequestState, committed: Live, final: bool) -> list[Json]:
    """No beam's tokens are the answer until the search ends, so the log gets only a checkpoint now and then."""
    length = search.progress
    last_length = committed.beams.get("length", 0) if committed.beams else 0
    is_due = length > last_length if final else search.checkpoint_is_due(last_length)
    if not is_due:
        return []
    return [{"type": "beams", "request": number, "length": length, "state": search.checkpoint()}]
