"""Bounded samples of raw training and validation rows, for inferring, fitting and profiling."""

from collections.abc import Sequence

import pyarrow as pa

from fieldcut.configs.data_settings import DataSettings
from fieldcut.pipeline.data.sources.hashing import mix, unit_interval
from fieldcut.pipeline.data.sources.source import evenly_spaced
from fieldcut.pipeline.data.sources.values import joined
from fieldcut.pipeline.data.splits.split import Task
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
        split: pa.table({column: joined(column, [rows[column] for rows in tables]) for column in columns})
        for split, tables in by_split.items()
        if sum(map(len, tables))
    }


def _expected_rows(task: Task, share: float) -> float:
    rate = task.sampling.wanted / task.sampling.total if task.sampling else 1
    return task.unit.rows * rate * (share if len(task.splits) > 1 else 1)
