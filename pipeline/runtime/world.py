"""This process's place among the ranks, and how they share work and results."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from fieldcut import FieldcutError
from fieldcut.pipeline.base.console import progress

T = TypeVar("T")
R = TypeVar("R")
# Ranks wait for each other while one reads a large file. The agent, not a timeout, notices a dead rank.
_PATIENCE = timedelta(days=1)


@dataclass(frozen=True)
class World:
    """The ranks of a job, as one of them sees them.

    `objects` is a gloo group for Python objects, which NCCL would route through the GPUs.
    """

    rank: int
    size: int
    device: torch.device
    objects: Any
    nodes: int = 1
    neighbours: Any = None

    @property
    def machine(self) -> "World":
        """The ranks on this machine, which share its disk."""
        size = self.size // self.nodes
        return self if self.nodes == 1 else World(self.rank % size, size, self.device, self.neighbours)

    @classmethod
    def alone(cls, device: str | torch.device = "cpu") -> "World":
        """One process with no process group."""
        return cls(0, 1, torch.device(device), None)

    @property
    def has_group(self) -> bool:
        return self.objects is not None

    @classmethod
    def join(cls, rank: int, size: int, device: str, store: dist.Store, nodes: int = 1) -> "World":
        """Join the job's process group. `size` counts the ranks of all `nodes` machines."""
        workers = size // nodes
        gpus = torch.cuda.device_count() if device != "cpu" else 0
        if device == "cuda" and not gpus:
            raise FieldcutError("device=cuda, but torch sees no GPU. Run `fieldcut doctor`, or set device=cpu.")
        if 0 < gpus < workers:
            raise FieldcutError(f"workers={workers}, but there are {gpus} GPUs. Lower workers, or set device=cpu.")
        place = torch.device("cuda", rank % workers) if gpus else torch.device("cpu")
        if gpus:
            torch.cuda.set_device(place)
        dist.init_process_group("nccl" if gpus else "gloo", None, _PATIENCE, size, rank, store)
        neighbours = dist.new_subgroups(workers, timeout=_PATIENCE, backend="gloo")[0] if nodes > 1 else None
        return cls(rank, size, place, dist.new_group(backend="gloo", timeout=_PATIENCE), nodes, neighbours)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def describe(self) -> str:
        workers = f"{self.size} worker{'s' * (self.size > 1)}" + f" over {self.nodes} machines" * (self.nodes > 1)
        if self.device.type == "cuda":
            return f"{workers}, one per GPU ({torch.cuda.get_device_name()}), with NCCL"
        return f"{workers} on CPU, with gloo"

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.objects)
        return values

    def add_up(self, arrays: Sequence[np.ndarray]) -> None:
        """Replace each array of floats by its sum over the ranks."""
        if self.size > 1:
            flat = np.concatenate([array.ravel() for array in arrays])
            dist.all_reduce(torch.from_numpy(flat), group=self.objects)
            for array, summed in zip(arrays, np.split(flat, np.cumsum([each.size for each in arrays])), strict=False):
                array[...] = summed.reshape(array.shape)

    def exchange(self, for_ranks: Sequence[T]) -> list[T]:
        """Send each rank its value. Returns what each of them sent to this one."""
        if self.size == 1:
            return list(for_ranks)
        messages = [pickle.dumps(value) for value in for_ranks]
        sent, received = torch.tensor(list(map(len, messages))), torch.zeros(self.size, dtype=torch.int64)
        dist.all_to_all_single(received, sent, group=self.objects)
        outgoing, incoming = (
            torch.frombuffer(bytearray().join(messages), dtype=torch.uint8),
            torch.empty(int(received.sum()), dtype=torch.uint8),
        )
        dist.all_to_all_single(incoming, outgoing, received.tolist(), sent.tolist(), group=self.objects)
        return [pickle.loads(message.numpy().data) for message in incoming.split(received.tolist())]

    def deliver(self, rounds: Iterable[Mapping[int, T]]) -> Iterator[T]:
        """Send values between ranks, in rounds.

        Each round maps ranks to a value for them. Yields the values that arrive, until no rank has a round left.
        """
        rounds = iter(rounds)
        while any(self.gather((own := next(rounds, None)) is not None)):
            arrived = self.exchange([(own or {}).get(rank) for rank in range(self.size)])
            yield from (value for value in arrived if value is not None)

    def from_leader(self, compute: Callable[[], T]) -> T:
        """Compute on rank 0 alone. The others wait, and get its result."""
        return self.gather(compute() if self.leads else None)[0]  # type: ignore[return-value]

    def share(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.size]

    def map(self, function: Callable[[T], R], items: Sequence[T], title: str | None = None) -> list[R]:
        """Apply a function to all the items. Each rank computes its share, and all get every result, in order."""
        results = []
        with progress(title, len(self.share(items))) as advance:
            for item in self.share(items):
                results.append(function(item))
                advance()
        of_ranks = self.gather(results)
        return [of_ranks[index % self.size][index // self.size] for index in range(len(items))]
