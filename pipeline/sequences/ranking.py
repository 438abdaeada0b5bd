"""Rank held-out targets among the whole catalogue and among sampled negatives."""

import math
from collections.abc import Iterator

import numpy as np
import torch

from fieldcut.models.sequence.sequence_model import History
from fieldcut.pipeline.data.fields.vocabulary import NULL_ID
from fieldcut.pipeline.data.stream.lanes import Lanes
from fieldcut.pipeline.sequences.batches import Seen, WindowBatch, window_batches
from fieldcut.pipeline.sequences.network import SequenceNetwork

CANDIDATES = {"full": "full ranking", "sampled": "99 negatives"}
METRICS = ("hr@5", "ndcg@5", "hr@10", "ndcg@10")
_ROWS = 2048
Metrics = dict[str, float]


def gains(ranks: torch.Tensor) -> torch.Tensor:
    """[..., METRICS] for ranks that count from 1."""
    discounts = 1 / torch.log2(ranks + 1.0)
    return torch.stack([(ranks <= k) * gain for k in (5, 10) for gain in (1.0, discounts)], dim=-1)


def candidates_of(network: SequenceNetwork, batch: WindowBatch) -> tuple[History, torch.Tensor]:
    """The history, and the keys of each row's target followed by those of its negatives."""
    history, (items,) = network.history(
        batch.history, batch.capacity, torch.cat([batch.targets[:, None], batch.negatives], 1)
    )
    return history, network.model.keys(items)


def candidate_scores(
    network: SequenceNetwork, queries: torch.Tensor, keys: torch.Tensor, batch: WindowBatch
) -> torch.Tensor:
    scores = network.model.scores(queries, keys)
    scores[:, 1:].masked_fill_(batch.negatives == NULL_ID, -torch.inf)
    return scores


def ranks_of(scores: torch.Tensor) -> torch.Tensor:
    """Of the first column. Ties count against it, so a constant scorer earns nothing."""
    return (~(scores < scores[:, :1])).sum(1)


@torch.no_grad()
def evaluate(network: SequenceNetwork, lanes: Lanes, limit: int | None = None, full: bool = True) -> dict[str, Metrics]:
    """`sampled` metrics, and `full` ones if asked for. They are NaN if any score of a target is."""
    totals = torch.zeros(2, len(METRICS), dtype=torch.float64, device=network.world.device)
    rows = 0
    for batch in _batches(network, lanes, limit):
        history, keys = candidates_of(network, batch)
        queries = network.model(history) if len(keys) else keys.new_zeros(0, keys.shape[2])
        scores = candidate_scores(network, queries, keys, batch)
        totals[0] += gains(ranks_of(scores)).sum(0)
        if full:
            totals[1] += gains(_full_ranks(network, queries, scores[:, :1], batch)).sum(0)
        totals += 0 * scores[:, 0].sum()
        rows += len(keys)
    sampled, whole = _means(network, totals, rows)
    return ({"full": whole} if full else {}) | {"sampled": sampled}


@torch.no_grad()
def evaluate_draws(network: SequenceNetwork, lanes: Lanes, draws: int) -> list[Metrics]:
    """The sampled metrics, once for each fresh draw of every row's architecture."""
    totals, rows = torch.zeros(draws, len(METRICS), dtype=torch.float64, device=network.world.device), 0
    for batch in _batches(network, lanes, None):
        history, keys = candidates_of(network, batch)
        rows += len(keys)
        for total in totals if len(keys) else ():
            queries = network.model(history, network.model.architecture(history, sample=True))
            total += gains(ranks_of(candidate_scores(network, queries, keys, batch))).sum(0)
    return _means(network, totals, rows)


def _batches(network: SequenceNetwork, lanes: Lanes, limit: int | None) -> Iterator[WindowBatch]:
    network.set_training(False)
    # A larger catalogue takes longer to look up, so it is shared by more rows.
    size = _ROWS * network.world.size // (4 if network.rows < 2**16 else 1)
    return window_batches(lanes, ["seen", "negatives"], size, stop=limit)


def _full_ranks(
    network: SequenceNetwork, queries: torch.Tensor, target_scores: torch.Tensor, batch: WindowBatch
) -> torch.Tensor:
    own = torch.arange(len(queries), device=queries.device)
    left_out = Seen(torch.cat([batch.seen.rows, own]), torch.cat([batch.seen.items, batch.targets]))
    # The target's score comes from another kernel, so a tie may differ from it by rounding.
    ranks, bar = torch.ones_like(own), target_scores - 1e-6 * target_scores.abs()
    for rows, _, scores in network.catalogue_scores(queries, left_out):
        ranks[rows] += scores.ge_(bar[rows]).sum(1).long()
    return ranks


def _means(network: SequenceNetwork, totals: torch.Tensor, rows: int) -> list[Metrics]:
    sums, counts = zip(*network.world.gather((totals.cpu().numpy(), rows)), strict=True)
    return [dict(zip(METRICS, means, strict=True)) for means in (np.sum(sums, axis=0) / math.fsum(counts)).tolist()]
