"""A request under `choice` inside the engine. It has a sequence for each node of the trie that is being expanded.

A model that reasons does that first, in a single sequence, and the labels then follow the reasoning. So a sequence's
tokens are the prompt, the reasoning (often none), and the path to its node.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

from rayresume.core.recovery import common_prefix
from rayresume.core.request import Json, Output, Score
from rayresume.core.request_state import Changes, ForkPoint, SequenceState
from rayresume.core.runner import OutputKind, Sample
from rayresume.core.search.labels import ROOT, LabelSearch, LabelTrie, Path
from rayresume.core.search.search_request import SearchRequest


class Labels(NamedTuple):
    """What a request chooses among. A model that reasons first does so under the request's grammar."""

    trie: LabelTrie
    must_reason: bool = False
    opener: int | None = None  # if the model is free to reason or not, the token with which it would begin


class LabelRequest(SearchRequest):
    """Make one with `LabelRequest(...).with_labels(labels).begin()`."""

    def with_labels(self, labels: Labels) -> Self:
        self._labels = labels
        self.width = labels.trie.width
        return self

    def begin(self, checkpoint: Json | None = None) -> Self:
        self._thought: list[int] = []  # the tokens of the reasoning
        self._thought_scores: list[Score] = []
        self._is_reasoning = self._labels.must_reason
        self._search = LabelSearch(self._labels.trie, self.options)
        if checkpoint:
            self._load(checkpoint)
        self._answers = {}
        self.sequences = [
            self._new_sequence(index, [*self._thought, *node]) for index, node in enumerate(self._next_nodes())
        ]
        return self

    def checkpoint(self) -> Json:
        expanded = self._search.expanded
        return {
            "thought": list(self._thought),
            "scores": [score.to_json() for score in self._thought_scores],
            "is_reasoning": self._is_reasoning,
            "expanded": [[node, [score.to_json() for score in scores]] for node, scores in expanded.items()],
        }

    def _load(self, checkpoint: Json) -> None:
        self._thought = list(checkpoint["thought"])
        self._thought_scores = [Score.from_json(score) for score in checkpoint["scores"]]
        self._is_reasoning = checkpoint["is_reasoning"]
        for node, scores in checkpoint["expanded"]:
            self._search.expand(tuple(node), [Score.from_json(score) for score in scores])

    @property
    def progress(self) -> int:
        return len(self._thought) + len(self._search.expanded)

    # What to ask the model

    @property
    def step_output_kind(self) -> OutputKind:
        return OutputKind.TOKENS if self._is_reasoning else OutputKind.CANDIDATES

    def wanted(self, seq: SequenceState) -> Sequence[int]:
        """The tokens of a node's children. If the model may begin to reason there, the opener comes last."""
        if self._is_reasoning:
            return ()
        node = self._node_of(seq)
        tokens = self._labels.trie.children[node]
        opener = self._opener_at(node)
        return tokens if opener is None else (*tokens, opener)

    @property
    def _label_start(self) -> int:
        """The position of a label's first token."""
        return len(self.prompt) + len(self._thought)

    def _node_of(self, seq: SequenceState) -> Path:
        return tuple(seq.tokens[self._label_start :])

    def _opener_at(self, node: Path) -> int | None:
        """The token with which the model may begin to reason at this node. It can do so only right after the prompt."""
        if node == ROOT and not self._thought:
            return self._labels.opener
        return None

    def _labels_fit(self) -> bool:
        """Whether every label still fits into the request's length after the reasoning."""
        return self._label_start + self._labels.trie.longest <= self.max_length

    def _next_nodes(self) -> list[Path]:
        """The nodes that need a sequence in the next step. There are none if the request is over."""
        if not self._labels_fit():
            return []
        if self._is_reasoning:
            return [ROOT]
        # The rotary frequencies switch once, for all sequences. So nodes that need the first ones must go first.
        label_positions = range(self._label_start, self._label_start + self._labels.trie.longest)
        crosses_switch = self.rope_switch in label_positions
        return self._search.next_nodes(by_level=crosses_switch)

    # Taking the answers

    def _advance(self, answers: list[Sample]) -> Changes:
        was_reasoning = self._is_reasoning
        for seq, answer in zip(self.sequences, answers, strict=True):
            if self._is_reasoning:
                self._take_reasoning(answer)
            else:
                self._take_scores(self._node_of(seq), answer)

        changes = self._move_to([[*self.prompt.tokens, *self._thought, *node] for node in self._next_nodes()])
        if was_reasoning and self._is_reasoning:  # the one sequence just goes on, so its context is the same
            return changes._replace(reopened=())
        return changes

    def _take_reasoning(self, sample: Sample) -> None:
        self._thought += [*sample.tokens, *sample.forced]
        self._thought_scores += sample.scores
        self._is_reasoning = not sample.stopped

    def _take_scores(self, node: Path, sample: Sample) -> None:
        """Expand a node. But if the opener is likelier than the first token of every label, begin to reason."""
        scores = [candidate.score for candidate in sample.candidates if candidate.score]
        if self._opener_at(node) is not None:
            opener_score = scores.pop()
            if opener_score.logprob > max(score.logprob for score in scores):
                self._thought = [sample.candidates[-1].token]
                self._thought_scores = [opener_score]
                self._is_reasoning = True
                return
        self._search.expand(node, scores)

    def _move_to(self, targets: list[list[int]]) -> Changes:
        """Replace the sequences with one for each of these lists of tokens.

        If a target continues an old sequence, that sequence is reused, with its caches. Other targets fork.
        """
        unclaimed = dict.fromkeys(self.sequences)  # an ordered set
        reused: dict[int, SequenceState] = {}  # by the target's index
        for index, tokens in enumerate(targets):
            for old in unclaimed:
                if tokens[: len(old.tokens)] == old.tokens:
                    del unclaimed[old]
                    reused[index] = old
                    break
        cached_tokens = {seq: seq.tokens for seq in reused.values()}  # taken before their tokens are replaced

        self.sequences = []
        for index, tokens in enumerate(targets):
            seq = reused.get(index) or self._branch(tokens, cached_tokens)
            seq.index = index
            seq.tokens = tokens
            self.sequences.append(seq)
        return Changes(ended=list(unclaimed), reopened=list(reused.values()))

    def _branch(self, tokens: list[int], cached_tokens: dict[SequenceState, list[int]]) -> SequenceState:
        """A new sequence for `tokens`. It forks from the reused sequence whose cache has the most of them."""
        seq = self._new_sequence(0)
        shared = {other: common_prefix(cached, tokens[:-1]) for other, cached in cached_tokens.items()}
        if shared:
            parent = max(shared, key=shared.__getitem__)
            length = shared[parent]
            seq.fork_from = ForkPoint(parent, length)
            seq.num_computed = length
            seq.names = parent.names.copy(length)
        elif self.sequences:
            # No sequence was reused. The first new one finds the prompt in the prefix cache, or runs it again.
            seq.fork_from = ForkPoint(self.sequences[0], self._label_start - 1)
        return seq

    def _final_outputs(self) -> list[Output]:
        if not self._labels_fit():
            return [self._output(self._thought, self._thought_scores, "length")]
        probs = self._search.probs()
        outputs = []
        for path, scores in self._search.winners():
            output = self._output([*self._thought, *path], [*self._thought_scores, *scores], "stop")
            outputs.append(replace(output, probs=probs))
        return outputs
