"""Which positions of which sequences run next, inside the KV budget.

Older jobs go first. A job that needs a page takes it from the youngest, which waits and later catches up
exactly as after a fault: `_aim` is the only way that a sequence starts, whatever it lost and why.
"""

from bisect import bisect
from collections import deque
from collections.abc import Mapping, Sequence
from operator import attrgetter

from rayresume.core import recovery
from rayresume.core.batch import Batch
from rayresume.core.drafts import draft
from rayresume.core.messages import Fork, Free, Op, Open
from rayresume.core.request_state import ForwardJob, Job, Repair, Seq
from rayresume.core.runner import BLOCK_SIZE, CacheKind, RunnerInfo, Sample, blocks_for


class Scheduler:
    def __init__(self, layers: Sequence[range], max_sequences: int, max_batch_tokens: int) -> None:
        self.layers, self.max_sequences, self.max_batch_tokens = layers, max_sequences, max_batch_tokens
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self.held: list[Job] = []  # done, but their caches may be of use
        self.alone: Job | None = None  # while set, nothing else runs
        self.pages = self.free_pages = 0
        self.advances = 0  # positions that have come through for the first time
        self._traits: Sequence[RunnerInfo] = ()
        self._width = 0  # sequences running
        self._turn = 0  # of the latest job to start
        self._short = False  # a running job is waiting for a page
        self._ops: list[Op] = []

    def add(self, job: Job, after: int = 0) -> int:
        """Queue a job and return its turn. Callers that pass their last job's turn take turns with each other."""
        job.turn = max(self._turn, after) + 1
        self.waiting.insert(bisect(self.waiting, job.turn, key=attrgetter("turn")), job)
        return job.turn

    def drop(self, job: Job) -> None:
        """Forget a job, wherever it is, and free its pages."""
        job.done = True
        if job.room:
            self._evict(job)
        elif job in self.waiting:
            self.waiting.remove(job)

    def fail(self, job: Job, error: str) -> None:
        job.error = error
        self.drop(job)
        job.on_done(job)

    def isolate(self, job: Job | None) -> None:
        self.alone = job
        if job is not None and job not in self.running[:1]:
            if job.room:
                self.running.remove(job)
                self.running.insert(0, job)
            else:
                self.waiting = deque([job, *(other for other in self.waiting if other is not job)])

    def schedule(self, slots: int) -> Batch | None:
        """The next micro-batch, sized so that `slots` of them share the running sequences."""
        self._admit()
        batch, self._short = Batch(), False
        after: list[Op] = []  # these must follow the batch's pieces
        quota = -(-self._width // slots)
        for job in self.running[: 1 if self.alone else None]:
            if len(batch.pieces) >= quota or batch.rows >= self.max_batch_tokens:
                break
            ready = [seq for seq in job.sequences if not (seq.busy or seq.finish)]
            if not ready or not job.room:
                continue
            longest = len(ready[0].tokens) if job.width == 1 else max(len(seq.tokens) for seq in ready)
            if longest > job.room and not self._reserve(job, longest):
                self._short |= not job.done
                continue
            for seq in ready:
                if seq.awaiting is not None:
                    after += self._join(seq, seq.awaiting)
                elif batch.rows < self.max_batch_tokens:
                    self._extend(batch, seq)
        batch.ops, self._ops = self._ops, after
        return batch if batch.pieces or batch.ops or after else None

    def absorb(self, batch: Batch, samples: list[Sample]) -> None:
        """Take the last stage's answer to a batch."""
        pieces, sequences = batch.pieces, batch.sequences
        if batch.repairs:
            by_key = {seq.key: seq for seq in sequences}
            pieces = batch.share(len(self.layers) - 1)[0]
            sequences = [by_key[piece[0]] for piece in pieces]
        for seq, (_, start, tokens, sampled, scored), sample in zip(sequences, pieces, samples, strict=True):
            job, stop = seq.job, start + len(tokens)
            if job.done:
                continue
            if sample.error:
                self.fail(job, sample.error)
                continue
            if scored:
                job.take_scores(stop - scored, sample)
            known = min(stop, len(seq.tokens))
            if known > seq.reached:
                seq.reached, job.strikes = known, 0
                self.advances += 1
            if (sampled or stop == job.limit) and (turnover := job.advance(seq, sample)):
                self._ops += [Free(ended.key) for ended in turnover.ended]
                for child, parent in turnover.forked:
                    self._branch(child, parent)
            if job.done:
                self._retire(job)

    def census(self) -> list[Open]:
        """Begin a recovery: forget what was in flight, and list the sequences that the stages should hold."""
        for job in list(self.held):
            self._evict(job)
        self._ops = []
        return [seq.open() for job in self.running for seq in job.live()]

    def resume(self, info: Sequence[RunnerInfo], filled: Sequence[Mapping[int, int]]) -> None:
        """End a recovery, given what each stage says that it holds of the census."""
        self._traits = info
        self.pages = min(stage.pages for stage in info)
        self._state_pages = max(-(-stage.state_pages * self.pages // stage.pages) for stage in info)  # same share
        self._rewinds = all(stage.memory is not CacheKind.STATE for stage in info)
        self._shares = self._rewinds and all(stage.shares_pages for stage in info)
        self.free_pages = self.pages - sum(self._cost(job, job.room) for job in self.running)
        while self.free_pages < 0:  # the replacement has less memory
            self._preempt(self.running[-1])
        for job in self.running:
            self._start(job, filled)

    def backlog(self) -> tuple[int, int]:
        """The positions that stages have yet to run again: those that they replay, and all the others."""
        replayed = again = 0
        for seq in (seq for job in self.running for seq in job.live() if seq.awaiting is None):
            starts, needs = seq.repair.plan if seq.repair else ([seq.sent] * len(self.layers),) * 2
            for start, need in zip(starts, needs, strict=True):
                replayed += max(0, min(need, seq.reached) - max(start, seq.sent))
                again += max(0, seq.reached - max(start, seq.sent))
        return replayed, again - replayed

    # Pages

    def _cost(self, job: Job, positions: int) -> int:
        if not positions:
            return 0
        shared = (len(job.prompt) - 1) // BLOCK_SIZE if self._shares else 0
        return shared + job.width * (blocks_for(positions) - shared + self._state_pages)

    def _reserve(self, job: Job, positions: int, preempt: bool = True) -> bool:
        cost = self._cost(job, positions)
        if cost > self.pages:
            self.fail(job, f"The request needs {cost} pages of KV cache, and kv_cache_bytes allows {self.pages}.")
            return False
        more = cost - self._cost(job, job.room)
        while more > self.free_pages and self.held:
            self._evict(self.held[0])
        if preempt and more > self.free_pages:
            younger = self.running[self.running.index(job) + 1 :] if job.room else self.running[:]
            while more > self.free_pages and younger:
                victim = younger.pop()
                if not any(seq.busy for seq in victim.sequences):
                    self._preempt(victim)
        if more > self.free_pages:
            return False
        self.free_pages -= more
        job.room = blocks_for(positions) * BLOCK_SIZE
        return True

    def _preempt(self, job: Job) -> None:
        self._evict(job)
        self.waiting.insert(1 if self.waiting and self.waiting[0] is self.alone else 0, job)

    def _evict(self, job: Job) -> None:
        if job in self.held:
            self.held.remove(job)
        else:
            self.running.remove(job)
            self._width -= job.width
        self.free_pages += self._cost(job, job.room)
        job.room = 0
        self._ops += [Free(seq.key) for seq in job.live()]

    def _retire(self, job: Job) -> None:
        if job.raw:
            self.running.remove(job)
            self._width -= job.width
            self.held.append(job)
        else:
            self._evict(job)
        job.on_done(job)

    # Starting

    def _admit(self) -> None:
        """Start waiting jobs while they fit."""
        while self.waiting:
            job = self.waiting[0]
            urgent = job is self.alone
            if not urgent and (self.alone or self._short or 0 < self._width > self.max_sequences - job.width):
                break
            if not self._reserve(job, max(len(seq.tokens) for seq in job.sequences), preempt=urgent):
                if job.done:
                    continue
                break
            self.waiting.remove(job)
            self.running.insert(0 if urgent else len(self.running), job)
            self._width, self._turn = self._width + job.width, max(self._turn, job.turn)
            self._ops += [seq.open() for seq in job.live()]
            self._start(job, [{}] * len(self.layers))

    def _start(self, job: Job, filled: Sequence[Mapping[int, int]]) -> None:
        job.restart()
        lead, *siblings = job.live()
        self._aim(lead, self._inherit(job) or [stage.get(lead.key, 0) for stage in filled])
        starts, shared = lead.repair.plan.starts if lead.repair else [lead.sent] * len(filled), len(job.prompt) - 1
        for seq in siblings:
            held = [stage.get(seq.key, 0) for stage in filled]
            if self._shares and any(own and start < shared for own, start in zip(held, starts, strict=True)):
                # The lead rewrites the prompt's pages, and the budget has room for one copy.
                self._ops += [Free(seq.key), seq.open()]
                held = [0] * len(held)
            if self._rewinds and min(held) < shared:
                seq.awaiting = held
            else:
                self._aim(seq, held)

    def _inherit(self, job: Job) -> list[int] | None:
        """Start a forward pass from the caches of the one before it, if they are still there."""
        if not isinstance(job, ForwardJob):
            return None
        parent, job.parent = job.parent, None
        if parent is None or parent not in self.held:
            return None
        length = min(recovery.common_prefix(job.prompt, parent.prompt), job.unscored or 0)
        self._ops.append(Fork(job.sequences[0].key, parent.sequences[0].key, length))
        return [recovery.cut(stage.memory, len(parent.prompt), length) for stage in self._traits]

    def _join(self, seq: Seq, held: list[int]) -> list[Op]:
        """Share the prompt's pages with the first sibling, once that has been sent them."""
        lead, shared = seq.job.live()[0], len(seq.job.prompt) - 1
        if lead.sent < shared:
            return []
        self._aim(seq, [max(own, shared) for own in held])
        return [Fork(seq.key, lead.key, shared)]

    def _branch(self, child: Seq, parent: Seq) -> None:
        self._ops.append(child.open())
        if child is not parent:
            self._ops.append(Fork(child.key, parent.key, child.sent))

    def _aim(self, seq: Seq, held: list[int]) -> None:
        """Plan a sequence's way from what each stage holds of it to its next token."""
        job, target = seq.job, len(seq.tokens)
        memories = [stage.memory for stage in self._traits]
        held = [target if memory is CacheKind.NOTHING else own for memory, own in zip(memories, held, strict=True)]
        usable = list(held)
        if job.unscored is not None and seq is job.live()[0]:
            usable[-1] = min(held[-1], job.unscored)
        reads = [[], *(job.on_record(layers.start, seq.tokens) or [] for layers in self.layers[1:]), []]
        plan = recovery.plan(
            target,
            usable,
            cut=lambda stage, length: recovery.cut(memories[stage], held[stage], length, job.atomic),
            gap=lambda stage, position: recovery.gap(reads[stage], position),
            final=job.width == 1 and not job.raw and target + 1 >= job.limit,
        )
        recorded = [recovery.gap(reads[stage + 1], start) for stage, start in enumerate(plan.starts)]
        seq.sent, seq.awaiting = min(plan.starts), None
        in_step = max(*plan.starts, *plan.needs) == seq.sent
        seq.repair = None if in_step else Repair(plan, reads, recorded)

    def _extend(self, batch: Batch, seq: Seq) -> None:
        """Add as much of a sequence as the batch has room for."""
        job, start, target = seq.job, seq.sent, len(seq.tokens)
        spare = self.max_batch_tokens - batch.rows
        stop = min(target, start + spare)
        if stop < job.atomic:
            if batch.pieces:
                return
            stop = job.atomic
        tokens, samples, scored = seq.tokens[start:stop], 0, 0
        if job.unscored is not None and seq is job.live()[0]:
            scored = max(0, stop - max(start, job.unscored))
        if seq.repair:
            batch.repairs[seq.key] = seq.repair
        if stop == target:
            samples = int(target < job.limit)
            if job.options.prompt_lookup_num_tokens and self._rewinds and not seq.repair and not scored:
                drafts = self._draft(seq, min(job.limit - target - 1, spare - len(tokens)))
                tokens, samples = tokens + drafts, samples + len(drafts)
            seq.busy, seq.repair = True, None
        seq.sent = stop
        batch.sequences.append(seq)
        batch.pieces.append((seq.key, start, tokens, samples, scored))
        batch.rows += len(tokens)

    def _draft(self, seq: Seq, limit: int) -> list[int]:
        job = seq.job
        drafts = draft(seq.tokens[job.prefix :] if job.prefix else seq.tokens, job.options, limit) if limit > 0 else []
        needed = len(seq.tokens) + len(drafts)
        if needed > job.room and self._cost(job, needed) - self._cost(job, job.room) <= self.free_pages:
            self._reserve(job, needed)
        return drafts[: job.room - len(seq.tokens)]
