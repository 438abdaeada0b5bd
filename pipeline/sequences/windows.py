"""Timelines to rows of a history and a target, with the candidates that held-out rows are ranked among."""

import numpy as np
import pyarrow as pa

from fieldcut.configs.sequence_settings import LogSettings
from fieldcut.pipeline.data.fields.vocabulary import FIRST_ID, NULL_ID
from fieldcut.pipeline.data.sources.hashing import hash_text, mix
from fieldcut.pipeline.data.sources.values import Array
from fieldcut.pipeline.sequences.protocols import TEST, TRAIN, VALID, last_of_each_user, targets
from fieldcut.pipeline.sequences.timelines import Timelines

# The controller's rewards come from one half of the validation users, and the other half picks the checkpoint.
SPLITS = ("train", "reward", "valid", "test")
# All the targets of the validation period and of the test period, as rows to refit on.
LATER_TRAINING = ("valid_targets", "test_targets")
SAMPLED_NEGATIVES = 99
_REDRAWS = 40
# How many of a user's training items on each side of a target its pairwise negative must avoid.
_AVOIDED = 32


def windows(
    timelines: Timelines, of_periods: Array, settings: LogSettings, n: int, items: int, pairwise: bool
) -> dict[str, pa.Table]:
    """Each split's rows. `seen` holds the items that a ranking leaves out, or that a training negative avoids."""
    keys = hash_text(timelines.users)

    def rows(places: Array) -> dict[str, pa.Array]:
        firsts = timelines.starts[timelines.owners[places]]
        history = timelines.histories(firsts, places, n)
        return {"history": _lists(history), "target": pa.array(timelines.items[places])}

    def held_out(places: Array, period: int) -> pa.Table:
        owners = timelines.owners[places]
        seen = timelines.stretches(timelines.starts[owners] if settings.repeats == "drop" else places, places)
        negatives = _untouched(timelines, owners, mix(keys[owners] + np.uint64(period)), items)
        return pa.table(rows(places) | {"seen": seen, "negatives": _lists(negatives)})

    def training(places: Array, period: int) -> pa.Table:
        owners, avoided = timelines.owners[places], {}
        if pairwise:
            firsts = timelines.starts[owners]
            stops = firsts + np.bincount(timelines.owners[of_periods <= period], minlength=len(keys))[owners]
            near = np.maximum(firsts, places - _AVOIDED), np.minimum(stops, places + _AVOIDED)
            avoided["seen"] = timelines.stretches(*near)
        return pa.table(rows(places) | avoided)

    of_period = {period: targets(timelines, of_periods, period, settings) for period in (TRAIN, VALID, TEST)}
    valid, test = (last_of_each_user(timelines, of_period[period]) for period in (VALID, TEST))
    rewarding = mix(keys[timelines.owners[valid]]) % 2 == 0
    return {
        **{
            name: training(of_period[own], own) for name, own in zip(("train", *LATER_TRAINING), of_period, strict=True)
        },
        "reward": held_out(valid[rewarding], VALID),
        "valid": held_out(valid[~rewarding], VALID),
        "test": held_out(test, TEST),
    }


def _lists(matrix: Array) -> pa.FixedSizeListArray:
    return pa.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1])


def _untouched(timelines: Timelines, owners: Array, seeds: Array, items: int) -> Array:
    """Distinct items that each user never touched, drawn uniformly from the seed. Null where too few are left."""
    touched = np.sort(timelines.owners << 32 | timelines.items)
    drawn, rows = np.full((len(owners), SAMPLED_NEGATIVES), NULL_ID, np.int32), np.arange(len(owners))
    for attempt in range(_REDRAWS):
        places = np.arange(attempt * SAMPLED_NEGATIVES, (attempt + 1) * SAMPLED_NEGATIVES, dtype=np.uint64)
        fresh = (mix(seeds[rows, None] + places) % np.uint64(items)).astype(np.int32) + FIRST_ID
        block = np.sort(np.where(drawn[rows] == NULL_ID, fresh, drawn[rows]), axis=1)
        pairs = owners[rows, None] << 32 | block
        unusable = touched[np.searchsorted(touched, pairs).clip(max=len(touched) - 1)] == pairs
        unusable[:, 1:] |= block[:, 1:] == block[:, :-1]
        drawn[rows] = np.where(unusable, NULL_ID, block)
        rows = rows[unusable.any(axis=1)]
    return drawn
