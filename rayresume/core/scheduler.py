"""Which positions of which sequences run next, inside the KV budget.

Older requests go first. One that needs a block takes it from the youngest, which waits and later catches up exactly as
after a fault: `_plan_catch_up` is the only way that a sequence starts, whatever it lost and why.

The scheduler runs ahead of the stages. While a sequence's token is still being sampled, its next position is scheduled
with a placeholder. A stop is then seen late, and the surplus tokens are dropped.
"""

from bisect import insort
from collections import deque
from collections.abc import Mapping, Sequence
from operator import attrgetter

from rayresume.core import recovery
from rayresume.core.batch import Batch
from rayresume.core.block_manager import BLOCK_SIZE, NO_LIMIT, BlockManager
from rayresume.core.messages import PLACEHOLDER, Extend, Fork, Free, Op, Open, Origin, StepOutput
from rayresume.core.request_state import RequestListener, RequestState, RequestStatus, SequenceState, new_key
from rayresume.core.runner import CacheKind, RunnerInfo, Sample

MAX_PLACEHOLDERS = 2  # of one sequence in flight. With one, a lone sequence would still wait for the engine.


class Scheduler:
    def __init__(self, layers: Sequence[range], max_sequences: int, max_batch_tokens: int) -> None:
        self.layers, self.max_sequences, self.max_batch_tokens = layers, max_sequences, max_batch_tokens
        self.blocks = BlockManager()
        self.waiting: deque[RequestState] = deque()  # the preempted come first
        self.running: list[RequestState] = []
        self.isolated: RequestState | None = None  # while set, nothing else runs
        self.num_advances = 0  # pieces that have brought a sequence further than it had ever been
        self._retained: list[RequestState] = []  # finished forward passes, whose blocks stay until they are needed
        self._cache_kinds: list[CacheKind] = []
        self._num_sequences = self._load = 0  # of the running requests
        self._num_batches = self._block_bytes = self._slot_bytes = 0
        self._priority = 0  # of the latest request to start
        self._out_of_blocks = False  # a running request is waiting for one
        self._ops: list[Op] = []  # for the next batch

    # Requests

    def add(
        self, request: RequestState, listener: RequestListener, origin: Origin | None = None, after: int = 0
    ) -> None:
        """Queue a request. Callers that pass their last request's priority as `after` take turns with each other."""
        request.listener, request.origin, request.priority = listener, origin, max(self._priority, after) + 1
        insort(self.waiting, request, key=attrgetter("priority"))

    def abort(self, request: RequestState) -> None:
        """End a request, wherever it is, and free its blocks."""
        self._set_status(request, RequestStatus.FINISHED)
        if request in self._retained:
            self._retained.remove(request)
        self._free(request.sequences)

    def fail(self, request: RequestState, error: str) -> None:
        request.error = error
        self.abort(request)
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
        request.status = status
        if status is RequestStatus.RUNNING:
            self.running.insert(0 if request is self.isolated else len(self.running), request)
            self._num_sequences += request.width
            self._load += self._load_of(request)
            self._priority = max(self._priority, request.priority)
        elif status is RequestStatus.PREEMPTED:
            self.waiting.appendleft(request)
            self._free(request.sequences)

    def _load_of(self, request: RequestState) -> int:
        """Its share of `max_sequences`. A wide request starts if there is any room, and never takes it all."""
        return min(request.width, max(1, self.max_sequences // 2))

    # The step

    def schedule(self) -> Batch | None:
        """The next micro-batch. It takes an equal share of the running sequences, so that every stage has one."""
        self._admit()
        if not (self.running or self._retained):
            self.blocks.check_no_leaks()
        batch = Batch(self._num_batches)
        # A placeholder makes the first stage wait for the last. That is free only a whole round of batches later.
        for due in range(batch.number - len(self.layers), batch.number):
            self._fill(batch, due)
            if batch.pieces:
                break
        batch.ops, self._ops = self._ops, []
        for request in dict.fromkeys(seq.request for seq in batch.sequences if seq.request.width > 1):
            self._start_sequences(request)  # these fork from what the batch computes, so their ops follow it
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
            sample = output.details.get(key) or Sample((output.tokens[key],) if samples else ())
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
            if changes := request.add_sample(seq, sample):
                self._free(changes.ended)
                self._ops += map(self._open, changes.renumbered)
                if not request.live():
                    self._set_status(request, RequestStatus.FINISHED)
                    self._retained += [request] * request.raw
                    request.listener.on_finished(request)
            elif sample.tokens:
                if samples > 1:  # past here, the caches hold rejected drafts
                    seq.num_scheduled = len(seq.tokens) - 1
                request.listener.on_tokens(seq)

    def _admit(self) -> None:
        """Start waiting requests while they fit."""
        while self.waiting and not (self.isolated and self.isolated.status is RequestStatus.RUNNING):
            request = self.isolated if self.isolated in self.waiting else self.waiting[0]
            assert request is not None
            if request is not self.isolated and (self._load >= self.max_sequences or self._out_of_blocks):
                break
            request.restart(share_prompt=self._rewinds)
            if self._reserve(request, preempt=request is self.isolated):
                self._set_status(request, RequestStatus.RUNNING)
            elif request.status is not RequestStatus.FINISHED:
                break

    def _fill(self, batch: Batch, due: int) -> None:
        """Add pieces to a batch, with placeholders only for the tokens of batches up to number `due`."""
        max_pieces, self._out_of_blocks = -(-self._num_sequences // len(self.layers)), False
        for request in self.running[: 1 if self.isolated else None]:
            if len(batch.pieces) >= max_pieces or batch.num_tokens >= self.max_batch_tokens:
                break
            reserved = False
            for seq in request.sequences if request.status is RequestStatus.RUNNING else ():
                if seq.finish_reason or batch.num_tokens >= self.max_batch_tokens:
                    continue
                if seq.num_scheduled >= len(seq.tokens):
                    if request.runs_ahead and seq.last_batch <= due:
                        self._add_placeholder(batch, seq)
                elif not (reserved := reserved or self._reserve(request, preempt=True)):
                    self._out_of_blocks |= request.status is RequestStatus.RUNNING
                    break
                elif seq.num_cached is None:
                    self._add_tokens(batch, seq)

    def _add_placeholder(self, batch: Batch, seq: SequenceState) -> None:
        stop = seq.num_scheduled + 1
        # Drafts need the token that they follow.
        if stop >= seq.request.max_length or stop > len(seq.tokens) + MAX_PLACEHOLDERS or seq.drafts:
            return
        if seq.num_scheduled % BLOCK_SIZE or self._extend_if_free(seq, stop):
            batch.depends_on.add(seq.last_batch)
            batch.add(seq, PLACEHOLDER, samples=1)

    def _add_tokens(self, batch: Batch, seq: SequenceState) -> None:
        """Add as many of a sequence's known tokens as the batch has room for."""
        request, start, length = seq.request, seq.num_scheduled, len(seq.tokens)
        room = self.max_batch_tokens - batch.num_tokens
        stop = min(length, start + room)
        if stop < request.atomic:
            if batch.pieces:
                return
            stop = request.atomic
        tokens, samples, scored = seq.tokens[start:stop], int(length == stop < request.max_length), 0
        if request.scores_prompt(seq):
            scored = max(0, stop - max(start, request.first_unscored or 0))
        if seq.catch_up:
            batch.catch_ups[seq.key] = seq.catch_up
            seq.catch_up = seq.catch_up if stop < length else None
        drafts = seq.drafts[: min(request.max_length - length, room) - 1] if self._rewinds else ()
        if drafts and self._extend_if_free(seq, stop + len(drafts)):
            tokens, samples = [*tokens, *drafts], samples + len(drafts)
        batch.add(seq, tokens, samples, scored)

    # Blocks

    def _reserve(self, request: RequestState, preempt: bool) -> bool:
        """Give a request's sequences the blocks for their known tokens. One that they don't fit is set aside."""
        live = request.live()
        if all(len(seq.tokens) <= BLOCK_SIZE * len(self.blocks.tables.get(seq.key, ())) for seq in live):
            return True
        longest = max(len(seq.tokens) for seq in live)
        if self.shortfall(len(request.prompt), request.width, longest + 1):
            self.set_aside(request, self.shortfall(len(request.prompt), request.width, request.max_length) or "")
            return False
        num_new = sum(seq.key not in self.blocks.tables for seq in live)
        while self._num_needed(live) > self.blocks.num_free or num_new > self.blocks.num_free_slots:
            if self._retained:
                self.abort(self._retained[0])
            elif preempt and self.running and self.running[-1] is not request:
                self._set_status(self.running[-1], RequestStatus.PREEMPTED)
            else:
                return False
        for seq in live:
            if seq.key in self.blocks.tables:
                self._extend_if_free(seq, len(seq.tokens))
                continue
            if seq.fork_from and seq.fork_from[0].key in self.blocks.tables:
                self.blocks.fork(seq.key, seq.fork_from[0].key, seq.fork_from[1])
            self.blocks.allocate(seq.key, len(seq.tokens))
            self._ops.append(self._open(seq))
            seq.num_scheduled, seq.num_cached = 0, [0] * len(self.layers)
        self._start_sequences(request)
        return True

    def _num_needed(self, live: list[SequenceState]) -> int:
        total = 0
        for seq in live:
            parent, length = seq.fork_from or (seq, 0)
            has_parent = parent is live[0] or parent.key in self.blocks.tables
            total += self.blocks.num_needed(seq.key, len(seq.tokens), length if has_parent else 0)
        return total

    def shortfall(self, prompt_length: int, width: int, max_length: int) -> str | None:
        """What a request lacks if it runs to its limit, even with the whole KV cache to itself."""
        blocks, length = self.blocks, max(prompt_length, max_length - 1)  # the last new token is never run
        needed = blocks.num_needed(None, length) + (width - 1) * blocks.num_needed(None, length, prompt_length - 1)
        if needed <= blocks.num_blocks and width <= blocks.num_slots:
            return None
        kv_bytes, state_bytes = needed * self._block_bytes, width * self._slot_bytes
        lack = (
            f"a KV cache of up to {needed * BLOCK_SIZE:,} tokens ({kv_bytes:,} bytes on a stage), and there is room "
            f"for {blocks.num_blocks * BLOCK_SIZE:,} ({blocks.num_blocks * self._block_bytes:,} bytes)"
        )
        if needed <= blocks.num_blocks:
            lack = f"recurrent state for {width} sequences, and the KV cache has room for {blocks.num_slots}"
        cure = f"kv_cache_bytes to {2 * max(kv_bytes, state_bytes) if state_bytes else kv_bytes}"  # state takes half
        cure += f" and max_live_requests to {width}" if width > self.max_sequences else ""
        return f"The request needs {lack}. Raise {cure}, or add stages."

    def _extend_if_free(self, seq: SequenceState, length: int) -> bool:
        """Placeholders and drafts may turn out to be surplus, so they never preempt."""
        if self.blocks.num_needed(seq.key, length) > self.blocks.num_free:
            return False
        if added := self.blocks.allocate(seq.key, length):
            self._ops.append(Extend(seq.key, added))
        return True

    def _open(self, seq: SequenceState) -> Open:
        table, slot = self.blocks.tables[seq.key], self.blocks.slots[seq.key]
        return Open(seq.key, seq.context, list(seq.tokens), list(table), seq.request.origin, slot)

    def _free(self, sequences: Sequence[SequenceState]) -> None:
        for seq in sequences:
            if seq.key in self.blocks.tables:
                self.blocks.free(seq.key)
                self._ops.append(Free(seq.key))
                seq.key = new_key()

    # Starting and recovering

    @property
    def _rewinds(self) -> bool:
        """Whether every stage can cut a cache back."""
        return CacheKind.STATE not in self._cache_kinds

    def begin_recovery(self) -> list[Open]:
        """Forget what was in flight, and list the sequences that the stages should hold."""
        for request in list(self._retained):
            self.abort(request)
        self._ops = []
        return [self._open(seq) for seq in self._running_sequences() if seq.key in self.blocks.tables]

    def end_recovery(self, runners: Sequence[RunnerInfo], cached: Sequence[Mapping[int, int]]) -> None:
        """Plan from how many positions of each listed sequence each stage says that it holds."""
        self._cache_kinds = [runner.cache_kind for runner in runners]
        self._block_bytes = max(runner.block_bytes for runner in runners)
        self._slot_bytes = max(runner.slot_bytes for runner in runners)
        self.blocks.sharing = self._rewinds and all(runner.shares_blocks for runner in runners)
        sizes = min(runner.num_blocks for runner in runners), min(runner.num_slots or NO_LIMIT for runner in runners)
        outside = self.blocks.resize(*sizes)  # a replacement may have less memory
        for request in self.running[::-1]:
            if self.blocks.num_free < 0 or any(seq.key in outside for seq in request.sequences):
                self._set_status(request, RequestStatus.PREEMPTED)
        for request in self.running:
            request.restart(share_prompt=self._rewinds)
            for seq in request.live():
                seq.num_scheduled, seq.num_cached = 0, [stage.get(seq.key, 0) for stage in cached]
            self._start_sequences(request)

    def _start_sequences(self, request: RequestState) -> None:
        """Plan the sequences that have no plan yet. A fork waits until its parent's positions have been sent."""
        for seq in request.live():
            if (cached := seq.num_cached) is None or seq.key not in self.blocks.tables:
                continue
            parent, length = seq.fork_from or (seq, 0)
            if min(cached) < length and parent.key in self.blocks.tables:
                if parent.num_cached is not None or parent.catch_up or parent.num_scheduled < length:
                    continue
                length, copies = self.blocks.plan_copies(seq.key, parent.key, length)
                self._ops.append(Fork(seq.key, parent.key, length, copies))
                forked = (recovery.cut(kind, parent.num_scheduled, length) for kind in self._cache_kinds)
                cached = list(map(max, cached, forked))
            seq.num_cached = seq.fork_from = None
            self._plan_catch_up(seq, cached)

    def _plan_catch_up(self, seq: SequenceState, cached: list[int]) -> None:
        """Plan a sequence's way from what each stage holds of it to its next token."""
        request, length = seq.request, len(seq.tokens)
        seq.num_scheduled, seq.catch_up = recovery.catch_up(
            length,
            cached,
            self._cache_kinds,
            lambda stage: request.listener.find_records(request, self.layers[stage].start, seq.tokens),
            atomic=request.atomic,
            first_unscored=request.first_unscored if request.scores_prompt(seq) else None,
            final=request.width == 1 and not request.raw and length + 1 >= request.max_length,
        )

    def _running_sequences(self) -> list[SequenceState]:
        return [seq for request in self.running for seq in request.live()]

    def is_catching_up(self) -> bool:
        return any(seq.catch_up or seq.num_scheduled < seq.num_computed for seq in self._running_sequences())

    def backlog(self) -> tuple[int, int]:
        """The positions that stages have yet to run again: those that they replay, and those that they recompute."""
        replayed = again = 0
        for seq in (seq for seq in self._running_sequences() if seq.num_cached is None):
            starts, needs = seq.catch_up.plan if seq.catch_up else ([seq.num_scheduled] * len(self.layers),) * 2
            for start, need in zip(starts, needs, strict=True):
                replayed += max(0, min(need, seq.num_computed) - start)
                again += max(0, seq.num_computed - start)
        return replayed, again - replayed
