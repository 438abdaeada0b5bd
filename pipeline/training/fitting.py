"""Train until validation stops improving, then go back to the best weights."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch

from fieldcut.pipeline.base.console import progress
from fieldcut.pipeline.runtime import stopping
from fieldcut.pipeline.runtime.memory import Best
from fieldcut.pipeline.training.checkpoints import Checkpoints
from fieldcut.pipeline.training.curves import Log
from fieldcut.pipeline.training.learner import Learner
from fieldcut.pipeline.training.loop import diverged
from fieldcut.pipeline.training.tiles import copy_tiles, room_for

# A smaller relative gain still makes the weights the best, but does not renew the patience.
_MIN_GAIN = 3e-4


@dataclass(frozen=True)
class Validation:
    """The outcome of one validation. `loss` decides, and lower is better. `note` is shown, and `metrics` are logged."""

    loss: float
    note: str
    metrics: Mapping[str, float]


@dataclass(frozen=True)
class Fit:
    """What a training took. `history` holds each validation's epoch and metrics."""

    steps: int
    best_step: int
    epochs: float
    seconds: float
    rows_per_second: float
    history: list[dict[str, float]]


@dataclass
class _Progress:
    best_loss: float = math.inf
    best_step: int = 0
    stale: int = 0
    seconds: float = 0.0
    validating: float = 0.0
    history: list[dict[str, float]] = field(default_factory=list)


def fit(
    learner: Learner, validate: Callable[[], Validation], title: str, log: Log, checkpoints: Checkpoints, scratch: Path
) -> Fit:
    """Train, and leave the best weights in the network.

    Large tables' best weights lie in `scratch`. Where the plan keeps none, training ends with its last average.
    """
    settings, weights, average = learner.settings, learner.network.weights(), learner.weight_average()
    last_step = settings.epochs * learner.steps_per_epoch
    place = learner.network.tables.plan.best
    best = [] if place is Best.NOT_KEPT else room_for(weights, scratch if place is Best.ON_DISK else None)
    state = _Progress(**checkpoints.restore(learner, average, best) or {})
    losses: list[torch.Tensor] = []
    started = time.perf_counter() - state.seconds
    with progress(title, last_step - learner.step) as advance, stopping.deferred():
        for step, loss_share in learner.steps(last_step):
            losses.append(loss_share)
            average.after_step(step)
            if step % learner.validation_interval and step < last_step:
                advance()
            else:
                paused = time.perf_counter()
                with learner.paused(), average.applied(step):
                    found = validate()
                    if not math.isfinite(found.loss):
                        raise diverged(step)
                    enough = found.loss + _MIN_GAIN * abs(found.loss) < state.best_loss
                    state.stale = 0 if enough else state.stale + 1
                    if found.loss < state.best_loss or not best:
                        state.best_loss, state.best_step = found.loss, step
                        copy_tiles(weights if best else [], best)
                training_loss = sum(learner.network.world.gather(torch.stack(losses).mean().item()))
                losses.clear()
                log(step, {"train/loss": training_loss} | {f"valid/{key}": x for key, x in found.metrics.items()})
                state.history.append({"epoch": step / learner.steps_per_epoch, **found.metrics})
                advance(f"epoch {step / learner.steps_per_epoch:.1f}, {found.note}")
                state.validating += time.perf_counter() - paused
                if best and state.stale >= settings.patience:
                    break
            state.seconds = time.perf_counter() - started
            checkpoints.after_step(learner, average, best if state.best_step else [], lambda: vars(state))
    if best:
        copy_tiles(best, weights)
    else:
        average.swap()
    seconds, steps = time.perf_counter() - started, learner.step
    speed = steps * learner.batch_size / (seconds - state.validating)
    return Fit(steps, state.best_step, steps / learner.steps_per_epoch, seconds, speed, state.history)
