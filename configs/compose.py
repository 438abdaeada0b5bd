"""Turn command-line overrides into a job's typed settings."""

import copy
import dataclasses
import functools
import os
import re
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml
from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from fieldcut import FieldcutError
from fieldcut.configs.checks import suggest
from fieldcut.configs.data_settings import DataSettings, FieldSettings
from fieldcut.configs.jobs import JOBS, SEQUENCE_STUDIES, Job
from fieldcut.configs.model_settings import MODEL_SETTINGS
from fieldcut.configs.selection_settings import SELECTION_SETTINGS
from fieldcut.configs.sequence_settings import SEQUENCE_MODEL_SETTINGS
from fieldcut.configs.train_settings import ONE_EPOCH_TABLES, TrainSettings

T = TypeVar("T")
_FIELDS, _PRICES, _OPTIONS = "data.fields", "budget.prices", "model.options"
# A folder of the user's own presets. It travels in the environment, since workers compose settings too.
CONFIG_DIR_VARIABLE = "FIELDCUT_CONFIG_DIR"


def compose_job(command: str, overrides: Sequence[str], inherited: Mapping[str, Any] | None = None) -> Job:
    """Raises FieldcutError, naming the key, for anything that is unknown, missing or out of range.

    `inherited` settings, from an earlier run, stand between the defaults and the overrides.
    """
    pairs = [_split(override) for override in overrides]
    kind = command
    if command == "study" and set(re.findall(r"\w+", dict(pairs).get("study", ""))).intersection(SEQUENCE_STUDIES):
        kind = "sequence_study"
    defaults = [entry for entry in getattr(JOBS[kind](), "defaults", ()) if entry != "_self_"]
    groups = {group.removeprefix("sequence_"): group for entry in defaults for group in entry}
    chosen = {key: value for key, value in pairs if key in groups}
    inherited = {key: value for key, value in (inherited or {}).items() if key not in chosen}
    chosen |= {group: inherited[group]["name"] for group in ("model", "selection") if group in inherited}
    _register(kind, *groups.values())
    try:
        choices = (f"{groups[key]}={name}" for key, name in chosen.items())
        config = copy.deepcopy(_composed(kind, *_search_path(), *choices))
        OmegaConf.set_struct(config, False)
        config.merge_with(_literal(inherited))
        known = dict(_leaves(config))
        for key, value in pairs:
            if key not in groups:
                _set(config, key, value, known, command)
        _suit_one_epoch(config, {key for key, _ in pairs} | {f"train.{key}" for key in inherited.get("train", ())})
        return typing.cast(Job, OmegaConf.to_object(config))
    except MissingMandatoryValue as error:
        raise FieldcutError(f"fieldcut {command} needs {error.full_key}=...") from None
    except MissingConfigException as error:
        group, _, name = str(error.missing_cfg_file).removeprefix("sequence_").partition("/")
        raise FieldcutError(f"{group}={name} is not known. {suggest(name, error.options or [])}") from None
    except (HydraException, OmegaConfBaseException) as error:
        cause = error.__cause__ or error
        where = getattr(cause, "full_key", None)
        raise FieldcutError(f"{where or str(error).splitlines()[0]}: {str(cause).splitlines()[0]}") from None


def as_plain(settings: Any) -> dict[str, Any]:
    """Settings as plain data."""
    return {key: value for key, value in dataclasses.asdict(settings).items() if key != "defaults"}


def from_plain(kind: type[T], plain: Mapping[str, Any]) -> T:
    return typing.cast(T, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(kind), _literal(plain))))


def _suit_one_epoch(config: DictConfig, given: set[str]) -> None:
    """A click model that trains for one epoch has other defaults for its tables."""
    if "train" in config and OmegaConf.get_type(config.train) is TrainSettings and config.train.epochs == 1:
        for key, value in ONE_EPOCH_TABLES.items():
            if f"train.{key}" not in given and config.train[key] == getattr(TrainSettings, key):
                config.train[key] = value


@functools.cache
def _composed(kind: str, *choices: str) -> DictConfig:
    """The defaults of one kind of job. Studies and sweeps ask for the same ones many times, and Hydra is slow."""
    with initialize_config_module("fieldcut.configs", version_base="1.3"):
        return compose(kind, list(choices))


def _search_path() -> list[str]:
    if not (folder := os.environ.get(CONFIG_DIR_VARIABLE)):
        return []
    if not Path(folder).is_dir():
        raise FieldcutError(f"--config-dir {folder} is not a folder. Check the path.")
    return [f"hydra.searchpath=[{QuotedString(f'file://{Path(folder).absolute()}', Quote.single).with_quotes()}]"]


