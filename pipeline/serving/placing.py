"""Whether ranks that score share one copy of the tables, or each hold their own and never wait for another."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from fieldcut.pipeline.data.fields.schema import Schema
from fieldcut.pipeline.runtime.memory import Cluster
from fieldcut.pipeline.runtime.world import World

T = TypeVar("T")
_MAX_SHARE = 0.3


def scoring_world(schema: Schema, world: World, sharded: bool | None) -> World:
    cluster = Cluster.of(world)
    room = cluster.gpu_bytes or cluster.host_bytes // cluster.workers
    if sharded is None:
        sharded = world.size == 1 or sum(table.bytes for table in schema.all_tables) > _MAX_SHARE * room
    return world if sharded else World.alone(world.device)


def in_step(work: Iterable[T], world: World, idle: Callable[[], object]) -> Iterator[T]:
    """Yield the work, in step with the other ranks.

    A sharded lookup needs every rank, so one whose work is done calls `idle` for each item of the others.
    """
    for item in work:
        world.gather(True)
        yield item
    while any(world.gather(False)):
        idle()
