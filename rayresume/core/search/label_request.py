"""A request under `choice` inside the engine: a sequence for each node of the labels' trie that is being expanded."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

from rayresume.core.recovery import common_prefix
from rayresume.core.request import Json, Output, Score
from rayresume.core.request_state import Changes, ForkPoint, SequenceState
from rayresume.core.runner import Sample
from rayresume.core.search.labels import LabelSearch, LabelTrie, Path
from rayresume.core.search.search_request import SearchRequest


class Labels(NamedTuple):
    """What a request chooses among. A model that reasons first does so under the request's grammar."""

    trie: LabelTrie
    must_reason: bool = False
    opener: int | None = None  # the token with which it may choose to begin reasoning


class LabelRequest(SearchRequest):
    def with_labels(self, labels: Labels) -> Self:
        """Call it before `begin`."""
        self._labels = labels
        self.width = labels.trie.width
        return self

    def begin(self, checkpoint: Json | None = None) -> Self:
        saved = checkpoint or {"thought": [], "scores": [], "is_reasoning": self._labels.must_reason, "expanded": []}
        self._thought: list[int] = list(saved["thought"])  # the reasoning, which the labels follow
        self._thought_scores = [Score.from_json(score) for score in saved["scores"]]
        self._is_reasoning: bool = saved["is_reasoning"]
        self._search = LabelSearch(self._labels.trie, self.options)
        for node, scores in saved["expanded"]:
            self._search.expand(tuple(node), [Score.from_json(score) for score in scores])
        self._answers: dict[int, Sample] = {}
        self.sequences = [self._new_sequence(index, [*self._thought, *node]) for index, node in enumerate(self._next())]
        return self

    def checkpoint(self) -> Json:
        expanded = self._search.expanded
        return {
            "thought": list(self._thought),
            "scores": [score.to_json() for score in self._thought_scores],
            "is_reasoning": self._is_reasoning,
            "expanded": [[node, [score.to_json() for score in scores]] for node, scores in expanded.items()],
        }

    @property
    def progress(self) -> int:
        return len(self._thought) + len(self._search.expanded)

    def wanted(self, seq: SequenceState) -> Sequence[int]:
        if self._is_reasoning:
            return ()
        node = self._node_of(seq)
        tokens = self._labels.trie.children[node]
        return (*tokens, self._labels.opener) if self._may_reason(node) and self._labels.opener is not None else tokens

    def _node_of(self, seq: SequenceState) -> Path:
        return tuple(seq.tokens[len(self.prompt) + len(self._thought) :])

    def _may_reason(self, node: Path) -> bool:
        return self._labels.opener is not None and not (node or self._thought)

    def _has_room(self) -> bool:
        """Whether every label still fits after the reasoning."""
        return len(self.prompt) + len(self._thought) + self._labels.trie.longest <= self.max_length

    def _next(self) -> list[Path]:
        if not self._has_room():
            return []
        if self._is_reasoning:
            return [()]
        # The rotary frequencies switch once for all sequences, so those that need the first ones must come first.
        start = len(self.prompt) + len(self._thought)
        crosses_switch = self.rope_switch in range(start, start + self._labels.trie.longest)
        return self._search.next_nodes(by_level=crosses_switch)

    def add_sample(self, seq: SequenceState, sample: Sample) -> Changes | None:
        self._answers[seq.index] = sample
        if len(self._answers) < len(self.sequences):
            return None
        was_reasoning = self._is_reasoning
        for each in self.sequences:
            self._take(self._node_of(each), self._answers[each.index])
        self._answers = {}
        changes = self._move_to([[*self.prompt, *self._thought, *node] for node in self._next()])
        return changes._replace(reopened=()) if was_reasoning and self._is_reasoning else changes

    def _take(self, node: Path, sample: Sample) -> None:
        if self._is_reasoning:
            self._thought += [*sample.tokens, *sample.forced]
            self._thought_scores += sample.scores
            self._is_reasoning = not sample.stopped
            return
        scores = [candidate.score for candidate in sample.candidates if candidate.score]
        if self._may_reason(node):
            opening = scores.pop()
            if opening.logprob > max(score.logprob for score in scores):
                self._thought = [sample.candidates[-1].token]
                self._thought_scores = [opening]
                self._is_reasoning = True
                return
        self._search.expand(node, scores)

    def _move_to(self, targets: list[list[int]]) -> Changes:
        """Have a sequence with each of these lists of tokens. One that continues an old one takes over its caches."""
        unclaimed = dict.fromkeys(self.sequences)
        heirs: dict[int, SequenceState] = {}
        for index, tokens in enumerate(targets):
            old = next((seq for seq in unclaimed if tokens[: len(seq.tokens)] == seq.tokens), None)
            if old is not None:
                del unclaimed[old]
                heirs[index] = old
        computed = {seq: seq.tokens for seq in heirs.values()}

        self.sequences = []
        for index, tokens in enumerate(targets):
            seq = heirs.get(index) or self._branch(tokens, computed)
            seq.index = index
            seq.tokens = tokens
            self.sequences.append(seq)
        return Changes(ended=list(unclaimed), reopened=list(heirs.values()))

    def _branch(self, tokens: list[int], computed: dict[SequenceState, list[int]]) -> SequenceState:
        """A new sequence, which starts from the cache that has the most of its tokens."""
        seq = self._new_sequence(0)
        shared = {other: common_prefix(known, tokens[:-1]) for other, known in computed.items()}
        if shared:
            source = max(shared, key=shared.__getitem__)
            seq.fork_from = ForkPoint(source, shared[source])
            seq.num_computed = shared[source]
            seq.names = source.names.copy(shared[source])
        elif self.sequences:  # the first finds the prompt in the prefix cache, or runs it again
            seq.fork_from = ForkPoint(self.sequences[0], len(self.prompt) + len(self._thought) - 1)
        return seq

    def outputs(self) -> list[Output]:
        if self.sequences:
            return [self._output([], [], "cancelled")]
        if not self._has_room():
            return [self._output(self._thought, self._thought_scores, "length")]
        probs = self._search.probs()
        return [
            replace(self._output([*self._thought, *path], [*self._thought_scores, *scores], "stop"), probs=probs)
            for path, scores in self._search.winners()
        ]
