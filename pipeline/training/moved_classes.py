"""A pickle module for `torch.load` that finds the classes of a search of format version 1 where they are now."""

import pickle
from typing import Any

_MOVED = {
    "Knowledge": "fieldcut.selection.elimination.round",
    "Partners": "fieldcut.selection.elimination.partners",
    "RowSample": "fieldcut.selection.rivals.row_sample",
}


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(_MOVED.get(name, module) if module.startswith("fieldcut.") else module, name)
