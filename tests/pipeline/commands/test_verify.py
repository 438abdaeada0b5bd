from pathlib import Path

import numpy as np
import pytest

from benchmarks.verdict import simulate
from fieldcut import FieldcutError
from fieldcut.pipeline.runtime import buckets
from fieldcut.selection.judging.tolerance import Tolerance
from fieldcut.selection.judging.verdict import judge
from tests.helpers import result_of, shell, write

SCORED = simulate(0, rows=20_000, loss=0, seed_deviation=0.0001)
IDS = np.arange(20_000)


def score_files(folder, columns):
    """`columns(scores, seed)` gives one file's content."""
    return {
        side: ",".join(
            str(write(folder / f"{side}-{seed}.parquet", columns(scores, seed))) for seed, scores in enumerate(seeds)
        )
        for side, seeds in (("full", SCORED.full), ("pruned", SCORED.pruned))
    }


def test_files_give_the_same_verdict_as_arrays(run, tmp_path):
    files = score_files(tmp_path, lambda scores, _: {"label": SCORED.labels, "score": scores})
    verdict, expected = run("verify", **files, out=tmp_path / "run")["verdict"], judge(SCORED, Tolerance())
    assert (verdict["outcome"], verdict["interval"]) == (expected.outcome, expected.interval)
    assert expected.outcome.capitalize() in (tmp_path / "run/report.html").read_text()


@pytest.mark.slow
def test_a_verdict_from_many_buckets_or_two_ranks_is_that_of_one(run, tmp_path, monkeypatch):
    def shuffled(scores, seed):
        order = np.random.default_rng(seed).permutation(IDS)
        return {"id": order, "score": scores[order]}

    truth = {"id": IDS, "label": SCORED.labels, "country": IDS % 3, "user": IDS % 3001, "weight": 1 + IDS % 2}
    keys = [f"data.test={write(tmp_path / 'truth.parquet', truth)}", "data.segments=country", "data.group=user"]
    keys += ["data.weight=weight", "key=id", *map("=".join, score_files(tmp_path, shuffled).items())]
    whole = run("verify", *keys, out=tmp_path / "whole")
    shell("fieldcut", "verify", *keys, "workers=2", f"out={tmp_path}/ranks")
    monkeypatch.setattr(buckets, "BUCKET_ROWS", 1500)
    monkeypatch.setattr(buckets, "_HELD_BYTES", 1000)
    for result in (result_of(tmp_path / "ranks"), run("verify", *keys, out=tmp_path / "buckets")):
        assert numbers_in(result["verdict"]) == pytest.approx(numbers_in(whole["verdict"]), abs=1e-9)


def numbers_in(value):
    if isinstance(value, dict):
        return numbers_in(list(value.values()))
    if isinstance(value, list):
        return [number for each in value for number in numbers_in(each)]
    return [value] if isinstance(value, int | float) else []


def test_rows_are_matched_by_key_to_labels_held_elsewhere(run, tmp_path):
    def shuffled(scores, seed):
        order = np.random.default_rng(seed).permutation(IDS)
        return {"id": order, "p": scores[order]}

    days = np.datetime64("2024-01-01") + IDS // 10_000
    truth = write(
        tmp_path / "truth.parquet", {"id": IDS, "y": SCORED.labels, "country": IDS % 3, "user": IDS // 4, "dt": days}
    )
    keys = [f"data.test={truth}", "data.label=y", "data.segments=country", "data.group=user", "data.time=dt"]
    result = run("verify", *keys, **score_files(tmp_path, shuffled), key="id", score="p", out=tmp_path / "run")
    assert result["verdict"]["auc_delta"] == pytest.approx(judge(SCORED, Tolerance()).auc_delta)
    assert (len(result["verdict"]["segments"]), len(result["verdict"]["days"])) == (3, 2)
    assert result["full"]["group_auc"] > 0.7


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (lambda scores, seed: {"label": np.roll(SCORED.labels, seed), "score": scores}, "does not hold the same rows"),
        (lambda scores, seed: {"label": SCORED.labels[seed:], "score": scores[seed:]}, "does not hold the same rows"),
        (lambda scores, _: {"label": SCORED.labels, "score": np.log(scores)}, "not logits"),
        (lambda scores, _: {"label": SCORED.labels, "score": SCORED.full[0]}, "the same scores"),
        (lambda scores, _: {"score": scores}, "no column 'label'.*data.test="),
    ],
)
def test_files_that_cannot_be_compared_are_refused(run, tmp_path, columns, message):
    with pytest.raises(FieldcutError, match=message):
        run("verify", **score_files(tmp_path, columns), out=tmp_path / "run")


@pytest.mark.parametrize("side", ["full", "pruned"])
@pytest.mark.parametrize("moved", [20_000, 8000])
def test_scores_in_another_order_are_never_safe(run, tmp_path, side, moved):
    truth, files = (
        write(tmp_path / "truth.parquet", {"label": SCORED.labels}),
        score_files(tmp_path, lambda scores, _: {"score": scores}),
    )
    order = np.r_[np.random.default_rng(0).permutation(moved), IDS[moved:]]
    for path, scores in zip(files[side].split(","), getattr(SCORED, side), strict=True):
        write(Path(path), {"score": scores[order]})
    if (side, moved) == ("pruned", 8000):
        assert run("verify", f"data.test={truth}", **files, out=tmp_path / "run")["verdict"]["outcome"] == "worse"
    else:
        with pytest.raises(FieldcutError, match=rf"{side}-0\.parquet has an AUC of .* another order"):
            run("verify", f"data.test={truth}", **files, out=tmp_path / "run")


def test_ids_that_the_files_share_must_agree(run, tmp_path):
    files = score_files(
        tmp_path,
        lambda scores, seed: {
            "label": SCORED.labels,
            "score": scores,
            "row_id": np.roll(IDS, seed),
            "item_logit": scores,
            "run_id": [seed] * len(IDS),
        },
    )
    with pytest.raises(FieldcutError, match="its 'row_id' differs"):
        run("verify", **files, out=tmp_path / "run")


def test_one_side_cannot_be_the_other(run, tmp_path):
    files = score_files(tmp_path, lambda scores, _: {"label": SCORED.labels, "score": scores})
    with pytest.raises(FieldcutError, match="hold the same scores"):
        run("verify", full=files["full"], pruned=files["full"], out=tmp_path / "run")
