"""Fitted fields and their tables: all that is needed to encode a raw row. `pruned.yaml` is one of these."""

import dataclasses
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from fieldcut import FieldcutError
from fieldcut.pipeline.base.storage import Location, digest, file_name, load_document, save_document
from fieldcut.pipeline.data.fields.vocabulary import UNSEEN_ID, Vocabulary
from fieldcut.selection.sizes import BITS, row_size

if TYPE_CHECKING:
    from torchrec.modules.embedding_configs import EmbeddingBagConfig

    from fieldcut.selection.tables import Cut

MAX_FIELDS, MAX_LIST_LENGTH, MAX_TABLE_BYTES = 4096, 4096, 64 * 2**30
# One row for null, then the hours of the day, then the days of the week.
TIME_ROWS = 1 + 24 + 7
_WIDE = "--wide"


@dataclass(frozen=True)
class Field:
    kind: str
    delimiter: str | None = None
    pooling: str | None = None
    weights: str | None = None
    max_length: int | None = None
    format: str | None = None
    knots: list[float] | None = None
    mean: list[float] | None = None
    scale: list[float] | None = None
    nulls: list[str] | None = None


@dataclass(frozen=True)
class Table:
    """The first six attributes are TorchRec's. `ids` says where ids come from: a `vocabulary`, a `hash`,
    `given` in the data, or `computed` from numbers or times. A `shrunk` table lost rows to a budget.

    A table that gives both views of a column has a row for each of its `knots` before that for unseen values.
    """

    name: str
    num_embeddings: int
    embedding_dim: int
    feature_names: list[str]
    pooling: str = "SUM"
    data_type: str = "FP32"
    ids: str = "given"
    shrunk: bool = False
    knots: int = 0

    @property
    def unseen_id(self) -> int:
        """The row for unseen values. The vocabulary's rows follow it."""
        return UNSEEN_ID + self.knots

    @property
    def bytes(self) -> int:
        return self.num_embeddings * row_size(self.embedding_dim, self.data_type)


