"""What a verdict needs to know of the judged rows beside their metrics."""

import math

import numpy as np

from fieldcut.selection.judging.metrics import Array, entropy
from fieldcut.selection.judging.scored import Parts, Scored

_CHANCE_ERRORS = 2.5


class Census:
    """Counts of the judged rows. Its pairs of sums are of the clicks, and of the other rows. It needs no scores."""

    def __init__(self, parts: Parts) -> None:
        form = parts.form
        self._weights, self._squares, self._cubes, counts = np.zeros((4, 2))
        self._within_groups, unequal = np.zeros(3), np.zeros((len(form.full), len(form.pruned)))
        for part in parts.read():
            by_class = _by_class(part)
            by_draw = np.stack([part.by_draw(each) for each in by_class]) if form.draws_groups else by_class
            self._weights += by_class.sum(axis=1)
            self._squares += np.sum(by_class**2, axis=1)
            self._cubes += np.sum(by_draw**2 * by_draw, axis=1)
            counts += part.labels.sum(), by_draw.shape[1]
            for (full, pruned), _ in np.ndenumerate(unequal):
                unequal[full, pruned] += not np.array_equal(part.full[full], part.pruned[pruned])
            if part.groups is not None:
                self._within_groups += np.sum([_group_sums(rows) for *_, rows in part.by_fold()], axis=0)
        parts.add_up([self._weights, self._squares, self._cubes, self._within_groups, counts, unequal])
        self.clicks, self._draws = map(int, counts)
        self.draws_groups, self.has_equal_scores = form.draws_groups, not unequal.all()

    def beats_chance(self, auc: float) -> bool:
        """Whether it lies above one half by more than scores that know nothing of the labels reach."""
        error = math.sqrt(np.sum(self._squares / self._weights**2) / 12)
        return auc - 0.5 > _CHANCE_ERRORS * error

    def unseen(self, least: float, greatest: float) -> dict[str, float]:
        """How far one more draw could move each metric, if all scores lie between these two.

        At worst, it falls from the top of the ranking to the bottom, or gets the least likely score.
        """
        shares, rate = self._unseen_shares(), float(self._weights[0] / self._weights.sum())
        losses = -np.log(np.clip([least, 1 - greatest], 1e-12, 0.5))
        worst_loss, (*cubes, weight) = float(np.max(losses * shares * [rate, 1 - rate])), self._within_groups
        return {
            "auc": max(shares),
            "ne": worst_loss / entropy(rate),
            "logloss": worst_loss,
            "group_auc": math.sqrt(max(cubes) / weight**3) if weight else math.inf,
        }

    def _unseen_shares(self) -> list[float]:
        """The share of the clicks' weight, and of the other rows', that one more draw could hold.

        That is the root mean square of the share that each one's own draw holds. A group of the mean size may also
        click on every row.
        """
        of_clicks, of_others = np.sqrt(self._cubes / self._weights**3).tolist()
        turned = self._weights[1] / self._draws / self._weights[0] if self.draws_groups else 0
        return [of_clicks + float(turned), of_others]


def _by_class(rows: Scored) -> Array:
    return np.stack([rows.weights * rows.labels, rows.weights * (1 - rows.labels)])


def _group_sums(rows: Scored) -> Array:
    """The cubes of the weight that each draw of either class has in AUC per group, and the weight of all groups."""
    by_class = _by_class(rows)
    of_groups = np.stack([rows.by_draw(each) for each in by_class])
    sizes = of_groups.sum(axis=0) * of_groups.all(axis=0)
    if rows.draws_groups:
        draws = np.stack([sizes, sizes])
    else:
        draws = by_class * (sizes / of_groups.clip(1e-300))[:, rows.group_numbers]
    return np.r_[np.sum(draws**2 * draws, axis=1), sizes.sum()]
