"""Save a training or a search as it goes, so that the same command goes on from there on any number of ranks."""

import io
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fieldcut import FieldcutError
from fieldcut.pipeline.base.console import say
from fieldcut.pipeline.base.ownership import discard
from fieldcut.pipeline.base.storage import Location, UnknownFormat, load_document, save_document
from fieldcut.pipeline.runtime import stopping
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.training import moved_classes
from fieldcut.pipeline.training.averaging import WeightAverage
from fieldcut.pipeline.training.learner import Learner
from fieldcut.pipeline.training.tiles import Tile, tiles_of

_MARKER = "checkpoint.json"
CHECKPOINT_FILES = r"step-\d{12}/(checkpoint\.json|(live|average|best)/(\.metadata(\.tmp)?|__\d+_\d+\.distcp))"
# Ranks must agree on when to save, and asking takes an exchange.
_ASK_EVERY = 4


class Checkpoints:
    """One stage's checkpoints in `folder`, `seconds` apart. Each is whole once it has its marker."""

    def __init__(self, folder: Location, seconds: float, world: World) -> None:
        self._folder, self._seconds, self._world = folder, seconds, world
        self._last = time.monotonic()

    def after_step(
        self, learner: Learner, average: WeightAverage, best: Sequence[Tile], progress: Callable[[], Any]
    ) -> None:
        if learner.step % _ASK_EVERY:
            return
        due = time.monotonic() - self._last >= self._seconds
        due, stop = map(any, zip(*self._world.gather((due, stopping.requested())), strict=True))
        if due or stop:
            self._save(learner, average, best, progress())
            self._last = time.monotonic()
        if stop:
            raise stopping.Stopped

    def restore(self, learner: Learner, average: WeightAverage, best: Sequence[Tile]) -> Any:
        """Fills all three from the newest whole checkpoint and returns its progress; or None, if there is none."""
        if (name := self._world.from_leader(self._newest)) is None:
            return None
        from fieldcut.pipeline.training.checkpoint_files import load_state

        place, world, state = self._folder / name, self._world, {"rest": b""}
        marker = world.from_leader(lambda: load_document(place / _MARKER))
        if average.tiles and marker.get("averages_frequent_rows"):
            load_state(average.tiles, {}, place / "average", world)
        elif average.tiles:
            # In format version 1 the average has every row.
            load_state(average.weights, {}, place / "average", world)
            average.move(1)
        if best and "best/.metadata" in marker["sizes"]:
            load_state(best, {}, place / "best", world)
        load_state(_live(learner), state, place / "live", world)
        rest = torch.load(
            io.BytesIO(state["rest"]), self._world.device, pickle_module=moved_classes, weights_only=False
        )
        learner.load_state_dict(rest["learner"])
        average.seen = rest["averaged"]
        say(f"Resumed at step {learner.step:,}")
        return rest["progress"]

    def clear(self) -> None:
        self._world.from_leader(lambda: discard(self._folder, CHECKPOINT_FILES))

    def _save(self, learner: Learner, average: WeightAverage, best: Sequence[Tile], progress: Any) -> None:
        # A short job never pays for importing this.
        from fieldcut.pipeline.training.checkpoint_files import save_state

        place, rest = self._folder / f"step-{learner.step:012}", io.BytesIO()
        self._world.from_leader(lambda: discard(self._folder, f"(?={place.name}){CHECKPOINT_FILES}"))
        torch.save({"learner": learner.state_dict(), "averaged": average.seen, "progress": progress}, rest)
        save_state(_live(learner), {"rest": rest.getvalue()}, place / "live", self._world)
        for part, tiles in (("average", average.tiles), ("best", best)):
            if tiles:
                save_state(tiles, {}, place / part, self._world)

        def seal() -> None:
            save_document(place / _MARKER, {"sizes": _sizes(place), "averages_frequent_rows": True})
            discard(self._folder, f"(?!{place.name}){CHECKPOINT_FILES}")

        self._world.from_leader(seal)

    def _newest(self) -> str | None:
        for name in sorted(
            {self._folder.name_of(info).partition("/")[0] for info in self._folder.files()}, reverse=True
        ):
            place = self._folder / name
            if not (place / _MARKER).exists():
                continue
            try:
                if load_document(place / _MARKER)["sizes"] == _sizes(place):
                    return name
            except UnknownFormat:
                raise
            except FieldcutError:
                pass
            say(f"The checkpoint {place} is damaged, so this stage goes back to before it.", "yellow")
        return None


def _live(learner: Learner) -> list[Tile]:
    states = learner.network.tables.optimiser_state().items()
    return [
        *learner.network.weights(),
        *(tile for name, state in states for tile in tiles_of(f"adagrad/{name}", state)),
    ]


def _sizes(place: Location) -> dict[str, int]:
    return {place.name_of(info): info.size for info in place.files() if info.base_name != _MARKER}
