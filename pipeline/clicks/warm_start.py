"""Start a click network from a stored model: yesterday's, or the full one that it was cut from."""

from collections.abc import Callable

import numpy as np
import torch

from fieldcut import FieldcutError
from fieldcut.configs.data_settings import DataSettings
from fieldcut.models.click_model import key_widths
from fieldcut.pipeline.base.console import say
from fieldcut.pipeline.clicks.learner import ClickLearner
from fieldcut.pipeline.clicks.network import schema_for
from fieldcut.pipeline.data.fields.schema import Schema, Table
from fieldcut.pipeline.data.fields.vocabulary import UNSEEN_ID
from fieldcut.pipeline.data.sources.values import Array, plain
from fieldcut.pipeline.runtime.planning import buildable
from fieldcut.pipeline.training.model_store import StoredModel
from fieldcut.selection.carry import carry_dense, kept_columns
from fieldcut.selection.shards import Shard

# From a run of old rows to the new rows that start from one of them, and to that old row for each.
Matches = Callable[[int, int], tuple[Array, Array]]


def warm_start(learner: ClickLearner, stored: StoredModel, labels: list[str]) -> None:
    """Copy a stored model into a new learner.

    Each value gets the row that it had, with that row's Adagrad state. A new value starts as an unseen one.
    """
    network, settings = learner.network, stored.manifest["model"]
    if stored.manifest.get("quantised") or settings["name"] != network.settings["name"]:
        raise FieldcutError(f"warm_start= needs the model/ folder of a run with model={network.settings['name']}.")
    if (trained := DataSettings(label=stored.manifest["reading"]["label"]).labels) != labels and (
        trained[1:] or labels[1:]
    ):
        raise FieldcutError(f"{stored.folder} was trained on other tasks. Set data.label=[{','.join(trained)}].")
    old, new = schema_for(stored.schema, network.settings), network.schema
    leaders = {table.name: table for table in new.tables}
    leaders |= {twin.name: leaders[name] for name, twin in new.twins.items()}
    if lacking := [table for table in new.tables if not _has_its_like(table, old, new)]:
        raise FieldcutError(
            f"{stored.folder} has no table like that of '{lacking[0].feature_names[0]}'. "
            "Start from the model that tables= was cut from, or leave out warm_start=."
        )
    for shard, accumulator in zip(network.tables.shards, learner.accumulators(), strict=True):
        matches = _matching(leaders[shard.table], old, new, shard)
        for block, state in zip(stored.blocks(shard.table), stored.accumulators(shard.table), strict=True):
            _copy_rows(block, state / learner.batch_size**2, matches, shard, accumulator, leaders[shard.table])
    before, after = buildable(old.configs()[: len(old.tables)]), network.tables.configs[: len(new.tables)]
    fresh = carry_dense(stored.dense(), network.model, kept_columns(before, after), sum(key_widths(before)))
    say(f"Started from model {stored.manifest['id']}" + f", but for {', '.join(fresh)}" * bool(fresh))


def _has_its_like(table: Table, old: Schema, new: Schema) -> bool:
    earlier = next((each for each in old.tables if each.name == table.name and each.ids == table.ids), None)
    if earlier is None or any(old.fields.get(name) != new.fields[name] for name in table.feature_names):
        return False
    return table.ids == "vocabulary" or earlier.num_embeddings == table.num_embeddings


def _matching(table: Table, old: Schema, new: Schema, shard: Shard) -> Matches:
    first, stop = shard.first_row, shard.first_row + len(shard.weights)

    def unmoved(old_first: int, old_stop: int) -> tuple[Array, Array]:
        rows = np.arange(max(first, old_first), min(stop, old_stop))
        return rows, rows

    if table.ids != "vocabulary":
        return unmoved
    values = plain(new.vocabularies[table.name].entries["value"].cast("large_string"))
    ids = np.maximum(old.vocabularies[table.name].ids(values), UNSEEN_ID) + table.knots
    sources = np.r_[np.arange(table.unseen_id + 1), ids][first:stop]
    order = np.argsort(sources)
    sources = sources[order]

    def by_value(old_first: int, old_stop: int) -> tuple[Array, Array]:
        run = slice(*np.searchsorted(sources, [old_first, old_stop]))
        return first + order[run], sources[run]

    return by_value


def _copy_rows(
    block: Shard, state: torch.Tensor, matches: Matches, shard: Shard, accumulator: torch.Tensor, table: Table
) -> None:
    first = max(block.first_column, shard.first_column)
    width = min(block.first_column + block.weights.shape[1], shard.first_column + shard.weights.shape[1]) - first
    if width <= 0:
        return
    new_rows, old_rows = map(torch.as_tensor, matches(block.first_row, block.first_row + len(block.weights)))
    targets, sources, place = new_rows - shard.first_row, old_rows - block.first_row, shard.weights.device
    values = block.weights.narrow(1, first - block.first_column, width)[sources]
    shard.weights.narrow(1, first - shard.first_column, width)[targets.to(place)] = values.to(shard.weights)
    # The unseen row is well trained. A new value must be free to move away from it.
    is_new = (old_rows == table.unseen_id) & (new_rows != table.unseen_id)
    accumulator[targets.to(accumulator.device)] = state[sources].masked_fill(is_new, 0).to(accumulator.device)
