"""Bounded samples of raw training and validation rows, for inferring, fitting and profiling."""

from collections.abc import Sequence

import pyarrow as pa

from fieldcut.configs.data_settings import DataSettings
from fieldcut.pipeline.data.sources.hashing import mix, unit_interval
from fieldcut.pipeline.data.sources.values import as_text, blaming, family, plain
from fieldcut.pipeline.data.splits.split import Task, evenly_spaced
from fieldcut.pipeline.runtime.world import World

_ROWS, _UNITS = 100_000, 32


def draw_samples(
    tasks: Sequence[Task], columns: Sequence[str], settings: DataSettings, world: World
) -> dict[str, pa.Table]:
    """The `train` and `valid` samples. A split with no rows is left out."""
    wanted = min(_ROWS, tasks[0].source.chunk_rows)
    shares = {"train": 1 - settings.valid_share - settings.test_share, "valid": settings.valid_share}
    rates: dict[int, dict[str, float]] = {}
    for split, share in shares.items():
        read = evenly_spaced([index for index, task in enumerate(tasks) if split in task.splits], _UNITS)
        expected = sum(_expected_rows(tasks[index], share) for index in read)
        for index in read:
            rates.setdefault(index, {})[split] = wanted / expected

    def draw(index: int) -> list[tuple[str, pa.Table]]:
        return [
            (split, rows.filter(unit_interval(mix(numbers + 2**40)) < rates[index][split]))
            for split, numbers, rows in tasks[index].read(columns, list(rates[index]))
        ]

    drawn = [pair for pairs in world.map(draw, sorted(rates)) for pair in pairs]
    by_split = {split: [rows for name, rows in drawn if name == split] for split in shares}
    return {
        split: pa.table({column: _joined(column, [rows[column] for rows in tables]) for column in columns})
        for split, tables in by_split.items()
        if sum(map(len, tables))
    }


def _expected_rows(task: Task, share: float) -> float:
    rate = task.sampling.wanted / task.sampling.total if task.sampling else 1
    return task.unit.rows * rate * (share if len(task.splits) > 1 else 1)


def _joined(column: str, pieces: Sequence[pa.ChunkedArray]) -> pa.Array:
    """One array from parts whose types may differ."""
    arrays = [plain(piece) for piece in pieces]
    types = {array.type for array in arrays} - {pa.null()}
    families = {family(kind) for kind in types}
    with blaming(column, "Give it one type in every file."):
        if len(types) > 1 and families == {"time"}:
            arrays = [array.cast(pa.timestamp("us"), safe=False) for array in arrays]
        elif len(types) > 1 and "list" not in families:
            # Text loses no digit, where a common number type could.
            arrays = [as_text(array) for array in arrays]
        return plain(pa.concat_tables([pa.table([a], ["x"]) for a in arrays], promote_options="permissive")["x"])
