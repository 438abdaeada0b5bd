"""Rankings that never look at the data. A selector earns its time only by beating them."""

from collections.abc import Sequence

import numpy as np

from fieldcut.selection.budget import weigh
from fieldcut.selection.costs import Ledger, Move
from fieldcut.selection.rivals.ranking import Ranking
from fieldcut.selection.selector import Probe


class RandomOrder(Ranking):
    def scores(self, probes: Sequence[Probe]) -> list[float]:
        return np.random.default_rng(self.seed).random(len(self.fields)).tolist()


class CheapestFirst(Ranking):
    """Keeps the fields that cost least, and among equals those with the fewest bytes."""

    weighs_cost = True

    def scores(self, probes: Sequence[Probe]) -> list[float]:
        ledger = Ledger(self.costs)
        savings = [ledger.saving(Move((name,))) for name in self.fields]
        order = np.lexsort([[saving["memory"] for saving in savings], [weigh(each, self.rates) for each in savings]])
        return (-order.argsort()).tolist()
