"""Which positions of which sequences run next, inside the KV budget.

Older requests go first, and background ones last. One that needs a block takes it from the last, which waits and later
catches up exactly as after a fault: `_plan` is the only way that a sequence starts, whatever it lost and why. It is
planned just before its first piece, so it reuses whatever those ahead of it have been sent, even in the same batch.

The scheduler runs ahead of the stages. While a sequence's token is still being sampled, its next position is scheduled
with a placeholder. A stop is then seen late, and the surplus tokens are dropped.
"""

from bisect import bisect_left, bisect_right, insort
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import islice
from operator import attrgetter
from typing import cast

from rayresume.core import recovery
from rayresume.core.batch import Batch
from rayresume.core.block_manager import BLOCK_SIZE
from rayresume.core.cache_manager import CacheManager
from rayresume.core.messages import PLACEHOLDER, Open, Origin, Read, StepOutput
from rayresume.core.recovery import CatchUp
from rayresume.core.request_state import RequestListener, RequestState, RequestStatus, SequenceState
from rayresume.core.runner import RunnerInfo, Sample
from rayresume.core.stats import Totals

MAX_PLACEHOLDERS = 2  # of one sequence in flight. With one, a lone sequence would still wait for the engine.
LOOK_AHEAD = 128  # waiting requests that are grouped by prefix
MAX_PASSES = 512  # over one of them

_is_background = attrgetter("is_background")


