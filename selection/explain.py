"""Why each field stayed or went, and how sure that is."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fieldcut.selection.budget import weigh
from fieldcut.selection.costs import Costs, Ledger, Move
from fieldcut.selection.curve import Search, Step, worth_per_cost
from fieldcut.selection.tables import Cut

_DRAWS = 200


def explain_fields(
    search: Search,
    costs: Costs,
    cut: Cut,
    worth_alone: Mapping[str, float],
    idle: Mapping[str, str | None],
    within_groups: bool = False,
) -> list[dict[str, Any]]:
    """One entry per field, from the last that the search would drop to the first.

    `worth_alone` is the log loss that each field saves with no other, or 0 if that is within noise.
    `idle` says why a field can tell nothing, if its values alone show that.
    `keep_chance` is how often the field stays when every worth is redrawn within its standard error.
    """
    full, kept = Ledger(costs), set(cut.fields)
    drops = [step for step in reversed(search.steps) if step.move.fields]
    searched = {name for step in drops for name in step.move.fields}
    entries: list[dict[str, Any]] = [
        {"name": name, "kept": True, "reason": "must stay", "worth": None, "error": None, "keep_chance": 1.0}
        for name in costs.fields
        if name not in searched
    ]
    for step, chance in zip(drops, _keep_chances(drops, search, costs, kept), strict=True):
        entries += [
            {
                "name": name,
                "kept": name in kept,
                "reason": "kept"
                if name in kept
                else idle.get(name) or _reason(step, worth_alone.get(name, 0), kept, within_groups),
            }
            | {"worth": step.worth, "error": step.error, "keep_chance": chance}
            for name in step.move.fields
        ]
    return [entry | {"cost": full.saving(Move((entry["name"],)))} for entry in entries]


def _reason(step: Step, worth_alone: float, kept: set[str], within_groups: bool) -> str:
    if step.partner and step.partner not in kept:
        return f"helps only with {step.partner}"
    if worth_alone and step.worth < worth_alone / 4:
        return "little help within groups" if within_groups else f"covered by {step.closest or 'other fields'}"
    return "too costly" if worth_alone or step.worth > 2 * step.error else "no signal"


def _keep_chances(drops: list[Step], search: Search, costs: Costs, kept: set[str]) -> list[float | None]:
    if not any(step.error for step in drops):
        return [None] * len(drops)
    ledger, savings = Ledger(costs), {}
    for step in search.steps:
        savings[step.move] = weigh(ledger.saving(step.move), search.rates)
        ledger.apply(step.move)
    places = sum(step.move.fields[0] in kept for step in drops)
    worths, errors = np.array([(step.worth, step.error) for step in drops]).T
    draws = np.random.default_rng(0).normal(worths, errors, (_DRAWS, len(drops)))
    values = np.vectorize(worth_per_cost)(draws, [savings[step.move] for step in drops])
    return ((-values).argsort(axis=1).argsort(axis=1) < places).mean(axis=0).tolist()
