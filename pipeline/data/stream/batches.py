"""Windows of encoded click rows to batches. All the work is done for a whole window at once, on the device."""

import itertools
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor
from torchrec.streamable import Pipelineable

from fieldcut.pipeline.data.fields.labels import MISSING
from fieldcut.pipeline.data.fields.schema import Schema
from fieldcut.pipeline.data.fields.tasks import label_columns
from fieldcut.pipeline.data.stream.blocks import columns
from fieldcut.pipeline.data.stream.lanes import Lanes, Window
from fieldcut.pipeline.data.stream.order import FIXED_ORDER
from fieldcut.pipeline.data.stream.pieces import FIELD
from fieldcut.selection.gates import mix_keys

# How much room a ragged field gets beyond its fullest batch so far, where shapes must seldom change.
_SPARE = 1.1
_NEVER = -(2**31)


@dataclass(frozen=True)
class Batch(Pipelineable):
    """One step's rows on one rank.

    `ids`, their weights and `lengths` go field by field, and `sizes` counts each field's ids.

    They may end in filler rows, since TorchRec needs as many rows on every rank. The rest does not.
    `labels` and `weights` are [rows, tasks]. A label that is missing has weight 0.
    """

    fields: tuple[str, ...]
    sizes: tuple[int, ...]
    ids: torch.Tensor
    id_weights: torch.Tensor | None
    lengths: torch.Tensor
    labels: torch.Tensor
    weights: torch.Tensor
    row_keys: torch.Tensor

    @property
    def features(self) -> KeyedJaggedTensor:
        # With its sizes given, TorchRec reads nothing back from the device.
        stride, sizes = len(self.lengths) // len(self.fields), list(self.sizes)
        return KeyedJaggedTensor(
            list(self.fields), self.ids, self.id_weights, self.lengths, stride=stride, length_per_key=sizes
        )

    def to(self, device: torch.device, non_blocking: bool = False) -> "Batch":
        """Does nothing, but TorchRec's train pipeline calls it. A batch is made on its device."""
        return self

    def record_stream(self, stream: torch.Stream) -> None:
        for tensor in vars(self).values():
            if isinstance(tensor, torch.Tensor):
                tensor.record_stream(stream)


@dataclass
class _Run:
    """Fields that are stored alike. The tensors have a row for each, to broadcast over [rows] or more."""

    names: list[str]
    kind: pa.DataType
    table_rows: torch.Tensor
    unseen: torch.Tensor
    is_shrunk: bool
    first_threshold: torch.Tensor | None
    salts: torch.Tensor
    capacity: int = 0

    @property
    def slots(self) -> int:
        """The ids that a row has in each field, unless it is ragged."""
        return 1 if self.kind == pa.int32() else 2


@dataclass(frozen=True)
class _Stretch:
    """One ragged field, or all the neighbouring fields between two such, in as few runs as there are kinds of them.

    If kinds alternate, `order` puts the runs' ids back in the order of the fields. It counts in pieces of an id a row.
    """

    runs: list[_Run]
    order: torch.Tensor | None
    # Each field's `slots`, on the host and as a column on the device.
    slots: list[int]
    lengths: torch.Tensor

    @classmethod
    def of(cls, names: list[str], runs: list[_Run], device: torch.device) -> "_Stretch":
        places = {name: place for place, name in enumerate(names)}
        wanted = [places[name] for run in runs for name in run.names for _ in range(run.slots)]
        order = None if wanted == sorted(wanted) else torch.tensor(wanted, device=device).argsort(stable=True)
        slots = np.bincount(wanted).tolist()
        return cls(runs, order, slots, torch.tensor(slots, dtype=torch.int32, device=device)[:, None])

    def joined(self, of_runs: Sequence[Any]) -> Any:
        """The ids or the weights of the runs, each [steps, any], as one tensor."""
        whole = _joined(of_runs)
        if self.order is None or whole is None:
            return whole
        return whole.view(len(whole), len(self.order), -1).index_select(1, self.order).flatten(1)


