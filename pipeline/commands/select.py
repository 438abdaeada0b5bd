"""`fieldcut select`: search, prune, retrain, verify, report."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from fieldcut import FieldcutError
from fieldcut.configs.jobs import SelectJob
from fieldcut.pipeline.base.cache import Cache
from fieldcut.pipeline.base.run_folder import RESULT, RunFolder
from fieldcut.pipeline.base.storage import Location, digest, load_document, save_document
from fieldcut.pipeline.clicks.budgeting import plan_budget
from fieldcut.pipeline.clicks.dataset import Dataset
from fieldcut.pipeline.clicks.holdout import search_rows
from fieldcut.pipeline.clicks.results import judged, over_tasks, tolerance_of
from fieldcut.pipeline.clicks.savings import footprint
from fieldcut.pipeline.clicks.search import search_fields
from fieldcut.pipeline.clicks.trials import Trials, Wanted
from fieldcut.pipeline.clicks.warnings import data_warnings, trial_warnings
from fieldcut.pipeline.commands.common import load_data, save_inferred
from fieldcut.pipeline.commands.dry_run import plan_elsewhere, show_estimate
from fieldcut.pipeline.data.fields.schema import Schema
from fieldcut.pipeline.report.page import write_page
from fieldcut.pipeline.report.terminal import show_selection
from fieldcut.pipeline.runtime.planning import check_names
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.training.trial_store import Trial
from fieldcut.selection.curve import Point, Search
from fieldcut.selection.explain import explain_fields
from fieldcut.selection.judging.comparison import compare, tally
from fieldcut.selection.judging.confirm import Attempt, confirm_cut
from fieldcut.selection.judging.difference import Difference
from fieldcut.selection.judging.metrics import entropy
from fieldcut.selection.judging.verdict import SIGNS
from fieldcut.selection.tables import Cut

_SEARCH = "search.json"
_SEARCH_FACTS = ("selector", "seconds", "training_seconds", "step_time_ratio", "gate_steps", "gates")


def run(job: SelectJob, world: World) -> None:
    if job.plans_elsewhere:
        return plan_elsewhere(job, world)
    folder = RunFolder("select", job, job.out, world)
    dataset = load_data(job, world)
    check_names(job.sharding, dataset.schema.configs())
    if job.dry_run:
        schema, _, budget = plan_budget(dataset, job.budget, job.model)
        return show_estimate(job, dataset, schema, world, bool(budget.limits))
    selection = Selection(job, dataset, folder, world)
    with folder.claimed(dataset.key):
        result = folder.load(RESULT)
        if result is None:
            save_inferred(dataset, folder)
            result = selection.carry_out()
            world.from_leader(lambda: write_page(result, folder / "report.html"))
            folder.save(RESULT, result)
            selection.trials.store.tidy()
    show_selection(result, folder.location)


class Selection:
    """Each stage is stored as it ends, so the same command picks up from there."""

    def __init__(self, job: SelectJob, dataset: Dataset, folder: RunFolder, world: World) -> None:
        self._job, self._dataset, self._folder, self._world = job, dataset, folder, world
        self.schema, self._costs, self.budget = plan_budget(dataset, job.budget, job.model)
        self._search_key = digest(dataset.key, self.schema.fingerprint)
        earlier = [Location.of(job.from_run)] if job.from_run else []
        self._earlier_search = self._load_search(earlier[0]) if earlier else None
        self.trials = Trials(dataset, job, world, [folder.location, *earlier], full=self.schema)

    def carry_out(self) -> dict[str, Any]:
        job, costs, seeds = self._job, self._costs, range(self._job.seed, self._job.seed + self._job.verdict.seeds)
        own = self._folder.load(_SEARCH)
        stored = own if own and own["key"] == self._search_key else self._earlier_search or self._search()
        self._folder.save(_SEARCH, stored)
        search = Search.from_plain(stored).under(self.budget, costs)
        decided = bool(self.budget.limits) or search.rejected is not None
        attempts = [] if decided else self._confirm(search)
        cleared = max((attempt.steps for attempt in attempts if attempt.cleared), default=0)
        cut = search.choose(self.budget, costs) if decided else search.cut_at(cleared, costs)
        pruned_schema, profile = self.schema.cut(cut), self._dataset.profile
        self._world.from_leader(lambda: pruned_schema.save(self._folder / "pruned.yaml"))

        wanted = [
            self._wanted(each, seed, with_model=each is cut and seed == job.seed)
            for each in (cut, None)
            for seed in seeds
        ]
        trained = self.trials.get_all(wanted, job.spread)
        pruned, full = trained[: len(seeds)], trained[len(seeds) :]
        result: dict[str, Any] = {
            "kept": list(cut.fields),
            "dropped": [name for name in costs.fields if name not in pruned_schema.fields],
            "banned": job.budget.ban,
            "shrunk": self._shrunk(pruned_schema),
            **(self._judge(full, pruned, cut) if seeds else {"full": {}, "pruned": {}, "verdict": None}),
            "budget": {
                "limits": dict(self.budget.limits),
                "tolerance": job.budget.tolerance,
                "metric": job.budget.metric,
            },
            "attempts": [dataclasses.asdict(attempt) for attempt in attempts],
            "fields": explain_fields(
                search,
                costs,
                cut,
                {name: field.worth_alone for name, field in profile.items()},
                {name: field.idle for name, field in profile.items()},
            ),
            "search": {key: stored[key] for key in _SEARCH_FACTS},
            "curve": self._curve(search, cut),
            "data": self._dataset.summary(),
            "warnings": data_warnings(self._dataset),
            **self._folder.provenance(),
        }
        for name, schema, trials in (("full", self.schema, full), ("pruned", pruned_schema, pruned)):
            result[name] |= footprint(schema, self._dataset, trials)
            if trials:
                result[name]["valid"] = [trial.record["valid"] for trial in trials]
                result["warnings"] += trial_warnings(f"The {name} model", trials[0])
        if pruned:
            self.trials.store.publish(pruned[0])
        return result

    def _train(self, cut: Cut | None, seed: int, with_model: bool = False) -> Trial:
        return self.trials.get_all([self._wanted(cut, seed, with_model)], self._job.spread)[0]

    def _wanted(self, cut: Cut | None, seed: int, with_model: bool) -> Wanted:
        schema = self.schema if cut is None else self.schema.cut(cut)
        title = (
            "the full model"
            if schema.fingerprint == self.schema.fingerprint
            else f"a cut of {len(schema.fields)} fields"
        )
        return Wanted(schema, seed, title, with_model)

    def _load_search(self, run: Location) -> dict[str, Any]:
        stored = load_document(run / _SEARCH)
        if stored["key"] != self._search_key:
            raise FieldcutError(f"The data or budget.ban differ from those of {run}. Search again, without from_run=.")
        return stored

    def _search(self) -> dict[str, Any]:
        job, may_be_the_model = self._job, not self.budget.limits
        # If no cut clears the tolerance, the first full model is the run's. The verdict needs the others in any case.
        seeds = range(job.seed, job.seed + max(job.verdict.seeds, may_be_the_model or not job.selection.model))
        self.trials.get_all(
            [self._wanted(None, seed, may_be_the_model and seed == job.seed) for seed in seeds], job.spread
        )
        return {"key": self._search_key} | search_fields(self.trials, self.schema, self._costs, self.budget, self._job)

    def _confirm(self, search: Search) -> list[Attempt]:
        valid, seed, tolerance = self.trials.valid, self._job.seed, tolerance_of(self._job.budget)
        unused = ~valid.leading(search_rows(len(valid)))
        full = self._train(None, seed).valid_scores
        if any(len(set(rows.labels)) < 2 for rows in valid.scored(full, among=unused)):
            raise FieldcutError("There are too few validation rows to confirm a cut. Use more, or set budget.fields.")

        def retrain(point: Point) -> Difference:
            pruned = self._train(search.cut_at(point.steps, self._costs), seed, with_model=True).valid_scores
            changes = [compare(rows, tolerance.metric) for rows in valid.scored(full, pruned, unused)]
            return min(changes, key=lambda change: SIGNS[tolerance.metric] * change.delta)

        base_entropy = entropy(self._dataset.click_rates("valid")[0])
        return confirm_cut(
            search.curve(self._costs), retrain, tolerance, base_entropy, len(self.trials.test) / unused.sum()
        )

    def _judge(self, full: Sequence[Trial], pruned: Sequence[Trial], cut: Cut) -> dict[str, Any]:
        labels, (before, after) = (
            self._dataset.labels,
            ([trial.test_scores for trial in side] for side in (full, pruned)),
        )
        of_tasks = (self.trials.test.scored(before, after, task) for task in range(len(labels)))
        result = over_tasks(labels, [judged(parts, tally(parts), tolerance_of(self._job.budget)) for parts in of_tasks])
        if cut == Cut(tuple(self._costs.fields)) and not self.budget.limits:
            result["verdict"] |= {"outcome": "inconclusive", "blockers": ["no cut cleared the tolerance"], "needs": {}}
        if self._dataset.test_reused and result["verdict"]["outcome"] != "worse":
            result["verdict"]["outcome"] = "inconclusive"
            result["verdict"]["blockers"].append("the test rows were also the validation rows that chose the cut")
        result["verdict"]["taken_on_these_rows"] = self._world.from_leader(lambda: self._count_verdict(cut))
        return result

    def _count_verdict(self, cut: Cut) -> int:
        """Each look at the test rows makes the next one less trustworthy, so runs that share a search keep count.

        An earlier run's folder is only read. Runs that start from it learn of each other through the cache.
        """
        job = self._job
        name = f"{digest(cut, job.model, job.train, job.seed, job.verdict, job.budget)}.json"
        search = digest(load_document(self._folder / _SEARCH))
        folders = [self._folder / "verdicts", Location.of(Cache(job.cache).entry("verdicts", search))]
        for folder in folders:
            save_document(folder / name, {"kept": list(cut.fields)})
        folders += [Location.of(job.from_run) / "verdicts"] if job.from_run else []
        earlier = {info.base_name: folder.at(info.path) for folder in folders for info in folder.files()}
        for base_name, location in earlier.items():
            if not (folders[0] / base_name).exists():
                location.copy_to(folders[0] / base_name)
        return len(earlier)

    def _shrunk(self, pruned: Schema) -> list[dict[str, Any]]:
        tables = {table.name: table for table in self.schema.tables}
        pairs = ((tables[table.name], table) for table in pruned.tables)
        return [
            {
                "table": new.name,
                "fields": new.feature_names,
                "before": [old.num_embeddings, old.embedding_dim],
                "after": [new.num_embeddings, new.embedding_dim],
                "data_types": [old.data_type, new.data_type],
            }
            for old, new in pairs
            if (old.num_embeddings, old.embedding_dim, old.data_type)
            != (new.num_embeddings, new.embedding_dim, new.data_type)
        ]

    def _curve(self, search: Search, cut: Cut) -> dict[str, Any]:
        points = [dataclasses.asdict(point) for point in search.curve(self._costs)]
        for point in points[1:]:
            point["move"] = dataclasses.asdict(search.steps[point["steps"] - 1].move)
        return {"rates": dict(search.rates), "points": points, "chosen": self._costs.of(cut)}
