"""The best unseen items for raw histories, each with the expression behind them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from fieldcut import FieldcutError
from fieldcut.models.sequence.expression_model import ExpressionModel
from fieldcut.models.sequence.registry import SEQUENCE_MODELS
from fieldcut.pipeline.base.storage import Location
from fieldcut.pipeline.data.fields.vocabulary import FIRST_ID
from fieldcut.pipeline.data.sources.values import Array, blaming, plain, python_column
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.sequences.batches import Seen, ids_on
from fieldcut.pipeline.sequences.network import ITEM_TABLE, SequenceNetwork
from fieldcut.pipeline.sequences.raw_log import typed_ids
from fieldcut.pipeline.sequences.timelines import Timelines, timelines_of
from fieldcut.pipeline.training.model_store import StoredModel

USERS_PER_BATCH = 2048
_GROUP = 32


@dataclass(frozen=True)
class Recommendation:
    """With no known item in the history, the items are the commonest, and have no scores or expression."""

    items: list[Any]
    scores: list[float | None]
    expression: str | None


class Recommender:
    """The `model/` folder of `fieldcut manas`, in this process. It needs no process group."""

    def __init__(self, folder: str | Path, device: str = "cpu", world: World | None = None) -> None:
        self.stored = stored = StoredModel.open(Location.of(folder), "manas")
        if (name := stored.manifest["model"]["name"]) not in SEQUENCE_MODELS:
            raise FieldcutError(f"{stored.folder} holds a '{name}' model, unknown here. Upgrade fieldcut.")
        vocabulary = stored.schema.vocabularies[ITEM_TABLE]
        self.network = SequenceNetwork(vocabulary, stored.manifest["model"], world or World.alone(device))
        stored.fill(self.network)
        self.network.set_training(False)
        self._names = typed_ids(plain(vocabulary.entries["value"]), stored.manifest["item_type"])
        self._repeats = stored.manifest["reading"]["repeats"]
        self.schema = pa.schema(
            {"rank": pa.int32(), "item": self._names.type, "score": pa.float32(), "expression": pa.string()}
        )

    def recommend(self, histories: Sequence[Sequence[Any]], k: int = 10) -> list[Recommendation]:
        """Each history lists a user's own item ids, oldest first."""
        with blaming("histories", "Give each item as an integer or as text."):
            items = self.network.vocabulary.ids(python_column([item for items in histories for item in items]))
        owners = np.repeat(np.arange(len(histories)), [len(items) for items in histories])
        timelines = timelines_of(pa.array(range(len(histories))), owners, items, np.arange(len(items)), self._repeats)
        found: list[list[dict[str, Any]]] = [[] for _ in histories]
        for first in range(0, len(histories), USERS_PER_BATCH):
            users, rows = self.top(timelines, first, k)
            for user, row in zip(users.tolist(), rows.to_pylist(), strict=True):
                found[user].append(row)
        return [
            Recommendation(
                [row["item"] for row in rows], [row["score"] for row in rows], rows[0]["expression"] if rows else None
            )
            for rows in found
        ]

    @torch.no_grad()
    def top(self, timelines: Timelines, first: int, k: int) -> tuple[Array, pa.Table]:
        """For a batch of users from `first` on: the user of each recommendation, and its columns."""
        edges, k = timelines.starts[first : first + USERS_PER_BATCH + 1], min(k, len(self._names))
        count, known = len(edges) - 1, np.flatnonzero(np.diff(edges))
        starts, stops = edges[known], edges[known + 1]
        # Ids run from common to rare, so the first are the answer for a user of whom nothing is known.
        items, scores, texts = np.tile(np.arange(k), (count, 1)), np.full((count, k), np.nan), np.full(count, None)
        queries, texts[known] = self._queries(timelines.histories(starts, stops, self.network.settings["history"]))
        seen = timelines.stretches(starts if self._repeats == "drop" else stops, stops)
        scores[known], items[known] = self._best(queries, Seen.of(seen, queries.device), k)
        users, places = np.nonzero(scores != -np.inf)
        columns = {
            "rank": places + 1,
            "item": self._names.take(items[users, places]),
            "score": pa.array(scores[users, places], from_pandas=True),
            "expression": pa.array(texts, pa.string()).take(users),
        }
        return first + users, pa.table(columns).cast(self.schema)

    def _queries(self, ids: Array) -> tuple[torch.Tensor, list[str] | None]:
        """And the expressions behind them, if the model writes any."""
        network, model = self.network, self.network.model
        capacity = USERS_PER_BATCH if network.world.size > 1 else len(ids)
        history, _ = network.history(ids_on(ids, network.world.device), capacity)
        if not len(ids):
            return history.items[:, 0], None
        if not isinstance(model, ExpressionModel):
            return model(history), None
        architecture = model.architecture(history, sample=False)
        trees = zip(architecture.trees(history.lengths), network.names(ids), strict=True)
        return model(history, architecture), [tree.text(names) for tree, names in trees]

    def _best(self, queries: torch.Tensor, seen: Seen, k: int) -> tuple[Array, Array]:
        best = queries.new_full((len(queries), k), -torch.inf)
        items = torch.zeros_like(best, dtype=torch.long)
        for rows, first, scores in self.network.catalogue_scores(queries, seen):
            columns = _contenders(scores, k)
            best[rows], places = torch.cat([best[rows], scores.gather(1, columns)], 1).topk(k)
            items[rows] = torch.cat([items[rows], columns + (first - FIRST_ID)], 1).gather(1, places)
        return best.cpu().numpy(), items.cpu().numpy()


def _contenders(scores: torch.Tensor, k: int) -> torch.Tensor:
    """Columns that hold each row's top k. They lie in its k best groups, and a maximum is far cheaper than a sort."""
    groups, columns = scores.shape[1] // _GROUP, torch.arange(scores.shape[1], device=scores.device)
    if groups <= k:
        return columns.expand_as(scores)
    best = scores[:, : groups * _GROUP].unflatten(1, (_GROUP, groups)).amax(1).topk(k, sorted=False).indices
    grouped = (best[:, :, None] + groups * columns[:_GROUP]).flatten(1)
    return torch.cat([grouped, columns[groups * _GROUP :].expand(len(scores), -1)], 1)
