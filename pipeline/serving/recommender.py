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
from fieldcut.pipeline.data.values import Array, as_text, blaming, plain
from fieldcut.pipeline.data.vocabulary import FIRST_ID
from fieldcut.pipeline.logs.batches import Seen, ids_on
from fieldcut.pipeline.logs.timelines import Timelines, timelines_of
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.sequences.network import ITEM_TABLE, SequenceNetwork
from fieldcut.pipeline.storage import Location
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
        self._names, self._repeats = plain(vocabulary.entries["value"]), stored.manifest["reading"]["repeats"]
        self.schema = pa.schema(
            {"rank": pa.int32(), "item": stored.manifest["item_type"], "score": pa.float32(), "expression": pa.string()}
        )

    def recommend(self, histories: Sequence[Sequence[Any]], k: int = 10) -> list[Recommendation]:
        """Each history lists a user's own item ids, oldest first."""
        with blaming("histories", "Give the item ids one type."):
            items = self.network.vocabulary.ids(as_text(pa.array([item for items in histories for item in items])))
        owners = np.repeat(np.arange(len(histories)), [len(items) for items in histories])
        timelines = timelines_of(pa.array(range(len(histories))), owners, items, np.arange(len(items)), self._repeats)
        found = [Recommendation([], [], None) for _ in histories]
        for first in range(0, len(histories), USERS_PER_BATCH):
            users, rows = self.top(timelines, first, k)
            for user, row in zip(users.tolist(), rows.to_pylist(), strict=True):
                found[user] = Recommendation(
                    [*found[user].items, row["item"]], [*found[user].scores, row["score"]], row["expression"]
                )
        return found

    @torch.no_grad()
    def top(self, timelines: Timelines, first: int, k: int) -> tuple[Array, pa.Table]:
        """For a batch of users from `first` on: the user of each recommendation, and its columns."""
        network, device, edges = (
            self.network,
            self.network.world.device,
            timelines.starts[first : first + USERS_PER_BATCH + 1],
        )
        known = np.flatnonzero(np.diff(edges))
        starts, stops = edges[known], edges[known + 1]
        ids = timelines.histories(starts, stops, network.settings["history"])
        history, _ = network.history(ids_on(ids, device), USERS_PER_BATCH if network.world.size > 1 else len(ids))
        texts: list[str | None] = [None] * len(ids)
        if not len(ids):
            queries = history.items[:, 0]
        elif isinstance(network.model, ExpressionModel):
            architecture = network.model.architecture(history, sample=False)
            names = (
                self._names.take(np.maximum(ids.ravel() - FIRST_ID, 0))
                .to_numpy(zero_copy_only=False)
                .reshape(ids.shape)
            )
            texts = [tree.text(row) for tree, row in zip(architecture.trees(history.lengths), names, strict=True)]
            queries = network.model(history, architecture)
        else:
            queries = network.model(history)
        seen = Seen.of(timelines.stretches(starts if self._repeats == "drop" else stops, stops), device)
        k = min(k, len(self._names))
        items, scores = np.tile(np.arange(k), (len(edges) - 1, 1)), np.full((len(edges) - 1, k), np.nan, np.float32)
        scores[known], items[known] = self._best(queries, seen, k)
        users, places = np.nonzero(scores != -np.inf)
        of_users = np.full(len(edges) - 1, None)
        of_users[known] = texts
        columns = [
            places + 1,
            self._names.take(items[users, places]),
            pa.array(scores[users, places], from_pandas=True),
        ]
        return first + users, pa.table([*columns, pa.array(of_users, pa.string()).take(users)], self.schema.names).cast(
            self.schema
        )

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
