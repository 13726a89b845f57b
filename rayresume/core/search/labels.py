"""`choice`: whole labels are compared by their likelihood after the prompt.

The labels' tokens form a trie. To expand a node is to ask the model for the log-probability of each of its children. A
small trie is expanded whole. A large one is expanded best first, until no label that is left could win.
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

Path = tuple[int, ...]  # the tokens from the trie's root to a node

MAX_SCORED_WHOLE = 256  # labels
MAX_WIDTH_WHOLE = 64  # nodes that are expanded in one step
MAX_WIDTH_SEARCHED = 16
LEAST_LEFT = 1e-9  # of a label's likelihood. Rounding must not let longer labels take it all.


class LabelTrie:
    """It never changes, so requests share it."""

    def __init__(self, spellings: Mapping[str, Path]) -> None:
        self.labels = list(spellings)
        self.paths = list(spellings.values())
        self.label_at = {path: number for number, path in enumerate(self.paths)}
        children: dict[Path, dict[int, None]] = defaultdict(dict)
        below: dict[Path, list[int]] = defaultdict(list)
        for number, path in enumerate(self.paths):
            for depth, token in enumerate(path):
                children[path[:depth]][token] = None
                below[path[:depth]].append(number)
        self.children = {node: tuple(tokens) for node, tokens in children.items()}  # of the inner nodes
        self.below = {node: np.array(numbers) for node, numbers in below.items()}  # the labels under each of those
        self.longest = max(map(len, self.paths))
        self.is_small = len(self.labels) <= MAX_SCORED_WHOLE
        branches = len(self.children.keys() - {node[:-1] for node in self.children if node})
        self.width = min(branches, MAX_WIDTH_WHOLE if self.is_small else MAX_WIDTH_SEARCHED)

    def labels_above(self, node: Path) -> Iterator[int]:
        """The labels that `node` begins with, itself included, longest first."""
        for depth in range(len(node), 0, -1):
            if node[:depth] in self.label_at:
                yield self.label_at[node[:depth]]


@lru_cache(maxsize=64)
def trie_of(
    labels: tuple[str, ...], spell: Callable[[str], list[int] | None], space: str, start: Path, banned: tuple[Path, ...]
) -> LabelTrie | None:
    """Each label's tokens are `start`, and then those of `space` and its text. None if some label has no spelling.

    A label that holds one of the `banned` runs of tokens is left out.
    """
    bans = set(banned)
    lengths = set(map(len, bans))
    spellings = {}
    for label in labels:
        tokens = spell(space + label)
        if not tokens:
            return None
        runs = (tuple(tokens[at : at + length]) for at in range(len(tokens)) for length in lengths)
        if bans.isdisjoint(runs):
            spellings[label] = (*start, *tokens)
    if not spellings:
        raise UsageError("No label can be chosen: bad_words_ids and suppress_tokens rule out every one.")
    return LabelTrie(spellings)


class LabelSearch:
    """One request's comparison.

    Each row of `_noise` gives a ranking of the labels: their log-likelihood over the temperature, plus that noise. Its
    best is a draw from their probabilities, or with no noise the likeliest.
    """

    def __init__(self, trie: LabelTrie, options: Options) -> None:
        self._trie = trie
        self._temperature = max(options.temperature, 1e-20) if options.do_sample else 1.0
        # Beams ask for the best few of one ranking. Samples are independent, so each has its own.
        has_beams = options.num_beams > 1
        self._places = options.num_return_sequences if has_beams else 1
        rankings = 1 if has_beams else options.num_return_sequences
        self._noise = np.zeros((1, len(trie.labels)))
        if options.do_sample:
            keys = [(options.seed or 0, index, 0) for index in range(rankings)]
            self._noise = gumbel(keyed_uniforms(keys, len(trie.labels)))

        self.expanded: dict[Path, list[Score]] = {}  # for each of a node's children
        self._scores: dict[Path, Score] = {}  # of a node's last token
        self._totals: dict[Path, float] = {(): 0.0}  # the log-likelihood of each node that has been reached
        self._open: dict[Path, NDArray[np.float64]] = {(): np.full(len(self._noise), math.inf)}  # with their bounds
        self._reached: list[int] = []  # labels

    def expand(self, node: Path, scores: list[Score]) -> None:
        trie = self._trie
        self.expanded[node] = scores
        del self._open[node]
        for token, score in zip(trie.children[node], scores, strict=True):
            child = (*node, token)
            self._scores[child] = score
            self._totals[child] = self._totals[node] + score.logprob
            if child in trie.label_at:
                self._reached.append(trie.label_at[child])
            if child in trie.children:
                self._open[child] = self._bound(child)

    def _bound(self, node: Path) -> NDArray[np.float64]:
        """For each ranking, the most that a label may have whose likelihood depends on this node's children."""
        trie = self._trie
        bound = self._totals[node] / self._temperature + self._noise[:, trie.below[node]].max(axis=1)
        for label in trie.labels_above(node):
            bound = np.maximum(bound, self._totals[trie.paths[label]] / self._temperature + self._noise[:, label])
        return bound

    def next_nodes(self, by_level: bool = False) -> list[Path]:
        """Those to expand in the next step. None once the comparison is over.

        With `by_level`, the whole trie is expanded, and no node before all that are less deep.
        """
        if by_level:
            depth = min(map(len, self._open), default=0)
            return [node for node in self._open if len(node) == depth][: self._trie.width]
        if self._trie.is_small:
            return heapq.nsmallest(self._trie.width, self._open, key=lambda node: -len(node))
        thresholds = self._thresholds()
        hopeful = {node: bound.max() for node, bound in self._open.items() if (bound > thresholds).any()}
        return heapq.nlargest(self._trie.width, hopeful, key=hopeful.__getitem__)

    def _thresholds(self) -> NDArray[np.float64]:
        """For each ranking, what a label must beat to get a place."""
        likelihoods = self._likelihoods()
        if len(likelihoods) < self._places:
            return np.full(len(self._noise), -math.inf)
        return np.sort(self._ranked(likelihoods), axis=1)[:, -self._places]

    def _likelihoods(self) -> dict[int, float]:
        """The settled log-likelihoods, by label. A label that begins others gets what those leave of its own."""
        trie = self._trie
        unsettled = {label for node in self._open for label in trie.labels_above(node)}
        totals = {label: self._totals[trie.paths[label]] for label in sorted(self._reached)}
        taken: dict[int, float] = defaultdict(float)
        for label, total in totals.items():
            shorter = next(trie.labels_above(trie.paths[label][:-1]), None)
            if shorter is not None:
                taken[shorter] += math.exp(total - totals[shorter])
        return {
            label: total + math.log(max(1 - taken[label], LEAST_LEFT))
            for label, total in totals.items()
            if label not in unsettled
        }

    def _ranked(self, likelihoods: dict[int, float]) -> NDArray[np.float64]:
        return np.array(list(likelihoods.values())) / self._temperature + self._noise[:, list(likelihoods)]

    def winners(self) -> list[tuple[Path, list[Score]]]:
        """Each output's tokens and their scores. If there are fewer labels than places, the last is repeated."""
        likelihoods = self._likelihoods()
        labels = list(likelihoods)
        winners = []
        for ranking in np.argsort(-self._ranked(likelihoods), axis=1, kind="stable"):
            for place in range(self._places):
                path = self._trie.paths[labels[ranking[min(place, len(labels) - 1)]]]
                winners.append((path, [self._scores[path[: depth + 1]] for depth in range(len(path))]))
        return winners

    def probs(self) -> dict[str, float]:
        """Of the labels that were scored, in the order that they were given."""
        likelihoods = self._likelihoods()
        best = max(likelihoods.values())
        weights = {self._trie.labels[label]: math.exp(value - best) for label, value in likelihoods.items()}
        total = math.fsum(weights.values())
        return {label: weight / total for label, weight in weights.items()}
