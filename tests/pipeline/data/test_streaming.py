"""Counting, the cache, and the order in which rows reach the ranks."""

import os
import subprocess
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from benchmarks.scale import prepare_and_train
from fieldcut.pipeline.base.storage import Location
from fieldcut.pipeline.clicks.demo import demo_rows
from fieldcut.pipeline.data.fields import counting
from fieldcut.pipeline.data.fields.encode import Bags
from fieldcut.pipeline.data.fields.vocabulary import UNSEEN_ID
from fieldcut.pipeline.data.stream import lanes
from fieldcut.pipeline.data.stream.batches import Loader
from fieldcut.pipeline.data.stream.lanes import Lanes
from fieldcut.pipeline.data.stream.pieces import EncodedSplit
from fieldcut.pipeline.runtime.world import World
from fieldcut.selection.tables import Cut
from tests.helpers import cycle, labelled, shell, stored, write

CPU = torch.device("cpu")


def numbered_split(folder, sizes, block_rows):
    files = []
    for index, (start, size) in enumerate(zip(np.cumsum([0, *sizes]), sizes, strict=False)):
        write(
            folder / f"{index}.parquet",
            {"n": np.arange(start, start + size, dtype=np.int32)},
            row_group_size=block_rows,
        )
        files.append((f"{index}.parquet", int(size)))
    return EncodedSplit(files, block_rows, int(sum(sizes)))


def steps_of(folder, split, rank, ranks, batch_size, seed=(0,), room=0, skipped=0):
    lanes = Lanes(Location.of(folder), split, ["n"], World(rank, ranks, CPU, None), room)
    return [
        (window.block.values[0][index[:rows]].tolist(), len(index))
        for window in lanes.windows(["n"], batch_size, seed, skipped=skipped)
        for index, rows in zip(window.index, window.rows, strict=True)
    ]


@pytest.mark.parametrize("seed", range(25))
def test_every_row_comes_once_and_global_batches_do_not_depend_on_the_ranks(tmp_path, seed, monkeypatch):
    random = np.random.default_rng(seed)
    sizes = random.integers(1, random.choice([5, 900]), random.integers(1, 7))
    split = numbered_split(tmp_path, sizes, int(random.integers(3, 60)))
    ranks, batch_size, order = int(random.integers(2, 8)), int(random.integers(7, 300)), (seed % 3,)
    alone = [rows for rows, _ in steps_of(tmp_path, split, 0, 1, batch_size, order, room=10**6)]
    assert sorted(row for rows in alone for row in rows) == list(range(split.rows))
    assert {len(rows) for rows in alone[:-1]} <= {batch_size}
    # Nor on the size of a window, on whether the rows stay, or on the step that a resume begins with.
    monkeypatch.setitem(lanes._WINDOW_CELLS, "cpu", int(random.integers(1, 2000)))
    skipped = int(random.integers(len(alone)))
    of_ranks = [steps_of(tmp_path, split, rank, ranks, batch_size, order, skipped=skipped) for rank in range(ranks)]
    for expected, *shares in zip(alone[skipped:], *of_ranks, strict=True):
        assert [row for rows, _ in shares for row in rows] == expected
        (capacity,) = {capacity for _, capacity in shares}
        assert capacity >= max(len(rows) for rows, _ in shares)


def test_rows_that_fit_are_read_once(tmp_path):
    lanes = Lanes(Location.of(tmp_path), numbered_split(tmp_path, [3000], 100), ["n"], World.alone(), room=10**6)
    assert sum(sum(window.rows) for window in lanes.windows(["n"], 64, (1,))) == 3000
    (tmp_path / "0.parquet").write_bytes(b"gone")
    assert sum(sum(window.rows) for window in lanes.windows(["n"], 64, (2,))) == 3000


def test_a_rank_reads_only_its_share(tmp_path):
    split = numbered_split(tmp_path, [640] * 4, 16)
    for other in ("0.parquet", "1.parquet"):
        (tmp_path / other).unlink()
    assert sum(len(rows) for rows, _ in steps_of(tmp_path, split, 1, 2, 128)) == 1280


def test_each_epoch_has_its_own_batches(tmp_path):
    split = numbered_split(tmp_path, [4000], 500)
    first, again, second = (steps_of(tmp_path, split, 0, 1, 256, (7, epoch))[0][0] for epoch in (0, 0, 1))
    assert first == again
    assert len(set(first) & set(second)) < 40


