"""Gates on any model, through hooks on its embedding collections and on the modules that take dense columns.

A probe sees all that is gated as one pooled tensor. A pooled collection stands there with its output. A sequence or
a dense column stands there with a 1, which scales it.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torchrec.distributed.types import Awaitable, LazyAwaitable, LazyGetItemMixin, NoWait
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.streamable import Pipelineable

from fieldcut import FieldcutError
from fieldcut.selection.costs import COLUMN_ID
from fieldcut.selection.gates import FieldGates, with_values
from fieldcut.selection.model_tables import POOLED, collections_of, configs_of, unwrapped
from fieldcut.selection.ranks import rank
from fieldcut.selection.rows import Rows
from fieldcut.selection.selector import Probe, Selector
from fieldcut.selection.tables import field_names
from fieldcut.selection.wiring import Wiring

# From a call's number within the batch and what it would pass on, to what it does pass on.
Change = Callable[[int, KeyedTensor], KeyedTensor]


@dataclass(frozen=True)
class _Call:
    """One use of a hooked module. `given` are its features, or its dense columns, which have these `names`."""

    module: nn.Module
    given: Any
    names: Sequence[str] = ()

    def bags(self) -> dict[str, JaggedTensor]:
        if not self.names:
            bags = self.given.to_dict()
            return {name: bags[name] for name in field_names(configs_of(self.module))}
        ones = torch.ones(len(self.given), dtype=torch.int32, device=self.given.device)
        columns = zip(self.names, self.given.detach().float().T, strict=True)
        return {name: JaggedTensor(ones.long() * COLUMN_ID, values, ones) for name, values in columns}


class _Later(LazyGetItemMixin, LazyAwaitable):
    """A sharded collection's output, changed once it has arrived. Until then the model can do other work."""

    def __init__(self, coming: Awaitable, change: Callable[[Any], Any]) -> None:
        super().__init__()
        self._coming, self._change = coming, change

    def _wait_impl(self) -> Any:
        return self._change(self._coming.wait())


