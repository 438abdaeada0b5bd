"""Record a step's work on a GPU once, as a CUDA graph, and replay it without Python.

A replay repeats the same kernels on the same memory with the same Python numbers. So the work must read nothing back
from the device, and must keep all that changes in tensors. The first replays are held against the eager work.
"""

import dataclasses
import gc
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch

from fieldcut.pipeline.base.console import say_once

B = TypeVar("B")
# A tensor that the work changes, with the rows that it may change, or None for all.
Changed = tuple[torch.Tensor, torch.Tensor | None]
_WARM_UP, _COMPARED = 3, 2
# Kernels that add in any order give sums that differ in their last digits. This is a share of what the work changed.
_TOLERANCE = 0.01


class Graphs:
    """CUDA's way to record. Libraries set themselves up for each stream, so the warm-up runs on the recording's."""

    device_type = "cuda"

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()

    def warm_up(self, work: Callable[[], torch.Tensor]) -> torch.Tensor:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            result = work()
        torch.cuda.synchronize()
        return result

    def record(self, work: Callable[[], torch.Tensor]) -> tuple[Callable[[], None], torch.Tensor]:
        """The replay, and the tensor that it leaves its result in."""
        gc.collect()  # Freeing an earlier graph in the middle of a recording would break it.
        graph = torch.cuda.CUDAGraph()
        # A failed recording does not switch back from its stream. Other threads go on pinning memory meanwhile.
        with (
            torch.cuda.stream(self._stream),
            torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"),
        ):
            result = work()
        return graph.replay, result


def is_available(device: torch.device) -> bool:
    return device.type == Graphs.device_type


class Replayed(Generic[B]):
    """Does `work` on a batch, which is a dataclass. It is replayed once one shape has come a few times in a row.

    `changed` lists what the work changes for a batch, and `reseed` sets the random draws of the next one.
    `replays` counts the batches that were replayed.
    """

    def __init__(
        self,
        work: Callable[[B], torch.Tensor],
        title: str,
        changed: Callable[[B], Sequence[Changed]] = lambda _: (),
        reseed: Callable[[], None] = lambda: None,
    ) -> None:
        self._work, self._title, self._changed, self._reseed = work, title, changed, reseed
        self._graphs: Graphs | None = Graphs()
        self._recorded_shape = self._last_shape = None  # type: Any
        self._streak = self._compared = self.replays = 0

    def __call__(self, batch: B) -> torch.Tensor:
        shape = [(v.shape, v.dtype) if isinstance(v, torch.Tensor) else v for v in vars(batch).values()]
        self._streak, self._last_shape = self._streak + 1 if shape == self._last_shape else 1, shape
        if self._graphs is None:
            return self._eagerly(batch)
        if shape != self._recorded_shape and self._streak <= _WARM_UP:
            return self._graphs.warm_up(lambda: self._eagerly(batch))
        if shape == self._recorded_shape and self._compared >= _COMPARED:
            return self._replayed(batch)
        return self._compare(batch, shape, self._graphs)

    def _eagerly(self, batch: B) -> torch.Tensor:
        self._reseed()
        return self._work(batch)

    def _replayed(self, batch: B) -> torch.Tensor:
        for buffer, tensor in zip(_tensors(self._buffers).values(), _tensors(batch).values(), strict=True):
            buffer.copy_(tensor)
        self._reseed()
        self._replay()
        self.replays += 1
        return self._result.clone()

    @torch.no_grad()
    def _read(self, changed: Sequence[Changed]) -> list[torch.Tensor]:
        return [tensor.clone() if rows is None else tensor[rows] for tensor, rows in changed]

    @torch.no_grad()
    def _write(self, changed: Sequence[Changed], values: Sequence[torch.Tensor]) -> None:
        for (tensor, rows), value in zip(changed, values, strict=True):
            tensor[... if rows is None else rows] = value

    def _compare(self, batch: B, shape: Any, graphs: Graphs) -> torch.Tensor:
        """Do the work both ways from the same state. The eager way's outcome stands."""
        before = self._read(changed := self._changed(batch))
        result = graphs.warm_up(lambda: self._eagerly(batch))
        expected = self._read(changed)
        try:
            if shape != self._recorded_shape:
                self._buffers = dataclasses.replace(batch, **{k: v.clone() for k, v in _tensors(batch).items()})  # type: ignore[type-var]
                self._replay, self._result = graphs.record(lambda: self._work(self._buffers))
                self._recorded_shape, self._compared = shape, 0
            self._write(changed, before)
            found = [self._replayed(batch), *self._read(changed)]
            starts = [torch.zeros_like(result), *before]
            reason = None if all(map(_agree, found, [result, *expected], starts)) else "its replay gave another result"
        except RuntimeError as error:
            reason = f"it cannot be captured ({str(error).splitlines()[0]})"
        self._write(changed, expected)
        self._compared += 1
        if reason:
            self._graphs = None
            say_eager(self._title, reason)
        return result


def say_eager(title: str, reason: str) -> None:
    say_once(f"{title} runs without a CUDA graph, since {reason}.")


def _tensors(batch: Any) -> dict[str, torch.Tensor]:
    return {name: value for name, value in vars(batch).items() if isinstance(value, torch.Tensor)}


def _agree(found: torch.Tensor, expected: torch.Tensor, start: torch.Tensor) -> bool:
    found, expected, start = found.double(), expected.double(), start.double()
    return bool((found - expected).norm() <= _TOLERANCE * (expected - start).norm() + 1e-6 * expected.norm())
