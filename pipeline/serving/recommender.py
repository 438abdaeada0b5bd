"""The best unseen items for raw histories, each with the reason for it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from fieldcut import FieldcutError
from fieldcut.models.sequence.splitting import Split
from fieldcut.pipeline.data.fields.vocabulary import FIRST_ID, NULL_ID
from fieldcut.pipeline.data.sources.values import Array, blaming, plain, python_column
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.sequences.batches import Pairs, ids_on
from fieldcut.pipeline.sequences.catalogue import Found, best_items, popular_blocks, recommend
from fieldcut.pipeline.sequences.network import SequenceNetwork
from fieldcut.pipeline.sequences.raw_log import typed_ids
from fieldcut.pipeline.sequences.timelines import Timelines, timelines_of
from fieldcut.pipeline.serving.item_lists import ItemList
from fieldcut.pipeline.training.model_store import StoredModel

USERS_PER_BATCH = 2048


@dataclass(frozen=True)
class Recommendation:
    """The best items for one history.

    `because` lists, for each item, the items of the history's clause behind it, if the model has clauses.

    With no known item in the history, the items are the commonest, and have no scores, expression or reason.
    """

    items: list[Any]
    scores: list[float | None]
    expression: str | None
    because: list[list[Any] | None]


@dataclass(frozen=True)
class Offer:
    """What may be recommended: of the ids in the `catalogue`, those that the lists for single users leave."""

    catalogue: torch.Tensor
    candidates: ItemList | None
    exclude: ItemList | None


class Recommender:
    """The `model/` folder of `fieldcut manas`, in this process. It needs no process group."""

    def __init__(self, folder: str | Path | StoredModel, device: str = "cpu", world: World | None = None) -> None:
        self.stored = stored = StoredModel.open(folder, "manas")
        self.network = SequenceNetwork.load(stored, world or World.alone(device))
        self._names = typed_ids(plain(self.network.vocabulary.entries["value"]), stored.manifest["item_type"])
        self._repeats, kind = stored.manifest["reading"]["repeats"], self._names.type
        self.schema = pa.schema(
            {
                "rank": pa.int32(),
                "item": kind,
                "score": pa.float32(),
                "expression": pa.string(),
                "because": pa.list_(kind),
            }
        )

    def recommend(
        self,
        histories: Sequence[Sequence[Any]],
        k: int = 10,
        candidates: Collection[Any] | None = None,
        exclude: Collection[Any] | None = None,
        dislikes: Sequence[Collection[Any]] | None = None,
    ) -> list[Recommendation]:
        """The `k` best items for each history.

        Each history lists a user's own item ids, oldest first, and `dislikes` those of them that were rated low.
        """
        if dislikes is not None and len(dislikes) != len(histories):
            raise FieldcutError(
                f"There are {len(histories)} histories and {len(dislikes)} dislikes. Give one for each."
            )
        items = self._ids("histories", [item for items in histories for item in items])
        owners = np.repeat(np.arange(len(histories)), [len(items) for items in histories])
        liked = np.array(
            [not dislikes or item not in dislikes[n] for n, own in enumerate(histories) for item in own], bool
        )
        users = pa.array(range(len(histories)))
        timelines = timelines_of(users, owners, items, np.arange(len(items)), liked, self._repeats)
        lists = {"candidates": candidates, "exclude": exclude}.items()
        offer = self.offer(*(None if own is None else ItemList(self._ids(name, list(own))) for name, own in lists))
        found: list[list[dict[str, Any]]] = [[] for _ in histories]
        for first in range(0, len(histories), USERS_PER_BATCH):
            places, rows = self.top(timelines, first, k, offer)
            for place, row in zip(places.tolist(), rows.to_pylist(), strict=True):
                found[place].append(row)
        return [
            Recommendation(
                [row["item"] for row in rows],
                [row["score"] for row in rows],
                rows[0]["expression"] if rows else None,
                [row["because"] for row in rows],
            )
            for rows in found
        ]

    def offer(self, candidates: ItemList | None, exclude: ItemList | None) -> Offer:
        items = np.unique(candidates.items) if candidates else np.arange(self.network.rows)
        if exclude and exclude.users is None:
            items = items[~np.isin(items, exclude.items)]
        by_user = (each if each and each.users is not None else None for each in (candidates, exclude))
        return Offer(ids_on(items[items >= FIRST_ID], self.network.world.device), *by_user)

    def top(self, timelines: Timelines, first: int, k: int, offer: Offer) -> tuple[Array, pa.Table]:
        """For a batch of users from `first` on: the user of each recommendation, and its columns."""
        network, k = self.network, min(k, len(self._names))
        edges, users = (
            timelines.starts[first : first + USERS_PER_BATCH + 1],
            timelines.users[first : first + USERS_PER_BATCH],
        )
        known, cold = np.flatnonzero(np.diff(edges)), np.flatnonzero(np.diff(edges) == 0)
        starts, stops = edges[known], edges[known + 1]
        ids = timelines.histories(starts, stops, network.settings["history"])
        left_out, allowed = self._rules(offer, users, known)
        left_out += Pairs.of(
            timelines.stretches(starts if self._repeats == "drop" else stops, stops), network.world.device
        )
        capacity = USERS_PER_BATCH if network.world.size > 1 else len(ids)
        found = recommend(network, ids_on(ids, network.world.device), capacity, k, left_out, offer.catalogue, allowed)
        scores, items = np.empty((len(users), k)), np.empty((len(users), k), np.int64)
        scores[known], items[known] = found.scores.cpu().numpy(), found.items.cpu().numpy()
        if len(cold):
            common = best_items(
                popular_blocks(len(cold), offer.catalogue), len(cold), k, *self._rules(offer, users, cold)
            )
            scores[cold], items[cold] = np.where(common[0].isfinite().cpu(), np.nan, -np.inf), common[1].cpu().numpy()
        owners, places = np.nonzero(scores != -np.inf)
        # Each recommendation's row of `found`, which is null for a user of whom nothing is known.
        rows = pa.array(np.searchsorted(known, owners), mask=np.isnan(scores[owners, places]))
        columns = {
            "rank": places + 1,
            "item": self._names.take(items[owners, places] - FIRST_ID),
            "score": pa.array(scores[owners, places], from_pandas=True),
            "expression": self._expressions(found, ids).take(rows),
            "because": self._because(found, ids, rows, places),
        }
        return first + owners, pa.table(columns, self.schema)

    def _ids(self, name: str, items: list[Any]) -> Array:
        texts = [str(item) if type(item) in (str, int) else None for item in items]
        if (ids := self.network.vocabulary.plain_ids(texts)) is not None:
            return ids
        with blaming(name, "Give each item as an integer or as text."):
            return self.network.vocabulary.ids(python_column(items))

    def _rules(self, offer: Offer, users: pa.Array, places: Array) -> tuple[Pairs, Pairs | None]:
        """What the users at these places may not get, and all that they may if they have candidates of their own."""

        def pairs(own: ItemList | None) -> Pairs:
            found = own.of(users.take(places)) if own else (places[:0], places[:0])
            return Pairs(*(ids_on(each, self.network.world.device) for each in found))

        return pairs(offer.exclude), pairs(offer.candidates) if offer.candidates else None

    def _expressions(self, found: Found, ids: Array) -> pa.Array:
        if found.architecture is None:
            return pa.nulls(len(ids), pa.string())
        trees = found.architecture.trees(torch.from_numpy(np.sum(ids != NULL_ID, axis=1)).to(found.items.device))
        return pa.array([tree.text(names) for tree, names in zip(trees, self.network.names(ids), strict=True)])

    def _because(self, found: Found, ids: Array, rows: pa.Array, places: Array) -> pa.Array:
        if not isinstance(found.architecture, Split):
            return pa.nulls(len(rows), self.schema.field("because").type)
        members, own = found.architecture.members.cpu().numpy(), rows.fill_null(0).to_numpy()
        items = self._names.take(np.abs(np.broadcast_to(ids[:, None], members.shape)[members]) - FIRST_ID)
        clauses = pa.ListArray.from_arrays(np.r_[0, np.cumsum(members.sum(2))], items)
        numbers = own * members.shape[1] + found.reasons.cpu().numpy()[own, places]
        return clauses.take(pa.array(numbers, mask=rows.is_null().to_numpy(zero_copy_only=False)))
