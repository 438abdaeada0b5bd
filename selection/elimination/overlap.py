"""Find fields whose ids another field determines, as a user determines a postcode.

A trained model leans on both of two near-copies, in ways that rescaling cannot undo. A retrained one needs only one.
"""

from collections.abc import Sequence

import torch

from fieldcut.selection.ranks import sum_over_ranks
from fieldcut.selection.selector import Probe

_PROBES, _PAIRS, _MIN_DISAGREEMENTS = 8, 256, 50
_DETERMINED = 0.97


def overlaps(probes: Sequence[Probe]) -> dict[str, dict[str, float]]:
    """For each such field, the fields that determine it, and how nearly it determines them in turn, from 0 to 1.

    Only fields with one id in every row take part.
    """
    probes, keys = probes[:_PROBES], probes[0].features.keys()
    uneven = sum((probe.features.lengths().view(len(keys), -1)[:, : len(probe.labels)] != 1).sum(1) for probe in probes)
    uneven = torch.as_tensor(uneven)
    sum_over_ranks([uneven])
    names = [name for name, count in zip(keys, uneven.tolist(), strict=True) if not count]
    if len(names) < 2:
        return {}
    per_probe = ((probe.features.to_dict(), len(probe.labels)) for probe in probes)
    ids = torch.cat([torch.stack([bags[name].values()[:rows] for name in names], dim=1) for bags, rows in per_probe])

    # Row g counts, among pairs of rows that agree on field g, those that differ in each field. The last row is chance.
    differing, pairs = ids.new_zeros(len(names) + 1, len(names)), ids.new_zeros(len(names) + 1, 1)
    for given, column in enumerate([*ids.T, ids.new_zeros(len(ids))]):
        values, order = column.sort(stable=True)
        firsts = (values[1:] == values[:-1]).nonzero().flatten()
        firsts = firsts[:: len(firsts) // _PAIRS + 1]
        differing[given], pairs[given] = (ids[order[firsts]] != ids[order[firsts + 1]]).sum(0), len(firsts)
    sum_over_ranks([differing, pairs])
    by_chance = pairs[:-1] * differing[-1] / pairs[-1].clamp(min=1)
    explained = torch.where(by_chance >= _MIN_DISAGREEMENTS, 1 - differing[:-1] / by_chance, 0).fill_diagonal_(0)

    found: dict[str, dict[str, float]] = {}
    for given, determined in (explained >= _DETERMINED).nonzero().tolist():
        found.setdefault(names[determined], {})[names[given]] = max(explained[determined, given].item(), 0)
    return found
