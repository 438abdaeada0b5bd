"""What a set of fields costs, and how that changes move by move."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torchrec.modules.embedding_configs import EmbeddingBagConfig

from fieldcut.selection.sizes import BITS, row_size, smallest_type
from fieldcut.selection.tables import Cut, field_names

DIMENSIONS = ("fields", "memory", "lookups", "price")
# What a search halves. A table has a third axis, "bits", for the precision of its values.
AXES = ("rows", "width")
COLUMN_ID = 1


@dataclass(frozen=True)
class Move:
    """One step down in cost: drop some fields together, or set one axis of a table to `size`."""

    fields: tuple[str, ...] = ()
    table: str = ""
    axis: str = ""
    size: int = 0


@dataclass(frozen=True)
class Costs:
    """What the full model's fields cost.

    `lookups` is the mean number of ids per row (default 1). `prices` are in the user's own unit (default 0).

    `twins` maps a table to another that takes the same ids, and so loses the same rows and bits.
    `columns` are the fields that have no table.
    """

    tables: Sequence[EmbeddingBagConfig]
    lookups: Mapping[str, float] = field(default_factory=dict)
    prices: Mapping[str, float] = field(default_factory=dict)
    twins: Mapping[str, str] = field(default_factory=dict)
    columns: Sequence[str] = ()

    @property
    def fields(self) -> list[str]:
        return list(dict.fromkeys([*field_names(self.tables), *self.columns]))

    @property
    def ids(self) -> dict[str, int]:
        """How many ids each field has. A column counts as one id, with its value as the weight."""
        largest_last = sorted(self.tables, key=lambda table: table.num_embeddings)
        rows = {name: table.num_embeddings for table in largest_last for name in table.feature_names}
        return {name: rows.get(name, COLUMN_ID + 1) for name in self.fields}

    def of(self, cut: Cut | None = None) -> dict[str, float]:
        """The cost of a cut, or of the full model, in every dimension."""
        return Ledger(self, cut).totals


class Ledger:
    """A cut that is being changed, with its running cost. Each move takes time in proportion to its own size.

    `sizes` holds each table's rows, width and bits, by axis.
    """

    def __init__(self, costs: Costs, cut: Cut | None = None) -> None:
        self._costs = costs
        self._fields = costs.fields
        self._tables = {table.name: table for table in costs.tables}
        self._tables_of = defaultdict(list)
        for table in costs.tables:
            for name in table.feature_names:
                self._tables_of[name].append(table.name)
        cut = cut or Cut(tuple(self._fields))
        self._full_sizes = {
            "rows": {table.name: table.num_embeddings for table in costs.tables},
            "width": {table.name: table.embedding_dim for table in costs.tables},
            "bits": {table.name: BITS[table.data_type.name] for table in costs.tables},
        }
        self.sizes = {
            "rows": {**self._full_sizes["rows"], **cut.rows},
            "width": {**self._full_sizes["width"], **cut.widths},
            "bits": self._full_sizes["bits"] | {name: BITS[kind] for name, kind in cut.data_types.items()},
        }
        self.open: set[str] = set()
        self.totals = dict.fromkeys(DIMENSIONS, 0.0)
        self.reopen(cut.fields)

    @property
    def cut(self) -> Cut:
        rows, widths, bits = (
            {
                name: size
                for name, size in self.sizes[axis].items()
                if size < self._full_sizes[axis][name] and self.users(name)
            }
            for axis in self.sizes
        )
        data_types = {name: smallest_type(self.sizes["width"][name], own) for name, own in bits.items()}
        return Cut(tuple(name for name in self._fields if name in self.open), rows, widths, data_types)

    def users(self, table: str) -> tuple[str, ...]:
        return tuple(name for name in self._tables[table].feature_names if name in self.open)

    def saving(self, move: Move) -> dict[str, float]:
        if move.table:
            freed = sum(self._bytes(name) - self._bytes(name, **{move.axis: move.size}) for name in self._resized(move))
            return dict.fromkeys(DIMENSIONS, 0.0) | {"memory": freed if self.users(move.table) else 0}
        leaving = self.open.intersection(move.fields)
        touched = {table for name in leaving for table in self._tables_of[name]}
        return {
            "fields": len(leaving),
            "memory": sum(self._bytes(table) for table in touched if leaving.issuperset(self.users(table))),
            "lookups": sum(self._costs.lookups.get(name, 1) * len(self._tables_of[name]) for name in sorted(leaving)),
            "price": sum(self._costs.prices.get(name, 0) for name in sorted(leaving)),
        }

    def apply(self, move: Move) -> None:
        self._add(self.saving(move), -1)
        self.open.difference_update(move.fields)
        if move.table:
            self.sizes[move.axis].update(dict.fromkeys(self._resized(move), move.size))

    def reopen(self, fields: Sequence[str]) -> None:
        closed = tuple(name for name in fields if name not in self.open)
        self.open.update(closed)
        self._add(self.saving(Move(closed)), 1)

    def _resized(self, move: Move) -> list[str]:
        twin = self._costs.twins.get(move.table)
        return [move.table, twin] if twin and move.axis != "width" else [move.table]

    def _bytes(self, table: str, **changed: int) -> int:
        rows, width, bits = (changed.get(axis, sizes[table]) for axis, sizes in self.sizes.items())
        own = self._tables[table].data_type.name
        return rows * row_size(width, smallest_type(width, bits) if bits < BITS[own] else own)

    def _add(self, amounts: Mapping[str, float], sign: int) -> None:
        for dimension, amount in amounts.items():
            # Rounding keeps 0.1 + 0.2 within a limit of 0.3.
            self.totals[dimension] = round(self.totals[dimension] + sign * amount, 9)
