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
    cut: Callable[[Scored], Iterable[tuple[int, Scored]]]
    sampled: int
    with_group_auc: bool = True

    def of(self, parts: Parts) -> Iterator[tuple[int, Scored]]:
        return (each for part in parts.read() for each in self.cut(part))


def tally(parts: Parts) -> list[list[Tally]]:
    """Tally the rows: for each fold, a tally for each of the `models`."""
    sampled = SAMPLED_ROWS // len(parts.fold_rows)
    return tally_slices(
        parts, Slices(parts.fold_rows, lambda part: ((n, own) for n, _, own in part.by_fold()), sampled)
    )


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
            model.add(_with(rows, scores, slices.with_group_auc))
    parts.add_up([sums for of_slice in tallies for model in of_slice for sums in model.sums])
    return tallies


def differences(
    parts: Parts, slices: Slices, tallies: Sequence[Sequence[Tally]], metrics: Sequence[str]
) -> list[dict[str, Difference]]:
    """Paired comparisons within each slice. Rows of one group count as one draw."""
    moments = np.zeros((len(tallies), len(metrics), 4))
    for number, rows in slices.of(parts):
        for place, metric in enumerate(metrics):
            moments[number, place] += moments_of(rows.by_draw(_influence(tallies[number], rows, metric)))
    parts.add_up([moments])
    return [
        {metric: Difference.of(_deltas(models, metric), own) for metric, own in zip(metrics, of_slice, strict=True)}
        for models, of_slice in zip(tallies, moments, strict=True)
    ]


def overall_differences(
    parts: Parts, tallies: Sequence[Sequence[Tally]], metrics: Sequence[str]
) -> dict[str, Difference]:
    """The mean of the folds' paired comparisons. A group counts as one draw, also if it lies in several folds."""
    shares = np.array(parts.fold_rows) / parts.rows
    moments, within = np.zeros((len(metrics), 4)), np.zeros(len(metrics))
    for part in parts.read():
        folds, influence = list(part.by_fold()), np.zeros(len(part.labels))
        for place, metric in enumerate(metrics):
            for fold, places, rows in folds:
                influence[places] = own = shares[fold] * _influence(tallies[fold], rows, metric)
                within[place] += np.sum(rows.by_draw(own) ** 2)
            moments[place] += moments_of(part.by_draw(influence))
    parts.add_up([moments, within])

    def difference(place: int, metric: str) -> Difference:
        deltas = [_deltas(models, metric) for models in tallies]
        if len(deltas) == 1:
            return Difference.of(deltas[0], moments[place])
        return Difference.over_folds(np.array(deltas), shares, moments[place], within[place], parts.inflation)

    return {metric: difference(place, metric) for place, metric in enumerate(metrics)}


def compare(rows: Scored | Parts, metric: str) -> Difference:
    parts = Parts.of(rows)
    return overall_differences(parts, tally(parts), [metric])[metric]


def _deltas(models: Sequence[Tally], metric: str) -> list[float]:
    """The change in a metric, for each seed."""
    seeds = len(models) // 2
    return [models[seeds + seed].values[metric] - models[seed].values[metric] for seed in range(seeds)]


def _influence(models: Sequence[Tally], rows: Scored, metric: str) -> Array:
    """Each row's influence on the mean of those changes."""
    seeds, influence = len(rows.full), np.zeros(len(rows.labels))
    for index, (model, scores) in enumerate(zip(models, rows.models, strict=True)):
        own = model.influence(metric, _with(rows, scores, metric == "group_auc"))
        influence += own / (-seeds if index < seeds else seeds)
    return influence


def _with(rows: Scored, scores: Array, with_groups: bool) -> Rows:
    return rows.labels, scores, rows.weights, rows.group_numbers if with_groups and rows.groups is not None else None


def _sample(models: Sequence[Array], share: float) -> Array:
    """A sample of scores, [models, rows]. The draw depends on the part alone, and not on the rank that holds it."""
    if share >= 1:
        return np.stack(models)
    chosen = np.random.default_rng(len(models[0])).random(len(models[0])) < share
    return np.stack([np.r_[scores.min(), scores[chosen], scores.max()] for scores in models])