@functools.cache
def _register(kind: str, *groups: str) -> None:
    """Give Hydra the config groups of one kind of job. Storing them all would take longer than composing."""
    store = ConfigStore.instance()
    store.store(kind, JOBS[kind])
    store.store("any", DataSettings, group="data")
    for group, choices in (("model", MODEL_SETTINGS), ("selection", SELECTION_SETTINGS)):
        for settings in choices if group in groups else ():
            store.store(settings.name, settings, group=group)
    for name, model in SEQUENCE_MODEL_SETTINGS.items() if "sequence_model" in groups else ():
        store.store(name, {"model": model, "train": model.recipe}, group="sequence_model", package="_global_")


def _split(override: str) -> tuple[str, str]:
    key, equals, value = override.partition("=")
    if not equals:
        raise FieldcutError(f"Cannot read '{override}'. Settings are written key=value, with no spaces around '='.")
    return key.lstrip("+"), value


def _leaves(config: DictConfig, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every key with its declared type."""
    for name, hint in typing.get_type_hints(OmegaConf.get_type(config)).items():
        if dataclasses.is_dataclass(hint):
            yield from _leaves(config[name], f"{prefix}{name}.")
        elif name not in ("defaults", "free_keys", "recipe"):
            yield f"{prefix}{name}", hint


def _is_entry(key: str) -> bool:
    return key.startswith((f"{_FIELDS}.", f"{_PRICES}.", f"{_OPTIONS}."))


def _holds_text(hint: Any) -> bool:
    return hint in (str, Any) or any(_holds_text(inner) for inner in typing.get_args(hint))


def _set(config: DictConfig, key: str, value: str, known: Mapping[str, Any], command: str) -> None:
    if key not in known and not (_is_entry(key) and ".".join(key.split(".")[:2]) in known):
        raise FieldcutError(f"'{key}' is not a key of fieldcut {command}. {suggest(key, known)}")
    if not key.startswith(_OPTIONS) and (_is_entry(key) or _holds_text(known[key])):
        # Hydra's grammar would reject or rewrite paths and column names.
        _set_text(config, key, value, known.get(key))
        return
    try:
        override = OverridesParser.create().parse_override(f"{key}={value}")
    except HydraException:
        raise FieldcutError(f"Cannot read '{key}={value}'. Write a list as \"{key}=[1,2]\".") from None
    if override.is_sweep_override():
        raise FieldcutError(f"Cannot read '{key}={value}'. Give one value, or a list as \"{key}=[{value}]\".")
    parsed = override.value()
    alone = typing.get_origin(known.get(key)) is list and not isinstance(parsed, list)
    OmegaConf.update(config, key, [parsed] if alone else parsed)


def _set_text(config: DictConfig, key: str, value: str, hint: Any) -> None:
    if key.startswith(f"{_FIELDS}."):
        name, _, option = key.removeprefix(f"{_FIELDS}.").rpartition(".")
        options = [option.name for option in dataclasses.fields(FieldSettings)]
        if not name or option not in options:
            raise FieldcutError(f"'{key}' is not a key: write {_FIELDS}.NAME.OPTION. {suggest(option, options)}")
        config.data.fields.merge_with({name: {option: _list(key, value) if option == "nulls" else _scalar(value)}})
    elif key.startswith(f"{_PRICES}."):
        config.budget.prices[key.removeprefix(f"{_PRICES}.")] = value
    elif typing.get_origin(hint) is dict:
        entries = _parse_yaml(key, value if value.startswith("{") else _read_file(key, value))
        if not isinstance(entries, dict):
            raise FieldcutError(f"{key}={value} must hold a YAML mapping with one entry per field.")
        # A run's fields.yaml holds its entries under this name.
        entries = entries.get("fields", entries) if "format_version" in entries else entries
        OmegaConf.select(config, key).merge_with(_literal(entries))
    elif typing.get_origin(hint) is list or (hint is Any and value.startswith("[")):
        OmegaConf.update(config, key, _list(key, value), merge=False)
    else:
        OmegaConf.update(config, key, _scalar(value))


def _list(key: str, value: str) -> Any:
    if not value.startswith("["):
        return _literal(value.split(","))
    # To YAML a lone * would begin an alias, and the brace of ${name} a mapping.
    return _literal(
        _parse_yaml(key, re.sub(r"(?<=[\[, ])(\*|[^][, '\"]*\$\{[^][,]*\}[^][, }]*)(?=[\], ])", r"'\1'", value))
    )


def _scalar(value: str) -> str | None:
    if value == "null":
        return None
    # Quotes that a Hydra user adds from habit are not part of the value.
    return _literal(re.sub(r"""^(['"])(.*)\1$""", r"\2", value))


def _literal(value: Any) -> Any:
    """Keep OmegaConf from reading ${...} in users' text as an interpolation."""
    if isinstance(value, Mapping):
        return {key: _literal(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_literal(inner) for inner in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _parse_yaml(key: str, text: str) -> Any:
    try:
        # This loader keeps every scalar as text, so that a column named 01 or no survives.
        return yaml.load(text, Loader=yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise FieldcutError(f"{key} is not valid YAML: {' '.join(str(error).split())}") from None


def _read_file(key: str, path: str) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise FieldcutError(f"{key}={path} must be a YAML file in UTF-8: {error}") from None
