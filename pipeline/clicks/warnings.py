"""Signs that the data or a trained model is not what the user thinks."""

from collections.abc import Mapping
from typing import Any

from fieldcut.pipeline.clicks.dataset import Dataset
from fieldcut.pipeline.training.trial_store import Trial


def data_warnings(dataset: Dataset) -> list[str]:
    return [f"{name}: {flag}" for name, profile in dataset.profile.items() for flag in profile.flags]


def trial_warnings(subject: str, trial: Trial) -> list[str]:
    of_tasks = trial.record["valid"].get("tasks", {"": trial.record["valid"]})
    return [
        warning
        for (label, metrics), scores in zip(of_tasks.items(), trial.valid_scores.T, strict=True)
        for warning in model_warnings(subject + f" of '{label}'" * bool(label), scores.std(), metrics)
    ]


def model_warnings(subject: str, deviation: float, metrics: Mapping[str, Any]) -> list[str]:
    """Warnings about a trained model. `deviation` is that of the model's scores."""
    if deviation < 1e-6:
        return [f"{subject} gives every row the same score. Check the fields and the learning rates."]
    if (metrics["normalised_entropy"] or 0) >= 1:
        return [f"{subject} is no better than always predicting the click rate. Check the label and the fields."]
    return []