@dataclass(frozen=True)
class Schema:
    """Fields, their tables and their vocabularies.

    With `wide`, each table has a twin of width 1 that takes the same ids. The fingerprint does not cover that.
    """

    fields: dict[str, Field]
    tables: list[Table]
    vocabularies: Mapping[str, Vocabulary] = field(default_factory=dict)
    wide: bool = False

    @property
    def twins(self) -> dict[str, Table]:
        """The wide tables, by the name of the table that each follows."""
        tables = self.tables if self.wide else []
        return {table.name: dataclasses.replace(table, name=table.name + _WIDE, embedding_dim=1) for table in tables}

    @property
    def all_tables(self) -> list[Table]:
        return [*self.tables, *self.twins.values()]

    @cached_property
    def columns(self) -> list[str]:
        """The raw columns that the fields read."""
        return list(dict.fromkeys([*self.fields, *(spec.weights for spec in self.fields.values() if spec.weights)]))

    @property
    def weighted(self) -> bool:
        return any(
            spec.kind == "vector" or spec.weights or spec.pooling == "mean" or self.blends(name)
            for name, spec in self.fields.items()
        )

    def blends(self, name: str) -> bool:
        """Whether the field is a number that lies between two knots."""
        return self.fields[name].kind == "numeric" and not self.table_of[name].knots

    @cached_property
    def table_of(self) -> dict[str, Table]:
        """Each field's table; the one with the fewest rows, if it has several."""
        largest_first = sorted(self.tables, key=lambda table: -table.num_embeddings)
        return {name: table for table in largest_first for name in table.feature_names}

    @cached_property
    def fingerprint(self) -> str:
        return digest(self._document(), {name: entries.fingerprint for name, entries in self.vocabularies.items()})

    def configs(self) -> list["EmbeddingBagConfig"]:
        # Preparing data does not pay for importing TorchRec.
        from fieldcut.selection.tables import table_config

        return [table_config(vars(table)) for table in self.all_tables]

    def cut(self, cut: "Cut") -> "Schema":
        by_name = {table.name: table for table in self.tables}
        tables = [
            dataclasses.replace(
                by_name[kept.name],
                num_embeddings=kept.num_embeddings,
                embedding_dim=kept.embedding_dim,
                feature_names=kept.feature_names,
                data_type=kept.data_type.name,
                shrunk=by_name[kept.name].shrunk or kept.num_embeddings < by_name[kept.name].num_embeddings,
            )
            for kept in cut.apply(self.configs())
            if kept.name in by_name
        ]
        return self._with_only(tables)

    def cut_like(self, other: "Schema") -> "Schema":
        """This schema with the other's fields, widths and data types, and the rows of the tables that it shrank."""
        from fieldcut.selection.tables import Cut

        own = {table.name: table for table in self.tables}
        rows = {
            table.name: min(own[table.name].num_embeddings, max(table.num_embeddings, own[table.name].unseen_id + 1))
            for table in other.tables
            if table.shrunk
        }
        widths = {table.name: table.embedding_dim for table in other.tables}
        return self.cut(
            Cut(tuple(other.table_of), rows, widths, {table.name: table.data_type for table in other.tables})
        )

    def _with_only(self, tables: list[Table]) -> "Schema":
        """The fields that these tables hold, and as much of each vocabulary as they have rows for."""
        kept = {name for table in tables for name in table.feature_names}
        vocabularies = {
            table.name: self.vocabularies[table.name].head(table.num_embeddings - table.unseen_id - 1)
            for table in tables
            if table.ids == "vocabulary"
        }
        return Schema({k: spec for k, spec in self.fields.items() if k in kept}, tables, vocabularies, self.wide)

    def save(self, location: Location) -> None:
        for name, vocabulary in self.vocabularies.items():
            vocabulary.save(location.parent / _vocabulary_file(name))
        document = self._document()
        document["tables"] += [
            {key: value for key, value in vars(twin).items() if key != "knots"}
            | {"feature_names": list(twin.feature_names), "follows": name}
            for name, twin in self.twins.items()
        ]
        save_document(location, document)

    @classmethod
    def load(cls, location: Location) -> "Schema":
        """Read a stored schema. A team's own table config loads too. It has no fields yet, and its ids are `given`.

        Wide tables are left out, since the model that is trained decides whether there are any.
        """
        document = load_document(location)
        try:
            entries = [dict(entry) for entry in document["tables"] if "follows" not in entry]
            files = {entry["name"]: entry.pop("vocabulary") for entry in entries if "vocabulary" in entry}
            tables = [_table(entry) for entry in entries]
            fields = {str(name): Field(**spec) for name, spec in document.get("fields", {}).items()}
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise FieldcutError(
                f"{location} is not a table config ({error}). It needs a list `tables`, each entry with a name, "
                "num_embeddings, embedding_dim and, if they differ from the name, feature_names."
            ) from None
        schema = cls(fields, tables, {name: Vocabulary.load(location.parent / file) for name, file in files.items()})
        schema._check(location)
        # The file may have been edited to drop a table or to lower its rows.
        return schema._with_only(tables)

    def _check(self, location: Location) -> None:
        problems = [
            f"two tables are named '{name}'" for name, n in Counter(t.name for t in self.tables).items() if n > 1
        ]
        if not self.tables:
            problems.append("it has no table")
        for table in self.tables:
            if (table.ids == "vocabulary") != (table.name in self.vocabularies):
                problems.append(f"table '{table.name}' must have both `ids: vocabulary` and a vocabulary file")
            spec = self.fields.get(table.feature_names[0], Field("categorical"))
            computed = {"time": TIME_ROWS, "vector": len(spec.mean or ()), "numeric": 1 + len(spec.knots or [0])}
            needed = {"vocabulary": table.unseen_id + 1, "hash": 3, "computed": computed.get(spec.kind, 1)}
            if table.num_embeddings < needed.get(table.ids, 1) or (table.knots and table.knots < len(spec.knots or ())):
                problems.append(f"table '{table.name}' has too few rows for the ids of its fields")
            for name in table.feature_names:
                if self.fields and name not in self.fields:
                    problems.append(f"'{name}' has a table but no entry under `fields`")
        if problems:
            raise FieldcutError(f"{location} is not valid: {problems[0]}.")

    def _document(self) -> dict[str, Any]:
        return {
            "tables": [
                {key: value for key, value in vars(table).items() if value or key != "knots"}
                | ({"vocabulary": _vocabulary_file(table.name)} if table.ids == "vocabulary" else {})
                for table in self.tables
            ],
            "fields": {
                name: {key: value for key, value in dataclasses.asdict(spec).items() if value is not None}
                for name, spec in self.fields.items()
            },
        }


def table_name(name: str) -> str:
    """A name that is safe as a torch module and as a file, and that differs for different columns."""
    safe = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64]
    return f"t_{name}" if safe == name else f"t_{safe}_{digest(name)[:6]}"


def _vocabulary_file(table: str) -> str:
    return f"vocabularies/{file_name(table)}.parquet"


def _table(entry: dict[str, Any]) -> Table:
    entry.setdefault("feature_names", [entry["name"]])
    table = Table(**entry | {key: entry[key].upper() for key in ("pooling", "data_type") if key in entry})
    if not all(type(size) is int and size > 0 for size in (table.num_embeddings, table.embedding_dim)):
        raise ValueError(f"the sizes of '{table.name}' must be whole numbers above 0")
    if table.pooling not in ("SUM", "MEAN") or table.data_type not in BITS:
        raise ValueError(f"'{table.name}' must pool by SUM or MEAN, with a data_type among {', '.join(BITS)}")
    if not isinstance(table.feature_names, list) or not table.feature_names:
        raise ValueError(f"the feature_names of '{table.name}' must be a list")
    return dataclasses.replace(table, name=str(table.name), feature_names=[str(name) for name in table.feature_names])
