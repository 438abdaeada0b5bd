"""Every next-item model, by the name that `model=` takes."""

from collections.abc import Mapping
from typing import Any

from fieldcut.models.sequence.bert4rec import BERT4Rec
from fieldcut.models.sequence.caser import Caser
from fieldcut.models.sequence.clauses import Clauses
from fieldcut.models.sequence.controls import AndChain, RandomExpression
from fieldcut.models.sequence.gru4rec import GRU4Rec
from fieldcut.models.sequence.manas import MANAS, NANAS
from fieldcut.models.sequence.narm import NARM
from fieldcut.models.sequence.ncr import NCR
from fieldcut.models.sequence.popularity import Popularity
from fieldcut.models.sequence.sasrec import SASRec
from fieldcut.models.sequence.sequence_model import SequenceModel

SEQUENCE_MODELS: dict[str, type[SequenceModel]] = {
    "manas": MANAS,
    "nanas": NANAS,
    "and_chain": AndChain,
    "random_expression": RandomExpression,
    "ncr": NCR,
    "gru4rec": GRU4Rec,
    "narm": NARM,
    "caser": Caser,
    "sasrec": SASRec,
    "bert4rec": BERT4Rec,
    "counts": Popularity,
}
# Keys that the network around a model reads, and those that only one kind of child has a use for.
_OF_NETWORK, _OF_CLAUSES, _OF_TREES = ("name", "untied", "counts"), ("clauses", "slices"), ("child", "logic_weight")


def sequence_class(settings: Mapping[str, Any]) -> tuple[type[SequenceModel], dict[str, Any]]:
    """The class that `model.*` settings name, and its options."""
    has_clauses = settings.get("child") == "clauses"
    unused = (*_OF_NETWORK, *(_OF_TREES if has_clauses else _OF_CLAUSES))
    options = {key: value for key, value in settings.items() if key not in unused}
    return Clauses if has_clauses else SEQUENCE_MODELS[settings["name"]], options
