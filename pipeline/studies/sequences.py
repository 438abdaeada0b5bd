"""The experiments of the MANAS paper, with two controls that it lacks."""

import dataclasses
import statistics
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fieldcut.configs.derived import with_model
from fieldcut.configs.jobs import ManasJob, SequenceStudyJob
from fieldcut.configs.sequence_settings import SEQUENCE_MODEL_SETTINGS, ManasSettings
from fieldcut.pipeline.base.cache import Cache
from fieldcut.pipeline.base.run_folder import RunFolder
from fieldcut.pipeline.data.fields.vocabulary import FIRST_ID
from fieldcut.pipeline.runtime.sharding import TableTraining
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.sequences.learner import new_network
from fieldcut.pipeline.sequences.protocols import NAMES
from fieldcut.pipeline.sequences.ranking import CANDIDATES
from fieldcut.pipeline.sequences.trials import DRAWS, count_pairs, load_log, sequence_trial
from fieldcut.pipeline.sequences.windows import SAMPLED_NEGATIVES
from fieldcut.pipeline.studies.findings import Chart, Findings, Series, Table, spread, validation_series
from fieldcut.pipeline.training.trial_store import TrialStore

_SEARCHING = ("manas", "manas_paper")
_TIMINGS = 1000


class SequenceLab:
    """The trainings that next-item studies share.

    Each of `models=` is a model's name, with any keys of its own: `sasrec model.blocks=2 train.epochs=5`.
    """

    def __init__(self, job: SequenceStudyJob, log_key: str, folder: RunFolder, world: World) -> None:
        self.job, self.world, self._store = (
            job,
            world,
            TrialStore([folder.location], job.checkpoint_seconds, Cache(job.cache), world),
        )
        self.protocol, self._log_key = NAMES[job.data.protocol], log_key

    def models(self, default: Sequence[str]) -> dict[str, ManasJob]:
        return {words: with_model(self.job, words) for words in self.job.models or default}

    def records(self, title: str, job: ManasJob) -> list[dict[str, Any]]:
        """A model's training record for each seed."""
        log = load_log(job, self.world, self._log_key)
        jobs = [dataclasses.replace(job, seed=seed) for seed in range(job.seed, job.seed + self.job.seeds)]
        return [
            sequence_trial(log, each, self._store, f"{title.split()[0]}, seed {each.seed}", self.world).record
            for each in jobs
        ]


def overall(lab: SequenceLab) -> Findings:
    shown = [(among, metric) for among in CANDIDATES for metric in ("hr@10", "ndcg@10")]
    rows = []
    for name, job in lab.models(list(SEQUENCE_MODEL_SETTINGS)).items():
        records = lab.records(name, job)
        figures = [spread(record["test"][among][metric] for record in records) for among, metric in shown]
        valid = statistics.fmean(record["valid"][job.train.select_on] for record in records)
        rows.append([name, *figures, valid, statistics.fmean(record["training"]["seconds"] for record in records)])
    columns = (
        {"Model": ""}
        | {f"{metric.upper()}, {among}": ".4f" for among, metric in shown}
        | {"Validation": ".4f", "Training, s": ".0f"}
    )
    title, note = (
        f"Test rows, under {lab.protocol}",
        "Full is the whole catalogue, and sampled is 99 negatives. Validation is each model's train.select_on.",
    )
    series = Series("", [row[0] for row in rows], [row[2] for row in rows], "marks")
    return Findings([Table(title, columns, rows, note)], [Chart(title, "", "NDCG@10, full ranking", [series], "names")])


def sampling(lab: SequenceLab) -> Findings:
    rows = []
    for name, job in lab.models(_SEARCHING).items():
        if isinstance(job.model, ManasSettings) and job.model.child == "clauses":
            job = dataclasses.replace(job, model=dataclasses.replace(job.model, clauses="learned"))
        if job.model.has_controller:
            greedy = dataclasses.replace(job, model=dataclasses.replace(job.model, greedy_training=True))  # type: ignore[call-arg]
            test, trained_greedily = (lab.records(name, each)[0]["test"] for each in (job, greedy))
            draws = list(test["sampled_architectures"]["ndcg@10"].values())
            rows.append([name, draws, test["sampled"]["ndcg@10"], trained_greedily["sampled"]["ndcg@10"]])
    columns = {"Model": ""} | dict.fromkeys(["Sampled", "Greedy", "Greedy, also in training"], ".4f")
    note = f"Test NDCG@10 among 99 negatives, under {lab.protocol}. Sampled is over {DRAWS} draws of every expression."
    series = [
        Series(label, [row[0] for row in rows], [row[column] for row in rows], "marks")
        for column, label in enumerate(list(columns)[1:], 1)
    ]
    title = "Sampled against greedy expressions"
    return Findings([Table(title, columns, rows, note)], [Chart(title, "", "NDCG@10", series, "names")])


