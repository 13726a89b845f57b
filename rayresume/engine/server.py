"""An engine's side of the protocol: it takes the driver's commands, and reports what is new in batches."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rayresume.aio import spawn
from rayresume.core.messages import Read
from rayresume.core.request_state import RequestListener, RequestState, RequestStatus, SequenceState
from rayresume.core.search.search_request import SearchRequest
from rayresume.core.stats import Metrics
from rayresume.engine.engine import Engine, EngineConfig
from rayresume.engine.protocol import Assign, Command, Ending, Growth, Invoke, Records, Report, Revoke
from rayresume.inputs.admission import InputProcessor

REPORT_EVERY = 0.25  # seconds, unless somebody is waiting. An engine's death loses the tokens of so long.


@dataclass(slots=True)
class Assignment:
    number: int
    records: Records
    reported: dict[int, int]  # tokens, by the index of each sequence that the driver takes to be unfinished
    has_started: bool = False
    checkpointed: int = 0  # a beam search's length


class EngineServer(RequestListener):
    def __init__(
        self, config: EngineConfig, processor: InputProcessor, split: Sequence[range], metrics: Metrics
    ) -> None:
        self.engine, self._processor = Engine(config, split, metrics), processor
        self._requests: dict[int, RequestState] = {}
        self._assignments: dict[RequestState, Assignment] = {}
        self._ended: dict[RequestState, str | None] = {}  # and not yet reported, with why if it was set aside
        self._results: list[tuple[int, Any]] = []
        self._invoked: asyncio.Future[None] | None = None
        self._is_due = asyncio.Event()

    # Commands

    async def send(self, commands: Sequence[Command]) -> None:
        for command in commands:
            match command:
                case Assign():
                    self._assign(command)
                case Revoke(number) if request := self._requests.get(number):
                    self._forget(request)
                    self.engine.abort(request)
                case Invoke():
                    if self._invoked:
                        self._invoked.cancel()
                    self._invoked = spawn(self._invoke(command))

    def _assign(self, given: Assign) -> None:
        request = self._processor.request(given.prompt, given.options, given.beams)
        request.has_run, request.streams, request.is_background = given.has_run, given.streams, given.is_background
        for _, index, tokens, scores, finish_reason in given.sequences:
            request.restore(index, tokens, scores, finish_reason)
        reported = {seq.index: len(seq.tokens) for seq in request.live()}
        self._requests[given.assignment] = request
        self._assignments[request] = Assignment(given.assignment, given.records, reported)
        self.engine.add(request, self, given.origin, None if given.has_run else 0)

    def _forget(self, request: RequestState) -> None:
        del self._requests[self._assignments.pop(request).number]
        self._ended.pop(request, None)

    async def _invoke(self, call: Invoke) -> None:
        try:
            result = await getattr(self if call.method == "catch_up" else self.engine, call.method)(*call.arguments)
        except Exception as error:
            result = error
        self._results.append((call.number, result))
        self._is_due.set()

    async def catch_up(self, records: dict[int, Records]) -> Any:
        for assignment in self._assignments.values():
            assignment.records = records.get(assignment.number, {})
        return await self.engine.catch_up()

    # The scheduler's callbacks

    def on_tokens(self, seq: SequenceState) -> None:
        if seq.request.streams:
            self._is_due.set()

    def on_finished(self, request: RequestState) -> None:
        self._ended[request], scheduler = None, self.engine.scheduler
        if request.streams or len(scheduler.waiting) <= scheduler.max_sequences // 4:  # it will soon want more
            self._is_due.set()

    def on_set_aside(self, request: RequestState, reason: str) -> None:
        self._ended[request] = reason
        self._is_due.set()

    def find_records(self, seq: SequenceState, layer: int) -> list[Read]:
        return self._assignments[seq.request].records.get((seq.index, layer), [])

    # Reports

    async def poll(self) -> Report:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._is_due.wait(), REPORT_EVERY)
        self._is_due.clear()
        results, self._results, status = self._results, [], self.engine.status
        report = Report([], [], [], [], results, status)
        for request, assignment in self._assignments.items():
            if request.status is RequestStatus.WAITING or not request.has_run:
                continue
            if not assignment.has_started:
                assignment.has_started = True
                report.started.append((assignment.number, request.cached_tokens))
            if not isinstance(request, SearchRequest):
                self._add_growth(request, assignment, report.grown)
            elif request in self._ended or request.checkpoint_is_due(assignment.checkpointed):
                report.beams.append((assignment.number, request.checkpoint()))
                assignment.checkpointed = request.progress
        for request, reason in list(self._ended.items()):
            ending = Ending(
                assignment=self._assignments[request].number,
                error=request.error,
                prompt_scores=request.prompt_scores,
                set_aside=reason,
                error_code=request.error_code,
            )
            report.ended.append(ending)
            self._forget(request)
        if any(assignment.records for assignment in self._assignments.values()):
            return report._replace(status=status._replace(is_catching_up=True))
        return report

    def _add_growth(self, request: RequestState, assignment: Assignment, grown: list[Growth]) -> None:
        for index, known in list(assignment.reported.items()):
            seq = request.sequences[index]
            if len(seq.tokens) > known or seq.finish_reason:
                scores = seq.scores[known - len(request.prompt) :]
                grown.append((assignment.number, index, seq.tokens[known:], scores, seq.finish_reason))
                assignment.reported[index] = len(seq.tokens)
                assignment.records = {}  # they have served, and may be repacked from now on
                if seq.finish_reason:
                    del assignment.reported[index]
