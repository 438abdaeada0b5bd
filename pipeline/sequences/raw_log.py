"""Read a raw log's users, items and times, and group it by user, a bounded number of rows at a time."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fieldcut import FieldcutError, Problems
from fieldcut.configs.data_settings import DataSettings
from fieldcut.configs.sequence_settings import LogSettings
from fieldcut.pipeline.base.cache import Cache
from fieldcut.pipeline.data.fields.spill import read_range, write_run
from fieldcut.pipeline.data.fields.times import as_seconds, time_format
from fieldcut.pipeline.data.fields.vocabulary import NULL_ID, UNSEEN_ID, Vocabulary
from fieldcut.pipeline.data.sources import values as raw
from fieldcut.pipeline.data.sources.files import InputFile
from fieldcut.pipeline.data.sources.hashing import hash_text, mix
from fieldcut.pipeline.data.sources.source import Source
from fieldcut.pipeline.data.sources.values import Array, BadValue, blaming, family, plain
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.sequences.timelines import Timelines, timelines_of

_GROUP_ROWS, _RUN_ROWS = 2**18, 2**21
_ORDER_CURE = "Mend the value, or set data.order_format to a strptime pattern."


class RawLog:
    """The columns of a user's log. Ids are kept as they are written, so that users get their own back."""

    def __init__(self, files: list[InputFile], settings: LogSettings, cache: Cache, world: World) -> None:
        self.settings = settings
        self.source = source = Source(files, DataSettings(text=settings.text, label=settings.user), cache, world)
        if not source.rows:
            raise FieldcutError(f"{files[0].location} holds no rows. Check the path.")
        purposes = {settings.user: "data.user", settings.item: "data.item"}
        if settings.order:
            purposes[settings.order] = "data.order; write data.order=null for the order of the rows"
        if settings.rating:
            purposes[settings.rating] = "data.rating"
        Problems.each(lambda name: source.require([name], purposes[name]), purposes)
        self.columns = list(purposes)
        self._numbered: dict[str, bool] = {}
        self._numbered |= Problems.each(self._holds_only_numbers, [settings.user, settings.item])
        self._form = settings.order_format or (settings.order and self._order_format(settings.order))

    def ids(self, column: str, values: raw.Column) -> pa.LargeStringArray:
        """A column of ids as text.

        Where every id is a number, 12.0 is 12: pandas writes integers so in any file that also has a null.
        """
        with blaming(column, "Name a column of ids, written as integers or text."):
            raw.require_all_digits(plain(values))
            return raw.as_text(values) if self._numbered.get(column) else raw.trimmed(values)

    def orders(self, values: pa.Array) -> Array:
        with blaming(str(self.settings.order), _ORDER_CURE):
            # Numbers are compared as they are, whatever unit they may be in.
            orders = as_seconds(values, self._form or None)
            if not np.isfinite(orders).all():
                raise BadValue("an interaction has no time")
        return orders

    def likes(self, rows: pa.Table) -> Array:
        """Marks the likes. An interaction with no rating is a like."""
        column, threshold = self.settings.rating, self.settings.like_above
        if column is None or threshold is None:
            return np.ones(len(rows), bool)
        with blaming(column, "Mend the value, or name a column of numbers with data.rating=."):
            return ~(raw.as_numbers(rows[column]) <= threshold)

    def id_type(self, column: str) -> str:
        """The type that ids are handed back in: the column's own if that is integer or binary in every file."""
        kinds = {str(plain(pa.nulls(0, part.types.get(column, pa.string()))).type) for part in self.source.parts}
        if kinds <= {"int8", "int16", "int32", "int64", "uint8", "uint16", "uint32"} and len(kinds) > 1:
            return "int64"
        return min(kinds) if len(kinds) == 1 and re.fullmatch(r"u?int\d+|\w*binary.*", min(kinds)) else "string"

    def _holds_only_numbers(self, column: str) -> bool:
        units = [unit for unit in self.source.units if not pa.types.is_integer(unit.part.types.get(column, pa.null()))]
        chunks = (rows[column].unique() for unit in units for _, rows in self.source.read(unit, [column]))
        return all(raw.matches(self.ids(column, ids).drop_null(), r"^-?\d+(\.0+)?$").all() for ids in chunks)

    def _order_format(self, column: str) -> str | None:
        values = self.source.peek([column])[column]
        with blaming(column, _ORDER_CURE):
            is_written = family(values.type) == "string" and raw.matches(raw.spelled(values), r".[-/ :]|\..*\.").any()
            return time_format(column, values, declared=True) if is_written else None


