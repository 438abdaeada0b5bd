"""The same jobs through the command line, TorchX and Python, from raw rows and an empty cache."""

import sys
from functools import cache
from pathlib import Path

from benchmarks.speed.data import write_mixed
from benchmarks.speed.runs import Run, fieldcut, fresh_place, timed
from benchmarks.speed.table import ByInterface

# Rows, fields and files.
_SMALL, _LARGE, _WIDE, _SCATTERED = (10_000, 20, 1), (500_000, 30, 1), (10_000, 500, 1), (100_000, 30, 500)
_JOB = """
import sys, fieldcut, pandas
command, path, *keys = sys.argv[1:]
getattr(fieldcut, command)(pandas.read_parquet(path), dict(key.split("=") for key in keys))
"""
_SCORING = """
import sys, pandas
from fieldcut.pipeline.serving.scorer import Scorer
pandas.DataFrame({"score": Scorer(sys.argv[1]).score(pandas.read_parquet(sys.argv[2]))}).to_parquet(sys.argv[3])
"""


def interfaces(work):
    for shape in (_SMALL, _LARGE, _WIDE, _SCATTERED):
        row, out = _job(work, shape, "train", "train.epochs=1")
        yield row
        if shape == _LARGE:
            yield _predict(work, shape, out / "model")
    yield _job(work, _SMALL, "select", "budget.fields=5")[0]


def _job(work, shape, command, *keys):
    path = _rows(work, shape)
    typed, out, _ = fieldcut(command, work, f"data.path={path}", *keys)
    launched = _torchx(
        command.replace("select", "autofield"), f"data.path={path}", *keys, *fresh_place(command, work)[1]
    )
    called = _python(_JOB, command, path, *keys, *fresh_place(command, work)[1])
    return ByInterface(_title(command, shape), (typed, launched, called)), out


def _predict(work, shape, model):
    keys = f"model_dir={model}", f"input={_rows(work, shape)}"
    typed = fieldcut("predict", work, *keys)[0]
    launched = _torchx("predict", *keys, *fresh_place("predict", work)[1])
    called = _python(_SCORING, model, _rows(work, shape), work / "scores.parquet")
    return ByInterface(_title("predict", shape), (typed, launched, called))


@cache
def _rows(work, shape):
    return write_mixed(work / "mixed-{}-{}-{}".format(*shape), *shape)


def _title(command, shape):
    rows, fields, files = shape
    return f"`{command}`: {rows:,} rows, {fields} fields" + f", {files} files" * (files > 1)


def _torchx(component, *keys):
    command = [Path(sys.executable).with_name("torchx"), "run", "-s", "local_cuda", f"torchx_components/{component}.py"]
    return Run(*timed([*command, *keys])[:2])


def _python(script, *arguments):
    return Run(*timed([sys.executable, "-c", script, *arguments])[:2])
