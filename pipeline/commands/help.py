"""What `--help` prints. Defaults are read from the settings themselves."""

import functools
import re
import textwrap
from dataclasses import dataclass, field
from typing import Any

_GROUPS = ("model", "selection")
_DATA = {
    "data.path": "a file, folder, glob or URL, which is split for you",
    "data.train": "or three given splits, with data.valid and data.test",
    "data.label": "the label column, or several as [click,conversion]",
    "data.time": "a column to split by, oldest rows first",
    "data.fields.NAME.kind": "categorical, numeric, multi, time, vector or ignore",
    "data.sample": "use only this many rows",
}
_RUN = {
    "workers": "processes; by default one per GPU, else one",
    "out": "the run folder; by default a new one in runs/",
}
_TRAINING = {
    "model": "mlp, fm, deepfm, xdeepfm, ipnn, wide_deep, dcn, dcn_v2, dlrm or mmoe",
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
            "selection": "the selector; docs/method.md lists them",
            "verdict.seeds": "a fixed number of retrainings; 0 stops at pruned.yaml",
            "from_run": "reuse the search of this run for another budget",
            "dry_run": "only show the sharding plan and how long the job will take",
        }
        | _TRAINING
        | _RUN,
    ),
    "compare": Help(
        "Judge a cut that you name, or columns that you might add, with no search.",
        "data.path=clicks.parquet data.label=click drop=[browser,latency]",
        {
            "drop": "may these fields go?",
            "cut": "is this pruned.yaml still safe on this data?",
            "add": "are these columns worth having?",
        }
        | _DATA
        | {
            "budget.tolerance": "the AUC that a cut may lose, or that columns must add",
            "verdict.seeds": "a fixed number of trainings of each model",
            "from_run": "reuse the settings and the full models of this run",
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
        "Score raw rows into Parquet.",
        "model_dir=runs/first/model input=today.parquet output=scores.parquet",
        {
            "model_dir": "the model/ folder of a run",
            "input": "a file, folder, glob or URL",
            "output": "a Parquet file, or a folder",
            "keep": "columns to copy beside the score",
        },
    ),
    "manas": Help(
        "Train and evaluate MANAS, or another next-item model. With no data, run on a generated log.",
        "data.path=log.parquet data.user=user data.item=song data.order=played_at out=runs/songs",
        {
            "data.path": "an interaction log: a file, folder, glob or URL",
            "data.user": "the column of user ids",
            "data.item": "the column of item ids",
            "data.order": "the column of times or positions; null for the order of the rows",
            "data.protocol": "leave_one_out, authors or time",
            "data.items": "a table of item attributes",
            "data.rating": "a feedback column; a value above data.like_above is a like",
            "train.refit": "false serves the judged model, and saves two trainings",
            "model": "manas, manas_paper, sasrec, gru4rec and others",
            "model.history": "how many of the last items the model reads",
            "train.epochs": _TRAINING["train.epochs"],
        }
        | _RUN,
    ),
    "recommend": Help(
        "Write each user's best unseen items, each with the reason for it.",
        "model_dir=runs/songs/model input=log.parquet output=top.parquet k=10",
        {
            "model_dir": "the model/ folder of a manas run",
            "input": "a log with the columns that the model was trained on",
            "output": "a Parquet file, or a folder",
            "k": "items per user",
            "candidates": "a file of the items that may be recommended",
            "exclude": "a file of items that may not",
        },
    ),
    "export": Help(
        "Write a click model as int8 tables and as ONNX, and its pruned config as plain lists.",
        "model_dir=runs/first/model input=test.parquet output=exported",
        {
            "model_dir": "the model/ folder of a run",
            "input": "labelled rows to check int8 and ONNX on",
            "output": "the folder to write",
            "formats": "which of them to write",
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
        "Rerun the experiments of the AutoField or the MANAS paper on any data.",
        "study=selectors,curves data.path=clicks.parquet out=runs/study",
        {
            "study": "selectors, transfer, ablations, sweep, subsets or curves;\n"
            "on a log: overall, sampling, convergence, history or latency",
            "seeds": "searches and trainings per figure",
            "selectors": "the selectors to compare; by default all",
            "models": "the models to transfer to, or to compare on a log",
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
    lines = "\n".join(f"  {name:11}{entry.summary}" for name, entry in COMMANDS.items())
    return (
        f"Usage: fieldcut COMMAND [KEY=VALUE ...]\n\n{lines}\n\n"
        "`fieldcut COMMAND --help` lists a command's main keys.\n"
        "--multirun runs every combination of values such as seed=0,1. --config-dir FOLDER adds your own presets."
    )


def command_help(command: str) -> str:
    entry = COMMANDS[command]
    defaults = _defaults(command) if entry.keys else {}
    lines = [
        f"{f'{key}={_shown(defaults, key)} ':32}" + text.replace("\n", "\n" + " " * 32)
        for key, text in entry.keys.items()
    ]
    keys = textwrap.indent("\n".join(lines), "  ") + "\n\nEvery key is in docs/keys.md.\n\n" if lines else ""
    return f"{entry.summary}\n\n{keys}Example: fieldcut {command} {entry.example}"


def _defaults(command: str) -> dict[str, Any]:
    from fieldcut.configs.compose import as_plain, compose_job
    from fieldcut.configs.jobs import JOBS

    required = [key for key, value in vars(JOBS[command]()).items() if value == "???" and key not in _GROUPS]
    return as_plain(compose_job(command, [f"{key}=" for key in required])) | dict.fromkeys(required)


def _shown(defaults: dict[str, Any], key: str) -> str:
    path = f"{key}.name" if key in _GROUPS else key
    value: Any = functools.reduce(lambda settings, name: (settings or {}).get(name), path.split("."), defaults)  # type: ignore[arg-type,return-value]
    return "" if value in (None, []) else re.sub("[ ']", "", str(value)).lower()
