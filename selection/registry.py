"""Every selector, by the name that `selection=` takes."""

from fieldcut.selection.autofield import AutoField
from fieldcut.selection.classical import GBDT, GBR, PCA, Lasso
from fieldcut.selection.controls import CheapestFirst, RandomOrder
from fieldcut.selection.elimination import Elimination
from fieldcut.selection.idarts import IDARTS
from fieldcut.selection.permutation import Permutation
from fieldcut.selection.selector import Selector
from fieldcut.selection.shark import Shark
from fieldcut.selection.shufflegate import ShuffleGate
from fieldcut.selection.variational_dropout import VariationalDropout

SELECTORS: dict[str, type[Selector]] = {
    "elimination": Elimination,
    "autofield": AutoField,
    # The paper's ablations differ from AutoField in their default settings.
    "al1": AutoField,
    "al2": AutoField,
    "al3": AutoField,
    "idarts": IDARTS,
    "pca": PCA,
    "lasso": Lasso,
    "gbr": GBR,
    "gbdt": GBDT,
    "permutation": Permutation,
    "shark": Shark,
    "shufflegate": ShuffleGate,
    "variational_dropout": VariationalDropout,
    "random": RandomOrder,
    "cheapest": CheapestFirst,
}