def convergence(lab: SequenceLab) -> Findings:
    series = [
        validation_series(name, lab.records(name, job)[0], "sampled/ndcg@10")
        for name, job in lab.models(_SEARCHING).items()
    ]
    rows = []
    for line in series:
        near = next(epoch for epoch, value in zip(line.x, line.y, strict=True) if value >= 0.98 * max(line.y))
        rows.append([line.label, max(line.y), line.x[int(np.argmax(line.y))], near, line.x[-1]])
    columns = {"Model": "", "Best": ".4f", "At epoch": ".0f", "Within 2% at": ".0f", "Stopped at": ".0f"}
    table = Table("Convergence", columns, rows, f"Validation NDCG@10 among 99 negatives, under {lab.protocol}.")
    return Findings([table], [Chart("Convergence", "Epoch", "Validation NDCG@10, 99 negatives", series)])


def history(lab: SequenceLab) -> Findings:
    lengths, rows, series = sorted(lab.job.lengths), list[list[Any]](), []
    for name, job in lab.models(["manas"]).items():
        same_rows = dataclasses.replace(job.data, min_history=lengths[-1])
        for length in lengths:
            records = lab.records(
                name, dataclasses.replace(job, data=same_rows, model=dataclasses.replace(job.model, history=length))
            )
            figures = [spread(record["test"][among]["ndcg@10"] for record in records) for among in CANDIDATES]
            rows.append([name, length, *figures, records[0]["training"]["seconds"] / records[0]["training"]["epochs"]])
        series.append(Series(name, lengths, [row[3] for row in rows[-len(lengths) :]]))
    columns = {"Model": "", "Items": "d", "NDCG@10, full": ".4f", "NDCG@10, sampled": ".4f", "Epoch, s": ".1f"}
    note = f"Test rows under {lab.protocol}. Every length uses only the rows that have {lengths[-1]} earlier items."
    return Findings(
        [Table("History length", columns, rows, note)],
        [Chart("History length", "Items", "NDCG@10, 99 negatives", series)],
    )


def latency(lab: SequenceLab) -> Findings:
    rows = [
        [name, job.model.history, *_milliseconds(job, lab.world)]
        for name, job in lab.models([*_SEARCHING, "sasrec", "bert4rec"]).items()
    ]
    columns = {"Model": "", "Items": "d", "Expression, ms": ".3f", "Whole record, ms": ".3f"}
    note = f"The median for one full history and 100 candidates, from item ids, on {torch.get_num_threads()} thread(s)."
    series = Series("", [row[0] for row in rows], [row[3] for row in rows], "marks")
    return Findings([Table("Latency", columns, rows, note)], [Chart("Latency", "", "ms per record", [series], "names")])


@torch.inference_mode()
def _milliseconds(job: ManasJob, world: World) -> list[float | None]:
    """How long one record takes to score. The time does not depend on the weights, so the network is not trained."""
    dataset = load_log(job, world)
    network = new_network(dataset, job, 0, World.alone(world.device), TableTraining())
    network.set_training(False)
    counts = count_pairs(dataset, world) if job.model.counts else None
    model, n, seconds = network.model, job.model.history, np.zeros((_TIMINGS, 2))
    for row, ids in zip(
        seconds, torch.randint(FIRST_ID, network.rows, (_TIMINGS, 1, n + 1 + SAMPLED_NEGATIVES)), strict=True
    ):
        started, ids = time.perf_counter(), ids.to(world.device)
        record, (items,) = network.history(ids[:, :n], 1, ids[:, n:])
        looked_up = time.perf_counter()
        expression = [model.architecture(record, sample=False)] if model.writes_expressions else []
        row[0] = time.perf_counter() - looked_up
        scores = model.scores(model(record, *expression), model.keys(items))
        (scores + counts.toward(ids[:, :n], ids[:, n:]).sum(1) if counts else scores).cpu()
        row[1] = time.perf_counter() - started
    writing, whole = (1000 * np.median(seconds, axis=0)).tolist()
    return [writing if model.writes_expressions else None, whole]
