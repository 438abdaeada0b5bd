"""Train until validation stops improving, then go back to the best weights."""

import math
import time
from dataclasses import dataclass

import numpy as np
import torch

from fieldcut.configs.jobs import TrainSettings
from fieldcut.pipeline.report.console import progress
from fieldcut.pipeline.training.curves import Log
from fieldcut.pipeline.training.holdout import Holdout
from fieldcut.pipeline.training.learner import Learner
from fieldcut.pipeline.training.loop import diverged
from fieldcut.selection import metrics

# Twice an epoch, within these numbers of steps.
_MIN_INTERVAL, _MAX_INTERVAL = 20, 2000
# A smaller relative gain in log loss still makes the weights the best, but does not renew the patience.
_MIN_GAIN = 3e-4


@dataclass(frozen=True)
class Fit:
    steps: int
    best_step: int
    epochs: float
    seconds: float
    rows_per_second: float


def fit(learner: Learner, valid: Holdout, settings: TrainSettings, title: str, log: Log) -> Fit:
    network, last_step = learner.network, settings.epochs * learner.steps_per_epoch
    interval = min(max(-(-learner.steps_per_epoch // 2), _MIN_INTERVAL), _MAX_INTERVAL)
    weights = network.weights()
    average = learner.weight_average()
    best = [torch.empty_like(tensor, device="cpu") for tensor in weights]
    best_loss, best_step, stale, step = math.inf, 0, 0, 0
    training_losses: list[torch.Tensor] = []
    started, validating = time.perf_counter(), 0.0
    with progress(title, last_step) as advance:
        for step, loss_share in learner.steps(last_step):
            training_losses.append(loss_share)
            average.after_step(step)
            if step % interval and step < last_step:
                advance()
                continue
            paused = time.perf_counter()
            with average.applied(step):
                scores = valid.score(network)
                if not np.isfinite(scores).all():
                    raise diverged(step)
                loss, auc = (
                    metric(valid.labels, scores, valid.weights).value for metric in (metrics.logloss, metrics.auc)
                )
                stale = 0 if loss < best_loss * (1 - _MIN_GAIN) else stale + 1
                if loss < best_loss:
                    best_loss, best_step = loss, step
                    _copy(weights, best)
            training_loss = sum(network.world.gather(torch.stack(training_losses).mean().item()))
            training_losses.clear()
            log(step, {"train/loss": training_loss, "valid/logloss": loss, "valid/auc": auc})
            advance(f"epoch {step / learner.steps_per_epoch:.1f}, validation AUC {auc:.4f}")
            validating += time.perf_counter() - paused
            if stale >= settings.patience:
                break
    _copy(best, weights)
    seconds = time.perf_counter() - started
    return Fit(
        step, best_step, step / learner.steps_per_epoch, seconds, step * learner.batch_size / (seconds - validating)
    )


def _copy(sources: list[torch.Tensor], targets: list[torch.Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)
