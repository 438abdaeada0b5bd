"""What a search finds: moves from the full model down to nothing, and the cut that a budget picks from them."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fieldcut import FieldcutError
from fieldcut.selection.budget import Budget, weigh
from fieldcut.selection.costs import Costs, Ledger, Move
from fieldcut.selection.tables import Cut


@dataclass(frozen=True)
class Step:
    """A move and what it is estimated to lose, given the moves before it.

    `worth` is the rise in validation log loss and `error` its standard error. `auc_loss` is the fall in AUC.
    `closest` names the remaining field that was most alike.
    `partner` names a field that the move's fields had only helped together with.
    """

    move: Move
    worth: float
    error: float = 0.0
    auc_loss: float = 0.0
    closest: str | None = None
    partner: str | None = None


@dataclass(frozen=True)
class Point:
    """The state after the first `steps` steps, with its estimated losses against the full model."""

    steps: int
    totals: Mapping[str, float]
    auc_loss: float
    logloss_rise: float


@dataclass(frozen=True)
class Search:
    """A search's moves, in order.

    `rates` defines the cost that the steps were ordered by. `gates` holds each field's keep probability at each of the
    training steps in `gate_steps`. `rejected` fields go under any budget.
    """

    steps: Sequence[Step]
    rates: Mapping[str, float]
    gate_steps: Sequence[int] = ()
    gates: Mapping[str, Sequence[float]] = field(default_factory=dict)
    rejected: Sequence[str] | None = None

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> "Search":
        """The inverse of `dataclasses.asdict`."""
        steps = []
        for step in plain["steps"]:
            move = Move(**step["move"] | {"fields": tuple(step["move"]["fields"])})
            known = {key: value for key, value in step.items() if key != "is_copy"}  # Format version 1 has that too.
            known["move"] = move
            steps.append(Step(**known))
        return cls(steps, plain["rates"], plain["gate_steps"], plain["gates"], plain["rejected"])

    def curve(self, costs: Costs) -> list[Point]:
        """Every state that still has a field, starting with the full model."""
        ledger = Ledger(costs)
        points = [Point(0, dict(ledger.totals), 0.0, 0.0)]
        for count, step in enumerate(self.steps, 1):
            ledger.apply(step.move)
            if ledger.open:
                last = points[-1]
                points.append(
                    Point(count, dict(ledger.totals), last.auc_loss + step.auc_loss, last.logloss_rise + step.worth)
                )
        return points

    def cut_at(self, steps: int, costs: Costs) -> Cut:
        ledger = Ledger(costs)
        for step in self.steps[:steps]:
            ledger.apply(step.move)
        return ledger.cut

    def losses_of(self, cut: Cut, costs: Costs) -> tuple[float, float]:
        """The estimated fall in AUC and rise in log loss of any cut: those of all the steps that it has taken."""
        users = {table.name: table.feature_names for table in costs.tables}
        kept, sizes = set(cut.fields), {"rows": cut.rows, "width": cut.widths}

        def is_taken(move: Move) -> bool:
            if kept.isdisjoint(users[move.table] if move.table else move.fields):
                return True
            return sizes.get(move.axis, {}).get(move.table, math.inf) <= move.size

        taken = [step for step in self.steps if is_taken(step.move)]
        return sum(step.auc_loss for step in taken), sum(step.worth for step in taken)

    def choose(self, budget: Budget, costs: Costs) -> Cut:
        """Take steps until the budget is met, then take back those that the budget still has room for."""
        budget.check(costs)
        ledger = Ledger(costs)
        taken = []
        for step in sorted(self.steps, key=lambda step: not self._rejects(step)):
            if budget.fits(ledger.totals) and not self._rejects(step):
                break
            move = step.move
            taken.append(
                (step, dataclasses.replace(move, size=ledger.sizes[move.axis][move.table]) if move.table else None)
            )
            ledger.apply(move)
        for step, regrow in reversed(taken):
            if (step.worth > 0 and not self._rejects(step)) or not ledger.open:
                _take_back(step.move, regrow, ledger, budget)
        if not budget.allows(ledger.cut, costs):
            raise FieldcutError("No cut on this search's curve meets the budget. Raise the budget, or search again.")
        idle = [name for name, *others in budget.droppable(costs.fields) if not others and name in budget.idle]
        ledger.apply(Move(tuple(idle) if ledger.open.difference(idle) else ()))
        unrounded = dataclasses.replace(ledger.cut, data_types={})
        return unrounded if budget.allows(unrounded, costs) else ledger.cut

    def under(self, budget: Budget, costs: Costs) -> "Search":
        """The same findings under a budget that the search did not know: other rules, or another kind of cost."""
        last = {name: index for index, step in enumerate(self.steps) for name in step.move.fields}
        placed: dict[tuple[int, tuple[str, ...]], Step] = {
            (index, ()): step for index, step in enumerate(self.steps) if budget.permits(step.move)
        }
        for unit in budget.droppable(costs.fields):
            if all(name in last for name in unit):
                indices = sorted({last[name] for name in unit})
                placed[indices[-1], unit] = _merged(unit, [self.steps[index] for index in indices])
        steps = [placed[key] for key in sorted(placed)]
        rates = budget.rates(costs)
        if rates.keys() != self.rates.keys():
            steps = _by_worth_per_cost(steps, costs, rates)
        return dataclasses.replace(self, steps=_with_roundings(steps, budget, costs), rates=rates)

    def _rejects(self, step: Step) -> bool:
        return bool(step.move.fields) and set(self.rejected or ()).issuperset(step.move.fields)


def _with_roundings(steps: Sequence[Step], budget: Budget, costs: Costs) -> list[Step]:
    """The steps with those that lower precision.

    Rounding loses too little to measure, so it comes once the other moves have lost more than a standard error.
    """
    rises = [0, *itertools.accumulate(step.worth for step in steps[:-1])]
    variances, lowest = [0, *itertools.accumulate(step.error**2 for step in steps[:-1])], min(rises)
    best = max(count for count, rise in enumerate(rises) if rise <= lowest + variances[count] ** 0.5)
    ledger = Ledger(costs)
    for step in steps[:best]:
        ledger.apply(step.move)
    roundings = [Step(move, 0.0) for move in budget.roundings(costs) if ledger.users(move.table)]
    return [*steps[:best], *roundings, *steps[best:]]


def _take_back(move: Move, regrow: Move | None, ledger: Ledger, budget: Budget) -> None:
    if regrow is None:
        ledger.reopen(move.fields)
    elif ledger.sizes[move.axis][move.table] == move.size:
        ledger.apply(regrow)
    else:
        return
    if not budget.fits(ledger.totals):
        ledger.apply(move)


def _merged(unit: tuple[str, ...], steps: Sequence[Step]) -> Step:
    """One step for a unit. Of a step that also dropped other fields, it takes its share."""
    parts = [(step, len(set(unit).intersection(step.move.fields)) / len(step.move.fields)) for step in steps]
    return dataclasses.replace(
        steps[0],
        move=Move(unit),
        worth=sum(step.worth * share for step, share in parts),
        error=sum(step.error**2 * share for step, share in parts) ** 0.5,
        auc_loss=sum(step.auc_loss * share for step, share in parts),
    )


def _by_worth_per_cost(steps: Sequence[Step], costs: Costs, rates: Mapping[str, float]) -> list[Step]:
    """Least worth per cost first. A table's halvings keep their order, and come before its fields go."""
    ledger = Ledger(costs)
    tables = {table.name: table for table in costs.tables}
    floor: dict[str, float] = {}
    values = []
    for step in steps:
        names = tables[step.move.table].feature_names if step.move.table else step.move.fields
        value = worth_per_cost(step.worth, weigh(ledger.saving(step.move), rates))
        value = max(value, *(floor.get(name, value) for name in names))
        if step.move.table:
            floor.update(dict.fromkeys(names, value))
            ledger.apply(step.move)
        values.append(value)
    return [steps[index] for index in sorted(range(len(steps)), key=values.__getitem__)]


def worth_per_cost(worth: float, saving: float) -> float:
    """The key that orders moves. Those that do no harm come first, and those that save nothing come last."""
    return worth if worth <= 0 else worth / max(saving, 1e-12)
