"""A field's own score, with no model: the variance of its ids' click rates, after empirical-Bayes shrinkage."""

from collections.abc import Iterable, Sequence

from fieldcut import FieldcutError
from fieldcut.selection.click_counts import ClickCounts
from fieldcut.selection.rivals.ranking import Ranking
from fieldcut.selection.rows import Rows
from fieldcut.selection.selector import Probe


class ClickRates(Ranking):
    """Ranks fields by the variance of their click rates.

    It is blind to copies, to pairs, and to what changes after the training rows.
    """

    def count(self, training: Iterable[Rows], validation: Iterable[Rows], tasks: int) -> None:
        counts = ClickCounts(self.costs.ids, tasks, self.device)
        for rows in training:
            counts.add(rows, rows.items())
        self.effects = counts.effects()

    def scores(self, probes: Sequence[Probe]) -> list[float]:
        if self.effects is None:
            raise FieldcutError("This selector counts the clicks of training rows. Give FieldSearch training=.")
        return self.effects.variances.sum(1).tolist()
