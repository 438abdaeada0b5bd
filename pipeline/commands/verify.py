"""`fieldcut verify`: the verdict on scores that any trainer made."""

import dataclasses
import hashlib
import itertools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fieldcut import FieldcutError, redact
from fieldcut.configs.jobs import VerifyJob
from fieldcut.pipeline.base.cache import Cache
from fieldcut.pipeline.base.run_folder import CONTENT_KEY, RESULT, RunFolder
from fieldcut.pipeline.base.storage import digest
from fieldcut.pipeline.clicks.results import judged, tolerance_of
from fieldcut.pipeline.clicks.warnings import model_warnings
from fieldcut.pipeline.data.fields.labels import negative_weight, read_labels, read_weights
from fieldcut.pipeline.data.fields.times import day_names, name_words
from fieldcut.pipeline.data.sources.files import find_files
from fieldcut.pipeline.data.sources.source import Source
from fieldcut.pipeline.data.sources.values import (
    Array,
    BadValue,
    as_numbers,
    as_text,
    blaming,
    family,
    joined,
    segment_names,
)
from fieldcut.pipeline.data.splits.clock import find_clock
from fieldcut.pipeline.data.splits.split import group_keys
from fieldcut.pipeline.report.page import write_page
from fieldcut.pipeline.report.terminal import show_verdict
from fieldcut.pipeline.runtime.world import World
from fieldcut.selection.metrics import auc, has_both_classes
from fieldcut.selection.verdict import Scored, beats_chance, compare

# A file without labels or a key, whose AUC lags this far behind another's, may hold its rows in another order.
_SUSPICIOUS_LAG = 0.01
_MATCH_CURE = "Score the same test rows, in the same order or matched by key=COLUMN."


def run(job: VerifyJob, world: World) -> None:
    if len(job.full) != len(job.pruned) or not job.full:
        raise FieldcutError(
            f"full= names {len(job.full)} seeds and pruned= names {len(job.pruned)}. Give one each per seed."
        )
    folder, settings, cache = RunFolder("verify", job, job.out, world), job.data, Cache(job.cache)
    for key in ("train", "valid", "sample", "since", "until"):
        if getattr(settings, key) is not None:
            raise FieldcutError(f"verify judges all the scored rows, so it takes no data.{key}. Leave it out.")
    truth_path = settings.test or settings.path or job.full[0]
    sources = {truth_path: Source(find_files(truth_path, settings.pattern), settings, cache, world.machine)}
    for path in (path for path in [*job.full, *job.pruned] if path not in sources):
        sources[path] = Source(
            find_files(path), dataclasses.replace(settings, joins=[]), cache, world.machine, [job.score]
        )

    roles = [settings.label, settings.weight, settings.group, settings.time, *settings.segments]
    shared = [
        name
        for name in sources[truth_path].types
        if name != job.score and any(name in sources[path].types for path in sources.keys() - {truth_path})
    ]
    truth = _read(
        sources[truth_path],
        [*filter(None, roles), *filter(_names_rows, shared)],
        job.key,
        "if labels are elsewhere, set data.test=",
    )
    labels = read_labels(truth, settings)
    scores = {
        path: _scores(path, sources[path], truth, labels, job) for path in dict.fromkeys([*job.full, *job.pruned])
    }
    weights = read_weights(truth, settings) * np.where(labels > 0, 1.0, negative_weight(settings, "test"))
    groups = group_keys(truth[settings.group], np.arange(len(truth))) if settings.group else None
    scored = Scored(labels, weights, [scores[path] for path in job.full], [scores[path] for path in job.pruned], groups)
    _check_scores(scored, job, [path for path in scores if not job.key and settings.label not in sources[path].types])
    clock = find_clock(sources[truth_path], settings) if settings.time else None
    days = day_names(clock.days(truth)) if clock and clock.form else None
    segments = {name: segment_names(truth[name]) for name in settings.segments}

    result = judged(scored, tolerance_of(job.budget), segments, days)
    result["warnings"] = [
        warning
        for side in ("full", "pruned")
        for warning in model_warnings(f"The {side} model", getattr(scored, side)[0], result[side])
    ]
    result |= folder.provenance()
    content = hashlib.sha256(np.concatenate([labels, weights, *scored.full, *scored.pruned]).tobytes()).hexdigest()
    with folder.claimed(CONTENT_KEY + digest(content, result["verdict"])):
        if not folder.has(RESULT):
            world.from_leader(lambda: write_page(result, folder / "report.html"))
            folder.save(RESULT, result)
    show_verdict(result, folder.location)


