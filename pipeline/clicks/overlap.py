"""Notice rows that stand on both sides of a split more often than chance explains, from a hash of each row."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from fieldcut import FieldcutError
from fieldcut.pipeline.base.storage import Location
from fieldcut.pipeline.data.sources.values import Array
from fieldcut.pipeline.data.splits.split import Task
from fieldcut.pipeline.data.stream.pieces import ROW_HASH, EncodedSplit

_SAMPLED_ROWS, _MIN_FILE_ROWS, _MIN_DIFFERENT_ROWS = 2**21, 100, 10
_CURE = "Remove the copies, or set data.duplicates=allow if they are separate events."


def check_overlap(
    folder: Location, splits: Mapping[str, EncodedSplit], tasks: Sequence[Task], checksums: Sequence[list[int]]
) -> bool:
    """Raises FieldcutError for copies of training rows. Returns whether the test rows repeat the validation rows."""
    rule = tasks[0].rule
    if tasks[0].source.settings.duplicates == "allow":
        return False
    hashes = _sampled_hashes(folder, splits)
    # Files of a few different rows, such as those sorted by their only field, can be equal by chance.
    if len(_repeats(hashes["train"])) >= _MIN_DIFFERENT_ROWS:
        _refuse_equal_files(tasks, checksums)
    if rule.method == "random" and (share := _copied_share(np.concatenate(list(hashes.values())))):
        raise FieldcutError(
            f"{share:.0%} of the rows have exact copies, which a random split would put on both sides. {_CURE}"
        )
    for name in ("valid", "test") if rule.method == "given" else ():
        if share := _shared_share(hashes["train"], hashes[name]):
            raise FieldcutError(f"{share:.0%} of the rows of data.{name} are also in data.train. {_CURE}")
    sums = [
        sorted(checksum for task, checksum in zip(tasks, checksums, strict=True) if task.splits == (name,))
        for name in ("valid", "test")
    ]
    return rule.method == "given" and (sums[0] == sums[1] or bool(_shared_share(hashes["valid"], hashes["test"])))


def has_copies(folder: Location, splits: Mapping[str, EncodedSplit]) -> bool:
    return bool(_copied_share(np.concatenate(list(_sampled_hashes(folder, splits).values()))))


def _sampled_hashes(folder: Location, splits: Mapping[str, EncodedSplit]) -> dict[str, Array]:
    """A bounded sample of each split, in rising order, which holds all the copies of a row or none."""
    stride, hashes = np.uint64(-(-sum(split.rows for split in splits.values()) // _SAMPLED_ROWS)), {}
    for name, split in splits.items():
        chunks = (rows[ROW_HASH].to_numpy() for rows in split.read(folder, [ROW_HASH]))
        hashes[name] = np.sort(np.concatenate([chunk[chunk % stride == 0] for chunk in chunks]))
    return hashes


def _refuse_equal_files(tasks: Sequence[Task], checksums: Sequence[list[int]]) -> None:
    sums = Counter[tuple[str, str]]()
    for task, of_files in zip(tasks, checksums, strict=True):
        for part, checksum in zip((task.unit.part, *task.unit.more), of_files, strict=True):
            if part.rows >= _MIN_FILE_ROWS and task.all_in_range and not task.sampling:
                sums[str(part.file.location), task.splits[0] if task.rule.method == "given" else "path"] += checksum
    first_with: dict[int, tuple[str, str]] = {}
    for (file, split), checksum in sums.items():
        other, other_split = first_with.setdefault(checksum, (file, split))
        if other != file and {split, other_split} != {"valid", "test"}:
            raise FieldcutError(f"{file} holds the same rows as {other}. {_CURE}")


def _repeats(hashes: Array) -> Array:
    """How often each value stands there."""
    return np.unique(hashes, return_counts=True)[1]


def _shared_share(first: Array, second: Array) -> float:
    """The share of `second` that is also in the sorted `first`; or 0, if rows repeat about as often within each."""
    if not len(first) or not len(second):
        return 0.0
    shared = float(np.mean(first[np.searchsorted(first, second).clip(max=len(first) - 1)] == second))
    chance = max(1 - np.sum(_repeats(rows) == 1) / len(rows) for rows in (first, second))
    return shared if shared > 2 * chance + 0.01 + 4 * np.sqrt(shared / len(second)) else 0.0


def _copied_share(hashes: Array) -> float:
    """The share of rows that stand there exactly two, three or four times; or 0, if that may be chance.

    Among independent rows, the values seen k times are not much more than the mean of those seen k - 1 and k + 1 times.
    """
    seen = np.bincount(_repeats(hashes), minlength=6)
    spikes = [k for k in (2, 3, 4) if seen[k] > 4 * np.sqrt(seen[k - 1] * (seen[k + 1] + 1)) + 50]
    share = sum(k * seen[k] for k in spikes) / max(len(hashes), 1)
    return share if share > 0.1 else 0.0
