"""Score the whole catalogue in blocks, and find each row's best items with the clauses behind them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from fieldcut.models.sequence.clauses import Clauses
from fieldcut.models.sequence.splitting import Split
from fieldcut.pipeline.data.fields.vocabulary import FIRST_ID
from fieldcut.pipeline.sequences.batches import Pairs
from fieldcut.pipeline.sequences.network import SequenceNetwork

# The scores that are held at once are at most this many rows by this many items. A CPU's should stay in its cache.
_BLOCK_ROWS, _BLOCK_ITEMS = {"cpu": 128, "cuda": 2048}, 2**14
_GROUP, _EXPLAINED_AT_ONCE = 32, 32


@dataclass(frozen=True)
class Block:
    """The `scores` of the rows from `first` on, for the `items`, which are in rising order."""

    first: int
    items: torch.Tensor
    scores: torch.Tensor

    @property
    def rows(self) -> slice:
        return slice(self.first, self.first + len(self.scores))

    def locate(self, pairs: Pairs) -> tuple[torch.Tensor, tuple[torch.Tensor, torch.Tensor]]:
        """The numbers of the pairs that lie in this block, and their places in `scores`."""
        near = ((pairs.rows >= self.first) & (pairs.rows < self.rows.stop)).nonzero()[:, 0]
        columns = torch.searchsorted(self.items, pairs.items[near]).clamp_(max=len(self.items) - 1)
        inside = self.items[columns] == pairs.items[near]
        return near[inside], (pairs.rows[near[inside]] - self.first, columns[inside])

    def add(self, pairs: Pairs, values: torch.Tensor) -> None:
        numbers, places = self.locate(pairs)
        self.scores.index_put_(places, values[numbers], accumulate=True)

    def leave_out(self, pairs: Pairs) -> None:
        self.scores[self.locate(pairs)[1]] = -torch.inf

    def keep_only(self, pairs: Pairs) -> None:
        places = self.locate(pairs)[1]
        kept = self.scores[places]
        self.scores.fill_(-torch.inf)[places] = kept


def every_item(network: SequenceNetwork) -> torch.Tensor:
    return torch.arange(FIRST_ID, network.rows, device=network.world.device)


def model_blocks(network: SequenceNetwork, queries: torch.Tensor, items: torch.Tensor) -> Iterator[Block]:
    """The model's scores for the catalogue, in blocks, without the pair counts."""
    size = _BLOCK_ROWS[items.device.type]
    for own in items.split(_BLOCK_ITEMS) if len(items) else ():
        keys = network.model.keys(network.embed(own[:0], [own])[1])
        for first in range(0, len(queries), size):
            yield Block(first, own, network.model.scores(queries[first : first + size], keys))


def _scored_blocks(
    network: SequenceNetwork, history: torch.Tensor, queries: torch.Tensor, items: torch.Tensor
) -> Iterator[Block]:
    """The catalogue's scores with the pair counts. `history` holds the ids behind the `queries`."""
    counted = network.pair_counts.followers(history) if network.pair_counts else None
    for block in model_blocks(network, queries, items):
        if counted:
            block.add(counted[0], network.count_weight * counted[1])
        yield block


def popular_blocks(rows: int, items: torch.Tensor) -> Iterator[Block]:
    """Scores by popularity, for users of whom nothing is known. Ids run from common to rare."""
    size = _BLOCK_ROWS[items.device.type]
    for own in items.split(_BLOCK_ITEMS) if len(items) else ():
        for first in range(0, rows, size):
            yield Block(first, own, -own.float().repeat(min(size, rows - first), 1))


def best_items(
    blocks: Iterable[Block], rows: int, k: int, left_out: Pairs, allowed: Pairs | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The scores and the ids, each [rows, k]. Where a row has fewer items to give, the scores are minus infinity."""
    best = torch.full((rows, k), -torch.inf, device=left_out.rows.device)
    items = torch.full_like(best, FIRST_ID, dtype=torch.long)
    for block in blocks:
        if allowed:
            block.keep_only(allowed)
        block.leave_out(left_out)
        own, columns = block.rows, _contenders(block.scores, k)
        best[own], places = torch.cat([best[own], block.scores.gather(1, columns)], 1).topk(k)
        items[own] = torch.cat([items[own], block.items[columns]], 1).gather(1, places)
    return best, items


@dataclass(frozen=True)
class Found:
    """Each row's best `items` and their `scores`. `architecture` is that of a model that writes expressions.

    `reasons` gives the number of the clause behind each item, or -1 if the model has no clauses.
    """

    scores: torch.Tensor
    items: torch.Tensor
    architecture: Any
    reasons: torch.Tensor


@torch.no_grad()
def recommend(
    network: SequenceNetwork,
    ids: torch.Tensor,
    capacity: int,
    k: int,
    left_out: Pairs,
    catalogue: torch.Tensor,
    allowed: Pairs | None = None,
) -> Found:
    """The `k` best items for histories of `ids`.

    Every rank must call it, with the most rows that any has as the `capacity`.
    """
    model, (history, _), architecture = network.model, network.history(ids, capacity), None
    if not len(ids):
        queries = history.items[:, 0]
    elif model.writes_expressions:
        queries = model(history, architecture := model.architecture(history, sample=False))
    else:
        queries = model(history)
    scores, items = best_items(_scored_blocks(network, ids, queries, catalogue), len(ids), k, left_out, allowed)
    reasons = torch.full_like(items, -1)
    for first in range(0, k, _EXPLAINED_AT_ONCE) if isinstance(model, Clauses) else ():
        own = items[:, (columns := slice(first, first + _EXPLAINED_AT_ONCE))]
        vectors = network.embed(ids[:0], [own], (capacity - len(ids)) * own.shape[1])[1]
        if architecture:
            reasons[:, columns] = _reasons(network, ids, queries, architecture, model.keys(vectors), own)
    return Found(scores, items, architecture, reasons)


def _reasons(
    network: SequenceNetwork,
    history: torch.Tensor,
    queries: torch.Tensor,
    split: Split,
    keys: torch.Tensor,
    items: torch.Tensor,
) -> torch.Tensor:
    """For each of a row's `items`, which have these `keys`, the number of the clause that its score owes most to."""
    shares = network.model.clause_scores(queries, keys).softmax(1)
    # The score without a clause is that of the others. A clause that is not there has a share of 0.
    owed = -network.settings["slices"] * torch.log1p(-shares.clamp(max=0.9999))
    if network.pair_counts:
        owed += network.count_weight * split.members.float() @ network.pair_counts.toward(history, items)
    return owed.argmax(1)


def _contenders(scores: torch.Tensor, k: int) -> torch.Tensor:
    """Columns that hold each row's top k. They lie in its k best groups, and a maximum is far cheaper than a sort."""
    groups, columns = scores.shape[1] // _GROUP, torch.arange(scores.shape[1], device=scores.device)
    if groups <= k:
        return columns.expand_as(scores)
    best = scores[:, : groups * _GROUP].unflatten(1, (_GROUP, groups)).amax(1).topk(k, sorted=False).indices
    grouped = (best[:, :, None] + groups * columns[:_GROUP]).flatten(1)
    return torch.cat([grouped, columns[groups * _GROUP :].expand(len(scores), -1)], 1)
