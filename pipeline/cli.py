"""The `fieldcut` command. It reads settings and starts workers; help and mistakes need no torch."""

import sys
from typing import Any

from fieldcut import FieldcutError, __version__
from fieldcut.configs.checks import suggest
from fieldcut.pipeline.help import COMMANDS, command_help, overview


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

    from fieldcut.configs.compose import compose_job
    from fieldcut.pipeline.runtime.launcher import launch

    job = compose_job(command, arguments)
    if earlier_run := getattr(job, "from_run", None):
        job = compose_job(command, arguments, _settings_of(earlier_run))
    _check_named_settings(job)
    return launch(command, job, list(arguments))


def _check_named_settings(job: Any) -> None:
    from fieldcut.configs.compose import named_settings, with_model

    for words in getattr(job, "selectors", ()):
        named_settings("selection", words)
    if hasattr(job, "every_model"):
        for words in job.models or ["manas"]:
            with_model(job, words)
    if hasattr(job, "selection"):
        for words in filter(None, [job.selection.model, *getattr(job, "models", ())]):
            named_settings("model", words)


def _settings_of(run: str) -> dict[str, Any]:
    """What a run passes on to one that reuses its search: all but its limits and its place."""
    from fieldcut.configs.jobs import PLACEMENT_KEYS
    from fieldcut.pipeline.storage import Location, load_document

    stored = load_document(Location.of(run) / "config.yaml")
    if stored.get("command") != "select":
        raise FieldcutError("from_run= must name the folder of a `fieldcut select` run.")
    stored["budget"] |= dict.fromkeys(("fields", "memory", "lookups", "price"))
    return {key: value for key, value in stored.items() if key not in (*PLACEMENT_KEYS, "command", "data_key")}