def test_batches_of_files_sorted_by_label_are_mixed(prepared, world, tmp_path):
    for part in range(8):
        write(tmp_path / f"{part}.parquet", labelled(5000, label=[int(part < 2)] * 5000))
    dataset = prepared(tmp_path)
    batches = list(Loader(dataset.lanes("train", world, 0), dataset.schema, False).batches(512))[:-1]
    assert [batch.labels.mean().item() for batch in batches] == pytest.approx([0.25] * len(batches), abs=0.07)


@pytest.mark.parametrize("seed", range(8))
def test_batches_hold_each_rows_own_ids_and_weights_for_every_kind(prepared, world, tmp_path, seed, monkeypatch):
    random, rows = np.random.default_rng(seed), 3000
    monkeypatch.setitem(lanes._WINDOW_CELLS, "cpu", 20_000)
    columns = {
        "word": [f"w{n}" for n in random.zipf(1.5, rows)],
        "count": (5000 * random.random(rows) ** 3).astype(int),
        "price": pa.array(random.random(rows), mask=random.random(rows) < 0.1),
        "seen": pa.array(
            1_700_000_000 + random.integers(10**6, size=rows), pa.timestamp("s"), mask=random.random(rows) < 0.1
        ),
        "tags": [random.integers(40, size=random.integers(4)).tolist() for _ in range(rows)],
        "rare": [[1, 2] if row % 997 == 5 else [] for row in range(rows)],
        "vector": [None if row % 5 == 0 else random.random(3).tolist() for row in range(rows)],
    }
    shuffled = {name: columns[name] for name in random.permutation(list(columns))}
    dataset = prepared(
        write(tmp_path / "rows.parquet", labelled(rows, **shuffled), row_group_size=700), "data.split=random"
    )
    kept = [name for name in dataset.schema.fields if seed < 2 or name == "word" or random.random() < 0.6]
    schema = dataset.schema.cut(Cut(tuple(kept), rows={"t_word": 6}))
    encoded = stored(dataset, "train", "label", *(f"field/{name}" for name in kept))
    loader = Loader(
        dataset.lanes("train", world, seed % 2 * 10**8), schema, dataset.weighted(schema), steady=seed % 4 > 1
    )
    for batch in loader.batches(333, (seed, 1)):
        expected = encoded.take(batch.row_keys.numpy())
        assert batch.labels[:, 0].tolist() == expected["label"].to_pylist()
        for name, found in batch.features.to_dict().items():
            size = dataset.schema.table_of[name].num_embeddings
            bags, totals = Bags.of(expected[f"field/{name}"], size), np.zeros((len(expected), size))
            ids = np.where(bags.ids < schema.table_of[name].num_embeddings, bags.ids, UNSEEN_ID)
            np.add.at(totals, (bags.row_of_id, ids), 1 if bags.weights is None else bags.weights)
            weights = 1 if found.weights_or_none() is None else found.weights().numpy()
            np.subtract.at(totals, (np.arange(len(expected)).repeat(found.lengths()), found.values()), weights)
            assert np.abs(totals).max() < 1e-6, name


def test_rare_ids_are_hidden_more_often_than_common_ones(prepared, world, tmp_path):
    dataset = prepared(
        write(tmp_path / "rows.parquet", labelled(20_000, rare=[f"r{row % 1000}" for row in range(20_000)]))
    )
    (batch,) = Loader(dataset.lanes("train", world, 0), dataset.schema, False, rare_id_dropout=4).batches(20_000)
    hidden = {name: (batch.features[name].values() == UNSEEN_ID).float().mean().item() for name in ("rare", "site")}
    assert hidden == pytest.approx({"rare": 4 / (4 + 16), "site": 0}, abs=0.015)


