"""The AutoField paper's scikit-learn baselines. The network that trains meanwhile only estimates their curve."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from fieldcut import FieldcutError
from fieldcut.selection.judging.metrics import Array
from fieldcut.selection.rivals.ranking import Ranking
from fieldcut.selection.rivals.row_sample import Numbers, RowSample
from fieldcut.selection.rows import Rows
from fieldcut.selection.selector import Probe

_EXPLAINED = 0.999


class Classical(Ranking):
    """Fits on about `rows` training rows, with one number per field in the given `encoding`.

    With several tasks, a field scores the sum of its shares of each task's importances.
    """

    observes = True

    def __init__(self, *args: Any, rows: int = 30_000, encoding: str = "rates") -> None:
        super().__init__(*args)
        self._sample, self._encoding = RowSample(self.fields, rows), encoding

    def observe(self, rows: Rows) -> None:
        self._sample.add(rows)

    def scores(self, probes: Sequence[Probe]) -> list[float]:
        if not self.step:
            raise FieldcutError("This selector reads training rows. To rank a trained model, use elimination.")
        of_tasks = [self.importances(numbers) for numbers in self._sample.numbers(self._encoding)]
        return np.sum([each / (each.sum() or 1) for each in of_tasks], axis=0).tolist()

    @abstractmethod
    def importances(self, sample: Numbers) -> Array: ...


class PCA(Classical):
    """Ranks by absolute loadings on the fewest components that explain 99.9%, but at most `components`."""

    def __init__(self, *args: Any, components: int | None = 8, **sampling: Any) -> None:
        super().__init__(*args, **sampling)
        self._components = components

    def importances(self, sample: Numbers) -> Array:
        from sklearn import decomposition

        fitted = decomposition.PCA(_EXPLAINED, svd_solver="full").fit(sample.columns)
        return np.abs(fitted.components_[: self._components]).sum(axis=0)


class Lasso(Classical):
    """Ranks fields by absolute weights. Columns and labels are standardised, so that one `penalty` suits any data."""

    def __init__(self, *args: Any, penalty: float = 0.03, **sampling: Any) -> None:
        super().__init__(*args, **sampling)
        self._penalty = penalty

    def importances(self, sample: Numbers) -> Array:
        from sklearn import linear_model, preprocessing

        columns, labels = preprocessing.scale(sample.columns), preprocessing.scale(sample.labels.astype(float))
        return np.abs(linear_model.Lasso(self._penalty).fit(columns, labels, sample.weights).coef_)


class GBR(Classical):
    """The impurity importances of a boosted regressor."""

    def importances(self, sample: Numbers) -> Array:
        from sklearn.ensemble import GradientBoostingRegressor

        trees = GradientBoostingRegressor(random_state=self.seed)
        return trees.fit(sample.columns, sample.labels, sample.weights).feature_importances_


class GBDT(Classical):
    """The impurity importances of a boosted classifier."""

    def importances(self, sample: Numbers) -> Array:
        from sklearn.ensemble import GradientBoostingClassifier

        trees = GradientBoostingClassifier(n_iter_no_change=3, random_state=self.seed)
        return trees.fit(sample.columns, sample.labels, sample.weights).feature_importances_
