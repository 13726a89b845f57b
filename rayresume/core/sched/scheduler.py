"""Which positions of which sequences run next, inside the KV budget.

A preempted request catches up exactly as after a fault: `_plan` is the only way that a sequence starts, whatever it
lost and why. It is planned just before its first piece, so it reuses whatever those ahead of it have been sent, even in
the same batch.

The scheduler runs ahead of the stages. While a sequence's token is still being sampled, its next position is scheduled
with a placeholder. A stop is then seen late, and the surplus tokens are dropped.
"""

from collections.abc import Mapping, Sequence
from typing import cast

from rayresume.core import recovery
from rayresume.core.blocks import BLOCK_SIZE
from rayresume.core.messages import PLACEHOLDER, Open, Read, StepOutput
from rayresume.core.recovery import CatchUp
from rayresume.core.request_state import RequestStatus, SequenceState
from rayresume.core.runner import RunnerInfo, Sample
from rayresume.core.sched.batch import Batch
from rayresume.core.sched.queues import RequestQueues

MAX_PLACEHOLDERS = 2  # of one sequence in flight. With one, a lone sequence would still wait for the engine.


class Scheduler(RequestQueues):
    def __init__(
        self, layers: Sequence[range], max_sequences: int, max_batch_tokens: int, prefix_cache: bool = True
    ) -> None:
        super().__init__(max_sequences, prefix_cache)
        self.layers, self.max_batch_tokens = layers, max_batch_tokens
        self.num_advances = 0  # pieces that have brought a sequence further than it had ever been
        self.num_replayed = self.num_recomputed = 0  # positions planned to run again in this epoch, over all stages
        self._num_batches = self._num_answered = 0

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
            if sample.is_set_aside:
                self.set_aside(request, f"Its {sample.error}.")
                continue
            if sample.error:
                self.fail(request, sample.error, sample.error_code)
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
            if sample.forced and seq.last_batch > batch.number:  # the placeholders in flight will bring them again
                sample = sample._replace(forced=(), stopped=False, drafts=())
                seq.num_free_samples = 0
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
            if request.is_due_to_switch():
                self._set_status(request, RequestStatus.PREEMPTED)
                request.switch_rope()
        self._num_answered = batch.number + 1
        if self.caches.has_windows:  # not when scheduled: after a fault, the stages go on from here
            for seq, (key, start, tokens, _, _) in zip(batch.sequences, batch.pieces, strict=True):
                if seq.key == key:
                    self.caches.release(seq, min(start + len(tokens), seq.num_scheduled, len(seq.tokens) - 1))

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
                if len(seq.tokens) >= request.horizon > len(request.prompt):  # it waits for the others to get there
                    continue
                if seq.num_scheduled >= len(seq.tokens):
                    if request.runs_ahead(seq) and seq.last_batch <= due:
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
        if start + 1 >= request.horizon or start >= len(seq.tokens) + MAX_PLACEHOLDERS * samples:
            return
        stop = min(start + samples, request.horizon - 1, start + self.max_batch_tokens - batch.num_tokens)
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
        drafts = seq.drafts[: min(request.horizon - length, room) - 1] if self.caches.capacity.rewinds else ()
        if drafts and samples and self.caches.extend_if_free(seq, stop, stop + len(drafts)):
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
