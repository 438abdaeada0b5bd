"""An item table and a next-item model, joined."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from fieldcut import FieldcutError
from fieldcut.models.sequence.registry import SEQUENCE_MODELS, sequence_class
from fieldcut.models.sequence.sequence_model import History
from fieldcut.pipeline.data.fields.schema import Field, Schema, Table
from fieldcut.pipeline.data.fields.vocabulary import FIRST_ID, NULL_ID, Vocabulary
from fieldcut.pipeline.data.sources.values import Array
from fieldcut.pipeline.runtime.sharding import TableTraining
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.sequences.pair_counts import PairCounts
from fieldcut.pipeline.training import replay
from fieldcut.pipeline.training.model_store import StoredModel
from fieldcut.pipeline.training.network import Network

ITEM, ITEM_TABLE = "item", "t_item"
_ATTRIBUTE_GAIN = 0.5


class SequenceNetwork(Network):
    """An item table and the next-item model that reads it.

    `rows` counts the ids. An item's vector is the sum of some rows of the table, which has up to three parts:
    - A row for each id.
    - With the setting `untied`, a second one that only an item in a history adds. So following an item can differ from
      leading to it.
    - With `attributes`, [ids, any], a row for each of their numbers.

    With `pair_counts`, the scores gain `count_weight` times those. `has_dislikes` says that the log has ratings.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        settings: Mapping[str, Any],
        world: World,
        seed: int = 0,
        training: TableTraining | None = None,
        attributes: torch.Tensor | None = None,
        has_dislikes: bool = False,
    ) -> None:
        self.vocabulary, self.rows, self._untied = vocabulary, FIRST_ID + len(vocabulary), settings["untied"]
        self._attributes, self._has_dislikes = None if attributes is None else attributes.to(world.device), has_dislikes
        self.pair_counts: PairCounts | None = None
        self.count_weight, self._trains = 0.0, bool(training and training.learning_rate)
        size = self.rows * (1 + self._untied) + (0 if attributes is None else int(attributes.max()) + 1)
        table = Table(ITEM_TABLE, size, settings["width"], [ITEM], ids="vocabulary")
        schema = Schema({ITEM: Field("categorical")}, [table], {ITEM_TABLE: vocabulary})
        kind, options = sequence_class(settings)
        deviation, weighted = kind.item_deviation(options), attributes is not None
        super().__init__(schema, settings, lambda _: kind(**options), deviation, world, seed, training, None, weighted)
        # An item that the log lacks is never trained, so only its attributes speak for it.
        logged = FIRST_ID + vocabulary.counted
        for shard in self.tables.shards:
            shard.weights[max(0, logged - shard.first_row) :] = 0

    @classmethod
    def load(cls, stored: StoredModel, world: World) -> "SequenceNetwork":
        manifest, extras = stored.manifest, stored.extras()
        if (name := manifest["model"]["name"]) not in SEQUENCE_MODELS:
            raise FieldcutError(f"{stored.folder} holds a '{name}' model, unknown here. Upgrade fieldcut.")
        vocabulary, has_dislikes = stored.schema.vocabularies[ITEM_TABLE], bool(manifest["reading"].get("rating"))
        network = cls(vocabulary, manifest["model"], world, 0, None, extras.get("attributes"), has_dislikes)
        stored.fill(network)
        network.set_training(False)
        if "pairs" in extras:
            network.pair_counts = PairCounts(extras["pairs"].to(world.device), extras["strengths"].to(world.device))
            network.count_weight = manifest["count_weight"]
        return network

    def extras(self) -> dict[str, torch.Tensor]:
        attributes = {} if self._attributes is None else {"attributes": self._attributes}
        return attributes | (vars(self.pair_counts) if self.pair_counts else {})

    @property
    def obstacle_to_replay(self) -> str | None:
        """Why its steps run one operation at a time, if they do. Where there is no replaying at all, that is ""."""
        if not replay.is_available(self.world.device):
            return ""
        if not self.model.is_steady:
            return "this model's work differs from one batch to the next"
        return "sharded tables exchange their rows" if self.tables.sharded else None

    def lookups(self, history: torch.Tensor, others: Sequence[torch.Tensor], spare: int = 0) -> KeyedJaggedTensor:
        """A bag for each id. A null id has rows too, which hold zeros, so that no shape depends on the ids."""
        rest = torch.cat([*(part.flatten() for part in others), history.new_full((spare,), NULL_ID)])
        bags = [self._bags(history.flatten(), self._untied), self._bags(rest, False)]
        values = torch.cat([rows.flatten() for rows, _ in bags])
        weights = [each.flatten() for _, each in bags if each is not None]
        lengths = torch.cat([torch.full_like(rows[:, 0], rows.shape[1], dtype=torch.int32) for rows, _ in bags])
        return KeyedJaggedTensor(
            [ITEM],
            values,
            torch.cat(weights) if weights else None,
            lengths,
            stride=len(lengths),
            length_per_key=[len(values)],
        )

    def embed(self, history: torch.Tensor, others: Sequence[torch.Tensor], spare: int = 0) -> list[torch.Tensor]:
        """Look up items. Each tensor of ids with a last axis for its embeddings, and zeros for null ids.

        TorchRec needs as many lookups on every rank, so a rank with fewer gives the difference as `spare`.
        """
        ids = [history, *others]
        if self.world.has_group or self._trains:
            sizes = [part.numel() for part in ids]
            vectors = self.tables(self.lookups(history, others, spare), sum(sizes)).values().split(sizes)
        else:
            # For one record, building TorchRec's input would take longer than the model.
            table = self.tables.shards[0].weights
            bags = (self._bags(part.flatten(), self._untied and part is history) for part in ids)
            vectors = [F.embedding_bag(rows, table, mode="sum", per_sample_weights=own) for rows, own in bags]
        return [vector.view(*part.shape, vector.shape[1]) for vector, part in zip(vectors, ids, strict=True)]

    def history(
        self, ids: torch.Tensor, capacity: int, *others: torch.Tensor, shared: torch.Tensor | None = None
    ) -> tuple[History, list[torch.Tensor]]:
        """A batch's history, and the embeddings of `others`, which are [rows, any], and then of the `shared` ids."""
        spare = (capacity - len(ids)) * sum(part.shape[1] for part in (ids, *others))
        items, *rest = self.embed(ids.abs(), [*others] if shared is None else [*others, shared], spare)
        return History(items, (ids != NULL_ID).sum(1), ids < 0 if self._has_dislikes else None), rest

    def names(self, ids: Array) -> list[list[str]]:
        """The log's own ids, as text, for a matrix of ids. Padding gets an arbitrary one."""
        values = self.vocabulary.entries["value"].take(np.maximum(np.abs(ids.ravel()) - FIRST_ID, 0))
        return values.to_numpy(zero_copy_only=False).reshape(ids.shape).tolist()

    def _bags(self, ids: torch.Tensor, with_second: bool) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The table's rows for each id, [ids, any], and their weights."""
        rows = torch.stack([ids, ids + self.rows], 1) if with_second else ids[:, None]
        if self._attributes is None:
            return rows, None
        own = self._attributes[ids]
        weights = (own > 0) * (_ATTRIBUTE_GAIN * (own > 0).sum(1, keepdim=True).clamp(min=1).rsqrt())
        return torch.cat([rows, own + self.rows * (1 + self._untied)], 1), F.pad(weights, (rows.shape[1], 0), value=1)
