"""The host of every search: in someone's own training loop, on their own model, and in the pipeline's."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from fieldcut import FieldcutError
from fieldcut.selection.budget import Budget
from fieldcut.selection.costs import Costs
from fieldcut.selection.findings import Curve, Inputs
from fieldcut.selection.hooks import HookedModel
from fieldcut.selection.model_tables import collections_of, configs_of
from fieldcut.selection.ranks import gather_from_ranks, sum_over_ranks
from fieldcut.selection.registry import SELECTORS
from fieldcut.selection.rows import task_weights
from fieldcut.selection.selector import Probe, Selector
from fieldcut.selection.wiring import Wiring

Averaged = Callable[[], AbstractContextManager[None]]


class FieldSearch:
    """Gates the embedding collections in `model`, sharded or not, and its `dense` columns, for `steps` training steps.

    Call `step` after each optimiser step, and then `finish`. With `steps=0` it ranks the fields of a trained model,
    whose weights do not change. `logits(model, batch)` and `labels(batch)` give [rows] or [rows, tasks], and a missing
    label is NaN. `training` batches are read once, to count each id's clicks, and must hold no row twice.
    Every rank must make the same calls, with as many batches. Those of `validation` are held in memory.
    """

    def __init__(
        self,
        model: nn.Module,
        tables: Sequence[Any] | Costs | None,
        validation: Iterable[Any],
        logits: Callable[[nn.Module, Any], torch.Tensor],
        labels: Callable[[Any], torch.Tensor],
        steps: int,
        budget: Budget | None = None,
        selector: str = "elimination",
        seed: int = 0,
        *,
        dense: Mapping[str, Sequence[str]] | None = None,
        pipeline: Any = None,
        training: Iterable[Any] | None = None,
        **options: Any,
    ) -> None:
        inputs = Inputs({path: configs_of(each) for path, each in collections_of(model).items()}, dense or {})
        costs = tables if isinstance(tables, Costs) else Costs(inputs.tables if tables is None else list(tables))
        costs, budget = dataclasses.replace(costs, columns=inputs.columns), budget or Budget()
        if not costs.fields:
            raise FieldcutError("The model has no embedding collection to gate. Check it, or name columns in dense=.")
        if budget.shrinkable or budget.narrowable or budget.roundings(costs):
            raise FieldcutError("Only fieldcut's own training shrinks tables. Leave that out of the budget.")
        wiring = HookedModel(model, costs.fields, inputs.dense, logits, labels, pipeline)
        if _selector_class(selector).mixes_rows and not wiring.is_all_pooled:
            raise FieldcutError(f"'{selector}' needs pooled embeddings. For sequences or columns, use elimination.")
        probes = _probes(wiring, validation)
        if not isinstance(tables, Costs):
            costs = dataclasses.replace(costs, lookups=_lookups(probes))
        self._start(wiring, costs, probes, training, (), steps, budget, selector, seed, options)
        self._inputs = inputs

    @classmethod
    def wired(
        cls,
        wiring: Wiring,
        costs: Costs,
        validation: Iterable[Any],
        training: Iterable[Any],
        more_validation: Iterable[Any],
        steps: int,
        budget: Budget,
        selector: str,
        seed: int,
        **options: Any,
    ) -> "FieldSearch":
        """A search for a model that calls its gates itself, as a step that is replayed without Python must.

        `more_validation` is read once, along with `training`, and not held.
        """
        search = cls.__new__(cls)
        search._start(
            wiring,
            costs,
            _probes(wiring, validation),
            training,
            more_validation,
            steps,
            budget,
            selector,
            seed,
            options,
        )
        return search

    def _start(
        self,
        wiring: Wiring,
        costs: Costs,
        probes: list[Probe],
        training: Iterable[Any] | None,
        more_validation: Iterable[Any],
        steps: int,
        budget: Budget,
        selector: str,
        seed: int,
        options: Mapping[str, Any],
    ) -> None:
        budget.check(costs)
        self._wiring, self._inputs, labels = wiring, Inputs(), probes[0].labels
        factors = task_weights([probe.rows for probe in probes])
        self._probes = [dataclasses.replace(probe, rows=probe.rows.scaled(factors)) for probe in probes]
        self.selector = _selector_class(selector)(costs, budget, steps, seed, labels.device, **options)
        if training is not None:
            held_out = itertools.chain((probe.rows for probe in probes), map(wiring.rows, more_validation))
            self.selector.count(
                map(wiring.rows, training), (rows.scaled(factors) for rows in held_out), labels.shape[1]
            )
        wiring.connect(self.selector)
        wiring.hand_back()

    def step(self, batch: Any = None, averaged: Averaged = nullcontext) -> None:
        """Call this after each training step.

        With a train pipeline, no batch is needed. Within `averaged()`, the model may hold averaged weights.
        """
        if rows := self._wiring.trained(batch, self.selector.observes):
            self.selector.observe(rows)
        with averaged() if self.selector.wants_averaged_weights else nullcontext():
            self.selector.after_step(self._probes)
        self._wiring.hand_back()

    def finish(self) -> Curve:
        """Takes the gates out of the model again."""
        self._wiring.connect(None)
        search = self.selector.finish(self._probes)
        self._wiring.hand_back()
        return Curve(search, self.selector.costs, self.selector.budget, self._inputs)


def _selector_class(name: str) -> type[Selector]:
    if name not in SELECTORS:
        raise FieldcutError(f"'{name}' is not a selector. There are: {', '.join(SELECTORS)}.")
    return SELECTORS[name]


def _probes(wiring: Wiring, validation: Iterable[Any]) -> list[Probe]:
    batches = list(validation)
    if len(set(gather_from_ranks(len(batches)))) > 1 or not batches:
        raise FieldcutError("Every rank needs the same number of validation batches, and at least one.")
    return [wiring.probe(batch) for batch in batches]


def _lookups(probes: Sequence[Probe]) -> dict[str, float]:
    """The mean number of ids that a row has in each field."""
    sums = (
        probes[0].labels.new_tensor([[*probe.features.length_per_key(), len(probe.labels)] for probe in probes]).sum(0)
    )
    sum_over_ranks([sums])
    return dict(zip(probes[0].features.keys(), (sums[:-1] / sums[-1]).tolist(), strict=True))