def typed_ids(text: pa.Array, kind: str) -> pa.Array:
    """Ids in the type that `id_type` named."""
    if "binary" not in kind:
        return text.cast(kind)
    mark = "" if kind.startswith("fixed") else raw.BYTES_MARK
    ids = text.to_pylist()
    return pa.array(
        [bytes.fromhex(each[len(mark) :]) if each.startswith(mark) else each.encode() for each in ids], pa.binary()
    )


class SortedLog:
    """The log, spilled to `scratch`. The groups and their content do not depend on the number of ranks.

    `rows` counts the rows with a user and an item, and `unknown` those of them whose item the vocabulary lacks.
    """

    def __init__(self, log: RawLog, vocabulary: Vocabulary, scratch: Path, world: World) -> None:
        self._log, self._vocabulary, self.unknown = log, vocabulary, 0
        self.groups = -(-log.source.rows // _GROUP_ROWS)
        runs = [run for of_rank in world.gather(list(self._spill(scratch, world))) for run in of_rank]
        self._runs, self.rows = [path for path, _ in runs], sum(rows for _, rows in runs)
        self.unknown = sum(world.gather(self.unknown))
        if not self.rows:
            raise FieldcutError(f"No row has both a '{log.columns[0]}' and an '{log.columns[1]}'. Check the columns.")

    def group(self, index: int) -> Timelines:
        rows = pa.concat_tables(read_range(path, index, self.groups) for path in self._runs)
        users = plain(rows["user"]).unique().sort()
        owners, items = pc.index_in(rows["user"], users).to_numpy(), rows["item"].to_numpy()
        # Ties go by a hash, so the order of the file's rows makes no difference and ids suggest no false one.
        shuffle = np.argsort(mix(hash_text(users)[owners] + items.astype(np.uint64)))
        orders, liked = (rows[name].to_numpy()[shuffle] for name in ("order", "liked"))
        return timelines_of(users, owners[shuffle], items[shuffle], orders, liked, self._log.settings.repeats)

    def _spill(self, scratch: Path, world: World) -> Iterator[tuple[Path, int]]:
        source, pending = self._log.source, list[pa.Table]()
        for unit in world.share(source.units):
            for start, rows in source.read(unit, self._log.columns):
                pending.append(self._interactions(rows, start))
                if sum(map(len, pending)) >= _RUN_ROWS:
                    yield write_run(pa.concat_tables(pending), "user", scratch)
                    pending = []
        if sum(map(len, pending)):
            yield write_run(pa.concat_tables(pending), "user", scratch)

    def _interactions(self, rows: pa.Table, start: int) -> pa.Table:
        """The rows that have a user and an item, as user text, item id and order. `start` is the first row's number."""
        log, settings = self._log, self._log.settings
        users = log.ids(settings.user, rows[settings.user])
        items = raw.per_distinct(rows[settings.item], lambda each: self._vocabulary.ids(log.ids(settings.item, each)))
        whole = raw.marks(users.is_valid()) & (items != NULL_ID)
        self.unknown += int(np.sum(items[whole] == UNSEEN_ID))
        orders = (
            log.orders(plain(rows[settings.order]).filter(whole)) if settings.order else start + np.flatnonzero(whole)
        )
        columns = {"user": users.filter(whole), "item": items[whole], "order": orders.astype(np.float64)}
        return pa.table(columns | {"liked": log.likes(rows)[whole]})
