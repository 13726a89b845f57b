"""Beam search over the candidates that the last stage proposes. It ranks beams as transformers does."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

from rayresume.core.options import Options
from rayresume.core.request import Json, Score
from rayresume.core.runner import Candidate

Ending = Literal["stop", "length"]
Ends = Callable[[list[int]], Ending | None]  # from a beam's new tokens to why it ends there, or None if it goes on

MAX_LENGTH_PENALTY = 30  # the penalty is an exponent, and with a larger one the power may overflow

# A way to continue a beam: (the total that it would have, its parent's index in the group, the candidate).
# A step makes thousands of them, so it is a bare tuple.
_Offer = tuple[float, int, Candidate]


class _Beam(NamedTuple):
    tokens: list[int]  # only the new ones
    scores: list[Score]
    total: float  # the sum of its log-probabilities, after penalties
    ending: Ending | None = None

    def to_json(self) -> Json:
        scores = [score.to_json() for score in self.scores]
        return {"tokens": self.tokens, "scores": scores, "total": self.total, "ending": self.ending}

    @classmethod
    def from_json(cls, fields: Json) -> Self:
        scores = [Score.from_json(score) for score in fields["scores"]]
        return cls(tokens=fields["tokens"], scores=scores, total=fields["total"], ending=fields["ending"])


def _empty_beam() -> _Beam:
    return _Beam(tokens=[], scores=[], total=0.0)


@dataclass
class _Group:
    """A search of its own, except that it is penalized for tokens that earlier groups chose in the same step."""

    live: list[_Beam]
    finished: list[_Beam] = field(default_factory=list)  # the best comes first

    def to_json(self) -> Json:
        return {"live": [beam.to_json() for beam in self.live], "finished": [beam.to_json() for beam in self.finished]}

    @classmethod
    def from_json(cls, fields: Json) -> Self:
        return cls(
            live=[_Beam.from_json(beam) for beam in fields["live"]],
            finished=[_Beam.from_json(beam) for beam in fields["finished"]],
        )


class BeamSearch:
    """One request's search. To continue an earlier one, pass its `to_json()` as `state`."""

    def __init__(self, options: Options, state: Json | None = None) -> None:
        self._options = options
        self._width = options.num_beams // options.num_beam_groups  # the beams in one group
        if state is None:
            self._groups = [_Group(live=[_empty_beam()]) for _ in range(options.num_beam_groups)]
        else:
            self._groups = [_Group.from_json(group) for group in state["groups"]]

    def to_json(self) -> Json:
        return {"groups": [group.to_json() for group in self._groups]}

    @property
    def beams(self) -> list[list[int]]:
        """Each live beam's new tokens. Before the first step, all groups share one empty beam."""
        beams = [beam.tokens for group in self._groups for beam in group.live]
        return beams if all(beams) else [[]]

    def advance(self, candidates: Sequence[Sequence[Candidate]], ends: Ends) -> list[int]:
        """Take a step, given the candidates for each of `beams`.

        Returns, for each of the new `beams`, the index that its parent had. The list is empty if the search is over.
        """
        parents = []
        times_chosen: Counter[int] = Counter()  # by token, in this step
        first_index = 0  # where the present group's beams begin among `beams`
        for group in self._groups:
            if not group.live:
                continue
            num_live = len(group.live)
            is_first_step = not group.live[0].tokens

            offers = self._best_offers(group, candidates[first_index : first_index + num_live], times_chosen)
            chosen = self._take_offers(group, offers, times_chosen, ends)
            if self._is_settled(group, chosen):
                chosen = []
            group.live = [beam for _, beam in chosen]
            parents += [first_index + parent for parent, _ in chosen]

            if not is_first_step:  # in the first step, all groups use the candidates of the one empty beam
                first_index += num_live
        return parents

    def best(self) -> list[tuple[list[int], list[Score], Ending]]:
        """`num_return_sequences` outputs, best first. If the constraints left fewer, the last is repeated."""
        finished = [beam for group in self._groups for beam in group.finished]
        beams = sorted(finished, key=self._merit, reverse=True)
        if not beams:  # no new tokens were wanted
            beams = [_empty_beam()]
        count = self._options.num_return_sequences
        while len(beams) < count:
            beams.append(beams[-1])
        return [(beam.tokens, beam.scores, beam.ending or "length") for beam in beams[:count]]

    def _best_offers(
        self, group: _Group, candidates: Sequence[Sequence[Candidate]], times_chosen: Counter[int]
    ) -> list[_Offer]:
        """The best ways to continue a group's beams, best first. They are enough to fill it even if some end."""
        penalty = self._options.diversity_penalty
        offers: list[_Offer] = []
        for parent, (beam, beam_candidates) in enumerate(zip(group.live, candidates, strict=True)):
            for candidate in beam_candidates:
                total = beam.total + candidate.logprob - penalty * times_chosen[candidate.token]
                offers.append((total, parent, candidate))

        # With Gumbel noise added, the largest are a draw without replacement. Those are then ranked without the noise.
        offers.sort(key=_highest_with_noise_first)
        drawn = offers[: self._width * self._options.continuations]
        return sorted(drawn, key=_highest_first)

    def _take_offers(
        self, group: _Group, offers: list[_Offer], times_chosen: Counter[int], ends: Ends
    ) -> list[tuple[int, _Beam]]:
        """Add the beams that end here to the group's finished ones. Returns the others, with their parents' indices."""
        chosen: list[tuple[int, _Beam]] = []
        num_places_taken = 0
        for rank, (total, parent_index, candidate) in enumerate(offers):
            if num_places_taken == self._width:
                break
            parent = group.live[parent_index]
            tokens = [*parent.tokens, candidate.token]
            scores = [*parent.scores, candidate.score] if candidate.score else []
            ending = "stop" if candidate.stopped else ends(tokens)
            beam = _Beam(tokens, scores, total, ending)

            if ending != "stop":  # a beam that stops leaves its place to the next offer
                num_places_taken += 1
                times_chosen[candidate.token] += 1
            if not ending:
                chosen.append((parent_index, beam))
            elif rank < self._width:
                group.finished.append(beam)
        group.finished = sorted(group.finished, key=self._merit, reverse=True)[: self._width]
        return chosen

    def _is_settled(self, group: _Group, chosen: list[tuple[int, _Beam]]) -> bool:
        """Whether a group can stop, because no live beam is expected to displace a finished one."""
        options = self._options
        if not chosen or len(group.finished) < self._width:
            return False
        if options.early_stopping is True:
            return True
        # Under "never", a live beam is judged at the length that would suit it best.
        gains_from_length = options.early_stopping == "never" and options.length_penalty > 0
        best_length = options.max_new_tokens if gains_from_length else None
        _, best_live = chosen[0]
        worst_finished = group.finished[-1]
        return self._merit(best_live, best_length) <= self._merit(worst_finished)

    def _merit(self, beam: _Beam, length: int | None = None) -> float:
        """A beam's total, adjusted for its length, or for another `length`."""
        exponent = min(max(self._options.length_penalty, -MAX_LENGTH_PENALTY), MAX_LENGTH_PENALTY)
        return beam.total / (length or len(beam.tokens)) ** exponent


def _highest_first(offer: _Offer) -> float:
    total, _, _ = offer
    return -total


def _highest_with_noise_first(offer: _Offer) -> float:
    total, _, candidate = offer
    return -(total + candidate.noise)
