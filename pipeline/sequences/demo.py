"""A generated log, in which each user moves through a few interests."""

import dataclasses

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fieldcut import FieldcutError
from fieldcut.configs.sequence_settings import LogSettings
from fieldcut.pipeline.base.cache import Cache

_TOPICS = ("books", "games", "garden", "music", "shoes", "tea", "tools", "toys")
_USERS, _PER_TOPIC = 1500, 50


def demo_log(users: int = _USERS, seed: int = 0) -> pa.Table:
    """The demo's log.

    A user has two topics, mostly stays in the last one, and within a topic goes on by one to three items.
    """
    random = np.random.default_rng(seed)
    lengths = 3 + random.geometric(0.2, users).clip(max=17)
    owners, steps = np.nonzero(np.arange(lengths.max()) < lengths[:, None])
    current = np.cumsum(random.random((users, lengths.max())) < 0.3, axis=1) % 2
    moves = random.integers(1, 4, current.shape)
    places = np.where(current, np.cumsum(moves * current, axis=1), np.cumsum(moves * (1 - current), axis=1))
    topics, firsts = (
        np.take_along_axis(random.integers(size, size=(users, 2)), current, 1) for size in (len(_TOPICS), _PER_TOPIC)
    )
    names = pa.array([f"{topic}-{number}" for topic in _TOPICS for number in range(_PER_TOPIC)])
    items = (topics * _PER_TOPIC + (firsts + places) % _PER_TOPIC)[owners, steps]
    seconds = 1_700_000_000 + random.integers(30 * 86_400, size=users)[owners] + 86_400 * steps
    return pa.table({"user_id": owners, "item_id": names.take(items), "timestamp": seconds})


def demo_log_settings(settings: LogSettings, cache: Cache) -> LogSettings:
    if (settings.user, settings.item, settings.order) != (LogSettings.user, LogSettings.item, LogSettings.order):
        raise FieldcutError("No data was given. Add data.path=.")
    entry = cache.entry("demo", "log", _USERS)
    if not entry.exists():
        with cache.building(entry) as folder:
            pq.write_table(demo_log(), folder / "log.parquet")
    return dataclasses.replace(settings, path=str(entry / "log.parquet"))
