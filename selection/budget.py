"""Limits on what the pruned model may cost, and rules about which fields may go."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from scipy.cluster.hierarchy import DisjointSet

from fieldcut import FieldcutError
from fieldcut.selection.costs import AXES, DIMENSIONS, Costs, Ledger, Move
from fieldcut.selection.sizes import BITS, padded_width
from fieldcut.selection.tables import Cut, embedding_bytes


@dataclass(frozen=True)
class Budget:
    """What a cut must keep to.

    `limits` maps some of fields, memory (bytes), lookups and price to the most that is allowed.

    `shrinkable` maps each table that may lose rows to the row that stands in for the ids that it loses.
    Its later rows must be ordered from common to rare. `narrowable` tables may lose width.
    The fields of both kinds of table must have no other table but its twin.
    Any table may be rounded to `bits`: 32, 16 or 8.
    `idle` fields can tell nothing. They go even if the limits have room for them.
    """

    limits: Mapping[str, float] = field(default_factory=dict)
    keep: Sequence[str] = ()
    groups: Sequence[Sequence[str]] = ()
    shrinkable: Mapping[str, int] = field(default_factory=dict)
    narrowable: Collection[str] = ()
    idle: Collection[str] = ()
    bits: int = 32

    def __post_init__(self) -> None:
        for name in set(self.limits).difference(DIMENSIONS):
            raise FieldcutError(f"'{name}' is not a limit. There are: {', '.join(DIMENSIONS)}.")

    def fits(self, totals: Mapping[str, float]) -> bool:
        return all(totals[dimension] <= limit for dimension, limit in self.limits.items())

    def units(self, fields: Sequence[str]) -> list[tuple[str, ...]]:
        """The fields, in the sets that stay or go together. Groups that overlap are one set."""
        sets = DisjointSet(fields)
        for group in self.groups:
            for name in group:
                sets.merge(group[0], name)
        units: dict[str, list[str]] = {}
        for name in fields:
            units.setdefault(sets[name], []).append(name)
        return [tuple(unit) for unit in units.values()]

    def droppable(self, fields: Sequence[str]) -> list[tuple[str, ...]]:
        keep = set(self.keep)
        return [unit for unit in self.units(fields) if keep.isdisjoint(unit)]

    def rates(self, costs: Costs) -> dict[str, float]:
        """How to add up the dimensions into the one cost that a search lowers, with the full model at 1."""
        full = costs.of()
        binding = [dimension for dimension, limit in self.limits.items() if limit < full[dimension]]
        dimensions = binding or (["price"] if full["price"] else ["fields", "memory"])
        rates = {dimension: 1 / self.limits.get(dimension, full[dimension]) for dimension in dimensions}
        return {dimension: rate / weigh(full, rates) for dimension, rate in rates.items()}

    def halvings(self, table: str, axis: str, size: int) -> list[Move]:
        """The moves that halve one axis of a table again and again, as far as it may shrink."""
        if axis == "rows":
            smaller, may = size // 2, table in self.shrinkable and size // 2 > max(self.shrinkable[table], 7)
        else:
            smaller, may = padded_width(size // 2), table in self.narrowable and size > 4
        return [Move((), table, axis, smaller), *self.halvings(table, axis, smaller)] if may else []

    def roundings(self, costs: Costs) -> list[Move]:
        """The moves that lower precision as far as it may go. Large tables come first, and a twin follows its table."""
        twins = set(costs.twins.values())
        tables = sorted((t for t in costs.tables if t.name not in twins), key=lambda t: -embedding_bytes([t]))
        return [
            Move((), table.name, "bits", bits)
            for bits in (16, 8)
            for table in tables
            if self.bits <= bits < BITS[table.data_type.name]
        ]

    def permits(self, move: Move) -> bool:
        """Whether the budget's rules allow one of a search's halvings."""
        return move.table in {"rows": self.shrinkable, "width": self.narrowable}.get(move.axis, ())

    def check(self, costs: Costs) -> None:
        """Raises FieldcutError unless some cut with at least one field meets every limit."""
        for name in set(itertools.chain(self.keep, *self.groups)).difference(costs.fields):
            raise FieldcutError(f"The budget names '{name}', which is not a field.")
        droppable = self.droppable(costs.fields)
        ledger = Ledger(costs)
        for axis, table in itertools.product(AXES, costs.tables):
            for move in self.halvings(table.name, axis, ledger.sizes[axis][table.name]):
                ledger.apply(move)
        for move in [*self.roundings(costs), *map(Move, droppable)]:
            ledger.apply(move)
        smallest = [dict(ledger.totals)] if ledger.open else [_with(ledger, unit) for unit in droppable]
        if not any(map(self.fits, smallest)):
            least = min(smallest, key=lambda totals: max(totals[key] / limit for key, limit in self.limits.items()))
            over = [key for key, limit in self.limits.items() if least[key] > limit]
            needs = ", ".join(f"budget.{key}={least[key]:.12g}" for key in over)
            subject = "the fields in budget.keep need" if ledger.open else "the cheapest field or group needs"
            raise FieldcutError(f"The budget cannot be met: {subject} {needs}. Raise the budget.")

    def allows(self, cut: Cut, costs: Costs) -> bool:
        return bool(cut.fields) and self.fits(costs.of(cut))


def weigh(amounts: Mapping[str, float], rates: Mapping[str, float]) -> float:
    return sum(amounts[dimension] * rate for dimension, rate in rates.items())


def _with(ledger: Ledger, unit: tuple[str, ...]) -> dict[str, float]:
    ledger.reopen(unit)
    totals = dict(ledger.totals)
    ledger.apply(Move(unit))
    return totals
