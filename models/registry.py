"""Every click model, by the name that `model=` takes."""

import pkgutil
from collections.abc import Mapping
from typing import Any

from fieldcut import FieldcutError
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
OWN_MODEL = "own"


def model_class(settings: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The class that `model.*` settings name, and its options."""
    if settings["name"] != OWN_MODEL:
        return MODELS[settings["name"]], {key: value for key, value in settings.items() if key != "name"}
    try:
        return pkgutil.resolve_name(settings["target"]), settings["options"]
    except (ImportError, AttributeError, ValueError) as error:
        raise FieldcutError(f"Cannot import {settings['target']}: {error}. Put its folder on PYTHONPATH.") from None
