"""Every click model, by the name that `model=` takes."""

from fieldcut.models.click_model import ClickModel
from fieldcut.models.dcn import DCN
from fieldcut.models.dcn_v2 import DCNv2
from fieldcut.models.deepfm import DeepFM
from fieldcut.models.dlrm import DLRM
from fieldcut.models.fm import FM
from fieldcut.models.ipnn import IPNN
from fieldcut.models.mlp import MLP
from fieldcut.models.wide_deep import WideDeep
from fieldcut.models.xdeepfm import XDeepFM

MODELS: dict[str, type[ClickModel]] = {
    "mlp": MLP,
    "fm": FM,
    "deepfm": DeepFM,
    "xdeepfm": XDeepFM,
    "ipnn": IPNN,
    "wide_deep": WideDeep,
    "dcn": DCN,
    "dcn_v2": DCNv2,
    "dlrm": DLRM,
}
