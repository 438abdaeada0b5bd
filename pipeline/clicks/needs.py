"""What a click job holds on each rank beside its tables. `benchmarks.memory` holds these sums against real peaks."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torchrec.modules.embedding_modules import get_embedding_names_by_table
from torchrec.sparse.jagged_tensor import KeyedTensor

from fieldcut.configs.jobs import ClickJob
from fieldcut.models.click_model import key_widths
from fieldcut.models.registry import build_model
from fieldcut.pipeline.clicks.dataset import Dataset
from fieldcut.pipeline.clicks.holdout import probed_rows
from fieldcut.pipeline.clicks.learner import click_batch_size
from fieldcut.pipeline.clicks.network import schema_for, scoring_rows
from fieldcut.pipeline.data.fields.schema import Schema
from fieldcut.pipeline.data.stream.lanes import Lanes
from fieldcut.pipeline.data.stream.pieces import EncodedSplit, block_rows_for
from fieldcut.pipeline.runtime.buckets import BUCKET_ROWS
from fieldcut.pipeline.runtime.limits import usable_cores
from fieldcut.pipeline.runtime.memory import MIB, PIECE_BYTES, Cluster, Needs, Plan, resident_room
from fieldcut.pipeline.runtime.planning import buildable, plan_tables
from fieldcut.pipeline.training.learner import uses_bf16
from fieldcut.selection.click_counts import MOST_COUNTS
from fieldcut.selection.elimination.pairs import pair_bytes
from fieldcut.selection.judging.comparison import SAMPLED_ROWS
from fieldcut.selection.judging.looks import plan_looks
from fieldcut.selection.tables import embedding_bytes

_TRACED_ROWS = 16
# The weights, their gradient, Adam's two moments, the average, the best, a bf16 copy, and a checkpoint's buffer.
_DENSE_COPIES = 9
_UNKNOWN_ROWS = 10**9
# Three sums in double precision, and the temporaries of shrinking them.
_BYTES_PER_COUNT = 48
# An allocator keeps freed blocks that fit no later request. Large ones it gives back.
_MOST_SLACK = 176 * MIB


@dataclass(frozen=True)
class _Sizes:
    """The bytes of the dense model, of a row's pooled embeddings, and of what a row leaves for the backward pass."""

    dense: int
    pooled: int
    saved: int


@dataclass(frozen=True)
class Amounts:
    """How much data there is. `lookups` counts the ids of a row."""

    splits: Mapping[str, EncodedSplit]
    fields: int
    lookups: float
    weighted: bool
    tasks: int

    @classmethod
    def of(cls, dataset: Dataset) -> "Amounts":
        lookups = sum(field.lookups for field in dataset.profile.values())
        return cls(
            dataset.splits, len(dataset.schema.fields), lookups, dataset.weighted(dataset.schema), len(dataset.labels)
        )

    @classmethod
    def unknown(cls, schema: Schema, tasks: int) -> "Amounts":
        """Very many rows, with one id in each field."""
        lookups = len(schema.table_of)
        split = EncodedSplit([], block_rows_for(lookups), _UNKNOWN_ROWS)
        return cls(dict.fromkeys(("train", "valid", "test"), split), lookups, lookups, schema.weighted, tasks)

    def batch_size(self, job: ClickJob, cluster: Cluster) -> int:
        rows = self.splits["train"].rows
        return min(job.train.batch_size or click_batch_size(rows, self.fields, cluster.device_type), rows)


def plan_clicks(schema: Schema, amounts: Amounts, job: ClickJob, cluster: Cluster, needs: Needs) -> Plan:
    configs = buildable(schema_for(schema, vars(job.model)).configs())
    return plan_tables(configs, amounts.weighted, cluster, job.sharding, needs)[0]


