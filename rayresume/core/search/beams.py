"""Beam search over the candidates that the last stage proposes, ranked as transformers ranks them."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from rayresume.core.options import Options
from rayresume.core.request import Json, Score
from rayresume.core.runner import Candidate

Ending = Literal["stop", "length"]
Ends = Callable[[list[int]], Ending | None]


class _Beam(NamedTuple):
    tokens: list[int]
    scores: list[Score]
    total: float  # the sum of its log-probabilities, after penalties
    ending: Ending | None = None

    def to_json(self) -> Json:
        return self._asdict() | {"scores": [score.to_json() for score in self.scores]}


@dataclass
class _Group:
    """A search of its own, but for the penalty on tokens that earlier groups chose in the same step."""

    live: list[_Beam] = field(default_factory=list)
    finished: list[_Beam] = field(default_factory=list)


class BeamSearch:
    """One request's search. `state` is an earlier `to_json()`."""

    def __init__(self, options: Options, state: Json | None = None) -> None:
        self._options = options
        self._width = options.num_beams // options.num_beam_groups
        if state is None:
            self._groups = [_Group([_Beam([], [], 0.0)]) for _ in range(options.num_beam_groups)]
        else:
            self._groups = [_Group(_read(group["live"]), _read(group["finished"])) for group in state["groups"]]

    @property
    def beams(self) -> list[list[int]]:
        """Each live beam's new tokens. Before the first step, all groups share one."""
        beams = [beam.tokens for group in self._groups for beam in group.live]
        return beams if all(beams) else [[]]

    def advance(self, candidates: Sequence[Sequence[Candidate]], ends: Ends) -> list[int]:
        """Take a step, given each live beam's candidates. Returns each new beam's parent; none when it is over."""
        parents, place = [], 0
        taken: Counter[int] = Counter()
        for group in self._groups:
            if not group.live:
                continue
            count = len(group.live) if group.live[0].tokens else 0
            chosen = self._step(group, candidates[place : place + len(group.live)], taken, ends)
            if self._is_settled(group, chosen):
                chosen = []
            group.live = [beam for _, beam in chosen]
            parents += [place + parent for parent, _ in chosen]
            place += count
        return parents

    def best(self) -> list[tuple[list[int], list[Score], Ending]]:
        """`num_return_sequences` outputs, best first. If the constraints left fewer, the last is repeated."""
        beams = sorted((beam for group in self._groups for beam in group.finished), key=self._merit, reverse=True)
        beams = beams or [_Beam([], [], 0.0)]  # no new tokens were wanted
        count = self._options.num_return_sequences
        return [(beam.tokens, beam.scores, beam.ending or "length") for beam in (beams + beams[-1:] * count)[:count]]

    def to_json(self) -> Json:
        return {
            "groups": [
                {name: [beam.to_json() for beam in beams] for name, beams in vars(group).items()}
                for group in self._groups
            ]
        }

    def _step(
        self, group: _Group, candidates: Sequence[Sequence[Candidate]], taken: Counter[int], ends: Ends
    ) -> list[tuple[int, _Beam]]:
        """Finish the group's beams that end here, and return those that go on, with their parents."""
        offers = [
            (beam.total + candidate.logprob - self._options.diversity_penalty * taken[candidate.token], i, candidate)
            for i, (beam, each) in enumerate(zip(group.live, candidates, strict=True))
            for candidate in each
        ]
        # With Gumbel noise, the largest are a draw without replacement; those drawn are then ranked without it.
        offers.sort(key=lambda offer: -(offer[0] + offer[2].noise))
        offers = sorted(offers[: self._width * self._options.continuations], key=lambda offer: -offer[0])

        chosen: list[tuple[int, _Beam]] = []
        used = 0
        for rank, (total, i, candidate) in enumerate(offers):
            if used == self._width:
                break
            parent = group.live[i]
            tokens = [*parent.tokens, candidate.token]
            scores = [*parent.scores, candidate.score] if candidate.score else []
            beam = _Beam(tokens, scores, total, "stop" if candidate.stopped else ends(tokens))
            if beam.ending != "stop":
                used += 1
                taken[candidate.token] += 1
            if not beam.ending:
                chosen.append((i, beam))
            elif rank < self._width:
                group.finished.append(beam)
        group.finished = sorted(group.finished, key=self._merit, reverse=True)[: self._width]
        return chosen

    def _is_settled(self, group: _Group, chosen: list[tuple[int, _Beam]]) -> bool:
        """Whether no live beam is expected to displace a finished one."""
        options = self._options
        if not chosen or len(group.finished) < self._width:
            return False
        if options.early_stopping is True:
            return True
        hopeful = options.early_stopping == "never" and options.length_penalty > 0
        return self._merit(chosen[0][1], options.max_new_tokens if hopeful else None) <= self._merit(group.finished[-1])

    def _merit(self, beam: _Beam, length: int | None = None) -> float:
        exponent = min(max(self._options.length_penalty, -30), 30)  # beyond which the power may overflow
        return beam.total / (length or len(beam.tokens)) ** exponent


def _read(beams: list[Json]) -> list[_Beam]:
    return [
        _Beam(beam["tokens"], [Score.from_json(score) for score in beam["scores"]], beam["total"], beam["ending"])
        for beam in beams
    ]
