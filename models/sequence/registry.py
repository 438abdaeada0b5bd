"""Every next-item model, by the name that `model=` takes."""

from fieldcut.models.sequence.bert4rec import BERT4Rec
from fieldcut.models.sequence.caser import Caser
from fieldcut.models.sequence.controls import AndChain, RandomExpression
from fieldcut.models.sequence.gru4rec import GRU4Rec
from fieldcut.models.sequence.manas import MANAS, NANAS
from fieldcut.models.sequence.narm import NARM
from fieldcut.models.sequence.ncr import NCR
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
}