class Scheduler:
    def __init__(
        self, layers: Sequence[range], max_sequences: int, max_batch_tokens: int, prefix_cache: bool = True
    ) -> None:
        self.layers, self.max_sequences, self.max_batch_tokens = layers, max_sequences, max_batch_tokens
        self.caches = CacheManager(prefix_cache)
        self.waiting: deque[RequestState] = deque()  # the preempted come first
        self.running: list[RequestState] = []
        self.isolated: RequestState | None = None  # while set, nothing else runs
        self.num_advances = 0  # pieces that have brought a sequence further than it had ever been
        self.totals = Totals()
        self.num_replayed = self.num_recomputed = 0  # positions planned to run again in this epoch, over all stages
        self._retained: list[RequestState] = []  # finished forward passes, whose blocks stay until they are needed
        self._num_sequences = self._load = 0  # of the running requests
        self._num_batches = self._num_answered = 0
        self._priority = 0  # of the latest request to start
        self._is_full = False  # the next request did not fit, and nothing has ended or arrived since
        self._out_of_blocks = False  # a running request is waiting for one

    # Requests

    def add(
        self, request: RequestState, listener: RequestListener, origin: Origin | None = None, after: int | None = 0
    ) -> None:
        """Queue a request. Callers that pass their last request's priority as `after` take turns with each other.

        With None it goes ahead of them all, as befits one that was under way elsewhere.
        """
        request.listener, request.origin = listener, origin
        request.priority = 0 if after is None else max(self._priority, after) + 1
        insort(self.waiting, request, key=attrgetter("is_background", "priority"))
        self._is_full = False

    def abort(self, request: RequestState) -> None:
        """End a request, wherever it is, and free its blocks."""
        self._set_status(request, RequestStatus.FINISHED)
        if request in self._retained:
            self._retained.remove(request)
        self.caches.free(request.sequences)

    def withdraw_all(self) -> list[RequestState]:
        """Take out the unfinished requests, in a state that another scheduler can add."""
        requests = [*self.running, *self.waiting]
        for request in requests:
            self.abort(request)
            self._set_status(request, RequestStatus.WAITING)
            request.ran_out_alone = False
            for seq in request.sequences:
                seq.last_batch = -1
        return requests

    def fail(self, request: RequestState, error: str) -> None:
        request.error = error
        self.abort(request)
        self._finished(request)

    def _finished(self, request: RequestState) -> None:
        self.totals.finished += 1
        request.listener.on_finished(request)

    def set_aside(self, request: RequestState, reason: str) -> None:
        """Give up on a request that this deployment can't run. It gets no answer, so that another one may try."""
        self.abort(request)
        request.listener.on_set_aside(request, reason)

    def isolate(self, request: RequestState | None) -> None:
        self.isolated = request
        if request in self.running:
            self.running.sort(key=lambda other: other is not request)

    def _set_status(self, request: RequestState, status: RequestStatus) -> None:
        """The one place where a status changes. It keeps the queues in step."""
        if request.status is RequestStatus.RUNNING:
            self.running.remove(request)
            self._num_sequences -= request.width
            self._load -= self._load_of(request)
        elif request.status is not RequestStatus.FINISHED and request in self.waiting:
            self.waiting.remove(request)
        request.status, self._is_full = status, False
        if status is RequestStatus.RUNNING:
            place = bisect_right(self.running, request.is_background, key=_is_background)
            self.running.insert(0 if request is self.isolated else max(place, bool(self.isolated)), request)
            self._num_sequences += request.width
            self._load += self._load_of(request)
            self._priority = max(self._priority, request.priority)
        elif status is RequestStatus.PREEMPTED:
            self.waiting.insert(bisect_left(self.waiting, request.is_background, key=_is_background), request)
            self.caches.free(request.sequences)

    def _load_of(self, request: RequestState) -> int:
        """Its share of `max_sequences`. A wide request starts if there is any room, and never takes it all."""
        return min(request.width, max(1, self.max_sequences // 2))

    # The step

    def schedule(self) -> Batch | None:
        """The next micro-batch. It takes an equal share of the running sequences, so that every stage has one."""
        self._admit()
        if not (self.running or self._retained):
            self.caches.check_no_leaks()
        batch = Batch(self._num_batches)
        # A placeholder makes the first stage wait for the last. That is free only a whole round of batches later.
        for due in range(batch.number - len(self.layers), batch.number):
            self._fill(batch, due)
            if batch.pieces:
                break
        batch.ops, self.caches.ops = self.caches.ops, []
        for request in dict.fromkeys(seq.request for seq in batch.sequences if seq.request.width > 1):
            self._fork(request)  # these fork from what the batch computes, so their ops follow it
        if not (batch.pieces or batch.ops):
            return None
        self._num_batches += 1
        return batch

    def update(self, batch: Batch, output: StepOutput) -> None:
        """Take the last stage's answer to a batch."""
        for seq, (key, start, tokens, samples, scored) in zip(batch.sequences, batch.pieces, strict=True):
            if seq.key != key:  # it has ended or been preempted since
                continue
            request, stop = seq.request, start + len(tokens)
            sample = output.details.get(key) or Sample((cast(int, output.tokens[key]),) if samples else ())
            if sample.error:
                self.fail(request, sample.error)
                continue
            if scored:
                request.add_prompt_scores(stop - scored, sample)
            if (known := min(stop, len(seq.tokens))) > seq.num_computed:
                seq.num_computed = known
                self.num_advances += 1
            if not samples and stop < request.max_length:
                continue
            if samples > 1:
                seq.num_scheduled -= samples - len(sample.tokens)  # which hold rejected drafts, or were not used
                self.totals.tokens_drafted += min(samples - 1, len(seq.drafts))
                self.totals.drafts_accepted += len(sample.tokens) - 1
            if changes := request.add_sample(seq, sample):
                self.caches.free(changes.ended)
                self._is_full = False
                self.caches.ops += map(self.caches.open, changes.renumbered)
                if not request.live():
                    self._set_status(request, RequestStatus.FINISHED)
                    self._retained += [request] * request.raw
                    self._finished(request)
            elif sample.tokens:
                request.listener.on_tokens(seq)
        self._num_answered = batch.number + 1
        if self.caches.has_windows:  # not when scheduled: after a fault, the stages go on from here
            for seq, (key, start, tokens, _, _) in zip(batch.sequences, batch.pieces, strict=True):
                if seq.key == key:
                    self.caches.release(seq, min(start + len(tokens), len(seq.tokens) - 1))

    @property
    def num_blocked(self) -> int:
        """The waiting requests, if there is no room to start the next."""
        return len(self.waiting) if self._load >= self.max_sequences or self._out_of_blocks or self._is_full else 0

    def _admit(self) -> None:
        """Start waiting requests while they fit."""
        while self.waiting and not (self.isolated and self.isolated.status is RequestStatus.RUNNING):
            request = self.isolated if self.isolated and self.isolated in self.waiting else None
            if not request and self.num_blocked:
                if not self._give_way():
                    break
                continue
            request = request or self._next_waiting()
            request.restart(share_prompt=self.caches.capacity.rewinds)
            if self._reserve(request, preempt=request is self.isolated):
                for passed in islice(self.waiting, self.waiting.index(request)):
                    passed.num_passes += 1
                self._set_status(request, RequestStatus.RUNNING)
            elif request.status is not RequestStatus.FINISHED:
                self._is_full = True
                if self.isolated or not self._give_way():
                    break

    def _give_way(self) -> bool:
        """Preempt a background request, if another kind is waiting."""
        if can := bool(self.running) and self.running[-1].is_background and not self.waiting[0].is_background:
            self._set_status(self.running[-1], RequestStatus.PREEMPTED)
            self._out_of_blocks = False
        return can

    def _next_waiting(self) -> RequestState:
        """The earliest of those with the longest prefix in the cache, so that it is used before it is evicted."""
        best, num_blocks = self.waiting[0], 0
        if self.caches.shares_prefixes and best.status is RequestStatus.WAITING and best.num_passes < MAX_PASSES:
            for request in islice(self.waiting, LOOK_AHEAD):
                while request.is_background == best.is_background and self.caches.is_cached(
                    request.sequences[0], num_blocks
                ):
                    best, num_blocks = request, num_blocks + 1
        return best

    def _fill(self, batch: Batch, due: int) -> None:
        """Add pieces to a batch, with placeholders only for the tokens of batches up to number `due`."""
        max_pieces, self._out_of_blocks = -(-self._num_sequences // len(self.layers)), False
        for request in self.running[: 1 if self.isolated else None]:
            if len(batch.pieces) >= max_pieces or batch.num_tokens >= self.max_batch_tokens:
                break
            # Reserving may set a request aside, which must come before any of its pieces.
            reserved = request.width > 1 and request.status is RequestStatus.RUNNING and self._reserve(request, True)
            for seq in request.sequences if request.status is RequestStatus.RUNNING else ():
                if seq.finish_reason or batch.num_tokens >= self.max_batch_tokens:
                    continue
                if seq.num_scheduled >= len(seq.tokens):
                    if request.runs_ahead and seq.last_batch <= due:
                        self._add_placeholder(batch, seq)
                    continue
                reserved = reserved or self._reserve(request, preempt=True)
                if not (reserved and (seq.fork_from or self._add_tokens(batch, seq))):
                    self._out_of_blocks |= request.status is RequestStatus.RUNNING
                    break

    def _add_placeholder(self, batch: Batch, seq: SequenceState) -> None:
        request, start, samples = seq.request, seq.num_scheduled, 1
        if seq.drafts and self.caches.capacity.rewinds:  # those were for a piece in flight, and more will follow
            samples += max(len(seq.drafts), request.options.prompt_lookup_num_tokens)
        if start + 1 >= request.max_length or start >= len(seq.tokens) + MAX_PLACEHOLDERS * samples:
            return
        stop = min(start + samples, request.max_length - 1, start + self.max_batch_tokens - batch.num_tokens)
        if (start - 1) // BLOCK_SIZE == (stop - 1) // BLOCK_SIZE or self.caches.extend_if_free(seq, start, stop):
            batch.depends_on.add(seq.last_batch)
            batch.add(seq, PLACEHOLDER, samples=stop - start)

    def _add_tokens(self, batch: Batch, seq: SequenceState) -> bool:
        """Add as many of a sequence's known tokens as the batch has room for. False if they have no blocks."""
        if seq.num_cached is not None:
            self._plan(seq)
        request, start, length, catch_up = seq.request, seq.num_scheduled, len(seq.tokens), seq.catch_up
        room = self.max_batch_tokens - batch.num_tokens
        if (stop := min(length, start + room)) < request.atomic:
            if batch.pieces:
                return True
            stop = request.atomic
        if (stop := self._reserve_windows(seq, start, stop)) == start:
            return False
        stop = catch_up.piece_stop(start, stop) if catch_up else stop
        self.caches.extend_windows(seq, start, stop)

        tokens, samples, scored = seq.tokens[start:stop], int(length == stop < request.max_length), 0
        if request.scores_prompt(seq):
            scored = max(0, stop - max(start, request.first_unscored or 0))
        drafts = seq.drafts[: min(request.max_length - length, room) - 1] if self.caches.capacity.rewinds else ()
        if drafts and self.caches.extend_if_free(seq, stop, stop + len(drafts)):
            tokens, samples = [*tokens, *drafts], samples + len(drafts)
        batch.add(seq, tokens, samples, scored)

        if catch_up:
            batch.catch_ups[seq.key] = catch_up
            for stage in range(len(self.layers)):
                share = catch_up.share(stage, start, stop)
                self.caches.mark(seq, share.start, share.stop, stage)
            seq.catch_up = catch_up if stop < length else None
            seq.num_marked = seq.num_scheduled = catch_up.next_position(stop) if stop < length else stop
        else:
            self.caches.mark(seq, seq.num_marked, stop)
            seq.num_marked = stop
        return True

    # Blocks

    def _reserve(self, request: RequestState, preempt: bool) -> bool:
        """Give a request's sequences the blocks for their known tokens. One that they don't fit is set aside."""
        if not all(map(self.caches.has_blocks, live := request.live())):
            if not self._fits(request):
                return False
            while not self.caches.has_room(live):
                if not self._make_room(request, preempt):
                    return False
            for seq in live:
                self.caches.reserve(seq)
        self._fork(request)
        return True

    def _reserve_windows(self, seq: SequenceState, start: int, stop: int) -> int:
        """How far a piece can go with the blocks that are free for its windows."""
        request = seq.request
        while (reach := self.caches.reach(seq, start, stop)) < max(start + 1, request.atomic):
            # The answer to a piece in flight may release some.
            if any(other.last_batch >= self._num_answered for other in request.sequences) or not self._fits(request):
                return start
            if not self._make_room(request, preempt=True):
                if self.running == [request]:
                    self._start_over(request)
                return start
        return reach

    def _start_over(self, request: RequestState) -> None:
        """A lone request may lack room only as it holds two windows for a replay, or as its forks came too late."""
        if request.ran_out_alone and (lacks := self._shortfall(request, request.max_length, shares_window=False)):
            self.set_aside(request, lacks)
        else:
            request.ran_out_alone = True
            self._set_status(request, RequestStatus.PREEMPTED)

    def _fits(self, request: RequestState) -> bool:
        """Whether its next position would, with the whole cache. If not, it is set aside."""
        longest = max(len(seq.tokens) for seq in request.live())
        if lacks := self._shortfall(request, longest + 1):
            self.set_aside(request, self._shortfall(request, request.max_length) or lacks)
        return not lacks

    def _make_room(self, request: RequestState, preempt: bool) -> bool:
        if self._retained:
            self.abort(self._retained[0])
        elif preempt and self.running and self.running[-1] is not request:
            self._set_status(self.running[-1], RequestStatus.PREEMPTED)
        else:
            return False
        return True

    def _shortfall(self, request: RequestState, max_length: int, shares_window: bool = True) -> str | None:
        sizes = len(request.prompt), request.options, max_length, self.max_sequences
        return self.caches.capacity.shortfall(*sizes, shares_window)

    # Starting and recovering

    def begin_recovery(self) -> list[Open]:
        """Forget what was in flight, and list the sequences that the stages should hold."""
        for request in list(self._retained):
            self.abort(request)
        self.caches.ops, self._num_answered = [], self._num_batches
        return [self.caches.open(seq) for seq in self._running_sequences() if seq in self.caches]

    def end_recovery(self, runners: Sequence[RunnerInfo], cached: Sequence[Mapping[int, int]]) -> None:
        """Go on from how many positions of each listed sequence each stage says that it holds."""
        self.num_replayed, self.num_recomputed, self._is_full = 0, 0, False
        outside = self.caches.reset(runners, self._running_sequences(), cached)
        for request in self.running[::-1]:
            if any(seq.key in outside for seq in request.sequences):
                self._set_status(request, RequestStatus.PREEMPTED)
        for request in self.running:
            request.restart(share_prompt=self.caches.capacity.rewinds)

    def _fork(self, request: RequestState) -> None:
        for seq in request.live():
            if seq.fork_from and seq in self.caches:
                self.caches.fork(seq)

    def _plan(self, seq: SequenceState) -> None:
        """Plan a sequence's way from what each stage holds of it to its next token."""
        request, length = seq.request, len(seq.tokens)
        first_unscored = request.first_unscored if request.scores_prompt(seq) else None
        wanted = range(length - 1 if first_unscored is None else min(first_unscored, length - 1), length)
        stages = self.caches.held(seq, wanted.start)
        reads: list[list[Read]] = [[] for _ in range(len(stages) + 1)]
        # Records are no help to a new request, whose stages all start at one position, or to a new beam.
        if request.has_run and {wanted.start, *(stage.length for stage in stages)} != {length - 1}:
            reads[1:-1] = (request.listener.find_records(seq, layers.start) for layers in self.layers[1:])
        final = request.width == 1 and not request.raw and length + 1 >= request.max_length
        catch_up = CatchUp(recovery.plan(wanted, stages, reads, final), reads)

        start = catch_up.next_position(0)
        is_plain = not any(reads) and all(runs == [range(start, length)] for runs in catch_up.runs)
        seq.num_cached, seq.catch_up = None, None if is_plain else catch_up
        seq.num_marked = seq.num_scheduled = start
        if not request.has_run:
            request.has_run, request.cached_tokens = True, max(0, start - request.prefix)
            self.totals.tokens_cached += request.cached_tokens
        for runs, recorded in zip(catch_up.runs, reads, strict=False):
            for run in recovery.clip(runs, 0, seq.num_computed):
                missing = sum(map(len, recovery.gaps(recorded, run.start, run.stop)))
                self.num_recomputed += missing
                self.num_replayed += len(run) - missing

    def _running_sequences(self) -> list[SequenceState]:
        return [seq for request in self.running for seq in request.live()]

    def is_catching_up(self) -> bool:
        return any(seq.catch_up or seq.num_scheduled < seq.num_computed for seq in self._running_sequences())