def click_needs(schema: Schema, amounts: Amounts, job: ClickJob, cluster: Cluster) -> Needs:
    """The memory needs of the full model, which no cut exceeds."""
    schema, splits, ranks = schema_for(schema, vars(job.model)), amounts.splits, cluster.size
    row_bytes, sizes = (
        int(4 * amounts.lookups * (1 + amounts.weighted)) + 12 + 4 * amounts.tasks,
        _trace(schema, job, amounts.tasks),
    )
    valid, threads = min(splits["valid"].rows, job.train.validation_rows), max(1, usable_cores() // cluster.workers)
    read, on_the_way = Lanes.held_bytes(
        [splits["train"], splits["valid"]], row_bytes, ranks, cluster.device_type, threads
    )
    vocabulary_rows = sum(map(len, schema.vocabularies.values()))
    device = {
        "Dense model": _DENSE_COPIES * sizes.dense,
        "Activations": _activations(sizes, amounts, valid, job, cluster),
        "Reading": read,
        "Vocabularies": 4 * vocabulary_rows,
        "Holdouts": hasattr(job, "selection") * probed_rows(valid) // ranks * 4 * row_bytes,
    }
    if hasattr(job, "selection"):
        ids = sum(table.num_embeddings for table in schema.table_of.values())
        counts, pairs = min(ids * amounts.tasks, MOST_COUNTS), pair_bytes(amounts.fields, amounts.tasks)
        device["Holdouts"] += 4 * counts
        # The counting is over before the search's first step.
        device["Activations"] = max(device["Activations"], _BYTES_PER_COUNT * counts + pairs)
    host = {
        "Reading": on_the_way,
        "Vocabularies": 2 * sum(each.entries.nbytes for each in schema.vocabularies.values()) + 24 * vocabulary_rows,
        "Holdouts": _holdouts(valid, splits["test"].rows, job),
        "Saving": 4 * min(PIECE_BYTES, embedding_bytes(schema.configs())),
    }
    device["Allocator"] = min((device["Activations"] + read + on_the_way + host["Holdouts"]) // 2, _MOST_SLACK)
    needs = Needs(device, host, job.train.epochs, bool(job.train.averaging), averages_frequent_rows=True)
    taken = plan_clicks(schema, amounts, job, cluster, needs).gpu_bytes if cluster.gpu_bytes else 0
    room, rows = resident_room(cluster, taken), sum(split.rows for split in splits.values()) * row_bytes
    resident = {"Resident rows": min(rows // ranks, room) if rows // ranks <= 2 * room else 0}
    return dataclasses.replace(needs, device=device | resident, resident_room=room)


def _activations(sizes: _Sizes, amounts: Amounts, valid: int, job: ClickJob, cluster: Cluster) -> int:
    """The bytes of activations in the largest kind of step.

    A machine that is not at hand may lack bf16, and a CUDA graph keeps its own.
    """
    on_this_cpu = not cluster.gpu_bytes and not job.plans_elsewhere
    # Some of what is saved gets a gradient, or a copy in oneDNN's layout, while the rest is still held.
    in_fp32 = 3 * sizes.pooled + max(sizes.pooled, sizes.saved // 2) + sizes.saved
    in_bf16 = 3 * sizes.pooled + sizes.saved // 2
    trained = in_bf16 if on_this_cpu and uses_bf16(job.train.precision, torch.device("cpu")) else in_fp32
    batch, scored = amounts.batch_size(job, cluster), scoring_rows(amounts.fields, cluster.device_type)
    searched = max(batch, 1024, 4 * amounts.fields) * hasattr(job, "selection")
    steps = [
        -(-batch // cluster.size) * trained,
        min(scored, -(-valid // cluster.size)) * (2 * sizes.pooled + sizes.saved),
        -(-searched // cluster.size) * in_fp32,
    ]
    return sum(steps) if cluster.gpu_bytes else max(steps)


def _holdouts(valid: int, test: int, job: ClickJob) -> int:
    """The validation rows, one bucket of test rows, and the samples of scores. The factors are measured bytes."""
    seeds = plan_looks(job.verdict.seeds, 1)[-1].seeds if hasattr(job, "verdict") else 0
    models, judged = max(2 * seeds, 1), min(test, BUCKET_ROWS)
    return 150 * valid + judged * (200 + 32 * models) + min(judged, SAMPLED_ROWS) * 80 * models


def exchanged_per_step(schema: Schema, amounts: Amounts, job: ClickJob, plan: Plan) -> int:
    """The bytes that all the ranks together send each other in a training step."""
    schema, ranks = schema_for(schema, vars(job.model)), plan.cluster.size
    rows, ids = amounts.batch_size(job, plan.cluster), amounts.lookups / amounts.fields
    # A ring sends each summed gradient twice over all links but one.
    sent = 2 * (ranks - 1) * _trace(schema, job, amounts.tasks).dense
    for config, place in zip(buildable(schema.configs()), plan.placements, strict=True):
        if place.sharding == "data_parallel":
            sent += 2 * (ranks - 1) * embedding_bytes([config])
            continue
        # Every holder of some of a table's rows is told each bag's length, and sends a partial sum for it.
        holders = len(place.bytes_by_rank) if place.sharding == "row_wise" else 1
        per_bag = ids * (8 + 4 * amounts.weighted) + holders * (4 + 2 * 4 * config.embedding_dim)
        sent += int(rows * len(config.feature_names) * per_bag * (ranks - 1) / ranks)
    return sent


def _trace(schema: Schema, job: ClickJob, tasks: int) -> _Sizes:
    configs = buildable(schema.configs())
    keys, widths = [key for keys in get_embedding_names_by_table(configs) for key in keys], key_widths(configs)

    def saved_for(rows: int) -> int:
        sizes: dict[int, int] = {}
        values = torch.zeros(rows, sum(widths), requires_grad=True)

        def note(tensor: torch.Tensor) -> torch.Tensor:
            sizes[tensor.data_ptr()] = max(tensor.nbytes, sizes.get(tensor.data_ptr(), 0))
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(KeyedTensor(keys, widths, values))
        return sum(sizes.values())

    with torch.random.fork_rng(devices=[]):
        model = build_model(dataclasses.asdict(job.model), configs, tasks)
        saved = (saved_for(2 * _TRACED_ROWS) - saved_for(_TRACED_ROWS)) // _TRACED_ROWS
    return _Sizes(sum(tensor.nbytes for tensor in model.state_dict().values()), 4 * sum(widths), saved)
