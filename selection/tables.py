"""Embedding table configs: what they cost, how a cut changes them, and how they are stored."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from torchrec.modules.embedding_configs import DataType, EmbeddingBagConfig, PoolingType

from fieldcut.selection.sizes import row_size


@dataclass(frozen=True)
class Cut:
    """The fields that stay, and the new rows, width or data type of each table that shrinks."""

    fields: tuple[str, ...]
    rows: Mapping[str, int] = field(default_factory=dict)
    widths: Mapping[str, int] = field(default_factory=dict)
    data_types: Mapping[str, str] = field(default_factory=dict)

    def apply(self, tables: Sequence[EmbeddingBagConfig]) -> list[EmbeddingBagConfig]:
        """The pruned configs. A shared table goes only with its last field."""
        kept = set(self.fields)
        return [
            dataclasses.replace(
                table,
                feature_names=names,
                num_embeddings=self.rows.get(table.name, table.num_embeddings),
                embedding_dim=self.widths.get(table.name, table.embedding_dim),
                data_type=DataType[self.data_types.get(table.name, table.data_type.name)],
            )
            for table in tables
            if (names := [name for name in table.feature_names if name in kept])
        ]


def field_names(tables: Sequence[EmbeddingBagConfig]) -> list[str]:
    return list(dict.fromkeys(name for table in tables for name in table.feature_names))


def embedding_bytes(tables: Sequence[EmbeddingBagConfig]) -> int:
    return sum(table.num_embeddings * row_size(table.embedding_dim, table.data_type.name) for table in tables)


def table_config(entry: Mapping[str, Any]) -> EmbeddingBagConfig:
    """One entry of a table config file as TorchRec's own class."""
    return EmbeddingBagConfig(
        name=entry["name"],
        num_embeddings=entry["num_embeddings"],
        embedding_dim=entry["embedding_dim"],
        feature_names=list(entry["feature_names"]),
        pooling=PoolingType[entry["pooling"]],
        data_type=DataType[entry["data_type"]],
    )


def load_tables(path: str | Path) -> list[EmbeddingBagConfig]:
    """The tables of a `pruned.yaml`."""
    return [table_config(entry) for entry in yaml.safe_load(Path(path).read_bytes())["tables"]]


def table_diff(full: Sequence[EmbeddingBagConfig], pruned: Sequence[EmbeddingBagConfig]) -> list[str]:
    """A line for each table that goes (-), changes (~) or stays as it is (=)."""

    def shape(table: EmbeddingBagConfig) -> str:
        return f"{table.num_embeddings:,} x {table.embedding_dim} for {', '.join(table.feature_names)}"

    after, lines = {table.name: shape(table) for table in pruned}, []
    for table in full:
        now = after.get(table.name)
        sign, change = ("-", "") if now is None else ("=", "") if now == shape(table) else ("~", f" -> {now}")
        lines.append(f"{sign} {table.name}: {shape(table)}{change}")
    return lines
