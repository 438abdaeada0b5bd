"""Log a finished run to MLflow: its settings, curves, verdict, cut, report and model."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fieldcut import FieldcutError, __version__, redact
from fieldcut.pipeline.base.console import say
from fieldcut.pipeline.base.ownership import CONFIG
from fieldcut.pipeline.base.run_folder import RESULT, copy_folder, flat_settings
from fieldcut.pipeline.base.storage import Location, digest, load_document
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.training.model_store import MANIFEST

_FILES = (CONFIG, RESULT, "report.html", "pruned.yaml", "fields.yaml")
_FIGURES = ("valid", "test", "full", "pruned", "verdict", "refit")
_RESULT_TAG = "fieldcut.result"


@contextmanager
def tracked(folder: Location, experiment: str | None, world: World) -> Iterator[None]:
    """Log the run that the block leaves in the folder. A store that cannot be reached is known before the work."""
    if experiment:
        world.from_leader(lambda: _open_experiment(experiment))
    yield
    if experiment:
        world.from_leader(lambda: _log_run(folder, experiment))


def _open_experiment(name: str) -> str:
    import mlflow

    with _blaming_the_store("Check MLFLOW_TRACKING_URI, or leave out mlflow=."):
        return mlflow.set_experiment(name).experiment_id


def _log_run(folder: Location, experiment: str) -> None:
    """Log one run folder. A result that is there already is not logged again."""
    import mlflow

    result, config = load_document(folder / RESULT), load_document(folder / CONFIG)
    key, verdict = digest(result), result.get("verdict") or {}
    with _blaming_the_store(f"The run is whole in {folder}. The same command tries again."):
        logged = f"tags.`{_RESULT_TAG}` = '{key}' and attributes.status = 'FINISHED'"
        if mlflow.search_runs([_open_experiment(experiment)], logged, output_format="list"):
            return
        tags = {_RESULT_TAG: key, "fieldcut.folder": str(folder), "fieldcut.verdict": verdict.get("outcome", "none")}
        with mlflow.start_run(run_name=folder.name, tags=tags) as run, tempfile.TemporaryDirectory() as local:
            # A column's name may hold signs that MLflow refuses in a key. The settings of columns are in config.yaml.
            settings = flat_settings(config).items()
            mlflow.log_params({k: v for k, v in settings if not k.startswith(("data.fields.", "budget.prices."))})
            mlflow.log_metrics(_figures(result))
            for step, metrics in _curves(result):
                mlflow.log_metrics(metrics, step)
            for name in filter(lambda name: (folder / name).exists(), _FILES):
                (folder / name).copy_to(Location.of(local) / "files" / name)
            if (folder / "vocabularies").is_folder():
                copy_folder(folder / "vocabularies", Location.of(local) / "files/vocabularies", "")
            mlflow.log_artifacts(f"{local}/files")
            if (folder / "model" / MANIFEST).exists():
                copy_folder(folder / "model", Location.of(local) / "model", MANIFEST)
                loader, needs = "fieldcut.pipeline.serving.pyfunc", [f"fieldcut=={__version__}"]
                mlflow.pyfunc.log_model(
                    name="model", loader_module=loader, data_path=f"{local}/model", pip_requirements=needs
                )
    say(f"Logged to MLflow as run {run.info.run_id}")


def _figures(result: Mapping[str, Any]) -> dict[str, float]:
    """A result's main figures. With several labels, those of the first."""
    found = flat_settings({key: result[key] for key in _FIGURES if result.get(key)})
    return {
        _metric_name(key): value
        for key, value in found.items()
        if type(value) in (int, float)
        and not {"tasks", "seeds", "valid", "history", "segments", "days"} & set(key.split(".")[1:-1])
    }


def _curves(result: Mapping[str, Any]) -> Iterator[tuple[int, dict[str, float]]]:
    """A training's validations, by their number, and a search's estimates, by the steps of the cut."""
    for number, point in enumerate(result.get("training", {}).get("history", ())):
        yield number, {_metric_name(f"training.{key}"): value for key, value in point.items()}
    for point in result.get("curve", {}).get("points", ()):
        yield (
            point["steps"],
            {f"curve.{key}": x for key, x in (point["totals"] | {"auc_loss": point["auc_loss"]}).items()},
        )


def _metric_name(key: str) -> str:
    return key.replace("@", "_at_")


@contextmanager
def _blaming_the_store(cure: str) -> Iterator[None]:
    from mlflow.exceptions import MlflowException

    try:
        yield
    except MlflowException as error:
        raise FieldcutError(f"MLflow failed: {redact(str(error)).splitlines()[0]} {cure}") from None
