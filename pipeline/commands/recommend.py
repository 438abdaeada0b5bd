"""`fieldcut recommend`: the top k unseen items for each user of a raw log."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa

from fieldcut import FieldcutError
from fieldcut.configs.compose import from_plain
from fieldcut.configs.jobs import RecommendJob
from fieldcut.configs.sequence_settings import LogSettings
from fieldcut.pipeline.base.cache import Cache
from fieldcut.pipeline.base.console import progress, say
from fieldcut.pipeline.commands.common import input_files
from fieldcut.pipeline.data.sources.files import find_files
from fieldcut.pipeline.data.sources.values import Array
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.sequences.raw_log import RawLog, SortedLog, typed_ids
from fieldcut.pipeline.sequences.timelines import Timelines
from fieldcut.pipeline.serving.item_lists import ItemList
from fieldcut.pipeline.serving.output import MODEL_KEY, Output, OutputPart, beside
from fieldcut.pipeline.serving.placing import in_step, scoring_world
from fieldcut.pipeline.serving.recommender import USERS_PER_BATCH, Recommender
from fieldcut.pipeline.training.model_store import StoredModel

_FEW_ROWS = 100
_NOBODY = Timelines(
    pa.nulls(0, pa.large_string()), np.zeros(1, np.int64), np.empty(0, np.int32), np.empty(0), np.empty(0, bool)
)


def run(job: RecommendJob, world: World) -> None:
    stored, cache = StoredModel.open(job.model_dir, "manas"), Cache(job.cache)
    settings, model = from_plain(LogSettings, stored.manifest["reading"]), stored.manifest["id"]
    if clash := {settings.user, settings.item} & {"rank", "score", "expression", "because"}:
        raise FieldcutError(f"The log's column '{clash.pop()}' has the name of an output column. Rename it.")
    files = beside(input_files(job.input, stored), job.output)
    raw = RawLog(files, settings, cache, world.machine)
    recommender = Recommender(stored, world=scoring_world(stored.schema, world, job.sharded))
    columns = [column.with_name(settings.item) if column.name == "item" else column for column in recommender.schema]
    user_type = raw.id_type(settings.user)
    schema = pa.schema(
        [(settings.user, typed_ids(pa.array([], pa.string()), user_type).type), *columns], {MODEL_KEY: model}
    )

    vocabulary, paths = recommender.network.vocabulary, {"candidates": job.candidates, "exclude": job.exclude}
    listed = {key: find_files(path) if path else [] for key, path in paths.items()}
    offer = recommender.offer(
        *(
            ItemList.read(key, own, raw, vocabulary, cache, world.machine) if own else None
            for key, own in listed.items()
        )
    )
    key = model, job.k, [[file.identity for file in own] for own in listed.values()]

    with cache.scratch() as scratch:
        log = SortedLog(raw, vocabulary, scratch, world.machine)
        if log.unknown == log.rows and log.rows > _FEW_ROWS:
            raise FieldcutError(
                f"The model knows none of the items in '{settings.item}'. Check the ids, or train again."
            )
        output = Output("recommend", job.input, job.output, [OutputPart("", files, key)] * log.groups, schema, world)
        with output.claimed() as missing:
            top = functools.partial(recommender.top, k=job.k, offer=offer)
            work = _recommend_parts(top, log, output, schema, user_type, list(world.share(missing)))
            for _ in in_step(work, recommender.network.world, lambda: top(_NOBODY, 0)):
                pass
            counts = sum(map(Counter, output.notes()), Counter[str]())
            output.publish({"model": model, "users": counts["users"], "unknown_items": log.unknown})
    if incomplete := raw.source.rows - log.rows:
        say(f"Left out {incomplete:,} rows that lack a user or an item.")
    if log.unknown:
        say(
            f"Warning: left out {log.unknown:,} of {log.rows:,} rows, whose items the model does not know.",
            "yellow",
        )
    if counts["cold"]:
        say(f"Warning: {counts['cold']:,} users have no item that the model knows, and get the commonest.", "yellow")
    say(f"Recommended up to {job.k} items each to {counts['users']:,} users with model {model} into {output.location}")


def _recommend_parts(
    top: Callable[[Timelines, int], tuple[Array, pa.Table]],
    log: SortedLog,
    output: Output,
    schema: pa.Schema,
    user_type: str,
    groups: list[int],
) -> Iterator[None]:
    """Yields before each batch of lookups."""
    for group in groups:
        timelines = log.group(group)
        counts = {"users": len(timelines.users), "cold": int(np.sum(np.diff(timelines.starts) == 0))}
        firsts = range(0, len(timelines.users), USERS_PER_BATCH)
        with (
            output.part(group, counts) as writer,
            progress(f"Part {group + 1} of {log.groups}", len(firsts)) as advance,
        ):
            for first in firsts:
                yield
                users, rows = top(timelines, first)
                writer.write_table(
                    pa.table([typed_ids(timelines.users.take(users), user_type), *rows.columns], schema.names).cast(
                        schema
                    )
                )
                advance()