def _names_rows(column: str) -> bool:
    """Whether files must agree on a column that they share. A logit or a seed may differ."""
    return name_words(column)[-1:] in (["id"], ["key"], ["row"], ["index"], ["uuid"], ["user"], ["item"], ["timestamp"])


def _check_scores(scored: Scored, job: VerifyJob, unmatched: Sequence[str]) -> None:
    """`unmatched` are the files whose rows are tied to the labels by their order alone."""
    files = list(zip([*job.full, *job.pruned], [*scored.full, *scored.pruned], strict=True))
    for (first, scores), (second, others) in itertools.combinations(files, 2):
        if np.allclose(scores, others, rtol=2e-7, atol=0):
            raise FieldcutError(
                f"{redact(first)} and {redact(second)} hold the same scores. Each must come from its own training."
            )
    if not unmatched or not has_both_classes(scored.labels, scored.weights):
        return
    aucs = {path: auc(scored.labels, scores, scored.weights).value for path, scores in files}
    best = max(aucs, key=aucs.__getitem__)
    for path, scores in files:
        lags = aucs[best] - aucs[path] > _SUSPICIOUS_LAG and beats_chance(scored, dict(files)[best])
        clearly = (
            lags
            and compare(dataclasses.replace(scored, full=[scores], pruned=[dict(files)[best]]), auc).interval(0.001)[0]
            > _SUSPICIOUS_LAG
        )
        if (
            path in unmatched
            and clearly
            and (path in job.full or (scores.std() > 0 and not beats_chance(scored, scores)))
        ):
            raise FieldcutError(
                f"{redact(path)} has an AUC of {aucs[path]:.3f}, against {aucs[best]:.3f} for {redact(best)}, so its "
                f"rows may be in another order than the labels. Add the label to each file. {_MATCH_CURE}"
            )


def _read(source: Source, columns: Sequence[str], key: str | None, purpose: str) -> pa.Table:
    """The columns of a whole source; sorted by `key`, if there is one."""
    columns = list(dict.fromkeys([*columns, *filter(None, [key])]))
    source.require(columns, purpose)
    if not source.rows:
        raise FieldcutError(f"{source.parts[0].file.location} holds no rows. Check the path.")
    chunks = [rows for unit in source.units for _, rows in source.read(unit, columns)]
    rows = pa.table({name: joined(name, [chunk[name] for chunk in chunks]) for name in columns})
    if key is None:
        return rows
    if pc.count_distinct(as_text(rows[key])).as_py() < len(rows):
        raise FieldcutError(
            f"key={key} is missing or repeated in {source.parts[0].file.location}. It must name each row."
        )
    return rows.take(pc.sort_indices(as_text(rows[key])))


def _varies(ids: pa.ChunkedArray) -> bool:
    """The id of a run or of a model names no row."""
    return not ids[1:].equals(ids[:-1])


def _same(first: pa.ChunkedArray, second: pa.ChunkedArray) -> bool:
    """Lists, and times that one file holds as text, cannot be compared as ids."""
    families = {family(first.type), family(second.type)}
    if families <= {"number", "string", "boolean"}:
        return as_text(first).equals(as_text(second))
    return first.type != second.type or first.equals(second)


def _scores(path: str, source: Source, truth: pa.Table, labels: Array, job: VerifyJob) -> Array:
    label = [job.data.label] if job.data.label in source.types else []
    ids = [
        name
        for name in truth.column_names
        if name in source.types and (name in (job.key, job.data.group) or _names_rows(name))
    ]
    rows = _read(source, [job.score, *label, *ids], job.key, "name the scores with score=")
    differing = [
        name for name in ids if not _same(rows[name], truth[name]) and (name == job.key or _varies(rows[name]))
    ]
    differing += [name for name in label if not np.array_equal(read_labels(rows, job.data), labels)]
    if len(rows) != len(truth) or differing:
        reason = f"its '{differing[0]}' differs" if len(rows) == len(truth) else f"{len(rows):,} against {len(truth):,}"
        raise FieldcutError(f"{redact(path)} does not hold the same rows as the labels: {reason}. {_MATCH_CURE}")
    with blaming(job.score, f"Write probabilities, not logits, to {redact(path)}."):
        scores = as_numbers(rows[job.score])
        if len(outside := scores[~((scores >= 0) & (scores <= 1))]):
            raise BadValue(f"{outside[0]:g} is not between 0 and 1")
    return scores
