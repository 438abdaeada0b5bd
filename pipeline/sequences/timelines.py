"""Group a raw log by user and put each user's items in order, a bounded number of rows at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fieldcut import FieldcutError
from fieldcut.configs.data_settings import DataSettings
from fieldcut.configs.sequence_settings import LogSettings
from fieldcut.pipeline.base.cache import Cache
from fieldcut.pipeline.data.fields.spill import read_range, write_run
from fieldcut.pipeline.data.fields.times import as_seconds, time_format
from fieldcut.pipeline.data.fields.vocabulary import FIRST_ID, Vocabulary
from fieldcut.pipeline.data.sources.files import InputFile
from fieldcut.pipeline.data.sources.hashing import hash_text, mix
from fieldcut.pipeline.data.sources.source import Source
from fieldcut.pipeline.data.sources.values import Array, BadValue, as_text, blaming, family, per_distinct, plain
from fieldcut.pipeline.runtime.world import World

_GROUP_ROWS, _RUN_ROWS = 2**18, 2**21
_ORDER_CURE = "Mend the value, or set data.order_format to a strptime pattern."


@dataclass(frozen=True)
class Timelines:
    """User u has items[starts[u]:starts[u + 1]], oldest first, at those `orders`. Unknown items are left out."""

    users: pa.Array
    starts: Array
    items: Array
    orders: Array

    @cached_property
    def owners(self) -> Array:
        return np.repeat(np.arange(len(self.users)), np.diff(self.starts))

    def histories(self, firsts: Array, stops: Array, n: int) -> Array:
        """The last n items of each stretch, [stretches, n], with zeros in front of a shorter one."""
        places = stops[:, None] - np.arange(n, 0, -1)
        return np.where(places >= firsts[:, None], self.items[places.clip(0)], 0).astype(np.int32)

    def stretches(self, firsts: Array, stops: Array) -> pa.LargeListArray:
        offsets = np.r_[0, np.cumsum(stops - firsts)]
        places = np.arange(offsets[-1]) + np.repeat(firsts - offsets[:-1], stops - firsts)
        return pa.LargeListArray.from_arrays(offsets, self.items[places])


def open_log(files: list[InputFile], settings: LogSettings, cache: Cache, world: World) -> Source:
    source = Source(files, DataSettings(text=settings.text, label=settings.user), cache, world)
    source.require([settings.user], "data.user")
    source.require([settings.item], "data.item")
    source.require(
        [settings.order] if settings.order else [], "data.order; write data.order=null for the order of the rows"
    )
    if not source.rows:
        raise FieldcutError(f"{files[0].location} holds no rows. Check the path.")
    return source


class SortedLog:
    """The log, spilled to `scratch`. The groups and their content do not depend on the number of ranks."""

    def __init__(
        self, source: Source, settings: LogSettings, vocabulary: Vocabulary, scratch: Path, world: World
    ) -> None:
        self._settings, self._vocabulary = settings, vocabulary
        self.groups = -(-source.rows // _GROUP_ROWS)
        runs = [run for of_rank in world.gather(list(self._spill(source, scratch, world))) for run in of_rank]
        self._runs, self.rows = [path for path, _ in runs], sum(rows for _, rows in runs)
        if not self.rows:
            raise FieldcutError(f"No row has both a '{settings.user}' and an '{settings.item}'. Check the columns.")

    def group(self, index: int) -> Timelines:
        rows = pa.concat_tables(read_range(path, index, self.groups) for path in self._runs)
        users = plain(rows["user"]).unique().sort()
        owners, items = pc.index_in(rows["user"], users).to_numpy(), rows["item"].to_numpy()
        # Ties go by a hash, so the order of the file's rows makes no difference and ids suggest no false one.
        shuffle = np.argsort(mix(hash_text(users)[owners] + items.astype(np.uint64)))
        return timelines_of(
            users, owners[shuffle], items[shuffle], rows["order"].to_numpy()[shuffle], self._settings.repeats
        )

    def _spill(self, source: Source, scratch: Path, world: World) -> Iterator[tuple[Path, int]]:
        settings, pending = self._settings, list[pa.Table]()
        for unit in world.share(source.units):
            for start, rows in source.read(unit, [settings.user, settings.item, *filter(None, [settings.order])]):
                pending.append(_interactions(rows, start, settings, self._vocabulary))
                if sum(map(len, pending)) >= _RUN_ROWS:
                    yield write_run(pa.concat_tables(pending), "user", scratch)
                    pending = []
        if sum(map(len, pending)):
            yield write_run(pa.concat_tables(pending), "user", scratch)


def _interactions(rows: pa.Table, start: int, settings: LogSettings, vocabulary: Vocabulary) -> pa.Table:
    """The rows that have a user and an item, as user text, item id and order. `start` is the first row's number."""
    with blaming(settings.user, "Set data.user to a column of ids."):
        users = as_text(rows[settings.user])
    with blaming(settings.item, "Set data.item to a column of ids."):
        items = per_distinct(rows[settings.item], lambda distinct: vocabulary.ids(as_text(distinct)))
    whole = pc.and_(users.is_valid(), items > 0)
    orders = start + np.arange(len(rows), dtype=np.float64)[whole.to_numpy(zero_copy_only=False)]
    if settings.order and len(orders):
        with blaming(settings.order, _ORDER_CURE):
            orders = _orders(settings.order, plain(rows[settings.order]).filter(whole), settings.order_format)
    return pa.table({"user": users.filter(whole), "item": pa.array(items).filter(whole), "order": orders})


def timelines_of(users: pa.Array, owners: Array, items: Array, orders: Array, repeats: str) -> Timelines:
    kept = np.lexsort((orders, owners))
    kept = kept[items[kept] >= FIRST_ID]
    if repeats == "drop":
        kept = kept[np.sort(np.unique(owners[kept].astype(np.int64) << 32 | items[kept], return_index=True)[1])]
    return Timelines(users, np.searchsorted(owners[kept], np.arange(len(users) + 1)), items[kept], orders[kept])


def _orders(name: str, values: pa.Array, form: str | None) -> Array:
    """Numbers are compared as they are, whatever unit they may be in."""
    if (
        form is None
        and family(values.type) == "string"
        and pc.match_substring_regex(values, r".[-/ :]|\..*\.").true_count
    ):
        form = time_format(name, values, declared=True)
    orders = as_seconds(values, form)
    if not np.isfinite(orders).all():
        raise BadValue("an interaction has no time")
    return orders
