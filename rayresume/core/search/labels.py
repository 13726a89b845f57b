"""The option `choice`, which compares whole labels by their likelihood after the prompt.

The labels' tokens form a trie. To expand a node is to ask the model for the log-probability of each of its children. A
small trie is expanded whole. A large one is expanded best first, until no label that is left could win.

A label is referred to by its number, which is its place in the trie's list of labels.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from rayresume.core.options import Options
from rayresume.core.random import gumbel, keyed_uniforms
from rayresume.core.request import Score
from rayresume.errors import UsageError

Path = tuple[int, ...]  # a node, as the tokens that lead to it from the trie's root
ROOT: Path = ()

MAX_SCORED_WHOLE = 256  # a trie with up to this many labels is small
MAX_WIDTH_WHOLE = 64  # the most nodes of a small trie that are expanded in one step
MAX_WIDTH_SEARCHED = 16  # the same for a large trie
LEAST_LEFT = 1e-9  # the share of its likelihood that a label keeps, even if rounding gives it all to longer labels


class LabelTrie:
    """The tokens of all labels. A trie never changes, so requests share it."""

    def __init__(self, spellings: Mapping[str, Path]) -> None:
        self.labels = list(spellings)
        self.paths = list(spellings.values())
        self.label_at = {path: label for label, path in enumerate(self.paths)}
        self.longest = max(map(len, self.paths))
        self.is_small = len(self.labels) <= MAX_SCORED_WHOLE

        children: dict[Path, dict[int, None]] = defaultdict(dict)  # each value is an ordered set
        below: dict[Path, list[int]] = defaultdict(list)
        for label, path in enumerate(self.paths):
            for depth, token in enumerate(path):
                node = path[:depth]
                children[node][token] = None
                below[node].append(label)
        # For each inner node: the tokens that lead to its children, and the labels that lie under it.
        self.children = {node: tuple(tokens) for node, tokens in children.items()}
        self.below = {node: np.array(labels) for node, labels in below.items()}

        # No more nodes can wait to be expanded than there are inner nodes with no inner node under them.
        parents_of_inner_nodes = {node[:-1] for node in self.children if node != ROOT}
        num_branches = len(self.children.keys() - parents_of_inner_nodes)
        max_width = MAX_WIDTH_WHOLE if self.is_small else MAX_WIDTH_SEARCHED
        self.width = min(num_branches, max_width)  # the most nodes that are expanded in one step

    def labels_above(self, node: Path) -> Iterator[int]:
        """The labels that `node` begins with, longest first. If the node is itself a label, that is included."""
        for depth in range(len(node), 0, -1):
            if node[:depth] in self.label_at:
                yield self.label_at[node[:depth]]


@lru_cache(maxsize=64)
def trie_of(
    labels: tuple[str, ...], spell: Callable[[str], list[int] | None], space: str, start: Path, banned: tuple[Path, ...]
) -> LabelTrie | None:
    """The trie of these labels, or None if `spell` has no tokens for one of them.

    A label's path is `start`, followed by the tokens of `space` and the label's text. A label that holds one of the
    `banned` runs of tokens is left out.
    """
    banned_runs = set(banned)
    banned_lengths = {len(run) for run in banned_runs}
    spellings = {}
    for label in labels:
        tokens = spell(space + label)
        if not tokens:
            return None
        if banned_runs.isdisjoint(_runs_in(tokens, banned_lengths)):
            spellings[label] = (*start, *tokens)
    if not spellings:
        raise UsageError("No label can be chosen: bad_words_ids and suppress_tokens rule out every one.")
    return LabelTrie(spellings)


def _runs_in(tokens: list[int], lengths: set[int]) -> Iterator[Path]:
    """The runs of consecutive tokens that have one of these lengths, or that are cut short by the end."""
    for length in lengths:
        for start in range(len(tokens)):
            yield tuple(tokens[start : start + length])


class LabelSearch:
    """One request's comparison of the labels.

    A ranking orders the labels by their merit: the log-likelihood divided by the temperature, plus some noise. With
    Gumbel noise, the best label of a ranking is a draw from the labels' probabilities. With none, it is the likeliest.
    """

    def __init__(self, trie: LabelTrie, options: Options) -> None:
        self._trie = trie
        self._temperature = max(options.temperature, 1e-20) if options.do_sample else 1.0

        # Beams ask for the best few labels of one ranking. Samples are independent, so each has a ranking of its own.
        if options.num_beams > 1:
            num_rankings = 1
            self._num_places = options.num_return_sequences
        else:
            num_rankings = options.num_return_sequences
            self._num_places = 1
        self._noise = np.zeros((1, len(trie.labels)))  # [rankings, labels]
        if options.do_sample:
            keys = [(options.seed or 0, index, 0) for index in range(num_rankings)]
            self._noise = gumbel(keyed_uniforms(keys, len(trie.labels)))

        self.expanded: dict[Path, list[Score]] = {}  # the scores of each expanded node's children
        # A node is reached once its parent has been expanded.
        self._scores: dict[Path, Score] = {}  # the score of each reached node's last token
        self._totals: dict[Path, float] = {ROOT: 0.0}  # the log-likelihood of each reached node
        self._reached_labels: list[int] = []
        # The inner nodes that are reached but not yet expanded, each with its `_bound`.
        self._open: dict[Path, NDArray[np.float64]] = {ROOT: np.full(len(self._noise), math.inf)}

    def expand(self, node: Path, scores: list[Score]) -> None:
        """Take the scores of an open node's children, which are in the trie's order."""
        trie = self._trie
        self.expanded[node] = scores
        del self._open[node]
        for token, score in zip(trie.children[node], scores, strict=True):
            child = (*node, token)
            self._scores[child] = score
            self._totals[child] = self._totals[node] + score.logprob
            if child in trie.label_at:
                self._reached_labels.append(trie.label_at[child])
            if child in trie.children:
                self._open[child] = self._bound(child)

    def _bound(self, node: Path) -> NDArray[np.float64]:
        """For each ranking, the highest merit that a label can have if its likelihood depends on this node's children.

        Those labels are the ones under the node, and also the ones above it, which get what longer labels leave.
        """
        trie = self._trie
        best_noise_below = self._noise[:, trie.below[node]].max(axis=1)
        bound = self._totals[node] / self._temperature + best_noise_below
        for label in trie.labels_above(node):
            best_merit = self._totals[trie.paths[label]] / self._temperature + self._noise[:, label]
            bound = np.maximum(bound, best_merit)
        return bound

    def next_nodes(self, by_level: bool = False) -> list[Path]:
        """The nodes to expand in the next step. The list is empty once the comparison is over.

        With `by_level`, the whole trie is expanded, one depth after the other.
        """
        width = self._trie.width
        if by_level:
            depth = min(map(len, self._open), default=0)
            return [node for node in self._open if len(node) == depth][:width]
        if self._trie.is_small:
            return heapq.nlargest(width, self._open, key=len)  # the deepest go first
        thresholds = self._thresholds()
        hopeful = {node: bound.max() for node, bound in self._open.items() if (bound > thresholds).any()}
        return heapq.nlargest(width, hopeful, key=hopeful.__getitem__)

    def _thresholds(self) -> NDArray[np.float64]:
        """For each ranking, the merit that a label must beat to get a place."""
        likelihoods = self._likelihoods()
        if len(likelihoods) < self._num_places:
            return np.full(len(self._noise), -math.inf)
        ascending = np.sort(self._merits(likelihoods), axis=1)
        return ascending[:, -self._num_places]

    def _likelihoods(self) -> dict[int, float]:
        """The log-likelihood of each label for which it is settled.

        If other labels begin with a label, it gets what they leave of its likelihood. So it is not settled while a node
        under it is open.
        """
        trie = self._trie
        totals = {label: self._totals[trie.paths[label]] for label in sorted(self._reached_labels)}

        share_taken: dict[int, float] = defaultdict(float)  # from a label, by the longer ones that begin with it
        for label, total in totals.items():
            parent_node = trie.paths[label][:-1]
            shorter_label = next(trie.labels_above(parent_node), None)
            if shorter_label is not None:
                share_taken[shorter_label] += math.exp(total - totals[shorter_label])

        unsettled = {label for node in self._open for label in trie.labels_above(node)}
        likelihoods = {}
        for label, total in totals.items():
            if label not in unsettled:
                share_left = max(1 - share_taken[label], LEAST_LEFT)
                likelihoods[label] = total + math.log(share_left)
        return likelihoods

    def _merits(self, likelihoods: dict[int, float]) -> NDArray[np.float64]:
        """The merits of these labels, with the shape `[rankings, len(likelihoods)]`."""
        values = np.array(list(likelihoods.values()))
        noise = self._noise[:, list(likelihoods)]
        return values / self._temperature + noise

    def winners(self) -> list[tuple[Path, list[Score]]]:
        """Each output's tokens and their scores. If there are fewer labels than places, the last is repeated."""
        likelihoods = self._likelihoods()
        labels = list(likelihoods)
        winners = []
        for best_first in np.argsort(-self._merits(likelihoods), axis=1, kind="stable"):
            for place in range(self._num_places):
                column = best_first[min(place, len(labels) - 1)]
                path = self._trie.paths[labels[column]]
                scores = [self._scores[path[: depth + 1]] for depth in range(len(path))]
                winners.append((path, scores))
        return winners

    def probs(self) -> dict[str, float]:
        """The probabilities of the labels that were scored, in the order in which they were given. They add up to 1."""
        likelihoods = self._likelihoods()
        best = max(likelihoods.values())
        weights = {self._trie.labels[label]: math.exp(value - best) for label, value in likelihoods.items()}
        total = math.fsum(weights.values())
        return {label: weight / total for label, weight in weights.items()}
