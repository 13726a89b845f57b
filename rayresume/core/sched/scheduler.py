"""Which positions of which sequences run next, inside the KV budget.

The engine calls `schedule` for a batch, sends that through the stages, and gives the answer to `update`. After a fault,
it calls `begin_recovery`, asks the stages what they still hold, and gives their answers to `end_recovery`.

Every sequence starts in the same way, through `_plan`, whether it is new, was preempted, or lost a stage. It is planned
just before its first piece. So it reuses whatever has been sent for the sequences ahead of it, even in the same batch.

The scheduler runs ahead of the stages. While a sequence's token is still being sampled, its next position is scheduled
with a placeholder. A stop is then seen late, and the surplus tokens are dropped.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from rayresume.core import recovery
from rayresume.core.blocks import BLOCK_SIZE
from rayresume.core.messages import PLACEHOLDER, Open, Read, StepOutput
from rayresume.core.recovery import CatchUp, Held
from rayresume.core.request_state import Changes, RequestState, RequestStatus, SequenceState
from rayresume.core.runner import RunnerInfo, Sample
from rayresume.core.sched.batch import Batch
from rayresume.core.sched.queues import RequestQueues
from rayresume.core.stats import Repeated

# The most placeholders of one sequence that may be in flight. With only one, a lone sequence would wait for the engine.
MAX_PLACEHOLDERS = 2


class Scheduler(RequestQueues):
    """Makes one replica's batches. It sends nothing itself, and touches no tensor."""

    def __init__(
        self, layers: Sequence[range], max_sequences: int, max_batch_tokens: int, prefix_cache: bool = True
    ) -> None:
        super().__init__(max_sequences, prefix_cache)
        self.layers = layers  # one range for each stage
        self.max_batch_tokens = max_batch_tokens
        self.num_advances = 0  # pieces that have brought a sequence further than it had ever been

        self.repeated = Repeated()  # what was planned to run again in this epoch

        self._num_batches = 0
        self._num_answered = 0  # batches are answered in order, so those from this number on are in flight

    # Making a batch

    def schedule(self) -> Batch | None:
        """The next batch, or None if there is nothing to send."""
        self._start_waiting()
        if not self.running and not self._retained:
            self.caches.check_no_leaks()

        # A placeholder makes the first stage wait until the last stage has sampled its token. With n stages, a token
        # from a batch that is at least n back is ready in time. Newer ones are allowed only if the batch stays empty.
        batch = Batch(self._num_batches)
        latest_without_wait = batch.number - len(self.layers)
        for latest_dependency in range(latest_without_wait, batch.number):
            self._fill(batch, latest_dependency)
            if batch.pieces:
                break
        batch.ops = self.caches.take_ops()

        # States are kept, and sequences fork, from what this batch computes. So those ops go into the next batch.
        if self.caches.capacity.num_kept_states:
            for seq in batch.sequences:
                self.caches.keep_state_if_due(seq)
        wide_requests = dict.fromkeys(seq.request for seq in batch.sequences if seq.request.width > 1)
        for request in wide_requests:
            self._fork(request)

        if not batch.pieces and not batch.ops:
            return None
        self._num_batches += 1
        return batch

    def _fill(self, batch: Batch, latest_dependency: int) -> None:
        """Add pieces to a batch. Its placeholders may stand only for tokens of batches up to `latest_dependency`."""
        self._out_of_blocks = False
        # A batch takes an equal share of the running sequences, so that there is a batch for every stage.
        max_pieces = math.ceil(self._num_sequences / len(self.layers))
        # This is a copy, because a request that needs blocks may preempt those after it.
        requests = self.running[:1] if self.isolated else self.running.copy()
        for request in requests:
            if len(batch.pieces) >= max_pieces or batch.num_tokens >= self.max_batch_tokens:
                break
            if request.status is RequestStatus.RUNNING:
                self._add_request(batch, request, latest_dependency)

    def _add_request(self, batch: Batch, request: RequestState, latest_dependency: int) -> None:
        """Add a piece for each of a running request's sequences that is ready to go on."""
        # Reserving may set the request aside, and that must happen before any of its pieces is in the batch.
        has_blocks = False
        if request.width > 1:
            has_blocks = self._reserve(request, preempt=True)
            if request.status is not RequestStatus.RUNNING:
                return

        for seq in request.sequences:
            if seq.finish_reason or batch.num_tokens >= self.max_batch_tokens:
                continue
            length = len(seq.tokens)
            if length >= request.horizon and request.horizon > len(request.prompt):
                continue  # it waits for the other sequences to reach the switch of rotary frequencies

            if seq.num_scheduled >= length:  # its next token is still being sampled
                if seq.last_batch <= latest_dependency and request.runs_ahead(seq):
                    self._add_placeholder(batch, seq)
                continue

            if not has_blocks:
                has_blocks = self._reserve(request, preempt=True)
            if has_blocks and seq.fork_from:
                continue  # it waits for its parent's positions to be sent
            if not has_blocks or not self._add_known_tokens(batch, seq):
                if request.status is RequestStatus.RUNNING:
                    self._out_of_blocks = True
                return

    def _add_placeholder(self, batch: Batch, seq: SequenceState) -> None:
        """Add the position of a token that is still being sampled, and positions for the drafts that may follow it."""
        request = seq.request
        start = seq.num_scheduled
        num_positions = 1
        if seq.drafts and self.caches.capacity.rewinds:
            # These drafts went into a piece that is in flight. Its answer is likely to bring as many again.
            num_positions += max(len(seq.drafts), request.options.prompt_lookup_num_tokens)

        last_stop = request.horizon - 1  # a sequence's last token is never run
        if start >= last_stop:
            return
        if start >= len(seq.tokens) + MAX_PLACEHOLDERS * num_positions:
            return

        room = self.max_batch_tokens - batch.num_tokens
        stop = min(start + num_positions, start + room, last_stop)
        enters_new_block = (start - 1) // BLOCK_SIZE != (stop - 1) // BLOCK_SIZE
        if enters_new_block and not self.caches.extend_if_free(seq, start, stop):
            return
        batch.depends_on.add(seq.last_batch)
        batch.add(seq, PLACEHOLDER, samples=stop - start)

    def _add_known_tokens(self, batch: Batch, seq: SequenceState) -> bool:
        """Add as many of a sequence's known tokens as the batch has room for. Returns False if they get no blocks."""
        kept_states = self.caches.kept_states
        needs_plan = seq.held_before_plan is not None
        if needs_plan:
            may_wait = not seq.request.has_run and not self.isolated  # In isolation, no other request would run.
            if may_wait and kept_states.is_on_its_way(seq):
                return True  # It starts from that state in a later batch.
            self._plan(seq)
        request = seq.request
        length = len(seq.tokens)
        room = self.max_batch_tokens - batch.num_tokens

        # Decide where the piece ends.
        start = seq.num_scheduled
        stop = min(kept_states.planned_length(seq) or length, start + room)
        unsplittable = request.prompt.layout.unsplittable_length
        if stop < unsplittable:  # these positions wait for an empty batch, and overfill it
            if batch.pieces:
                return True
            stop = unsplittable
        stop = self._make_room_in_windows(seq, start, stop)
        if stop == start:
            return False
        if seq.catch_up:
            stop = seq.catch_up.piece_stop(start, stop)
        self.caches.extend_windows(seq, start, stop)

        # Decide what the last stage does with it.
        tokens = seq.tokens[start:stop]
        samples = 0
        if stop == length and length < request.max_length:
            drafts = self._reserve_drafts(seq, room)
            tokens += drafts
            samples = 1 + len(drafts)
        scored = 0
        if request.scores_prompt(seq):
            first_scored = max(start, request.first_unscored or 0)
            scored = max(0, stop - first_scored)
        batch.add(seq, tokens, samples, scored)

        # Note what the stages will hold once they have run it.
        if seq.catch_up:
            batch.catch_ups[seq.key] = seq.catch_up
            self._advance_catch_up(seq, seq.catch_up, start, stop)
        else:
            self.caches.mark(seq, seq.num_marked, stop)
            seq.num_marked = stop
        return True

    def _reserve_drafts(self, seq: SequenceState, room: int) -> Sequence[int]:
        """The drafts to check after a sequence's last token. There are none if their blocks are not free."""
        if not seq.drafts or not self.caches.capacity.rewinds:  # a wrong draft must be cut from the caches again
            return ()
        length = len(seq.tokens)
        max_samples = min(seq.request.horizon - length, room)
        drafts = seq.drafts[: max_samples - 1]
        if drafts and self.caches.extend_if_free(seq, length, length + len(drafts)):
            return drafts
        return ()

    def _make_room_in_windows(self, seq: SequenceState, start: int, stop: int) -> int:
        """How far towards `stop` a piece can go with the blocks that are free for its windows.

        If not even the shortest piece fits, other requests are preempted. Returns `start` if that does not help.
        """
        request = seq.request
        least_stop = max(start + 1, request.prompt.layout.unsplittable_length)
        while True:
            reach = self.caches.reach(seq, start, stop)
            if reach >= least_stop:
                return reach
            if any(other.last_batch >= self._num_answered for other in request.sequences):
                return start  # one of the request's pieces is in flight, and its answer may release some blocks
            if self._set_aside_if_too_large(request):
                return start
            if not self._make_room(request, preempt=True):
                if self.running == [request]:
                    self._restart_or_set_aside(request)
                return start

    def _advance_catch_up(self, seq: SequenceState, catch_up: CatchUp, start: int, stop: int) -> None:
        """Note what each stage runs of the piece `start..stop`, and skip to the next position that any stage needs."""
        for stage in range(len(self.layers)):
            share = catch_up.share(stage, start, stop)
            self.caches.mark(seq, share.start, share.stop, stage)
        if stop < len(seq.tokens):
            seq.num_scheduled = catch_up.next_position(stop)
        else:
            seq.num_scheduled = stop
            seq.catch_up = None
        seq.num_marked = seq.num_scheduled

    # Taking an answer

    def update(self, batch: Batch, output: StepOutput) -> None:
        """Take the last stage's answer to a batch."""
        for seq, (key, start, tokens, samples, scored) in zip(batch.sequences, batch.pieces, strict=True):
            if seq.key != key:  # it has ended, or has been preempted, since the batch was sent
                continue
            request = seq.request
            sample = output.details.get(key)
            if sample is None:  # the answer is a single token, or nothing
                new_tokens: Any = (output.tokens[key],) if samples else ()
                sample = Sample(new_tokens)

            if sample.is_set_aside:
                self.set_aside(request, f"Its {sample.error}.")
                continue
            if sample.error:
                self.fail(request, sample.error, sample.error_code)
                continue

            stop = start + len(tokens)
            if scored:
                request.add_prompt_scores(stop - scored, sample)
            num_computed = min(stop, len(seq.tokens))  # drafts don't count
            if num_computed > seq.num_computed:
                seq.num_computed = num_computed
                self.num_advances += 1

            if samples > 1:
                self._settle_drafts(seq, sample, samples)
            # A request that wants no new token gets no sample. It ends when its last position has run.
            if samples or stop >= request.max_length:
                self._take_sample(batch, seq, sample)

        self._num_answered = batch.number + 1
        if self.caches.has_windows:
            self._release_windows(batch)

    def _settle_drafts(self, seq: SequenceState, sample: Sample, num_samples: int) -> None:
        """Take back the positions of a piece that held wrong drafts, or were not used."""
        seq.num_scheduled -= num_samples - len(sample.tokens)
        self.totals.tokens_drafted += min(num_samples - 1, len(seq.drafts))
        self.totals.drafts_accepted += len(sample.tokens) - 1

    def _take_sample(self, batch: Batch, seq: SequenceState, sample: Sample) -> None:
        request = seq.request
        if sample.forced and seq.last_batch > batch.number:
            # Placeholders are in flight at the positions of the forced tokens, and will bring the same tokens again.
            sample = sample._replace(forced=(), stopped=False, drafts=())
            seq.num_free_samples = 0

        changes = request.add_sample(seq, sample)
        if changes is not None:
            self._apply_changes(request, changes)
        elif sample.tokens:
            request.listener.on_tokens(seq)

        if request.rope_switch is not None and request.is_due_to_switch():
            self._preempt(request)
            request.switch_rope()

    def _apply_changes(self, request: RequestState, changes: Changes) -> None:
        self.caches.free(changes.ended)
        self._next_did_not_fit = False
        for seq in changes.reopened:
            self.caches.reopen(seq)
        if not request.live():
            self._finish(request)

    def _release_windows(self, batch: Batch) -> None:
        """Release the blocks that have left the windows of an answered batch's sequences.

        This can't be done when the batch is scheduled: after a fault, the stages go on from the last answered batch.
        """
        for seq, (key, start, tokens, _, _) in zip(batch.sequences, batch.pieces, strict=True):
            if seq.key == key:
                next_position = min(start + len(tokens), seq.num_scheduled, len(seq.tokens) - 1)
                self.caches.release(seq, next_position)

    # Planning where a sequence starts

    def _plan(self, seq: SequenceState) -> None:
        """Plan what each stage must run, from what it holds of a sequence, to get the sequence's next token."""
        request = seq.request
        length = len(seq.tokens)

        # The last stage must run the last position, and any earlier one whose score is still due.
        first_wanted = length - 1
        if request.scores_prompt(seq) and request.first_unscored is not None:
            first_wanted = min(request.first_unscored, first_wanted)

        held = self.caches.reuse_prefix(seq, limit=first_wanted)
        reads = self._find_records(seq, first_wanted, held)
        is_final = request.width == 1 and not request.keeps_cache and length + 1 >= request.max_length
        runs = recovery.plan(range(first_wanted, length), held, reads, final=is_final)
        catch_up = CatchUp(runs, reads)

        # If all stages run the same positions and replay nothing, this is an ordinary prefill, which needs no plan.
        start = catch_up.next_position(0)
        is_prefill = not any(reads) and all(stage_runs == [range(start, length)] for stage_runs in runs)
        seq.catch_up = None if is_prefill else catch_up
        seq.held_before_plan = None
        seq.num_scheduled = start
        seq.num_marked = start
        # A state can be kept only where all stages stop together.
        planned_length = self.caches.kept_states.planned_length(seq) or 0
        if not is_prefill or planned_length <= max(start, request.prompt.layout.unsplittable_length):
            self.caches.kept_states.cancel(seq)

        if not request.has_run:
            request.has_run = True
            request.cached_tokens = max(0, start - request.prompt.layout.text_start)
            self.totals.tokens_cached += request.cached_tokens
        self._count_repeated_work(seq, catch_up)

    def _find_records(self, seq: SequenceState, first_wanted: int, held: Sequence[Held]) -> list[list[Read]]:
        """What is on record of a sequence at each boundary, in the form of `CatchUp.reads`."""
        reads: list[list[Read]] = [[] for _ in range(len(held) + 1)]
        request = seq.request
        if not request.has_run:  # all stages of a new request start at one position, so records are no help
            return reads
        last = len(seq.tokens) - 1
        if first_wanted == last and all(stage.length == last for stage in held):  # such as a new beam
            return reads
        for stage in range(1, len(self.layers)):  # the first stage's input is the tokens
            reads[stage] = request.listener.find_records(seq, self.layers[stage].start)
        return reads

    def _count_repeated_work(self, seq: SequenceState, catch_up: CatchUp) -> None:
        """Count the planned positions that have been computed before, as replayed or as recomputed."""
        for stage, stage_runs in enumerate(catch_up.runs):
            for run in recovery.clip(stage_runs, 0, seq.num_computed):
                gaps = recovery.gaps(catch_up.reads[stage], run.start, run.stop)
                num_unrecorded = sum(map(len, gaps))
                repeated = Repeated(replayed=len(run) - num_unrecorded, recomputed=num_unrecorded)
                self.repeated += repeated
                seq.request.repeated += repeated

    # Recovering from a fault

    def begin_recovery(self) -> list[Open]:
        """Forget what was in flight, and list the sequences that the stages should hold."""
        for request in list(self._retained):
            self.abort(request)
        self.caches.take_ops()  # the list that is returned replaces them
        self._num_answered = self._num_batches
        return [self.caches.describe(seq) for seq in self.cached_sequences()]

    def cached_sequences(self) -> list[SequenceState]:
        """The running sequences that have blocks."""
        return [seq for seq in self._running_sequences() if seq in self.caches]

    def end_recovery(self, runners: Sequence[RunnerInfo], cached: Sequence[Mapping[int, int]]) -> None:
        """Go on from what the stages report. For each stage, `cached` maps a key to the positions that it holds."""
        self.repeated = Repeated()
        self._next_did_not_fit = False

        keys_that_do_not_fit = self.caches.reset(runners, self._running_sequences(), cached)
        # Each preempted request goes to the front of the queue, so going backwards keeps them in order.
        for request in self.running[::-1]:
            if any(seq.key in keys_that_do_not_fit for seq in request.sequences):
                self._preempt(request)
        for request in self.running:
            request.restart(share_prompt=self.caches.capacity.rewinds)

    def is_catching_up(self) -> bool:
        """Whether any running sequence has yet to be scheduled as far as it had got before."""
        return any(seq.catch_up or seq.num_scheduled < seq.num_computed for seq in self._running_sequences())

    def _running_sequences(self) -> list[SequenceState]:
        return [seq for request in self.running for seq in request.live()]
