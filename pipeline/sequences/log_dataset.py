"""From a raw log to its item vocabulary and encoded windows, through the cache."""

import dataclasses
import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fieldcut import FieldcutError
from fieldcut.configs.checks import added_values
from fieldcut.configs.sequence_settings import LogSettings
from fieldcut.pipeline.base.cache import Cache
from fieldcut.pipeline.base.run_folder import CONTENT_KEY
from fieldcut.pipeline.base.storage import Location, digest, load_document, save_document
from fieldcut.pipeline.data.fields.counting import count_values
from fieldcut.pipeline.data.fields.vocabulary import Vocabulary
from fieldcut.pipeline.data.sources.files import find_files
from fieldcut.pipeline.data.sources.hashing import hash_text, mix
from fieldcut.pipeline.data.sources.values import Array
from fieldcut.pipeline.data.stream.lanes import Lanes
from fieldcut.pipeline.data.stream.pieces import EncodedSplit, write_shuffled
from fieldcut.pipeline.runtime.memory import Cluster, resident_room
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.sequences.attributes import read_attributes
from fieldcut.pipeline.sequences.demo import demo_log_settings
from fieldcut.pipeline.sequences.protocols import NAMES, periods
from fieldcut.pipeline.sequences.raw_log import RawLog, SortedLog
from fieldcut.pipeline.sequences.windows import LATER_TRAINING, SPLITS, windows

_MANIFEST, _VOCABULARY, _ATTRIBUTES = "log.json", "items.parquet", "attributes.npy"
_BLOCK_ROWS, _ORDER_SAMPLE = 8192, 2**20


@dataclass(frozen=True)
class LogDataset:
    """A prepared log in a folder.

    `reading` holds the settings that a raw log is read with, and `counts` what was found in this one.

    `attributes` are those of `read_attributes`, if the items have any.
    """

    folder: Location
    vocabulary: Vocabulary
    key: str
    protocol: str
    splits: dict[str, EncodedSplit]
    counts: dict[str, int]
    reading: dict[str, Any]
    item_type: str
    attributes: Array | None = None

    def refitted(self, periods: int) -> "LogDataset":
        """The log for a refit.

        Its training rows also hold the targets of that many later periods: validation, and then test.
        """
        parts = [self.splits[name] for name in ("train", *LATER_TRAINING[:periods])]
        train = EncodedSplit([file for part in parts for file in part.files], _BLOCK_ROWS, sum(p.rows for p in parts))
        return dataclasses.replace(self, splits=self.splits | {"train": train}, key=digest(self.key, periods))

    def lanes(self, split: str, world: World, table_bytes: int = 0) -> Lanes:
        first_file = self.folder / self.splits[split].files[0][0]
        return Lanes(
            self.folder,
            self.splits[split],
            pq.read_schema(first_file.path).names,
            world,
            resident_room(Cluster.of(world), 3 * table_bytes) // len(SPLITS),
        )

    def summary(self) -> dict[str, Any]:
        return self.counts | {"items": len(self.vocabulary), "rows": {name: self.splits[name].rows for name in SPLITS}}


def prepare_log(settings: LogSettings, history: int, pairwise: bool, cache: Cache, world: World) -> LogDataset:
    """Encode a log, or find it in the cache. Each machine prepares its own copy, since a cache need not be shared."""
    machine = world.machine
    if not settings.path:
        settings = machine.from_leader(lambda: demo_log_settings(settings, cache))
    files = machine.from_leader(lambda: find_files(str(settings.path), settings.pattern))
    of_items = machine.from_leader(lambda: find_files(str(settings.items))) if settings.items else []
    identities = [[file.identity for file in each] for each in (files, of_items)]
    content = identities, dataclasses.replace(settings, path=None), added_values(settings)
    entry = cache.entry("datasets", content, history, pairwise)
    if not machine.from_leader(entry.exists):
        raw = RawLog(files, settings, cache, machine)
        with cache.scratch() as own_scratch:
            scratch = machine.from_leader(lambda: own_scratch)
            vocabulary, attributes = _count_items(raw, scratch, machine), None
            if of_items:
                vocabulary, attributes = read_attributes(of_items, raw, vocabulary, cache, machine)
            manifest = _build(raw, vocabulary, history, pairwise, scratch, machine)
            if attributes is not None:
                manifest["key"] += hashlib.sha256(attributes.tobytes()).hexdigest()[:12]

            def store() -> None:
                with cache.building(entry) as folder:
                    (scratch / "windows").rename(folder / "windows")
                    vocabulary.save(Location.of(folder / _VOCABULARY))
                    if attributes is not None:
                        np.save(folder / _ATTRIBUTES, attributes)
                    save_document(Location.of(folder / _MANIFEST), manifest)

            machine.from_leader(store)
    folder = Location.of(entry)
    manifest = load_document(folder / _MANIFEST)
    manifest["splits"] = {name: EncodedSplit(**split) for name, split in manifest["splits"].items()}
    if len(set(world.gather(manifest["key"]))) > 1:
        raise FieldcutError("The machines read different data. Give them the same files, on shared storage.")
    manifest["attributes"] = np.load(entry / _ATTRIBUTES) if of_items else None
    return LogDataset(folder, Vocabulary.load(folder / _VOCABULARY), protocol=settings.protocol, **manifest)


