"""Every selector, by the name that `selection=` takes."""

from fieldcut.selection.autofield import AutoField
from fieldcut.selection.elimination import Elimination
from fieldcut.selection.permutation import Permutation
from fieldcut.selection.selector import Selector

SELECTORS: dict[str, type[Selector]] = {"elimination": Elimination, "autofield": AutoField, "permutation": Permutation}
