"""What `--help` prints. Defaults are read from the settings themselves."""

import functools
import textwrap
from dataclasses import dataclass, field

_DATA = {
    "data.path": "a file, folder, glob or URL, which is split for you",
    "data.train": "or three given splits, with data.valid and data.test",
    "data.label": "the label column",
    "data.time": "a column to split by, oldest rows first",
    "data.fields.NAME.kind": "categorical, numeric, multi, time, vector or ignore",
    "data.sample": "use only this many rows",
}
_RUN = {
    "workers": "processes; by default one per GPU, else one",
    "out": "the run folder; by default a new one in runs/",
}
_TRAINING = {
    "model.hidden": "the sizes of the hidden layers",
    "train.epochs": "the most epochs; training stops early on validation rows",
    "seed": "the first seed",
}


@dataclass(frozen=True)
class Help:
    summary: str
    example: str
    keys: dict[str, str] = field(default_factory=dict)


COMMANDS = {
    "select": Help(
        "Search for fields to cut, prune, retrain and judge the cut. With no data, run the demo.",
        "data.path=clicks.parquet data.label=click budget.memory=25% out=runs/first",
        _DATA
        | {
            "budget.fields": "keep at most this many fields",
            "budget.memory": "keep at most this many embedding bytes, such as 2GiB or 25%",
            "budget.tolerance": "the AUC that a cut may lose",
            "verdict.seeds": "retrainings of each model; 0 stops at pruned.yaml",
            "from_run": "reuse the search of this run for another budget",
            "dry_run": "only say how long the job will take",
        }
        | _TRAINING
        | _RUN,
    ),
    "train": Help(
        "Train one click model.",
        "data.path=clicks.parquet tables=runs/first/pruned.yaml",
        _DATA | {"tables": "a pruned.yaml, or your own table config"} | _TRAINING | _RUN,
    ),
    "predict": Help(
        "Score raw rows into a Parquet file.",
        "model_dir=runs/first/model input=today.parquet output=scores.parquet",
        {
            "model_dir": "the model/ folder of a run",
            "input": "a file, folder, glob or URL",
            "output": "the Parquet file to write",
            "keep": "columns to copy beside the score",
        },
    ),
    "prepare": Help(
        "Convert and encode data once, and show what its fields hold.",
        "data=criteo data.path=train.txt out=prepared/criteo",
        _DATA | _RUN,
    ),
    "verify": Help(
        "Judge a cut from scores that any trainer made.",
        "full=full-0.parquet,full-1.parquet pruned=pruned-0.parquet,pruned-1.parquet",
        {
            "full": "the full model's scored test rows, one path per seed",
            "pruned": "the same for the pruned model",
            "score": "the column of click probabilities",
            "key": "a column to match rows by; by default their order",
            "data.test": "where the labels are, if not beside the scores",
            "data.label": "the label column",
            "budget.tolerance": "the AUC that a cut may lose",
        },
    ),
    "study": Help(
        "Rerun the experiments of the AutoField paper on any data.",
        "study=selectors,curves data.path=clicks.parquet out=runs/study",
        {
            "study": "selectors, transfer, ablations, sweep, subsets or curves",
            "seeds": "searches and trainings per figure",
            "selectors": "the selectors to compare; by default all",
            "models": "the models to transfer to",
            "budget.fields": "the fields to keep; by default half",
            "counts": "the field counts of a sweep or a curve",
            "memories": "the embedding bytes of a curve",
        }
        | _DATA
        | _RUN,
    ),
    "cache": Help("Show where encoded data is kept, or remove it with `clear`.", "clear"),
    "doctor": Help("Check that torch, FBGEMM and TorchRec work together.", ""),
}


def overview() -> str:
    lines = "\n".join(f"  {name:9}{entry.summary}" for name, entry in COMMANDS.items())
    return (
        f"Usage: fieldcut COMMAND [KEY=VALUE ...]\n\n{lines}\n\n`fieldcut COMMAND --help` lists a command's main keys."
    )


def command_help(command: str) -> str:
    entry = COMMANDS[command]
    lines = [f"{f'{key}={_default(command, key)}':28}{meaning}" for key, meaning in entry.keys.items()]
    keys = textwrap.indent("\n".join(lines), "  ") + "\n\nEvery key is in docs/keys.md.\n\n" if lines else ""
    return f"{entry.summary}\n\n{keys}Example: fieldcut {command} {entry.example}"


def _default(command: str, key: str) -> str:
    from fieldcut.configs.jobs import JOBS
    from fieldcut.configs.model_settings import MLPSettings

    job = JOBS[command]()
    job.model = MLPSettings()  # type: ignore[attr-defined]
    value = functools.reduce(lambda settings, name: getattr(settings, name, None), key.split("."), job)  # type: ignore[arg-type,return-value]
    return "" if value in (None, "???", []) else str(value).replace(" ", "").lower()
