"""The default search: AutoField's gates, closed for good a few at a time while the model keeps training."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor, KeyedTensor

from fieldcut.selection.click_counts import ClickCounts
from fieldcut.selection.costs import AXES, Ledger, Move
from fieldcut.selection.curve import Step
from fieldcut.selection.elimination.contributions import Pooled
from fieldcut.selection.elimination.counted import EffectMoments, lasting_shares
from fieldcut.selection.elimination.overlap import overlaps
from fieldcut.selection.elimination.pairs import PairCounts, pair_worths
from fieldcut.selection.elimination.partners import Partners
from fieldcut.selection.elimination.round import Knowledge, Round
from fieldcut.selection.elimination.shrinking import Shrinking
from fieldcut.selection.gates import with_values
from fieldcut.selection.rows import Rows
from fieldcut.selection.selector import Probe, Selector

# Beyond this many moves most are worthless, and they go at twice the pace.
_CROWD = 40
_WIDTH_CHOICES = 3


class Elimination(Selector):
    """The default selector.

    Each training row sees a random subset of the open fields, so the model learns to do without any of them.

    After `warm_up` of the steps, rounds on validation rows take the moves that lose least per unit of cost,
    `pace` of those that remain each time. The order of the moves is the quality-cost curve.
    """

    weighs_cost = True

    def __init__(self, *args: Any, warm_up: float = 0.45, min_keep: float = 0.1, pace: float = 0.1) -> None:
        super().__init__(*args)
        self._min_keep, self._pace = min_keep, pace
        self._units = self.budget.droppable(self.fields)
        self._taken: list[Step] = []
        self._ledger = self._new_ledger()
        self._knowledge = Knowledge()
        self._partners = Partners()
        self._moments: EffectMoments | None = None
        self._halving_worths_per_cost: dict[tuple[str, str], float] = {}
        self._next_round = warm_up * self.steps
        self._open = torch.ones(len(self.fields), device=self.device)
        self._droppable = self._mask(name for unit in self._units for name in unit)
        self._shrinking = Shrinking(self.costs.tables, self.budget.shrinkable, self.gates, self.device, _WIDTH_CHOICES)
        self._shrink()

    def count(self, training: Iterable[Rows], validation: Iterable[Rows], tasks: int) -> None:
        clicks, pairs = (
            ClickCounts(self.costs.ids, tasks, self.device),
            PairCounts(len(self.fields), tasks, self.device),
        )
        for rows in training:
            clicks.add(rows, items := rows.items())
            pairs.add(rows, items)
        self.effects, self._knowledge.pairs = clicks.effects(), pairs.worths()
        self._knowledge.shares = lasting_shares(self.effects, validation)

    def state_dict(self) -> dict[str, Any]:
        derived = ("_shrinking", "_moments", "_ledger")
        return {name: value for name, value in super().state_dict().items() if name not in derived}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        shares = self._knowledge.shares
        if "_halving_values" in state:  # Its name in format version 1.
            state["_halving_worths_per_cost"] = state.pop("_halving_values")
        super().load_state_dict(state)
        self._knowledge.shares = shares  # Format version 1 has none.
        self._ledger = self._new_ledger()
        self._shrink()

    def _new_ledger(self) -> Ledger:
        ledger = Ledger(self.costs)
        for move in [*self.budget.roundings(self.costs), *(step.move for step in self._taken)]:
            ledger.apply(move)
        return ledger

    def _shrink(self) -> None:
        """Some rows see narrower tables. That moves the signal into the leading columns, as retraining would."""
        choices = [self._ledger.sizes["width"]]
        while len(choices) < _WIDTH_CHOICES:
            halvings = (self.budget.halvings(table, "width", width)[:1] for table, width in choices[-1].items())
            choices.append(choices[-1] | {move.table: move.size for moves in halvings for move in moves})
        self._shrinking.set(self._ledger.sizes["rows"], choices)

    def gate_values(self, row_keys: torch.Tensor) -> torch.Tensor:
        # A Gumbel gate at temperature 0 is this Bernoulli draw.
        return (self.noise(row_keys) < self._keep_rates(self.noise(row_keys, stream=1, per_field=False))).float()

    def keep_probabilities(self) -> torch.Tensor:
        return self._keep_rates(0.5)

    def _keep_rates(self, harshness: torch.Tensor | float) -> torch.Tensor:
        drop_rate = harshness * (1 - self._min_keep)
        return self._open * (1 - drop_rate * self._droppable)

    def _mask(self, names: Iterable[str]) -> torch.Tensor:
        mask = torch.zeros(len(self.fields), device=self.device)
        mask[[self.gates.index[name] for name in names]] = 1
        return mask

    def restrict(self, features: KeyedJaggedTensor) -> KeyedJaggedTensor:
        return self._shrinking.within_rows(features)

    def gate(self, pooled: KeyedTensor, row_keys: torch.Tensor | None = None) -> KeyedTensor:
        row_keys = self.row_keys(len(pooled.values()), row_keys)
        if self.budget.narrowable:
            chosen = (self.noise(row_keys, stream=2, per_field=False)[:, 0] * _WIDTH_CHOICES).long()
            pooled = self._shrinking.within_widths(pooled, chosen)
        return super().gate(pooled, row_keys)

    @property
    def wants_averaged_weights(self) -> bool:
        return self.step + 1 >= self._next_round

    def update(self, probes: Sequence[Probe]) -> None:
        while self.step >= self._next_round and self._moves():
            self._play_round(probes)
            self._next_round += (self.steps - self._next_round) / max(1, self._rounds_left())

    def conclude(self, probes: Sequence[Probe]) -> list[Step]:
        while self._moves():
            self._play_round(probes)
        return self._taken

    def _moves(self) -> list[Move]:
        ledger = self._ledger
        units = [unit for unit in self._units if unit[0] in ledger.open]
        moves = [Move(unit) for unit in units]
        unit_of = {name: unit for unit in units for name in unit}
        for table in self.costs.tables:
            users = ledger.users(table.name)
            # A round can estimate one halving per table, so it gets the axis that last looked cheaper.
            if halvings := [chain[0] for chain in self._halvings(table.name) if chain]:
                moves.append(
                    min(
                        halvings, key=lambda move: self._halving_worths_per_cost.get((move.table, move.axis), -math.inf)
                    )
                )
            # A shared table's bytes are saved only if all its fields go.
            sharers = dict.fromkeys(unit_of.get(name, ()) for name in users)
            if "memory" in self.rates and len(sharers) > 1 and () not in sharers:
                moves.append(Move(tuple(name for unit in sharers for name in unit)))
        return list(dict.fromkeys(moves))

    def _moves_left(self, offered: Sequence[Move]) -> int:
        halvings = sum(len(chain) for table in self.costs.tables for chain in self._halvings(table.name))
        return halvings + sum(not move.table for move in offered)

    def _halvings(self, table: str) -> list[list[Move]]:
        sizes = self._ledger.sizes
        return [self.budget.halvings(table, axis, sizes[axis][table]) for axis in AXES if self._ledger.users(table)]

    def _quota(self, moves_left: int, offered: int) -> int:
        """How many moves this round may take.

        A table offers one halving a round. To take most of those would halve tiny tables along with large ones.
        """
        share = min(moves_left + max(0, moves_left - _CROWD), 2 * offered)
        return max(1, math.floor(share * self._pace))

    def _rounds_left(self) -> int:
        offered = self._moves()
        moves, rounds = self._moves_left(offered), 0
        while moves > 0:
            moves, rounds = moves - self._quota(moves, len(offered)), rounds + 1
        return rounds

    def _open_round(self, moves: Sequence[Move], probes: Sequence[Probe]) -> Round:
        halved = {
            axis: sizes | {move.table: move.size for move in moves if move.axis == axis}
            for axis, sizes in self._ledger.sizes.items()
        }
        after = None
        if halved != self._ledger.sizes:
            after = Shrinking(self.costs.tables, self.budget.shrinkable, self.gates, self.device).set(
                halved["rows"], [halved["width"]]
            )
        limits = [each.limits for each in (after, self._shrinking) if each]
        if self.effects and not (self._moments and self._moments.limits == limits):
            self._moments = EffectMoments(self.effects, (probe.rows for probe in probes), limits)
        batches = (self._pool(probe, after) for probe in probes)
        played = Round(self, self._ledger, moves, batches, self._knowledge, self._moments)
        self._halving_worths_per_cost |= {
            (move.table, move.axis): played.per_cost(move) for move in moves if move.table
        }
        return played

    def _play_round(self, probes: Sequence[Probe]) -> None:
        if not self._taken:
            self._knowledge.overlaps = overlaps(probes)
        if not self._taken and not self.effects:
            self._knowledge.pairs = pair_worths([probe.rows for probe in probes])
        moves = self._moves()
        played = self._open_round(moves, probes)
        self._partners.observe(played.effects(), self._knowledge.pairs)
        steps = played.best_steps(self._quota(self._moves_left(moves), len(moves)))
        for step in steps:
            self._ledger.apply(step.move)
        self._taken += self._partners.label(steps)
        self._open.copy_(self._mask(self._ledger.open))
        self._shrink()

    def _pool(self, probe: Probe, halved: Shrinking | None) -> Pooled:
        def pool(shrinking: Shrinking) -> KeyedTensor:
            pooled = probe.pooled(shrinking.within_rows(probe.features))
            return shrinking.within_widths(pooled) if self.budget.narrowable else pooled

        pooled = pool(self._shrinking)
        if halved is None:
            return Pooled(probe, [pooled], self.gates)
        left = pool(halved)
        return Pooled(probe, [left, with_values(pooled, pooled.values() - left.values())], self.gates)
