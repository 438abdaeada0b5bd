"""`fieldcut verify`: the verdict on scores that any trainer made."""

import itertools
from collections.abc import Sequence

import numpy as np

from fieldcut import FieldcutError, redact
from fieldcut.configs.jobs import VerifyJob
from fieldcut.pipeline.base.cache import Cache
from fieldcut.pipeline.base.run_folder import CONTENT_KEY, RESULT, RunFolder
from fieldcut.pipeline.base.storage import digest
from fieldcut.pipeline.clicks.results import judged, tolerance_of
from fieldcut.pipeline.clicks.score_files import MATCH_CURE, ScoreFiles
from fieldcut.pipeline.clicks.warnings import model_warnings
from fieldcut.pipeline.report.page import write_page
from fieldcut.pipeline.report.terminal import show_verdict
from fieldcut.pipeline.runtime.world import World
from fieldcut.selection.judging.census import Census
from fieldcut.selection.judging.comparison import compare, tally
from fieldcut.selection.judging.looks import Level
from fieldcut.selection.judging.scored import Parts
from fieldcut.selection.judging.tally import Tally
from fieldcut.selection.judging.verdict import judge

# A file without labels or a key, whose AUC lags this far behind another's, may hold its rows in another order.
_SUSPICIOUS_LAG = 0.01


def run(job: VerifyJob, world: World) -> None:
    if len(job.full) != len(job.pruned) or not job.full:
        raise FieldcutError(
            f"full= names {len(job.full)} seeds and pruned= names {len(job.pruned)}. Give one each per seed."
        )
    folder, paths = RunFolder("verify", job, job.out, world), [*job.full, *job.pruned]
    for key in ("train", "valid", "sample", "since", "until"):
        if getattr(job.data, key) is not None:
            raise FieldcutError(f"verify judges all the scored rows, so it takes no data.{key}. Leave it out.")
    files = ScoreFiles(paths, job.score, job.key, job.data, Cache(job.cache), world)
    parts = files.parts(job.full, job.pruned)
    _refuse_copies(parts, paths)
    tallies = tally(parts)
    (models,) = tallies
    if files.unmatched and models[0].has_both_classes:
        _check_order(parts, models, paths, files.unmatched)

    result = judged(parts, tallies, judge(parts, tolerance_of(job.budget), tallies))
    result["warnings"] = [
        warning
        for side, first in (("full", 0), ("pruned", len(job.full)))
        for warning in model_warnings(f"The {side} model", models[first].deviation, result[side])
    ]
    result |= folder.provenance()
    with folder.claimed(CONTENT_KEY + digest(files.checksum)):
        if not folder.has(RESULT):
            world.from_leader(lambda: write_page(result, folder / "report.html"))
            folder.save(RESULT, result)
    show_verdict(result, folder.location)


def _refuse_copies(parts: Parts, paths: Sequence[str]) -> None:
    alike = set(itertools.combinations(range(len(paths)), 2))
    for part in parts.read():
        if not (alike := {(i, j) for i, j in alike if np.allclose(part.models[i], part.models[j], rtol=2e-7, atol=0)}):
            break
    if alike := set.intersection(*parts.gather(alike)):
        first, second = (redact(paths[index]) for index in min(alike))
        raise FieldcutError(f"{first} and {second} hold the same scores. Each must come from its own training.")


def _check_order(parts: Parts, tallies: Sequence[Tally], paths: Sequence[str], unmatched: Sequence[str]) -> None:
    aucs, census = [model.values["auc"] for model in tallies], Census(parts)
    best = int(np.argmax(aucs))
    for index, (path, model) in enumerate(zip(paths, tallies, strict=True)):
        lags = aucs[best] - aucs[index] > _SUSPICIOUS_LAG and census.beats_chance(aucs[best])
        # A pruned model may well be worse, but hardly no better than chance.
        unlikely = index < len(parts.form.full) or (model.deviation > 0 and not census.beats_chance(aucs[index]))
        suspect = path in unmatched and lags and unlikely
        if suspect and compare(parts.between(index, best), "auc").at(Level(0.001)).interval()[0] > _SUSPICIOUS_LAG:
            raise FieldcutError(
                f"{redact(path)} has an AUC of {aucs[index]:.3f}, against {aucs[best]:.3f} for {redact(paths[best])}, "
                f"so its rows may be in another order than the labels. Add the label to each file. {MATCH_CURE}"
            )
