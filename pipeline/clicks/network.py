"""Tables and a click model, joined."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torchrec.sparse.jagged_tensor import KeyedTensor

from fieldcut import FieldcutError
from fieldcut.models.registry import MODELS, OWN_MODEL, build_model, model_class
from fieldcut.pipeline.data.fields.schema import Schema
from fieldcut.pipeline.runtime.sharding import Tables, TableTraining
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.training import replay
from fieldcut.pipeline.training.model_store import StoredModel
from fieldcut.pipeline.training.network import Network

# Slow tables would take long to outgrow large first values.
_DEVIATION, _DEVIATION_PER_RATE = 0.12, 0.4


class ClickNetwork(Network):
    """Embedding tables and the click model that reads them.

    `base_logits`, one for each task, are added to the model's output, so that untrained it predicts the click rates.

    Without `training` the tables are left for stored weights to fill.
    """

    def __init__(
        self,
        schema: Schema,
        settings: Mapping[str, Any],
        base_logits: Sequence[float],
        world: World,
        seed: int = 0,
        training: TableTraining | None = None,
        tables: Callable[[list[Any]], Any] | None = None,
        weighted: bool = False,
    ) -> None:
        def build(tables: Tables) -> nn.Module:
            return build_model(settings, tables.configs, len(base_logits))

        deviation = min(_DEVIATION, _DEVIATION_PER_RATE * training.learning_rate) if training else 0
        super().__init__(
            schema_for(schema, settings), settings, build, deviation, world, seed, training, tables, weighted
        )
        self.base_logits = torch.tensor(base_logits, device=world.device)

    @property
    def scoring_rows(self) -> int:
        return scoring_rows(len(self.schema.fields), self.world.device.type)

    @property
    def obstacle_to_replay(self) -> str | None:
        """Why its steps run one operation at a time, if they do. Where there is no replaying at all, that is ""."""
        if not replay.is_available(self.world.device):
            return ""
        if self.settings["name"] == OWN_MODEL:
            return "a model of your own may do other things at each step"
        return "sharded tables exchange their rows" if self.tables.sharded else None

    def head(
        self, pooled: KeyedTensor, training: bool = False, bf16: bool = False, wrapped: nn.Module | None = None
    ) -> torch.Tensor:
        """Logits, [rows, tasks]. `wrapped` is the model within a wrapper that reduces its gradients."""
        self.set_training(training)
        if bf16:
            pooled = KeyedTensor(pooled.keys(), pooled.length_per_key(), pooled.values().bfloat16())
        with torch.autocast(self.world.device.type, torch.bfloat16, cache_enabled=False) if bf16 else nullcontext():
            logits = (wrapped or self.model)(pooled).float()
        return logits.reshape(len(pooled.values()), len(self.base_logits)) + self.base_logits

    @torch.no_grad()
    def predict(self, features: Any, rows: int) -> torch.Tensor:
        """Click probabilities, always in full precision so that every machine gives the same."""
        return self.head(self.tables(features, rows)).double().sigmoid()


def scoring_rows(fields: int, device_type: str) -> int:
    """Rows per rank in a batch that is only scored. On a CPU, their embeddings should stay in the cache."""
    bags, most = (2**20, 2**15) if device_type == "cuda" else (2**17, 2**12)
    return min(max(bags // fields // 64 * 64, 256), most)


def schema_for(schema: Schema, model: Mapping[str, Any]) -> Schema:
    """The schema with wide tables if the model has them."""
    return dataclasses.replace(schema, wide=getattr(model_class(model)[0], "wide", False))


def click_settings(stored: StoredModel, allow: str | None) -> dict[str, Any]:
    """A stored model's settings. A user's own model class may be imported only if `allow` names it."""
    settings = stored.manifest["model"]
    if settings["name"] == OWN_MODEL and allow != settings["target"]:
        raise FieldcutError(
            f"{stored.folder} needs the class {settings['target']}, whose code would run. "
            f"If you trust it, add allow_model={settings['target']}"
        )
    if settings["name"] not in (*MODELS, OWN_MODEL):
        raise FieldcutError(f"{stored.folder} holds a '{settings['name']}' model, unknown here. Upgrade fieldcut.")
    return settings


def base_logits(stored: StoredModel) -> list[float]:
    """A stored model's base logit for each task. That of a model with one task is stored as a number."""
    found = stored.manifest["base_logit"]
    return found if isinstance(found, list) else [found]


def load_click_model(stored: StoredModel, world: World, allow: str | None) -> ClickNetwork:
    """Load a stored click network, and place it for this world."""
    half = set(stored.manifest.get("half", ()))
    network = ClickNetwork(
        stored.schema,
        click_settings(stored, allow),
        base_logits(stored),
        world,
        tables=lambda configs: Tables(configs, stored.schema.weighted, world, None, half),
    )
    stored.fill(network)
    return network
