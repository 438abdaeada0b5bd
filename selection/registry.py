"""Every selector, by the name that `selection=` takes."""

from fieldcut.selection.autofield import AL1, AL2, AL3, AutoField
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
    "al1": AL1,
    "al2": AL2,
    "al3": AL3,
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
