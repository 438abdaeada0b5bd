"""One round of elimination: estimate every move, try the best for real, and take those that hold up."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from fieldcut.selection.budget import weigh
from fieldcut.selection.costs import Ledger, Move
from fieldcut.selection.curve import Step, worth_per_cost
from fieldcut.selection.elimination.contributions import Moments, Pooled
from fieldcut.selection.elimination.counted import Counted, EffectMoments
from fieldcut.selection.elimination.holding import holding_share, wary_prior
from fieldcut.selection.elimination.narrowing import SHARE_OF_CUT, least_loss
from fieldcut.selection.elimination.surgeon import Impact, Surgeon
from fieldcut.selection.elimination.trying import Trying, not_finite
from fieldcut.selection.selector import Selector

_MIN_CORRELATION = 0.3
# How much stronger, per unit that it falls short of being a copy, a field must be to displace one that it determines.
_STRONGER = 4


@dataclass(frozen=True)
class _Bid:
    """A proposed move with its estimated worth.

    `lasting` is the share of the divergence that should outlast retraining. `least` is another opinion's worth.
    """

    move: Move
    columns: tuple[int, ...]
    impact: Impact
    divergence: float
    lasting: float
    least: float
    per_cost: float


@dataclass
class Knowledge:
    """What outlives a round. `surprises` holds each tried move's divergence over its unaided one.

    `pairs` and `overlaps` come from the modules of those names, and `shares` from `counted`.
    """

    pairs: Mapping[tuple[str, str], float] = field(default_factory=dict)
    overlaps: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    surprises: dict[Move, float] = field(default_factory=dict)
    shares: Sequence[float] = ()


class Round:
    def __init__(
        self,
        selector: Selector,
        ledger: Ledger,
        moves: Sequence[Move],
        batches: Iterable[Pooled],
        knowledge: Knowledge,
        effects: EffectMoments | None,
    ) -> None:
        self._fields, self._surprises, self._finer = selector.fields, knowledge.surprises, knowledge.overlaps
        index = selector.gates.index
        halving = {name for move in moves if move.table for name in ledger.users(move.table)}
        heads = {name: index[name] for name in self._fields if name in ledger.open}
        tails = {name: len(index) + index[name] for name in heads if name in halving}
        self._columns = {
            move: tuple(tails[name] for name in ledger.users(move.table))
            if move.table
            else tuple(layer[name] for layer in (heads, tails) for name in move.fields if name in layer)
            for move in moves
        }
        self._savings = {move: weigh(ledger.saving(move), selector.rates) for move in moves}
        self._floors: dict[str, float] = {}
        for pair, pair_worth in knowledge.pairs.items():
            if ledger.open.issuperset(pair):
                self._floors |= {name: max(pair_worth, self._floors.get(name, 0)) for name in pair}
        self._open = [*heads.values(), *tails.values()]
        self._tried: dict[tuple[Move, ...], tuple[float, float]] = {}

        moments, self._trying = Moments(self._open), Trying(self._open)
        for batch in batches:
            logits, contributions = batch.contributions(self._open)
            moments.add(batch.probe, logits, contributions)
            self._trying.add(batch, logits)
        self._surgeon = moments.surgeon()
        self._counted = Counted()
        if effects and selector.effects:
            self._counted = Counted(effects.surgeons(self._open), knowledge.shares, selector.effects.rows)
        # A table that has lost rows no longer tells all its ids apart.
        telling = heads.keys() - {name for table in ledger.cut.rows for name in ledger.users(table)}
        effect = {name: self._surgeon.impact([column]).unaided for name, column in heads.items()}
        self._narrowings = {
            move: least_loss(
                move, sum(self._surgeon.impact([heads[n], tails[n]]).unaided for n in ledger.users(move.table))
            )
            for move in moves
            if move.axis == "width"
        }
        # Where the finer field is not also the stronger, the coarser may be the better one to keep.
        self._overlaps = {
            Move((name,)): {
                heads[finer]: share
                for finer, share in others.items()
                if finer in telling and effect[finer] >= effect[name] * (1 + _STRONGER * (1 - share))
            }
            for name, others in knowledge.overlaps.items()
            if name in heads
        }

    def effects(self) -> dict[Move, float]:
        """How much each move would change the predictions unaided, for those that the labels could tell from 0."""
        divergences = {move: self._surgeon.impact(columns).unaided for move, columns in self._columns.items()}
        return {move: divergence for move, divergence in divergences.items() if divergence * self._surgeon.rows > 2}

    def per_cost(self, move: Move) -> float:
        return self._bid(move, self._surgeon, self._counted).per_cost

    def best_steps(self, quota: int) -> list[Step]:
        """Between one and `quota` steps, cheapest first."""
        while True:
            bids = self._propose(quota)
            if not all(math.isfinite(bid.divergence) for bid in bids):
                raise not_finite()
            if len(bids) == 1 and (bids[0].move,) not in self._tried:
                # Its true worth may put another move first.
                self._try(bids)
            elif sound := self._sound(bids):
                return self._steps(sound)

    def _propose(self, quota: int) -> list[_Bid]:
        surgeon, counted = self._surgeon.fork(), self._counted.fork()
        waiting = sorted((self._bid(move, surgeon, counted) for move in self._columns), key=lambda bid: bid.per_cost)
        chosen: list[_Bid] = []
        closed: set[int] = set()
        for position, bid in enumerate(waiting):
            if len(chosen) == quota:
                break
            if not closed.isdisjoint(bid.columns):
                continue
            bid = self._bid(bid.move, surgeon, counted, closed)
            # Its twin may just have gone. Then it no longer belongs among the cheapest.
            if chosen and bid.per_cost > waiting[min(position + quota, len(waiting) - 1)].per_cost:
                continue
            chosen.append(bid)
            closed.update(bid.columns)
            surgeon.remove(bid.columns)
            counted.remove(bid.columns)
        return chosen

    def _bid(self, move: Move, surgeon: Surgeon, counted: Counted, closed: Collection[int] = ()) -> _Bid:
        """Estimate one move. `closed` holds the columns of the moves already proposed in this round."""
        impact = surgeon.impact(columns := self._columns[move])
        divergence = max(impact.divergence, self._surprises.get(move, 0) * impact.unaided)
        if not closed and (move,) in self._tried:
            divergence = self._tried[move,][0]
        if move.axis == "width":
            lasting, prior = SHARE_OF_CUT, 1.0
            least = least_reported = self._narrowings[move]
        else:
            # A field that another determines adds only by pooling that one's values, which a near-copy does not do.
            overlaps = [share for other, share in self._overlaps.get(move, {}).items() if other not in closed]
            lasting, prior = (1 - max(overlaps, default=0)) ** 2, counted.prior(columns, divergence, surgeon.rows)
            least, least_reported = counted.worth(columns), counted.worth(columns, wary=True)
        worth = divergence * lasting * holding_share(impact, surgeon.rows, divergence, prior)
        # Dropping one of a pair loses all its worth, but then the other goes for free.
        per_cost = worth_per_cost(max(worth, least, self._at_least(move, -math.inf) / 2), self._savings[move])
        return _Bid(move, columns, impact, divergence, lasting, least_reported, per_cost)

    def _at_least(self, move: Move, worth: float) -> float:
        """A move's worth, raised for pairs.

        A field is worth at least what it would gain with an open partner, once the model learns the pair.
        """
        return max([worth, *(self._floors[name] for name in move.fields if name in self._floors)])

    def _try(self, bids: Sequence[_Bid]) -> tuple[float, float]:
        moves = tuple(bid.move for bid in bids)
        if moves not in self._tried:
            closed = {column for bid in bids for column in bid.columns}
            self._tried[moves] = self._trying.measure(closed)
            if len(bids) == 1:
                unaided = self._surgeon.impact(bids[0].columns).unaided
                self._surprises[moves[0]] = min(1.0, self._tried[moves][0] / max(unaided, 1e-12))
        return self._tried[moves]

    def _sound(self, bids: Sequence[_Bid]) -> list[_Bid]:
        """The bids that cost about what they were thought to, found by halving."""
        if self._try(bids)[0] <= 2 * sum(bid.divergence for bid in bids) + 2 / self._surgeon.rows:
            return list(bids)
        if len(bids) == 1:
            return []
        half = len(bids) // 2
        rest = [*self._sound(bids[:half]), *self._sound(bids[half:])]
        return self._sound(rest) if 0 < len(rest) < len(bids) else rest[:half]

    def _steps(self, bids: Sequence[_Bid]) -> list[Step]:
        divergence, auc_loss = self._try(bids)
        expected, rows = max(sum(bid.divergence for bid in bids), 1e-12), self._surgeon.rows
        closed = {column for bid in bids for column in bid.columns}
        staying = [column for column in self._open if column < len(self._fields) and column not in closed]
        steps = []
        for bid in bids:
            share = bid.divergence * bid.lasting / expected
            # Counting each small divergence as a loss would add up to a false slope over hundreds of fields.
            holds = holding_share(bid.impact, rows, bid.divergence, wary_prior(bid.divergence, rows))
            error = math.sqrt(2 * divergence * share / rows)
            closest = self._closest(bid, staying)
            worth = self._at_least(bid.move, max(divergence * share * holds, bid.least))
            steps.append(Step(bid.move, worth, error, worth * auc_loss / max(divergence, 1e-12), closest))
        return steps

    def _closest(self, bid: _Bid, staying: Sequence[int]) -> str | None:
        """The staying field that is most like the one that goes."""
        if bid.move.table or not staying:
            return None
        finer = self._finer.get(bid.move.fields[0], {})
        if determining := [self._fields[column] for column in staying if self._fields[column] in finer]:
            return max(determining, key=finer.__getitem__)
        column, correlation = self._surgeon.closest(bid.columns[0], staying)
        return self._fields[column] if correlation > _MIN_CORRELATION else None
