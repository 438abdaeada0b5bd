"""Field selection inside someone's own training loop, on their own model."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.model_parallel import DistributedModelParallel
from torchrec.modules.embedding_configs import EmbeddingBagConfig
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor, KeyedTensor

from fieldcut import FieldcutError
from fieldcut.selection.budget import Budget
from fieldcut.selection.costs import Costs
from fieldcut.selection.curve import Point, Search
from fieldcut.selection.ranks import gather_from_ranks, rank
from fieldcut.selection.registry import SELECTORS
from fieldcut.selection.selector import Probe
from fieldcut.selection.shards import find_collection
from fieldcut.selection.tables import embedding_bytes, table_diff


@dataclass(frozen=True)
class Pruned:
    """`tables` are the user's own configs, less the dropped fields. `diff` says what changed, a line per table."""

    tables: list[EmbeddingBagConfig]
    kept: list[str]
    dropped: list[str]
    diff: str


@dataclass(frozen=True)
class Curve:
    """What one search found. It answers any budget."""

    search: Search
    costs: Costs
    budget: Budget

    @property
    def points(self) -> list[Point]:
        """From the full model down to one field, each with its cost and its estimated loss of AUC."""
        return self.search.curve(self.costs)

    @property
    def ranking(self) -> list[str]:
        """The fields, from the last that would go to the first."""
        going = [name for step in reversed(self.search.steps) for name in step.move.fields]
        return [name for name in self.costs.fields if name not in going] + going

    def prune(self, **limits: float) -> Pruned:
        """Limits are `fields`, `memory` in bytes, `lookups` and `price`. By default they are those of the search."""
        budget = Budget(limits or self.budget.limits, self.budget.keep, self.budget.groups)
        if not budget.limits:
            raise FieldcutError("prune needs a limit, such as prune(fields=8).")
        cut = self.search.under(budget, self.costs).choose(budget, self.costs)
        full, tables = self.costs.tables, cut.apply(self.costs.tables)
        summary = f"{len(cut.fields)} of {len(self.costs.fields)} fields, "
        summary += f"{embedding_bytes(tables):,} of {embedding_bytes(full):,} bytes"
        dropped = [name for name in self.costs.fields if name not in cut.fields]
        return Pruned(tables, list(cut.fields), dropped, "\n".join([*table_diff(full, tables), summary]))


class FieldSearch:
    """Gates the one `EmbeddingBagCollection` in `model`, sharded or not, for `steps` training steps.

    Call `step` after each optimiser step, and then `finish`. With `steps=0` it ranks the fields of a trained model,
    whose weights do not change. `logits(model, batch)` gives one per row, and `labels(batch)` their 0/1 labels.
    Every rank must make the same calls, with as many `validation` batches, which are held in memory.
    """

    def __init__(
        self,
        model: nn.Module,
        tables: Sequence[EmbeddingBagConfig] | Costs,
        validation: Iterable[Any],
        logits: Callable[[nn.Module, Any], torch.Tensor],
        labels: Callable[[Any], torch.Tensor],
        steps: int,
        budget: Budget | None = None,
        selector: str = "elimination",
        seed: int = 0,
        **options: Any,
    ) -> None:
        if selector not in SELECTORS:
            raise FieldcutError(f"'{selector}' is not a selector. There are: {', '.join(SELECTORS)}.")
        costs, batches = tables if isinstance(tables, Costs) else Costs(list(tables)), list(validation)
        if not batches or len(set(gather_from_ranks(len(batches)))) > 1:
            raise FieldcutError("Every rank needs the same number of validation batches, and at least one.")
        # The wrapper would wait for a backward pass that validation rows never take.
        self._model = model.module if isinstance(model, DistributedModelParallel | DistributedDataParallel) else model
        self._collection, self._logits, self._labels = find_collection(model), logits, labels
        self._forward, budget = self._collection.forward, budget or Budget()
        budget.check(costs)
        self._probes = [self._probe(batch, costs) for batch in batches]
        self._selector = SELECTORS[selector](costs, budget, steps, seed, self._probes[0].labels.device, **options)
        self._features: KeyedJaggedTensor | None = None
        self._rows_seen = 0
        self._collection.forward = self._gated

    def step(self, batch: Any) -> None:
        if self._features is None:
            raise FieldcutError("No training batch has passed the gates. Call step after a step in training mode.")
        labels = self._labels(batch).float().flatten()
        keys = torch.arange(len(labels), device=labels.device) + self._rows_seen + (rank() << 40)
        self._selector.observe(self._features, labels, torch.ones_like(labels), keys)
        self._features, self._rows_seen = None, self._rows_seen + len(labels)
        self._selector.after_step(self._probes)

    def finish(self) -> Curve:
        """Takes the gates out of the model again."""
        self._collection.forward = self._forward
        selector = self._selector
        return Curve(selector.finish(self._probes), selector.costs, selector.budget)

    def _lookup(self, features: KeyedJaggedTensor) -> KeyedTensor:
        pooled = self._forward(features)
        return pooled.wait() if isinstance(self._collection, ShardedEmbeddingBagCollection) else pooled

    def _gated(self, features: KeyedJaggedTensor) -> KeyedTensor:
        if not self._collection.training:
            return self._lookup(features)
        self._features = features
        return self._selector.gate(self._lookup(features))

    def _head(self, batch: Any, pooled: KeyedTensor) -> torch.Tensor:
        with self._evaluating(lambda _: pooled):
            return self._logits(self._model, batch).float().flatten()

    def _probe(self, batch: Any, costs: Costs) -> Probe:
        seen: list[KeyedJaggedTensor] = []

        def watched(features: KeyedJaggedTensor) -> KeyedTensor:
            seen.append(features)
            return self._lookup(features)

        with torch.no_grad(), self._evaluating(watched):
            logits, labels = self._logits(self._model, batch), self._labels(batch).float().flatten()
        if len(seen) != 1 or logits.numel() != len(labels) or ((labels != 0) & (labels != 1)).any():
            raise FieldcutError("A batch must give one lookup, and one logit and one 0/1 label per row.")
        if missing := set(costs.fields).difference(seen[0].keys()):
            raise FieldcutError(f"The batches have no feature '{min(missing)}'. Give the model's own table configs.")
        return Probe(seen[0], labels, torch.ones_like(labels), self._lookup, functools.partial(self._head, batch))

    @contextmanager
    def _evaluating(self, forward: Callable[[KeyedJaggedTensor], KeyedTensor]) -> Iterator[None]:
        modes, before = {module: module.training for module in self._model.modules()}, self._collection.forward
        self._model.eval()
        self._collection.forward = forward
        try:
            yield
        finally:
            self._collection.forward = before
            for module, training in modes.items():
                module.training = training
