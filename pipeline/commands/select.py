"""`fieldcut select`: search, prune, retrain, verify, report."""

import dataclasses
from typing import Any

from fieldcut import FieldcutError
from fieldcut.configs.jobs import SelectJob
from fieldcut.pipeline.base.cache import Cache
from fieldcut.pipeline.base.run_folder import RESULT, RunFolder
from fieldcut.pipeline.base.storage import Location, digest, load_document, save_document
from fieldcut.pipeline.clicks.budgeting import plan_budget
from fieldcut.pipeline.clicks.cuts import try_cut, wanted
from fieldcut.pipeline.clicks.dataset import Dataset
from fieldcut.pipeline.clicks.holdout import search_rows
from fieldcut.pipeline.clicks.results import tolerance_of
from fieldcut.pipeline.clicks.search import search_fields
from fieldcut.pipeline.clicks.trials import Trials
from fieldcut.pipeline.commands.common import load_data, save_inferred
from fieldcut.pipeline.commands.dry_run import plan_elsewhere, show_estimate
from fieldcut.pipeline.report.page import write_page
from fieldcut.pipeline.report.terminal import show_selection
from fieldcut.pipeline.runtime.planning import check_names
from fieldcut.pipeline.runtime.world import World
from fieldcut.pipeline.training.trial_store import Trial
from fieldcut.selection.curve import Point, Search
from fieldcut.selection.explain import explain_fields
from fieldcut.selection.judging.comparison import compare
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
        job, costs = self._job, self._costs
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

        result = try_cut(self.trials, self.schema, pruned_schema, job)
        result["budget"]["limits"] = dict(self.budget.limits)
        if verdict := result["verdict"]:
            if cut == Cut(tuple(costs.fields)) and not self.budget.limits:
                verdict |= {"outcome": "inconclusive", "blockers": ["no cut cleared the tolerance"], "needs": {}}
            verdict["taken_on_these_rows"] = self._world.from_leader(lambda: self._count_verdict(cut))
        return result | {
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
            **self._folder.provenance(),
        }

    def _train(self, cut: Cut | None, seed: int, with_model: bool = False) -> Trial:
        schema = self.schema if cut is None else self.schema.cut(cut)
        return self.trials.get_all([wanted(schema, self.schema, seed, with_model)], self._job.spread)[0]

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
            [wanted(self.schema, self.schema, seed, may_be_the_model and seed == job.seed) for seed in seeds],
            job.spread,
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

    def _curve(self, search: Search, cut: Cut) -> dict[str, Any]:
        points = [dataclasses.asdict(point) for point in search.curve(self._costs)]
        for point in points[1:]:
            point["move"] = dataclasses.asdict(search.steps[point["steps"] - 1].move)
        return {"rates": dict(search.rates), "points": points, "chosen": self._costs.of(cut)}
