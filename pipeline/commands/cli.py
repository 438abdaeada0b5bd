"""The `fieldcut` command. It reads settings and starts workers; help and mistakes need no torch."""

import argparse
import os
import sys
import time
from pathlib import Path
from typing import Any

from fieldcut import FieldcutError, __version__, redact
from fieldcut.configs.checks import suggest
from fieldcut.pipeline.commands.help import COMMANDS, command_help, overview


def main() -> int:
    try:
        return _run(*sys.argv[1:])
    except (FieldcutError, OSError) as error:
        print(f"fieldcut: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _run(command: str = "--help", *arguments: str) -> int:
    if command in ("-h", "--help", "--version"):
        print(__version__ if command == "--version" else overview())
        return 0
    if command not in COMMANDS:
        raise FieldcutError(f"'{command}' is not a command. {suggest(command, COMMANDS)}")
    if {"-h", "--help"} & set(arguments):
        print(command_help(command))
        return 0
    if command == "doctor":
        from fieldcut.pipeline.commands.doctor import examine

        return examine()
    if command == "cache":
        from fieldcut.pipeline.commands.cache import manage

        return manage(arguments)

    from fieldcut.configs.compose import CONFIG_DIR_VARIABLE
    from fieldcut.pipeline.runtime.order import Order, carry_out

    parser = argparse.ArgumentParser(f"fieldcut {command}", add_help=False, allow_abbrev=False)
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-cd", "--config-dir")
    flags, overrides = parser.parse_known_args(arguments)
    if flags.config_dir:
        os.environ[CONFIG_DIR_VARIABLE] = flags.config_dir
    runs = _numbered_runs(command, overrides) if flags.multirun else [overrides]
    # Every run is checked before the first one starts.
    orders = [
        Order.of(
            command,
            job_for(command, words),
            [*words, *["--config-dir", flags.config_dir] * bool(flags.config_dir)],
            f"Run {number} of {len(runs)}: {redact(' '.join(words))}" * flags.multirun,
        )
        for number, words in enumerate(runs, 1)
    ]
    carry_out(orders, dict(os.environ))


def _numbered_runs(command: str, overrides: list[str]) -> list[list[str]]:
    """The overrides of each run of a sweep. Each run of a sweep gets a numbered folder under `out`."""
    from fieldcut.configs.derived import sweep
    from fieldcut.configs.jobs import JOBS

    runs = sweep([word for word in overrides if not word.startswith("out=")])
    if not hasattr(JOBS[command], "out"):
        raise FieldcutError(f"fieldcut {command} writes to one output=, so it cannot take --multirun.")
    given = [word.removeprefix("out=") for word in overrides if word.startswith("out=")]
    folder, mark, options = (given or [f"runs/multirun-{time.strftime('%Y%m%d-%H%M%S')}"])[-1].partition("?")
    return [[*words, f"out={folder.rstrip('/')}/{number}{mark}{options}"] for number, words in enumerate(runs)]


def job_for(command: str, arguments: list[str]) -> Any:
    """A command's settings, with those that `from_run` passes on, or that an older run in `out` began with."""
    from fieldcut.configs.compose import as_plain, compose_job
    from fieldcut.configs.derived import check_named_settings
    from fieldcut.configs.jobs import ClickJob, CompareJob, ManasJob

    job = compose_job(command, arguments)
    if isinstance(job, ManasJob) and (recipe := _stored_recipe(job)):
        job = compose_job(command, [*recipe, *arguments])
    elif earlier_run := getattr(job, "from_run", None):
        job = compose_job(command, arguments, _settings_of(earlier_run, command, as_plain(job)))
    elif isinstance(job, ClickJob) and (kept := _stored_defaults(job)):
        job = compose_job(command, arguments, kept)
    if isinstance(job, CompareJob) and not (job.drop or job.cut or job.add):
        raise FieldcutError("Say what to compare: drop=[a,b], cut=RUN/pruned.yaml or add=[a].")
    check_named_settings(job)
    return job


def _stored_config(out: str | None) -> dict[str, Any]:
    if not out or ("://" not in out and not Path(out).expanduser().exists()):
        return {}
    from fieldcut.pipeline.base.storage import Location, load_document

    config = Location.of(out) / "config.yaml"
    return load_document(config) if config.exists() else {}


def _stored_recipe(job: Any) -> list[str]:
    """The overrides by which a next-item run of format version 1 keeps the defaults that it began with."""
    stored = _stored_config(job.out)
    if stored.get("command") != "manas" or stored["model"].get("counts") is not None:
        return []
    groups = {"model": ("child", "width", "dropout", "counts", "clauses"), "train": job.model.recipe}
    values = {
        f"{group}.{key}": stored[group].get(key)
        for group, keys in groups.items()
        for key in keys
        if hasattr(getattr(job, group), key)
    }
    return [f"{key}={'null' if value is None else value}" for key, value in values.items()]


def _stored_defaults(job: Any) -> dict[str, Any]:
    """A click run keeps the settings that it began with, where format version 1 had other defaults."""
    from fieldcut.configs.train_settings import ONE_EPOCH_TABLES

    stored, kept = _stored_config(job.out), {}
    if job.train.epochs == 1 and isinstance(train := stored.get("train"), dict):
        kept["train"] = {key: train[key] for key in ONE_EPOCH_TABLES if key in train}
    if hasattr(job, "verdict") and isinstance(verdict := stored.get("verdict"), dict) and verdict.get("seeds") == 3:
        kept["verdict"] = {"seeds": 3}
    return kept


def _settings_of(run: str, command: str, known: dict[str, Any]) -> dict[str, Any]:
    """What a run passes on to one that reuses its work: the `known` keys, but for its question and its place."""
    from fieldcut.configs.jobs import PLACEMENT_KEYS
    from fieldcut.pipeline.base.storage import Location, load_document

    stored = load_document(Location.of(run) / "config.yaml")
    if stored.get("command") not in ("select", command):
        raise FieldcutError("from_run= must name the folder of a `fieldcut select` run, or for compare of either.")
    limits = ("fields", "memory", "lookups", "price")
    stored["budget"] = {key: x for key, x in stored["budget"].items() if key in known["budget"] and key not in limits}
    own = (*PLACEMENT_KEYS, "drop", "cut", "add")
    return {key: value for key, value in stored.items() if key in known and key not in own}


if __name__ == "__main__":
    sys.exit(main())