@pytest.mark.parametrize("seed", range(5))
def test_counts_are_exact_when_they_spill(world, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(counting, "_RUN_ENTRIES", 64)
    random = np.random.default_rng(seed)
    chunks = [(index % 2, pa.array(random.zipf(1.2, 300) % 900)) for index in range(30)]
    counts = [(table, *values.cast(pa.large_string()).value_counts().flatten()) for table, values in chunks]
    counted = counting.count_values(counts, 3, min_count=3, max_size=50, scratch=tmp_path, world=world)
    assert len(list(tmp_path.iterdir())) > 5
    for number, count in enumerate(counted):
        truth = Counter(str(value) for owner, values in chunks if owner == number for value in values.to_pylist())
        common = sorted((entry for entry in truth.items() if entry[1] >= 3), key=lambda entry: (-entry[1], entry[0]))
        assert [tuple(entry.values()) for entry in count.vocabulary.entries.to_pylist()] == common[:50]
        assert count.distinct == len(truth)


def pieces_in(cache):
    return {path: path.stat().st_mtime_ns for path in cache.glob("*pieces/*/*.parquet")}


def test_the_cache_is_reused_until_input_or_settings_change(prepared, tmp_path):
    path, cache = tmp_path / "rows.csv", f"cache={tmp_path / 'cache'}"
    path.write_text("label,site\n" + "0,a\n1,b\n0,a\n" * 100)
    first, pieces = prepared(path, cache), pieces_in(tmp_path / "cache")
    assert prepared(path, cache).key == first.key and pieces_in(tmp_path / "cache") == pieces
    assert prepared(path, cache, "data.min_count=1").folder != first.folder
    before = path.stat()
    path.write_text("label,site\n" + "1,a\n1,b\n0,a\n" * 100)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert sum(split.tasks[0].positives for split in prepared(path, cache).splits.values()) == 200


def test_frozen_encoders_encode_only_the_new_partition(prepared, tmp_path):
    cache = tmp_path / "cache"
    for day in range(10, 20):
        write(tmp_path / f"days/dt=2024-03-{day}/part.parquet", labelled(300, day))
    first = prepared(tmp_path / "days", f"cache={cache}")
    before = pieces_in(cache)
    write(tmp_path / "days/dt=2024-03-20/part.parquet", labelled(250, site=cycle(["new"], 250)))
    second = prepared(tmp_path / "days", f"cache={cache}", f"tables={first.folder / 'schema.yaml'}")
    assert [pq.read_metadata(path).num_rows for path, _ in pieces_in(cache).items() - before.items()] == [250]
    assert [split.rows for split in second.splits.values()] == [2700, 300, 250]


@pytest.mark.slow
def test_two_jobs_share_a_cache_at_once_and_it_can_be_cleared(clicks, tmp_path):
    cache = tmp_path / "cache"
    mine = write(cache / "text/mine.parquet", labelled())
    command = ["fieldcut", "prepare", f"data.path={clicks}", f"cache={cache}", "device=cpu"]
    jobs = [subprocess.Popen([*command, f"workers={n}", f"out={tmp_path / str(n)}"]) for n in (1, 2)]
    assert [job.wait(200) for job in jobs] == [0, 0]
    for name in ("dataset.json", "schema.yaml", "train/0.parquet"):
        assert (tmp_path / "1" / name).read_bytes() == (tmp_path / "2" / name).read_bytes()
    assert str(cache) in shell("fieldcut", "cache", "clear", f"cache={cache}").stdout
    assert [path for path in cache.rglob("*") if path.is_file()] == [mine]


def test_a_failed_encoding_leaves_nothing_in_the_cache(prepared, tmp_path):
    write(tmp_path / "rows.parquet", labelled(w=[1.0] * 1999 + [None]))
    with pytest.raises(Exception, match="a weight is missing"):
        prepared(tmp_path / "rows.parquet", "data.weight=w", f"cache={tmp_path / 'cache'}")
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


@pytest.mark.slow
def test_peak_memory_does_not_follow_the_size_of_the_input(tmp_path):
    peaks = []
    for rows in (2_000_000, 6_000_000):
        (folder := tmp_path / str(rows)).mkdir()
        measured = prepare_and_train(folder, "model.hidden=[8]", "device=cpu", rows=rows, ids=12, numbers=4)
        peaks.append({job: peak for job, (_, peak) in measured.items()})
    assert peaks[1] == pytest.approx(peaks[0], rel=0.2)


def test_many_small_files_are_encoded_as_one(prepared, tmp_path):
    rows = demo_rows(6000)
    for number in range(60):
        write(tmp_path / f"parts/{number}.parquet", rows[100 * number :][:100])
    whole, parts = prepared(write(tmp_path / "one.parquet", rows)), prepared(tmp_path / "parts")
    assert len(parts.splits["train"].files) == 1
    assert stored(parts, "train", "hash") == stored(whole, "train", "hash")
