"""Settings that stand inside other settings: the models and selectors that a key names, and the runs of a sweep."""

import dataclasses
import itertools
import typing
from collections.abc import Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from fieldcut import FieldcutError
from fieldcut.configs.compose import compose_job
from fieldcut.configs.jobs import LogJob, ManasJob, SequenceStudyJob


def check_named_settings(job: Any) -> None:
    """Raises FieldcutError now for what a worker would meet later."""
    for words in getattr(job, "selectors", ()):
        named_settings("selection", words)
    if hasattr(job, "every_model"):
        for words in job.models or ["manas"]:
            with_model(job, words)
    if hasattr(job, "selection"):
        for words in filter(None, [job.selection.model, *getattr(job, "models", ())]):
            named_settings("model", words)


def named_settings(group: str, words: str) -> Any:
    """One choice of `model` or `selection`, with any keys of its own: `autofield every=1`."""
    name, *keys = words.split() or [""]
    return getattr(compose_job("select", [f"{group}={name}", *(f"{group}.{key}" for key in keys)]), group)


def with_model(study: SequenceStudyJob, words: str) -> ManasJob:
    """The training of one of a study's models, given as its name and any keys: `sasrec model.blocks=2`."""
    name, *keys = words.split() or [""]
    own = typing.cast(ManasJob, compose_job("manas", [f"model={name}", *study.every_model, *keys]))
    if stray := [key for key in [*study.every_model, *keys] if not key.startswith(("model.", "train."))]:
        raise FieldcutError(f"'{stray[0]}' would apply to one model of the study. Give it on its own, for them all.")
    shared = {key.name: getattr(study, key.name) for key in dataclasses.fields(LogJob)}
    return ManasJob(**shared, model=own.model, train=own.train)


def sweep(overrides: Sequence[str]) -> list[list[str]]:
    """Every combination of the values that Hydra's grammar reads as sweeps: `a,b`, `range(1,4)` or `choice(a,b)`."""

    def values(override: str) -> list[str]:
        try:
            parsed = OverridesParser.create().parse_override(override)
        except HydraException:
            return [override]  # A path, perhaps.
        if parsed.is_discrete_sweep():
            return [f"{parsed.key_or_group}={value}" for value in parsed.sweep_string_iterator()]
        return [override]

    return [list(words) for words in itertools.product(*map(values, overrides))]
