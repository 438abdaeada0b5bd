"""From `budget.*` settings to the costs and rules of a search, checked before any training."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from fieldcut import FieldcutError
from fieldcut.configs.checks import parse_bytes, suggest
from fieldcut.configs.jobs import BudgetSettings, FieldRules
from fieldcut.configs.model_settings import ModelSettings
from fieldcut.pipeline.clicks.dataset import Dataset
from fieldcut.pipeline.clicks.network import schema_for
from fieldcut.pipeline.data.fields.schema import Schema
from fieldcut.selection.budget import Budget
from fieldcut.selection.costs import Costs
from fieldcut.selection.sizes import BITS
from fieldcut.selection.tables import Cut, embedding_bytes


def full_schema(dataset: Dataset, settings: FieldRules, model: ModelSettings) -> Schema:
    """The schema of the full model, which lacks the banned fields and has no leak."""
    check_fields(dataset.schema, {"budget.ban": settings.ban, "budget.allow": settings.allow})
    settings.check_groups("group" in dataset.extras)
    allowed = tuple(name for name in dataset.schema.fields if name not in settings.ban)
    if not allowed:
        raise FieldcutError("budget.ban names every field. Leave at least one.")
    _refuse_leaks(dataset, [name for name in allowed if name not in settings.allow])
    return schema_for(dataset.schema.cut(Cut(allowed)), vars(model))


def plan_budget(dataset: Dataset, settings: BudgetSettings, model: ModelSettings) -> tuple[Schema, Costs, Budget]:
    """The full model, with its costs and its budget."""
    grouped = [name for group in settings.groups for name in group]
    check_fields(dataset.schema, {"budget.keep": settings.keep, "budget.groups": grouped}, settings.ban)
    check_fields(dataset.schema, {"budget.prices": list(settings.prices)})
    schema = full_schema(dataset, settings, model)
    allowed = tuple(schema.fields)
    tables = schema.configs()
    lookups = {name: dataset.profile[name].lookups for name in allowed}
    costs = Costs(tables, lookups, _prices(allowed, settings), {name: twin.name for name, twin in schema.twins.items()})

    memory = settings.memory and parse_bytes("budget.memory", settings.memory, embedding_bytes(tables))
    limits = {"fields": settings.fields, "memory": memory, "lookups": settings.lookups, "price": settings.price}
    # A row id or a constant takes next to no bytes, so a memory budget alone would keep it.
    idle = [name for name in allowed if memory and dataset.profile[name].idle]
    budget = Budget({key: limit for key, limit in limits.items() if limit}, settings.keep, settings.groups, idle=idle)
    if memory and settings.shrink:
        uses = Counter(name for table in schema.tables for name in table.feature_names)
        narrowable = {table.name for table in schema.tables if all(uses[name] == 1 for name in table.feature_names)}
        shrinkable = {table.name: table.unseen_id for table in schema.tables if table.ids == "vocabulary"}
        bits = BITS[(settings.precision or "fp16").upper()]
        budget = dataclasses.replace(budget, shrinkable=shrinkable, narrowable=narrowable, bits=bits)
    budget.check(costs)
    return schema, costs, budget


def check_fields(schema: Schema, named: Mapping[str, Sequence[str]], banned: Collection[str] = ()) -> None:
    """Refuse a name that is no field. `named` holds the fields that each key names."""
    for key, names in named.items():
        for name in names:
            if name not in schema.fields:
                raise FieldcutError(f"{key} names '{name}', which is not a field. {suggest(name, schema.fields)}")
            if name in banned:
                raise FieldcutError(f"'{name}' is in both budget.ban and {key}. Remove it from one.")


def _refuse_leaks(dataset: Dataset, names: list[str]) -> None:
    if leaks := [name for name in names if dataset.profile[name].leak]:
        listed = ",".join(leaks)
        raise FieldcutError(
            "; ".join(f"'{name}' {dataset.profile[name].leak}" for name in leaks[:5]) + ". "
            f"That looks like a leak. Add budget.ban=[{listed}], or budget.allow=[{listed}] "
            "if it is known at serving time."
        )


def _prices(names: tuple[str, ...], settings: BudgetSettings) -> dict[str, float]:
    unpriced = [name for name in names if name not in settings.prices]
    if unpriced and settings.default_price is None and (settings.prices or settings.price):
        raise FieldcutError(
            f"'{unpriced[0]}' has no price. Add budget.prices.{unpriced[0]}=, or budget.default_price=."
        )
    return {name: settings.prices.get(name, settings.default_price or 0) for name in names}