class HookedModel(Wiring):
    """A user's model with gates hooked into it.

    Only the collections that hold some of `fields` are gated. `dense` names columns, by their module's path.
    """

    def __init__(
        self,
        model: nn.Module,
        fields: Sequence[str],
        dense: Mapping[str, Sequence[str]],
        logits: Callable[[nn.Module, Any], torch.Tensor],
        labels: Callable[[Any], torch.Tensor],
        pipeline: Any,
    ) -> None:
        # The wrapper would wait for a backward pass that validation rows never take.
        self._model, self._logits, self._labels, self._pipeline = unwrapped(model), logits, labels, pipeline
        self._fields, self._gates, modules = fields, FieldGates(fields), dict(self._model.named_modules())
        self._collections = []
        for collection in collections_of(model).values():
            own = set(field_names(configs_of(collection)))
            if own & set(fields) and (lacking := own.difference(fields)):
                raise FieldcutError(f"The tables lack the feature '{min(lacking)}'. Give None, to have them read.")
            self._collections += [collection] * bool(own & set(fields))
        for path in dense.keys() - modules.keys():
            raise FieldcutError(f"dense= names '{path}', which is no submodule. Take a path from named_modules().")
        self._dense = [(modules[path], list(names)) for path, names in dense.items() if names]
        self.is_all_pooled = not self._dense and all(isinstance(each, POOLED) for each in self._collections)
        self._selector: Selector | None = None
        self._hooks: list[Any] = []
        # While a probe runs, this stands in for the selector.
        self._change: Change | None = None
        self._calls: list[_Call] = []
        self._last_trained: Any = None
        self._has_trained, self._has_detached, self._rows_seen, self._grad_was_on = False, False, 0, False

    def probe(self, batch: Any) -> Probe:
        batch = self._on_device(batch)
        logits, calls, parts = self._run(batch)
        rows = self._rows(calls, batch)
        if logits.numel() != rows.labels.numel():
            raise FieldcutError(
                f"A batch gives {logits.numel()} logits for {rows.labels.numel()} labels. Give one each."
            )
        lookup = functools.partial(self._lookup, calls, parts)
        widths = {number: part.values().shape[1] for number, part in parts.items()}
        return Probe(rows, lookup, functools.partial(self._head, batch, widths, rows.labels.shape))

    def rows(self, batch: Any) -> Rows:
        batch = self._on_device(batch)
        return self._rows(self._run(batch)[1], batch)

    def connect(self, selector: Selector | None) -> None:
        self._selector = selector
        self._set_hooks(selector is not None)

    def trained(self, batch: Any, wanted: bool) -> Rows | None:
        if not self._has_trained:
            raise FieldcutError("No training batch has passed the gates. Call step after a step in training mode.")
        calls, self._calls, self._has_trained = self._calls, [], False
        if not wanted:
            return None
        rows = self._rows(calls, self._last_trained if self._pipeline else batch)
        first, self._rows_seen = self._rows_seen + (rank() << 40), self._rows_seen + len(rows.labels)
        keys = first + torch.arange(len(rows.labels), device=rows.labels.device)
        return Rows(rows.features, rows.labels, rows.weights, keys)

    def hand_back(self) -> None:
        # The pipeline would attach itself, but not await the ids that it then sends again. Sequences fail on that.
        if self._has_detached:
            self._has_detached = False
            self._pipeline.attach()
            for context in list(self._pipeline.contexts)[:1]:
                self._pipeline.wait_sparse_data_dist(context)

    def _set_hooks(self, wanted: bool) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        for collection in self._collections if wanted else ():
            self._hooks.append(collection.register_forward_pre_hook(self._before_lookup))
            self._hooks.append(collection.register_forward_hook(self._after_lookup, with_kwargs=True))
        for module, names in self._dense if wanted else ():
            hook = functools.partial(self._before_dense, names)
            self._hooks.append(module.register_forward_pre_hook(hook, with_kwargs=True))

    def _before_lookup(self, *_: Any) -> None:
        # Fused tables update inside backward, so no gradient from validation rows may reach them.
        if self._change:
            self._grad_was_on = torch.is_grad_enabled()
            torch.set_grad_enabled(False)

    def _after_lookup(self, module: nn.Module, args: Any, named: Any, output: Any) -> Any:
        change = self._begin(_Call(module, (*args, *named.values())[0]))
        if change is None:
            return output
        change = change if isinstance(module, POOLED) else functools.partial(self._scale_sequences, change)
        if self._change:
            output = NoWait(output.wait()) if isinstance(output, Awaitable) else output
            torch.set_grad_enabled(self._grad_was_on)
        return _Later(output, change) if isinstance(output, Awaitable) else change(output)

    def _before_dense(self, names: list[str], module: nn.Module, args: Any, named: Any) -> Any:
        columns = (*args, *named.values())[0]
        if isinstance(columns, torch.fx.Proxy):  # The train pipeline is tracing the model.
            return None
        if not isinstance(columns, torch.Tensor) or columns.shape[1:] != (len(names),):
            raise FieldcutError(f"The first input of the module that takes '{names[0]}' must be [rows, {len(names)}].")
        if (change := self._begin(_Call(module, columns, names))) is None:
            return None
        scaled = columns * change(_ones(names, len(columns), columns.device)).values().to(columns.dtype)
        return ((scaled, *args[1:]), named) if args else (args, named | {next(iter(named)): scaled})

    def _begin(self, call: _Call) -> Callable[[KeyedTensor], KeyedTensor] | None:
        """What is to happen to this call's part. A model that its owner is evaluating is left alone."""
        if not self._change and not (self._selector and call.module.training):
            return None
        self._calls.append(call)
        if self._change:
            return functools.partial(self._change, len(self._calls) - 1)
        self._has_trained = True
        self._last_trained = self._pipeline and self._pipeline.batches and self._pipeline.batches[0]
        return self._selector and self._selector.gate  # type: ignore[return-value]

    def _scale_sequences(
        self, change: Callable[[KeyedTensor], KeyedTensor], sequences: Mapping[str, JaggedTensor]
    ) -> dict[str, JaggedTensor]:
        lengths = next(iter(sequences.values())).lengths()
        scales = change(_ones(list(sequences), len(lengths), lengths.device)).values()
        scaled = {}
        for (key, own), scale in zip(sequences.items(), scales.T, strict=True):
            of_items = scale.repeat_interleave(own.lengths(), output_size=len(own.values())).to(own.values().dtype)
            scaled[key] = JaggedTensor(own.values() * of_items.unsqueeze(1), own.weights_or_none(), own.lengths())
        return scaled

    def _run(self, batch: Any) -> tuple[torch.Tensor, list[_Call], dict[int, KeyedTensor]]:
        """The logits, the calls, and the parts of those calls whose output the model used, without their rows."""
        parts = {}

        def note(number: int, part: KeyedTensor) -> KeyedTensor:
            parts[number] = with_values(part, part.values()[:0].clone())
            return part

        with torch.no_grad(), self._probing(note):
            return self._logits(self._model, batch), self._calls, dict(sorted(parts.items()))

    def _rows(self, calls: Sequence[_Call], batch: Any) -> Rows:
        bags = {name: bag for call in reversed(calls) for name, bag in call.bags().items()}
        if missing := set(self._fields).difference(bags):
            raise FieldcutError(
                f"The model never looks at '{min(missing)}'. Give its own table configs, and a whole batch."
            )
        labels, own = self._labels(batch).float(), [bags[name] for name in self._fields]
        labels = labels.reshape(len(labels), -1).to(own[0].values().device)
        if ((labels != 0) & (labels != 1) & ~labels.isnan()).any() or any(
            len(bag.lengths()) != len(labels) for bag in own
        ):
            raise FieldcutError("A batch must give each row one bag of each feature, and labels of 0, 1 or NaN.")
        shares = [bag.weights_or_none() for bag in own]
        filled = (
            torch.ones_like(bag.values()) if each is None else each for bag, each in zip(own, shares, strict=True)
        )
        features = KeyedJaggedTensor(
            list(self._fields),
            torch.cat([bag.values().long() for bag in own]),
            torch.cat([each.float() for each in filled]) if any(each is not None for each in shares) else None,
            torch.cat([bag.lengths().int() for bag in own]),
        )
        return Rows(features, labels.nan_to_num(), (~labels.isnan()).float())

    def _lookup(
        self, calls: Sequence[_Call], parts: Mapping[int, KeyedTensor], features: KeyedJaggedTensor
    ) -> KeyedTensor:
        values, keys, widths = [], list[str](), list[int]()
        with self._probing(lambda _, part: part):
            for number, part in parts.items():
                pools = isinstance(calls[number].module, POOLED)
                ones = part.values().new_ones(features.stride(), len(part.keys()))
                values.append(calls[number].module(calls[number].given).values() if pools else ones)
                keys += [f"{name}@{len(keys) + place}" for place, name in enumerate(self._gates.owners(part))]
                widths += part.length_per_key()
        return KeyedTensor(keys, widths, torch.cat(values, dim=1).float())

    def _head(self, batch: Any, widths: Mapping[int, int], shape: torch.Size, pooled: KeyedTensor) -> torch.Tensor:
        values = dict(zip(widths, pooled.values().split(list(widths.values()), dim=1), strict=True))
        with self._probing(lambda number, part: with_values(part, values[number].to(part.values().dtype))):
            return self._logits(self._model, batch).float().reshape(shape)

    def _on_device(self, batch: Any) -> Any:
        """A batch on the model's device. A train pipeline's batches start on the host."""
        if self._pipeline and isinstance(batch, Pipelineable):
            return batch.to(self._pipeline._device, non_blocking=False)
        return batch

    @contextmanager
    def _probing(self, change: Change) -> Iterator[None]:
        if self._pipeline and self._pipeline._model_attached:
            self._pipeline.detach()
            self._has_detached = True
        modes = {module: module.training for module in self._model.modules()}
        self._change, self._calls = change, []
        self._model.eval()
        self._set_hooks(True)
        try:
            with torch.set_grad_enabled(torch.is_grad_enabled()):
                yield
        finally:
            self._change, self._calls = None, []
            self._set_hooks(self._selector is not None)
            for module, training in modes.items():
                module.training = training


def _ones(keys: Sequence[str], rows: int, device: torch.device) -> KeyedTensor:
    return KeyedTensor(list(keys), [1] * len(keys), torch.ones(rows, len(keys), device=device))