def _count_items(raw: RawLog, scratch: Path, world: World) -> Vocabulary:
    source, settings = raw.source, raw.settings

    def items() -> Iterator[tuple[int, pa.Array, pa.Array]]:
        for unit in world.share(source.units):
            for _, rows in source.read(unit, [settings.item]):
                values, counts = raw.ids(settings.item, rows[settings.item]).value_counts().flatten()
                yield 0, values, counts

    return count_values(items(), 1, 1, 2**31 - 3, scratch, world)[0].vocabulary


def _build(
    raw: RawLog, vocabulary: Vocabulary, history: int, pairwise: bool, scratch: Path, world: World
) -> dict[str, Any]:
    source, settings, log = raw.source, raw.settings, SortedLog(raw, vocabulary, scratch, world)
    logged = vocabulary.counted
    cuts = _cuts(log, settings, world) if settings.protocol == "time" else []
    (scratch / "windows").mkdir(exist_ok=True)

    def encode(group: int) -> Counter[str]:
        timelines = log.group(group)
        of_periods = periods(timelines, settings.protocol, cuts)
        found = windows(timelines, of_periods, settings, history, logged, pairwise)
        for split, rows in found.items():
            write_shuffled(rows, scratch / f"windows/{split}-{group}.parquet", _BLOCK_ROWS)
        tied = (np.diff(timelines.orders) == 0) & (np.diff(timelines.owners) == 0)
        hashes = mix(
            mix(hash_text(timelines.users)[timelines.owners] ^ mix(timelines.items)) ^ timelines.orders.view(np.uint64)
        )
        counts = {
            "tied": tied.sum(),
            "copies": np.sum(tied & (np.diff(timelines.items) == 0)),
            "checksum": np.sum((hashes >> 24) * (2 - timelines.liked).astype(np.uint64)),
            "dislikes": np.sum(~timelines.liked),
        }
        sizes = {name: int(count) for name, count in counts.items()} | {
            split: len(rows) for split, rows in found.items()
        }
        return Counter(users=len(timelines.users), interactions=len(timelines.items), **sizes)

    of_groups = world.map(encode, range(log.groups), "Encoding")
    totals, splits = sum(of_groups, Counter[str]()), {}
    _check_order(totals, settings)
    for split in (*SPLITS, *LATER_TRAINING):
        if not totals[split]:
            raise FieldcutError(
                f"Under {NAMES[settings.protocol]}, the {totals['users']:,} users leave no {split} rows. "
                f"Check data.user and data.{'like_above' if totals['dislikes'] else 'order'}, or use longer histories."
            )
        files = [(f"windows/{split}-{group}.parquet", of[split]) for group, of in enumerate(of_groups) if of[split]]
        splits[split] = dataclasses.asdict(EncodedSplit(files, _BLOCK_ROWS, totals[split]))
    counts = {key: totals[key] for key in ("users", "interactions", "tied", "dislikes")}
    counts |= {"incomplete": source.rows - log.rows, "repeats": log.rows - totals["interactions"]}
    reading = dataclasses.asdict(dataclasses.replace(settings, path=None, items=None))
    return {
        "key": CONTENT_KEY + digest(vocabulary.fingerprint, totals["checksum"], reading | {"pattern": None}),
        "splits": splits,
        "counts": counts,
        "reading": reading,
        "item_type": raw.id_type(settings.item),
    }


def _check_order(totals: Counter[str], settings: LogSettings) -> None:
    steps = totals["interactions"] - totals["users"]
    if 3 * totals["copies"] > totals["interactions"]:
        raise FieldcutError(
            f"{totals['copies']:,} interactions repeat the user, item and time of another, so a target would stand in "
            "its own history. Remove the copies, or set data.repeats=drop."
        )
    if steps and totals["tied"] == steps:
        raise FieldcutError(
            f"'{settings.order}' is the same for all the items of each user, so it gives no order. "
            "Name another column with data.order=, or write data.order=null for the order of the rows."
        )


def _cuts(log: SortedLog, settings: LogSettings, world: World) -> list[float]:
    stride = log.rows // _ORDER_SAMPLE + 1
    orders = np.concatenate(world.map(lambda group: log.group(group).orders[::stride].copy(), range(log.groups)))
    shares = [1 - settings.valid_share - settings.test_share, 1 - settings.test_share]
    return np.quantile(orders, shares, method="higher").tolist()