class Loader:
    """Batches of one split for `schema`, which is the encoded schema or a cut of it.

    A value seen n times in training is shown as unseen with probability r / (r + n), where r is `rare_id_dropout`.
    That keeps rare ids from being memorised, and trains the row that new ids will use.
    `negative_weights` has a factor for each task, which applies to the rows whose first label is 0.
    Unless `weighted`, every row must have all its ids. With `steady`, batches keep their shapes as far as they can.
    """

    def __init__(
        self,
        lanes: Lanes,
        schema: Schema,
        weighted: bool,
        negative_weights: Sequence[float] = (1,),
        rare_id_dropout: float = 0,
        steady: bool = False,
    ) -> None:
        self._lanes, self._fields, self._weighted = lanes, tuple(schema.fields), weighted
        self._labels, self._spare = label_columns(len(negative_weights)), _SPARE if steady else 0
        self._negative_weights = torch.tensor(negative_weights, dtype=torch.float32, device=lanes.device)
        # An id is hidden if a row's draw lies below its threshold. The first one is for tables that hide none.
        thresholds, firsts = [np.full(1, _NEVER)], {}
        for table in (table for table in schema.tables if table.ids == "vocabulary" and rare_id_dropout):
            chances = rare_id_dropout / (rare_id_dropout + schema.vocabularies[table.name].entries["count"].to_numpy())
            firsts[table.name] = sum(map(len, thresholds))
            thresholds.append(
                _NEVER
                + np.r_[
                    np.zeros(table.unseen_id + 1),
                    chances * (2**32 - 1),
                    np.zeros(table.num_embeddings - table.unseen_id - 1 - len(chances)),
                ]
            )
        self._thresholds = torch.from_numpy(np.concatenate(thresholds).astype(np.int32)).to(lanes.device)

        def alike(name: str) -> tuple[pa.DataType, bool]:
            return lanes.channels.types[FIELD + name], schema.table_of[name].name in firsts

        def column(values: list[int], dtype: torch.dtype = torch.int32) -> torch.Tensor:
            return torch.tensor(values, device=lanes.device).to(dtype)[:, None, None]

        def run_of(names: list[str]) -> _Run:
            (kind, hides), tables = alike(names[0]), [schema.table_of[name] for name in names]
            return _Run(
                names,
                kind,
                column([table.num_embeddings for table in tables]),
                column([table.unseen_id for table in tables]),
                any(table.shrunk for table in tables),
                column([firsts[table.name] for table in tables], torch.int64) if hides else None,
                # An odd multiplier per field turns one draw per row into a different one for each field.
                column([zlib.crc32(name.encode()) | 1 for name in names]),
            )

        self._stretches = []
        for _, group in itertools.groupby(schema.fields, lambda name: pa.types.is_large_list(alike(name)[0]) and name):
            names, by_kind = list(group), defaultdict(list)
            for name in names:
                by_kind[alike(name)].append(name)
            self._stretches.append(_Stretch.of(names, list(map(run_of, by_kind.values())), lanes.device))

    def batches(
        self, batch_size: int, seed: tuple[int, ...] = FIXED_ORDER, stop: int | None = None, skipped: int = 0
    ) -> Iterator[Batch]:
        """An epoch's batches. `batch_size` is global. Every rank yields the same number of batches."""
        wanted, salt = (
            [*self._labels, "weight", *(FIELD + name for name in self._fields)],
            int(np.random.default_rng(seed).integers(2**62)),
        )
        for window in self._lanes.windows(wanted, batch_size, seed, stop, skipped):
            keys = window.block.numbers[window.index]
            labels, weights = self._labels_and_weights(window)
            draws = (mix_keys(keys + salt) >> 16).int()
            *parts, of_stretches = zip(*(self._stretch(own, window, draws) for own in self._stretches), strict=True)
            ids, id_weights, lengths = map(_joined, parts)
            sizes = tuple(itertools.chain.from_iterable(of_stretches))
            for step, rows in enumerate(window.rows):
                own_weights = None if id_weights is None else id_weights[step]
                yield Batch(
                    self._fields,
                    sizes,
                    ids[step],
                    own_weights,
                    lengths[step],
                    labels[step, :rows],
                    weights[step, :rows],
                    keys[step, :rows],
                )

    def _labels_and_weights(self, window: Window) -> tuple[torch.Tensor, torch.Tensor]:
        """A window's labels and row weights, each [steps, capacity, tasks]."""
        values = self._values(window, [*self._labels, "weight"]).permute(1, 2, 0).contiguous()
        labels, weights = values[..., :-1], values.view(torch.float32)[..., -1:]
        factors = torch.where(labels[..., :1] == 0, self._negative_weights, 1) * (labels != MISSING)
        return (labels == 1).float(), weights * factors

    @staticmethod
    def _values(window: Window, names: list[str]) -> torch.Tensor:
        """The named columns of a window, [channels, steps, capacity]."""
        channels = [channel for name in names for channel in window.channels.of[name]]
        is_range = channels == list(range(channels[0], channels[-1] + 1))
        values = window.block.values[slice(channels[0], channels[-1] + 1) if is_range else channels]
        return columns(values, window.index.flatten()).view(len(channels), *window.index.shape)

    def _stretch(
        self, stretch: _Stretch, window: Window, draws: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor, list[int]]:
        """The ids, their weights and the lengths of a stretch's fields, each [steps, any], and their sizes."""
        first, (steps, rows) = stretch.runs[0], window.index.shape
        if pa.types.is_large_list(first.kind):
            bags = self._ragged(first, window, self._values(window, [FIELD + first.names[0]])[0], draws)
            return *bags, [bags[0].shape[1]]
        ids, weights = map(stretch.joined, zip(*(self._bags(run, window, draws) for run in stretch.runs), strict=True))
        lengths = stretch.lengths.repeat(1, rows).flatten().expand(steps, -1)
        return ids, weights, lengths, [slots * rows for slots in stretch.slots]

    def _bags(self, run: _Run, window: Window, draws: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The ids of a run's fields and their weights, each [steps, any]."""
        values, weights = self._values(window, [FIELD + name for name in run.names]), None
        if run.kind == pa.float32():
            positions = values.view(torch.float32)
            lower = positions.int().minimum(run.table_rows - 2)
            slots, weights = [lower, lower + 1], [1 - (positions - lower), positions - lower]
        else:
            slots = list(values.unflatten(0, (len(run.names), -1)).unbind(1))
            if self._weighted:
                slots, weights = [ids.clamp(min=0) for ids in slots], [(ids >= 0).float() for ids in slots]
            slots[-1] = self._known(run, slots[-1], draws * run.salts if run.first_threshold is not None else draws)
        return _by_step(slots, torch.int64), _by_step(weights, torch.float32) if weights else None

    def _ragged(
        self, run: _Run, window: Window, lengths: torch.Tensor, draws: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The bags of lists whose lengths vary.

        Every step gets as many ids. The spare ones have weight 0, and are spread over the rows.
        """
        block, (steps, rows) = window.block, lengths.shape
        before = block.values[window.channels.first_length : window.channels.of[FIELD + run.names[0]][0]].sum(0)
        sizes = block.values[window.channels.first_length :].sum(0)
        starts, totals = (sizes.cumsum(0) - sizes + before)[window.index], lengths.sum(1, keepdim=True)
        needed = int(totals.max())
        run.capacity = (
            run.capacity if needed <= run.capacity and self._spare else max(needed, int(needed * self._spare))
        )
        spare = run.capacity - totals
        padded = lengths + spare // rows + (torch.arange(rows, device=lengths.device) < spare % rows)
        owners = torch.repeat_interleave(padded.flatten(), output_size=steps * run.capacity)
        ends = padded.flatten().cumsum(0)
        places = torch.arange(len(owners), device=owners.device) - (ends - padded.flatten())[owners]
        is_real = places < lengths.flatten()[owners]
        items = block.items if block.items.numel() else block.items.new_zeros(2, 1)
        ids, weights = columns(items, (starts.flatten()[owners] + places) * is_real) * is_real
        own_draws = (
            draws
            if run.first_threshold is None
            else (mix_keys((draws.flatten()[owners].long() << 32) + ids) >> 16).int() * run.salts
        )
        ids = self._known(run, ids[None, None], own_draws)
        return ids.long().view(steps, run.capacity), weights.view(torch.float32).view(steps, run.capacity), padded.int()

    def _known(self, run: _Run, ids: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
        """The ids, with the row for unseen values in place of hidden ones and of those that a shrunk table lost."""
        if run.is_shrunk:
            ids = ids.where(ids < run.table_rows, run.unseen)
        if run.first_threshold is None:
            return ids
        return ids.where(draws >= self._thresholds.take(ids + run.first_threshold), run.unseen)


def _joined(parts: Sequence[Any]) -> Any:
    return parts[0] if len(parts) == 1 or parts[0] is None else torch.cat(list(parts), 1)


def _by_step(slots: list[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    """Rearrange ids or weights by step.

    Each of a row's slots is [fields, steps, rows]. The result has them as TorchRec wants, [steps, all the rest].
    """
    fields, steps, rows = slots[0].shape
    result = slots[0].new_empty((steps, fields, rows, len(slots)), dtype=dtype)
    for number, slot in enumerate(slots):
        result[..., number] = slot.transpose(0, 1)
    return result.view(steps, -1)
