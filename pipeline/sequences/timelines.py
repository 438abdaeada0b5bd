"""Each user's items, in order."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from fieldcut.pipeline.data.fields.vocabulary import FIRST_ID
from fieldcut.pipeline.data.sources.values import Array


@dataclass(frozen=True)
class Timelines:
    """User u has items[starts[u]:starts[u + 1]], oldest first, at those `orders`. Unknown items are left out.

    `liked` is false for an item that was rated low.
    """

    users: pa.Array
    starts: Array
    items: Array
    orders: Array
    liked: Array

    @cached_property
    def owners(self) -> Array:
        return np.repeat(np.arange(len(self.users)), np.diff(self.starts))

    def histories(self, firsts: Array, stops: Array, n: int) -> Array:
        """The last n items of each stretch, [stretches, n], with zeros in front of a shorter one.

        The id of a disliked item is negative.
        """
        places = stops[:, None] - np.arange(n, 0, -1)
        own = places.clip(0)
        return (self.items[own] * np.where(self.liked[own], 1, -1) * (places >= firsts[:, None])).astype(np.int32)

    def stretches(self, firsts: Array, stops: Array) -> pa.LargeListArray:
        offsets = np.r_[0, np.cumsum(stops - firsts)]
        places = np.arange(offsets[-1]) + np.repeat(firsts - offsets[:-1], stops - firsts)
        return pa.LargeListArray.from_arrays(offsets, self.items[places])


def timelines_of(users: pa.Array, owners: Array, items: Array, orders: Array, liked: Array, repeats: str) -> Timelines:
    kept = np.lexsort((orders, owners))
    kept = kept[items[kept] >= FIRST_ID]
    if repeats == "drop":
        kept = kept[np.sort(np.unique(owners[kept].astype(np.int64) << 32 | items[kept], return_index=True)[1])]
    return Timelines(
        users, np.searchsorted(owners[kept], np.arange(len(users) + 1)), items[kept], orders[kept], liked[kept]
    )
