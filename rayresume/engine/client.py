"""The driver's side of the protocol: it looks like an `Engine`, and keeps a copy of each request up to date."""

import asyncio
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, NoReturn

from rayresume.aio import race
from rayresume.core.code import sealed
from rayresume.core.messages import Failure, Origin
from rayresume.core.request_state import RequestListener, RequestState
from rayresume.core.search.search_request import SearchRequest
from rayresume.core.stats import Worker
from rayresume.engine.protocol import Assign, CaughtUp, Command, EngineStatus, Fault, Invoke, Records, Report, Revoke
from rayresume.engine.timeouts import Timeouts, answer_of
from rayresume.executor.interface import EngineHandle, StageClient

SLOWER_START = 8  # times as long as an answer may take, since it has a process to start


class EngineClient:
    def __init__(
        self, handle: EngineHandle, split: Sequence[range], timeouts: Timeouts, on_report: Callable[[], None]
    ) -> None:
        self._handle, self._split, self._timeouts, self._on_report = handle, split, timeouts, on_report
        self.worker: Worker | None = None
        self.status = EngineStatus()
        self.requests: dict[RequestState, int] = {}  # with their assignment numbers, oldest first
        self.waiting: dict[RequestState, None] = {}  # those that it has not said it has started
        self.num_background = 0
        self._assigned: dict[int, RequestState] = {}
        self._numbers = count()
        self._commands: list[Command] = []
        self._has_commands = asyncio.Event()
        self._results: dict[int, asyncio.Future[Any]] = {}

    def add(self, request: RequestState, listener: RequestListener, origin: Origin | None, after: int | None) -> None:
        """Requests start in the order that they come, but for those that have run before, which go first."""
        request.listener, request.origin, number = listener, origin, next(self._numbers)
        self.requests[request], self._assigned[number], self.waiting[request] = number, request, None
        self.num_background += request.is_background
        beams = request.checkpoint() if isinstance(request, SearchRequest) else None
        grown = [] if beams or not request.has_run else request.sequences
        sequences = [(number, seq.index, seq.new_tokens, list(seq.scores), seq.finish_reason) for seq in grown]
        progress = request.has_run, sequences, beams, self._records(request)
        prompt, options = request.given_prompt, sealed(request.options)
        self._post(Assign(number, prompt, options, origin, request.streams, request.is_background, *progress))

    def abort(self, request: RequestState) -> None:
        """The request stays as it was at the last report, so another engine may go on with it."""
        if request in self.requests:
            self._post(Revoke(self._forget(request)))

    def _forget(self, request: RequestState) -> int:
        self.waiting.pop(request, None)
        self.num_background -= request.is_background
        del self._assigned[number := self.requests.pop(request)]
        return number

    def _records(self, request: RequestState) -> Records:
        request.catch_up_with_rope()  # which decides the names of its records
        # The driver has only a checkpoint of a beam search, whose sequences aren't those that the engine will run.
        sequences = request.live() if request.has_run and not isinstance(request, SearchRequest) else []
        places = [(seq, layers.start) for seq in sequences for layers in self._split[1:]]
        return {(seq.index, at): reads for seq, at in places if (reads := request.listener.find_records(seq, at))}

    def close(self) -> list[RequestState]:
        """Give back the unfinished requests, for another engine to go on with."""
        self._handle.stop()
        requests, self.requests, self._assigned, self.waiting = list(self.requests), {}, {}, {}
        return requests

    # An epoch, as in `Engine`

    async def sync(self, stages: Sequence[StageClient], epoch: int) -> bool | Failure:
        return await self._invoke("sync", stages, epoch)

    async def catch_up(self) -> CaughtUp | Failure:
        return await self._invoke("catch_up", {number: self._records(each) for each, number in self.requests.items()})

    async def run(self) -> Failure:
        return await self._invoke("run")

    async def diagnose(self, failure: Failure | None, faults: list[Fault]) -> str | None:
        return await self._invoke("diagnose", failure, faults)

    async def _invoke(self, method: str, *arguments: Any) -> Any:
        number = next(self._numbers)
        self._results = {number: (result := asyncio.get_running_loop().create_future())}
        self._post(Invoke(number, method, arguments))
        if isinstance(await result, Exception):
            raise result.result()
        return result.result()

    # The wire

    def _post(self, command: Command) -> None:
        self._commands.append(command)
        self._has_commands.set()

    async def keep_alive(self) -> NoReturn:
        """Exchange commands and reports. Raises `StageLostError` if the engine dies or freezes."""
        self.worker = await answer_of(self._handle.start(), SLOWER_START * self._timeouts.frozen)
        await race(self._send_commands(), self._take_reports())
        raise AssertionError("neither returns")

    async def _send_commands(self) -> NoReturn:
        """One call at a time, which keeps them in order."""
        while True:
            await self._has_commands.wait()
            self._has_commands.clear()
            commands, self._commands = self._commands, []
            await self._handle.send(commands)

    async def _take_reports(self) -> NoReturn:
        while True:
            self._apply(await answer_of(self._handle.poll(), self._timeouts.frozen))
            self._on_report()

    def _apply(self, report: Report) -> None:
        assigned, self.status = self._assigned, report.status
        for number, cached_tokens in report.started:
            if request := assigned.get(number):
                request.has_run, request.cached_tokens = True, request.cached_tokens or cached_tokens
                del self.waiting[request]
        for number, index, tokens, scores, finish_reason in report.grown:
            if request := assigned.get(number):
                request.extend(index, tokens, scores, finish_reason)
        for number, checkpoint in report.beams:
            if isinstance(request := assigned.get(number), SearchRequest):
                request.begin(checkpoint)
        for ending in report.ended:
            if request := assigned.get(ending.assignment):
                self._forget(request)
                if ending.set_aside:
                    request.listener.on_set_aside(request, ending.set_aside)
                else:
                    request.error, request.prompt_scores = ending.error, ending.prompt_scores
                    request.error_code = ending.error_code
                    request.listener.on_finished(request)
        for number, result in report.results:
            if (future := self._results.get(number)) and not future.done():
                future.set_result(result)
