"""Measure models on scored rows, and compare them, in a few passes over the parts."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fieldcut.selection.judging.difference import Difference, moments_of
from fieldcut.selection.judging.metrics import Array
from fieldcut.selection.judging.scored import Parts, Scored
from fieldcut.selection.judging.tally import Rows, Tally

# Up to this many rows, a tally's sample holds them all.
SAMPLED_ROWS = 2**18


@dataclass(frozen=True)
class Slices:
    """Sets of rows, each measured on its own. `cut` gives a part's rows of each set that it has, with the set's number.

    `sizes` counts each set's rows in all the parts, of which about `sampled` go into a tally's sample.
    """

    sizes: Sequence[int]
    cut: Callable[[Scored], Iterable[tuple[int, Scored]]] = lambda part: [(0, part)]
    sampled: int = SAMPLED_ROWS
    with_group_auc: bool = True

    def of(self, parts: Parts) -> Iterator[tuple[int, Scored]]:
        return (each for part in parts.read() for each in self.cut(part))


def tally(parts: Parts) -> list[Tally]:
    """One for each of the `models`, on all the rows."""
    return tally_slices(parts, Slices([parts.rows]))[0]


def tally_slices(parts: Parts, slices: Slices) -> list[list[Tally]]:
    drawn: list[list[Array]] = [[] for _ in slices.sizes]
    for number, rows in slices.of(parts):
        drawn[number].append(_sample(rows.models, slices.sampled / slices.sizes[number]))
    samples = (
        [each for of_rank in of_ranks for each in of_rank] for of_ranks in zip(*parts.gather(drawn), strict=True)
    )
    tallies = [[Tally(scores) for scores in np.concatenate(sample, axis=1)] for sample in samples]
    del drawn, samples
    for number, rows in slices.of(parts):
        for model, scores in zip(tallies[number], rows.models, strict=True):
            model.add(_with(rows, scores, slices))
    parts.add_up([sums for of_slice in tallies for model in of_slice for sums in model.sums])
    return tallies


def differences(
    parts: Parts, slices: Slices, tallies: Sequence[Sequence[Tally]], metrics: Sequence[str]
) -> list[dict[str, Difference]]:
    """Paired comparisons within each slice. Rows of one group count as one draw."""
    seeds, moments = len(parts.form.full), np.zeros((len(tallies), len(metrics), 4))
    for number, rows in slices.of(parts):
        for place, metric in enumerate(metrics):
            influence = np.zeros(len(rows.labels))
            for index, (model, scores) in enumerate(zip(tallies[number], rows.models, strict=True)):
                influence += model.influence(metric, _with(rows, scores, slices)) / (-seeds if index < seeds else seeds)
            moments[number, place] += moments_of(rows.by_draw(influence))
    parts.add_up([moments])

    def deltas(models: Sequence[Tally], metric: str) -> list[float]:
        pairs = zip(models[:seeds], models[seeds:], strict=True)
        return [pruned.values[metric] - full.values[metric] for full, pruned in pairs]

    return [
        {metric: Difference.of(deltas(models, metric), own) for metric, own in zip(metrics, of_slice, strict=True)}
        for models, of_slice in zip(tallies, moments, strict=True)
    ]


def compare(rows: Scored | Parts, metric: str) -> Difference:
    parts = Parts.of(rows)
    return differences(parts, Slices([parts.rows]), [tally(parts)], [metric])[0][metric]


def _with(rows: Scored, scores: Array, slices: Slices) -> Rows:
    groups = rows.group_numbers if slices.with_group_auc and rows.groups is not None else None
    return rows.labels, scores, rows.weights, groups


def _sample(models: Sequence[Array], share: float) -> Array:
    """[models, rows]. The draw depends on the part alone, and not on the rank that holds it."""
    if share >= 1:
        return np.stack(models)
    chosen = np.random.default_rng(len(models[0])).random(len(models[0])) < share
    return np.stack([np.r_[scores.min(), scores[chosen], scores.max()] for scores in models])
