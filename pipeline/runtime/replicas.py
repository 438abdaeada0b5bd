"""Give every machine the cache entries that one of them has built. Machines that share a cache send nothing."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from fieldcut.pipeline.base.cache import Cache
from fieldcut.pipeline.runtime.world import World

_MESSAGE_BYTES = 2**22
# An entry, one of its files and that file's next bytes. With no file, the entry is complete.
Message = tuple[str, str | None, bytes]


def replicate(entries: Sequence[str], cache: Cache, world: World) -> None:
    """Copy cache entries to the machines that lack them.

    `entries` are folders of plain files, by their paths from the cache's root, and the same on every rank.
    """
    if world.nodes == 1:
        return
    machine = world.machine
    own = machine.share(entries)
    held = world.gather({entry for entry in own if (cache.root / entry).exists()})
    counterparts = range(machine.rank, world.size, machine.size)

    def outgoing() -> Iterator[dict[int, Message]]:
        for entry in own:
            lacking = [rank for rank in counterparts if entry not in held[rank]]
            if lacking and world.rank == min(set(counterparts).difference(lacking)):
                yield from (dict.fromkeys(lacking, message) for message in _messages(entry, cache.root / entry))

    with ExitStack() as unfinished:
        building: dict[str, tuple[ExitStack, Path]] = {}
        for entry, name, data in world.deliver(outgoing()):
            if entry not in building:
                stack = unfinished.enter_context(ExitStack())
                building[entry] = stack, stack.enter_context(cache.building(cache.root / entry))
            if name is None:
                building.pop(entry)[0].close()
            else:
                with (building[entry][1] / name).open("ab") as file:
                    file.write(data)
    world.gather(None)


def _messages(entry: str, folder: Path) -> Iterator[Message]:
    for path in folder.iterdir():
        with path.open("rb") as file:
            while data := file.read(_MESSAGE_BYTES):
                yield entry, path.name, data
    yield entry, None, b""
