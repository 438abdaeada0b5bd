"""Signs that the data or a trained model is not what the user thinks."""

from fieldcut.pipeline.data.dataset import Dataset
from fieldcut.pipeline.training.trial_store import Trial


def data_warnings(dataset: Dataset) -> list[str]:
    return [f"{name}: {flag}" for name, profile in dataset.profile.items() for flag in profile.flags]


def model_warnings(subject: str, trial: Trial) -> list[str]:
    if trial.scores["valid"].std() < 1e-6:
        return [f"{subject} gives every row the same score. Check the fields and the learning rates."]
    if trial.record["valid"]["normalised_entropy"] >= 1:
        return [f"{subject} is no better than always predicting the click rate. Check the label and the fields."]
    return []
