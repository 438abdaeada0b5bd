"""An item table and a next-item model, joined."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from fieldcut.models.sequence.registry import SEQUENCE_MODELS
from fieldcut.models.sequence.sequence_model import History
from fieldcut.pipeline.data.fields.schema import Field, Schema, Table
from fieldcut.pipeline.data.fields.vocabulary import FIRST_ID, NULL_ID, Vocabulary
from fieldcut.pipeline.data.sources.values import Array
from fieldcut.pipeline.runtime.sharding import TableTraining
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.sequences.batches import Seen
from fieldcut.pipeline.training.network import Network

ITEM, ITEM_TABLE = "item", "t_item"
# The scores that are held at once are at most this many rows by this many items.
_BLOCK_ROWS, _BLOCK_ITEMS = 512, 2**14


class SequenceNetwork(Network):
    """`rows` counts the ids. With the setting `untied` the table has twice as many: an item in a history is the sum
    of its own row and of that row in the second half, so that following an item can differ from leading to it.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        settings: Mapping[str, Any],
        world: World,
        seed: int = 0,
        training: TableTraining | None = None,
    ) -> None:
        self.vocabulary, self.rows, self._untied = vocabulary, FIRST_ID + len(vocabulary), settings["untied"]
        table = Table(ITEM_TABLE, self.rows * (1 + self._untied), settings["width"], [ITEM], ids="vocabulary")
        schema = Schema({ITEM: Field("categorical")}, [table], {ITEM_TABLE: vocabulary})
        kind = SEQUENCE_MODELS[settings["name"]]
        options = {key: value for key, value in settings.items() if key not in ("name", "untied")}
        deviation = kind.item_deviation(options)
        super().__init__(schema, settings, lambda _: kind(**options), deviation, world, seed, training)
        for shard in self.tables.shards:
            shard.weights[max(0, self.rows - shard.first_row) :] = 0

    def embed(self, history: torch.Tensor, others: Sequence[torch.Tensor], spare: int = 0) -> list[torch.Tensor]:
        """Each tensor of ids with a last axis for its embeddings, and zeros for null ids.

        TorchRec needs as many lookups on every rank, so a rank with fewer gives the difference as `spare`.
        """
        if not self.world.has_group:
            # For one record, building TorchRec's input would take longer than the model.
            table = self.tables.shards[0].weights
            context = F.embedding(history + self.rows, table) if self._untied else 0
            return [F.embedding(history, table) + context, *(F.embedding(ids, table) for ids in others)]
        ids = [history, *others]
        flat = torch.cat([*(part.flatten() for part in ids), history.new_full((spare,), NULL_ID)])
        used = (flat != NULL_ID)[:, None].repeat(1, 2)
        used[history.numel() * self._untied :, 1] = False
        values = torch.stack([flat, flat + self.rows], 1)[used]
        lengths = used.sum(1, dtype=torch.int32)
        bags = KeyedJaggedTensor([ITEM], values, lengths=lengths, stride=len(flat), length_per_key=[len(values)])
        vectors = self.tables(bags, len(flat) - spare).values().split([part.numel() for part in ids])
        return [vector.view(*part.shape, vector.shape[1]) for vector, part in zip(vectors, ids, strict=True)]

    def history(self, ids: torch.Tensor, capacity: int, *others: torch.Tensor) -> tuple[History, list[torch.Tensor]]:
        """A batch's history, and the embeddings of `others`, which hold [rows, any number of] ids."""
        per_row = sum(part.shape[1] for part in (ids, *others))
        items, *rest = self.embed(ids, others, (capacity - len(ids)) * per_row)
        return History(items, (ids != NULL_ID).sum(1)), rest

    def names(self, ids: Array) -> list[list[str]]:
        """The log's own ids, as text, for a matrix of ids. Padding gets an arbitrary one."""
        values = self.vocabulary.entries["value"].take(np.maximum(ids.ravel() - FIRST_ID, 0))
        return values.to_numpy(zero_copy_only=False).reshape(ids.shape).tolist()

    def catalogue_scores(self, queries: torch.Tensor, seen: Seen) -> Iterator[tuple[slice, int, torch.Tensor]]:
        """Every item's score in blocks, each with its rows and first item id. Seen items score minus infinity."""
        for first in range(FIRST_ID, self.rows, _BLOCK_ITEMS):
            stop = min(first + _BLOCK_ITEMS, self.rows)
            keys = self.model.keys(self.embed(seen.items[:0], [torch.arange(first, stop, device=queries.device)])[1])
            inside = (seen.items >= first) & (seen.items < stop)
            rows, items = seen.rows[inside], seen.items[inside] - first
            for start in range(0, len(queries), _BLOCK_ROWS):
                scores = self.model.scores(queries[start : start + _BLOCK_ROWS], keys)
                here = (rows >= start) & (rows < start + _BLOCK_ROWS)
                scores[rows[here] - start, items[here]] = -torch.inf
                yield slice(start, start + _BLOCK_ROWS), first, scores
