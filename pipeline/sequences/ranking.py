"""Rank held-out targets among the whole catalogue and among sampled negatives."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from fieldcut.models.sequence.sequence_model import History
from fieldcut.pipeline.data.fields.vocabulary import NULL_ID
from fieldcut.pipeline.data.stream.lanes import Lanes
from fieldcut.pipeline.sequences.batches import Pairs, WindowBatch, window_batches
from fieldcut.pipeline.sequences.catalogue import every_item, model_blocks
from fieldcut.pipeline.sequences.network import SequenceNetwork

CANDIDATES = {"full": "full ranking", "sampled": "99 negatives"}
METRICS = ("hr@5", "ndcg@5", "hr@10", "ndcg@10")
_ROWS = 2048
Metrics = dict[str, float]


def gains(ranks: torch.Tensor) -> torch.Tensor:
    """Each metric's gain, [..., METRICS], for ranks that count from 1."""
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
    """The rank of the first column. Ties count against it, so a constant scorer earns nothing."""
    return (~(scores < scores[..., :1])).sum(-1)


def evaluate(network: SequenceNetwork, lanes: Lanes, limit: int | None = None, full: bool = True) -> dict[str, Metrics]:
    """The `sampled` metrics, and `full` ones if asked for. They are NaN if any score of a target is."""
    return evaluate_weights(network, lanes, [network.count_weight], limit, full)[0]


@torch.no_grad()
def evaluate_weights(
    network: SequenceNetwork, lanes: Lanes, weights: Sequence[float], limit: int | None = None, full: bool = True
) -> list[dict[str, Metrics]]:
    """The same for each of these weights of the pair counts, in one pass."""
    totals = torch.zeros(len(weights), 2, len(METRICS), dtype=torch.float64, device=network.world.device)
    rows, factors = 0, torch.tensor(weights, device=network.world.device)[:, None, None]
    for batch in _batches(network, lanes, limit):
        history, keys = candidates_of(network, batch)
        queries = network.model(history) if len(keys) else keys.new_zeros(0, keys.shape[2])
        scores = candidate_scores(network, queries, keys, batch) + factors * _counted(network, batch)
        totals[:, 0] += gains(ranks_of(scores)).sum(1)
        if full:
            totals[:, 1] += gains(_full_ranks(network, queries, scores[..., :1], weights, batch)).sum(1)
        totals += 0 * scores[..., 0].sum()
        rows += len(keys)
    means = _means(network, totals.flatten(0, 1), rows)
    pairs = zip(means[::2], means[1::2], strict=True)
    return [({"full": whole} if full else {}) | {"sampled": sampled} for sampled, whole in pairs]


@torch.no_grad()
def evaluate_draws(network: SequenceNetwork, lanes: Lanes, draws: int) -> list[Metrics]:
    """The sampled metrics, once for each fresh draw of every row's architecture."""
    totals, rows = torch.zeros(draws, len(METRICS), dtype=torch.float64, device=network.world.device), 0
    for batch in _batches(network, lanes, None):
        history, keys = candidates_of(network, batch)
        rows, counted = rows + len(keys), network.count_weight * _counted(network, batch)
        for total in totals if len(keys) else ():
            queries = network.model(history, network.model.architecture(history, sample=True))
            total += gains(ranks_of(candidate_scores(network, queries, keys, batch) + counted)).sum(0)
    return _means(network, totals, rows)


def _batches(network: SequenceNetwork, lanes: Lanes, limit: int | None) -> Iterator[WindowBatch]:
    network.set_training(False)
    # A larger catalogue takes longer to look up, so it is shared by more rows.
    size = _ROWS * network.world.size // (4 if network.rows < 2**16 else 1)
    return window_batches(lanes, ["seen", "negatives"], size, stop=limit)


def _counted(network: SequenceNetwork, batch: WindowBatch) -> torch.Tensor | float:
    """What the pair counts say of each row's target and negatives."""
    if network.pair_counts is None:
        return 0.0
    return network.pair_counts.toward(batch.history, torch.cat([batch.targets[:, None], batch.negatives], 1)).sum(1)


def _full_ranks(
    network: SequenceNetwork,
    queries: torch.Tensor,
    target_scores: torch.Tensor,
    weights: Sequence[float],
    batch: WindowBatch,
) -> torch.Tensor:
    """Each target's rank in the whole catalogue, [weights, rows]."""
    left_out = batch.seen + Pairs(torch.arange(len(queries), device=queries.device), batch.targets)
    counted = network.pair_counts.followers(batch.history) if network.pair_counts else None
    # The target's score comes from another kernel, so a tie may differ from it by rounding.
    ranks, bars = torch.ones_like(target_scores[..., 0]).long(), target_scores - 1e-6 * target_scores.abs()
    for block in model_blocks(network, queries, every_item(network)):
        block.leave_out(left_out)
        for own, bar, (before, weight) in zip(ranks, bars, itertools.pairwise([0, *weights]), strict=True):
            if counted:
                block.add(counted[0], (weight - before) * counted[1])
            own[block.rows] += (block.scores >= bar[block.rows]).count_nonzero(1)
    return ranks


def _means(network: SequenceNetwork, totals: torch.Tensor, rows: int) -> list[Metrics]:
    sums, counts = zip(*network.world.gather((totals.cpu().numpy(), rows)), strict=True)
    return [dict(zip(METRICS, means, strict=True)) for means in (np.sum(sums, axis=0) / math.fsum(counts)).tolist()]
