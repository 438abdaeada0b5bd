"""Every selector, by the name that `selection=` takes."""

from fieldcut.selection.elimination.schedule import Elimination
from fieldcut.selection.rivals.autofield import AL1, AL2, AL3, AutoField
from fieldcut.selection.rivals.classical import GBDT, GBR, PCA, Lasso
from fieldcut.selection.rivals.click_rates import ClickRates
from fieldcut.selection.rivals.controls import CheapestFirst, RandomOrder
from fieldcut.selection.rivals.idarts import IDARTS
from fieldcut.selection.rivals.permutation import Permutation
from fieldcut.selection.rivals.shark import Shark
from fieldcut.selection.rivals.shufflegate import ShuffleGate
from fieldcut.selection.rivals.variational_dropout import VariationalDropout
from fieldcut.selection.selector import Selector

SELECTORS: dict[str, type[Selector]] = {
    "elimination": Elimination,
    "autofield": AutoField,
    "al1": AL1,
    "al2": AL2,
    "al3": AL3,
    "idarts": IDARTS,
    "click_rates": ClickRates,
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
