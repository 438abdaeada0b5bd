"""Every click model, by the name that `model=` takes."""

import pkgutil
from collections.abc import Mapping
from typing import Any

from torch import nn

from fieldcut import FieldcutError
from fieldcut.models.click_model import ClickModel, OneForEachTask, Tables
from fieldcut.models.dcn import DCN
from fieldcut.models.dcn_v2 import DCNv2
from fieldcut.models.deepfm import DeepFM
from fieldcut.models.dlrm import DLRM
from fieldcut.models.fm import FM
from fieldcut.models.ipnn import IPNN
from fieldcut.models.mlp import MLP
from fieldcut.models.mmoe import MMoE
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
    "mmoe": MMoE,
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


def build_model(settings: Mapping[str, Any], tables: Tables, tasks: int) -> nn.Module:
    kind, options = model_class(settings)
    if getattr(kind, "has_heads", False):
        return kind(tables, tasks=tasks, **options)
    if kind is FM and tasks > 1:
        raise FieldcutError("model=fm has nothing but its tables, so it would rank all tasks alike. Use model=mmoe.")
    models = [kind(tables, **options) for _ in range(tasks)]
    return OneForEachTask(models) if tasks > 1 else models[0]
