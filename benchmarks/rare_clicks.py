"""Generated clicks with known truth: few clicks, and many fields whose effects fall off as a power.

Half of the fields are noise. In a tangled set, some of those are copies, pairs and fields that do not last instead.
A cut is judged by what its fields can teach: the sum of their ids' effects, as estimated from the training rows with
the true priors. Its AUC is taken against the test rows' true chances, so it has next to no noise.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy.special import expit, logit

from fieldcut.selection.judging.metrics import auc

_CHUNK, _TEST_ROWS = 2**17, 2**17
_STRONGEST, _POWER, _MOST_IDS = 0.5, 0.8, 100_000
_COPIED_RANKS, _PAIR_DEVIATIONS = (1, 3, 6, 10, 15, 25), (0.3, 0.2, 0.12)
_DRIFTS = (("effects", 0.3), ("effects", 0.2), ("ids", 0.3), ("ids", 0.15))


@dataclass
class Cause:
    """Effects on the logit, one for each id. Any one of `ways`, a list of fields, gives that id.

    After the training rows, a cause that `drifts` has other "effects" or other "ids".
    """

    ways: list[list[str]]
    effects: np.ndarray
    deviation: float
    drifts: str | None = None

    def draw(self, rows, later, random):
        """The rows' ids, their effects, and the columns that hold them."""
        size, (way, *copies) = len(self.effects), self.ways
        if len(way) == 2:
            ids = random.integers(size, size=rows, dtype=np.int32)
            return ids, self.effects[ids], dict(zip(way, np.divmod(ids, int(size**0.5)), strict=True))
        ids = (size * random.random(rows, np.float32) ** 3).astype(np.int32).clip(max=size - 1)
        effects = (self.effects[::-1] if later and self.drifts else self.effects)[ids]
        shown = ids + size * (later and self.drifts == "ids")
        return shown, effects, {way[0]: shown} | {name: size - 1 - shown for (name,) in copies}


def causes_of(fields, tangled, seed):
    random = np.random.default_rng(seed)
    names = (f"id_{number}" for number in random.permutation(fields))

    def cause(deviation, most_ids=_MOST_IDS, drifts=None):
        size = int(np.exp(random.uniform(np.log(8), np.log(most_ids))))
        return Cause([[next(names)]], random.normal(0, deviation, size), deviation, drifts)

    causes = [cause(_STRONGEST * rank**-_POWER) for rank in range(1, fields // 2 + 1)]
    if tangled:
        for rank in _COPIED_RANKS:
            causes[rank - 1].ways.append([next(names)])
        parity = np.add.outer(range(4), range(4)).ravel() % 2 * 2.0 - 1
        causes += [Cause([[next(names), next(names)]], parity * size, size) for size in _PAIR_DEVIATIONS]
        causes += [cause(deviation, 2000, drifts) for drifts, deviation in _DRIFTS]
    return causes + [cause(0) for _ in range(fields - sum(len(way) for each in causes for way in each.ways))]


def write_clicks(folder, rows, fields, click_rate, tangled, seed):
    """The three splits, and the truth about the test rows."""
    causes, random = causes_of(fields, tangled, seed), np.random.default_rng([seed, 1])
    sample = sum(cause.draw(_CHUNK, False, random)[1] for cause in causes)
    base = logit(click_rate) - np.log(np.exp(sample).mean())
    tallies = [np.zeros((2, 2 * len(cause.effects))) for cause in causes]
    folder.mkdir(parents=True, exist_ok=True)
    for split, size in {"train": rows, "valid": rows // 10, "test": _TEST_ROWS}.items():
        schema = pa.schema({"label": pa.bool_()} | {f"id_{number}": pa.int32() for number in range(fields)})
        with pq.ParquetWriter(folder / f"{split}.parquet", schema) as writer:
            for start in range(0, size, _CHUNK):
                drawn = [cause.draw(min(_CHUNK, size - start), split != "train", random) for cause in causes]
                chances = expit(base + sum(effects for _, effects, _ in drawn))
                labels = random.random(len(chances)) < chances
                columns = {name: ids for *_, own in drawn for name, ids in own.items()}
                writer.write_table(pa.table(columns | {"label": labels}, schema))
                for tally, (ids, effects, _) in zip(tallies, drawn, strict=True) if split == "train" else ():
                    tally += [np.bincount(ids, each, tally.shape[1]) for each in (labels, chances / np.exp(effects))]
    real = [
        (cause, tally, ids) for cause, tally, (ids, *_) in zip(causes, tallies, drawn, strict=True) if cause.deviation
    ]
    learned = np.stack([_likeliest(*tally, cause.deviation)[ids] for cause, tally, ids in real], dtype=np.float32)
    ways = json.dumps([cause.ways for cause, *_ in real])
    np.savez(folder / "truth.npz", learned=learned, chances=chances, ways=ways, lasts=[not c.drifts for c, *_ in real])


def _likeliest(clicks, expected, deviation):
    """Each id's effect, from its clicks and from those that the other causes alone would give. Newton's method."""
    effects = np.zeros(len(clicks))
    for _ in range(10):
        rates = expected * np.exp(effects)
        effects += (clicks - rates - effects / deviation**2) / (rates + deviation**-2)
    return effects


class RareClicks:
    """One such data set, which is written on first use."""

    def __init__(self, work, rows=4_000_000, fields=100, click_rate=0.01, tangled=False, seed=0):
        self.folder = Path(work, f"rare-{rows}-{fields}-{click_rate}-{'tangled' if tangled else 'plain'}-{seed}")
        if not (self.folder / "truth.npz").exists():
            write_clicks(self.folder, rows, fields, click_rate, tangled, seed)
        truth = np.load(self.folder / "truth.npz")
        self._learned, self._chances, self._lasts = truth["learned"], truth["chances"], truth["lasts"]
        self._ways = json.loads(str(truth["ways"]))
        self.keys = [f"data.{split}={self.folder}/{split}.parquet" for split in ("train", "valid", "test")]

    def auc(self, scores):
        """Of scores for the test rows."""
        return auc(self._chances, scores, np.ones(len(scores))).value

    def auc_with(self, fields):
        return self.auc(self._learned[[any(set(way) <= set(fields) for way in ways) for ways in self._ways]].sum(0))

    def best(self, count):
        """The lasting causes that teach most for each of their fields."""
        taught = self._learned.var(axis=1) * self._lasts / [len(ways[0]) for ways in self._ways]
        fields = []
        for cause in np.argsort(-taught)[: self._lasts.sum()]:
            fields += self._ways[cause][0] if len(fields) + len(self._ways[cause][0]) <= count else []
        return fields
