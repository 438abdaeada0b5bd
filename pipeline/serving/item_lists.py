"""The files of `candidates=` and `exclude=`: items, for everyone or for the users that stand beside them."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fieldcut import FieldcutError
from fieldcut.configs.data_settings import DataSettings
from fieldcut.pipeline.base.cache import Cache
from fieldcut.pipeline.base.console import say
from fieldcut.pipeline.data.fields.vocabulary import FIRST_ID, UNSEEN_ID, Vocabulary
from fieldcut.pipeline.data.sources.files import InputFile
from fieldcut.pipeline.data.sources.source import Source
from fieldcut.pipeline.data.sources.values import Array
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.sequences.attributes import read_columns
from fieldcut.pipeline.sequences.raw_log import RawLog


@dataclass(frozen=True)
class ItemList:
    """The ids of `items`. With `users`, each is meant for that user alone."""

    items: Array
    users: pa.Array | None = None

    @classmethod
    def read(
        cls, key: str, files: list[InputFile], log: RawLog, vocabulary: Vocabulary, cache: Cache, world: World
    ) -> "ItemList":
        user, item = log.settings.user, log.settings.item
        source = Source(files, DataSettings(label=item), cache, world)
        source.require([item], f"the items of {key}=; give the file a header with that name")
        rows = read_columns(source, [item, *[user] * (user in source.types)])
        ids = vocabulary.ids(log.ids(item, rows[item]))
        if unknown := int(np.sum(ids == UNSEEN_ID)):
            # Ids that are spelled otherwise would let a banned item through.
            if not (ids >= FIRST_ID).any():
                raise FieldcutError(
                    f"The model knows none of the items of {key}=. Write the ids as the log does, or leave {key}= out."
                )
            say(f"Warning: the model does not know {unknown:,} of the items of {key}=, so they are ignored.", "yellow")
        users = log.ids(user, rows[user]) if user in source.types else None
        if users is not None and users.null_count:
            raise FieldcutError(f"Some rows of {key}= have no '{user}'. Give one in every row, or drop that column.")
        return cls(ids[ids >= FIRST_ID], None if users is None else users.filter(ids >= FIRST_ID))

    def of(self, users: pa.Array) -> tuple[Array, Array]:
        """The places among these users, and the items, of the entries that are meant for one of them."""
        places = pc.index_in(self.users, users).fill_null(-1).to_numpy()
        return places[places >= 0], self.items[places >= 0]
