"""Do the fields chosen with one model suit the others?"""

import statistics
import time
from collections.abc import Sequence

import numpy as np
from scipy import stats

from fieldcut.configs.derived import named_settings
from fieldcut.configs.model_settings import ModelSettings
from fieldcut.pipeline.studies.click_lab import ClickLab
from fieldcut.pipeline.studies.findings import Chart, Findings, Series, Table, spread
from fieldcut.selection.tables import Cut

_TIMED_ROWS, _TIMINGS = 2048, 15


def transfer(lab: ClickLab) -> Findings:
    cuts = (lab.everything, lab.choice(lab.job.selection, lab.job.seed, fields=lab.count).cut)
    rows = []
    for words in lab.job.models:
        model = named_settings("model", words)
        full, pruned = ([lab.record(cut, seed, model)["test"]["auc"] for seed in lab.seeds] for cut in cuts)
        before, after = _milliseconds(lab, model, cuts)
        change = statistics.fmean(pruned) - statistics.fmean(full)
        rows.append((words, spread(full), spread(pruned), change, _p_value(full, pruned), before, after / before - 1))
    title = f"Transfer of the {len(cuts[1].fields)} fields that {lab.job.selection.name} chose"
    columns = {"Model": "", "All fields": ".4f", "Chosen fields": ".4f", "Change": "+.4f", "p": ".3f"}
    columns |= {"Batch, ms": ".1f", "Change in time": "+.0%"}
    note = (
        f"Test AUC over {len(lab.seeds)} seeds. p is from a two-sided Welch t-test over the seeds, and does not cover "
        f"the test sample. The time is the median for scoring {_TIMED_ROWS:,} encoded rows with all fields."
    )
    series = [
        Series(label, lab.job.models, [row[column] for row in rows], "marks")
        for column, label in ((1, "all fields"), (2, "chosen fields"))
    ]
    chart = Chart(title, "", "Test AUC", series, "names")
    return Findings([Table(title, columns, rows, note)], [chart], {"kept": list(cuts[1].fields)})


def _p_value(full: Sequence[float], pruned: Sequence[float]) -> float | None:
    if not (np.ptp(full) or np.ptp(pruned)):
        return None
    return float(stats.ttest_ind(full, pruned, equal_var=False).pvalue)


def _milliseconds(lab: ClickLab, model: ModelSettings, cuts: Sequence[Cut]) -> list[float]:
    """How long each cut takes to score a batch.

    The time does not depend on the weights. The cuts take turns, so that a busy machine slows them alike.
    """
    networks = [lab.trials.of_model(model).learner(lab.schema.cut(cut), 0).network for cut in cuts]
    batches = [next(lab.trials.valid.loader(network).batches(_TIMED_ROWS)) for network in networks]
    seconds = np.empty((_TIMINGS, len(cuts)))
    for turn, index in np.ndindex(seconds.shape):
        started = time.perf_counter()
        networks[index].predict(batches[index].features, len(batches[index].labels)).cpu()
        seconds[turn, index] = time.perf_counter() - started
    return (1000 * np.median(seconds, axis=0)).tolist()
