"""DCN V2 (Wang et al., WWW 2021), in its parallel, low-rank form."""

from collections.abc import Sequence

from torchrec.modules.crossnet import LowRankCrossNet

from fieldcut.models.click_model import Tables, field_widths, key_widths
from fieldcut.models.dcn import CrossAndDeep


class DCNv2(CrossAndDeep):
    def __init__(self, tables: Tables, hidden: Sequence[int], dropout: float, cross_layers: int, rank: int) -> None:
        width = sum(key_widths(tables))
        super().__init__(LowRankCrossNet(width, cross_layers, min(rank, width)), field_widths(tables), hidden, dropout)
