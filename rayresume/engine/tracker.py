"""A run's requests between admission and commit: jobs on one side, log records on the other."""

from dataclasses import dataclass

from rayresume.core.admission import Admission, InputProcessor
from rayresume.core.chunks import StreamChunker
from rayresume.core.options import Options
from rayresume.core.request import Json, Result, Score, failure
from rayresume.core.request_state import BeamJob, Job
from rayresume.journal.format import finish_record, scores_to_json
from rayresume.journal.state import Live, State


@dataclass(slots=True)
class TrackedRequest:
    admission: Admission
    job: Job | None  # None if it failed at admission
    chunker: StreamChunker | None = None

    def result(self) -> Result:
        admission, job = self.admission, self.job
        if job is None or job.error:
            return failure(admission.id, (job.error if job else admission.error) or "", admission.prompt)
        scores = job.prompt_scores if job.options.prompt_logprobs is not None else None
        return Result(admission.id, admission.prompt, job.outputs(), None, scores)


class RequestTracker:
    def __init__(self, processor: InputProcessor) -> None:
        self._processor = processor
        self.live: dict[int, TrackedRequest] = {}
        self.finished: list[TrackedRequest] = []  # and not yet committed
        self._admitted: list[Admission] = []  # likewise

    def admit(self, admission: Admission) -> TrackedRequest:
        self._admitted.append(admission)
        job = self._processor.job(admission.prompt, admission.options) if admission.options else None
        self.live[admission.number] = entry = TrackedRequest(admission, job)
        return entry

    def restore(self, live: Live, code: Json) -> TrackedRequest:
        """Take up a request where the log has it. `code` is those of its options that are never stored."""
        record = live.admit
        options = None
        if record["options"] is not None:
            known = {name: value for name, value in record["options"].items() if name in Options.model_fields}
            options = Options(**known, **code)
        admission = Admission(record["request"], record["id"], record["prompt"], options, record["error"])
        job = self._processor.job(admission.prompt, options, live.beams and live.beams["state"]) if options else None
        if job is not None:
            for index, tokens in live.sequences.items():
                seq = job.sequences[index]
                seq.tokens += tokens["ids"]
                seq.scores, seq.finish = list(map(Score.from_json, tokens["scores"])), tokens["finish"]
            if job.options.stop:
                job.follow_text()
        self.live[admission.number] = entry = TrackedRequest(admission, job)
        return entry

    def finish(self, entry: TrackedRequest) -> None:
        self.finished.append(self.live.pop(entry.admission.number))

    def collect(self, committed: State) -> tuple[list[Json], list[tuple[TrackedRequest, Result]]]:
        """The records of all that has happened since `committed`, and the results that they finish."""
        records = [_admit_record(admission) for admission in self._admitted]
        for number, entry in self.live.items():
            if entry.job is not None:
                records += _progress_records(number, entry.job, committed.live.get(number) or Live({}))
        results = [(entry, entry.result()) for entry in self.finished]
        records += [finish_record(entry.admission.number, result) for entry, result in results]
        self._admitted, self.finished = [], []
        return records, results


def _admit_record(admission: Admission) -> Json:
    number, id, prompt, options, error = admission
    stored = options.to_json() if options else None
    return {"type": "admit", "request": number, "id": id, "prompt": prompt, "options": stored, "error": error}


def _progress_records(number: int, job: Job, committed: Live) -> list[Json]:
    if isinstance(job, BeamJob):
        # No beam's tokens are the answer until the search ends, so this is a checkpoint, not a promise.
        length = len(job.sequences[0].new_tokens)
        if length == (committed.beams or {}).get("length", 0):
            return []
        return [{"type": "beams", "request": number, "length": length, "state": job.search.to_json()}]
    records = []
    for seq in job.sequences:
        offset = len(committed.sequences[seq.index]["ids"]) if seq.index in committed.sequences else 0
        if ids := seq.tokens[len(job.prompt) + offset :]:
            where = {"type": "tokens", "request": number, "sequence": seq.index, "offset": offset}
            records.append(where | {"ids": ids, "scores": scores_to_json(seq.scores[offset:]), "finish": seq.finish})
    return records
