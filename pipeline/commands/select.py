"""`fieldcut select`: search, prune, retrain, verify, report."""

import dataclasses
import functools
import math
from typing import Any

from fieldcut import FieldcutError
from fieldcut.configs.jobs import SelectJob
from fieldcut.pipeline.base.cache import Cache
from fieldcut.pipeline.base.console import say
from fieldcut.pipeline.base.run_folder import RESULT, RunFolder
from fieldcut.pipeline.base.storage import Location, digest, load_document, save_document
from fieldcut.pipeline.clicks.budgeting import plan_budget
from fieldcut.pipeline.clicks.cuts import try_cut
from fieldcut.pipeline.clicks.dataset import Dataset
from fieldcut.pipeline.clicks.folds import Folds
from fieldcut.pipeline.clicks.holdout import search_rows
from fieldcut.pipeline.clicks.results import tolerance_of
from fieldcut.pipeline.clicks.retraining import Retraining, wanted
from fieldcut.pipeline.clicks.search import SEARCH, search_fields, search_key
from fieldcut.pipeline.clicks.trials import Trials
from fieldcut.pipeline.commands.common import load_data, save_inferred
from fieldcut.pipeline.commands.dry_run import Work, plan_elsewhere, show_estimate
from fieldcut.pipeline.commands.tracking import tracked
from fieldcut.pipeline.data.fields.schema import Schema
from fieldcut.pipeline.data.sources.values import Array
from fieldcut.pipeline.report.page import write_page
from fieldcut.pipeline.report.terminal import show_selection
from fieldcut.pipeline.report.words import deciding_change
from fieldcut.pipeline.runtime.planning import check_names
from fieldcut.pipeline.runtime.world import World
from fieldcut.selection.curve import Search
from fieldcut.selection.explain import explain_fields
from fieldcut.selection.judging.comparison import compare, tally
from fieldcut.selection.judging.confirm import Attempt, confirm_cut
from fieldcut.selection.judging.difference import Difference
from fieldcut.selection.judging.looks import Look, plan_looks
from fieldcut.selection.judging.metrics import entropy
from fieldcut.selection.judging.scored import Parts
from fieldcut.selection.tables import Cut

_SEARCH_FACTS = ("selector", "seconds", "training_seconds", "step_time_ratio", "gate_steps", "gates", "rows")


def run(job: SelectJob, world: World) -> None:
    if job.plans_elsewhere:
        return plan_elsewhere(job, world)
    folder = RunFolder("select", job, job.out, world)
    dataset = load_data(job, world)
    check_names(job.sharding, dataset.schema.configs())
    selection = Selection(job, dataset, folder, world)
    if job.dry_run:
        return show_estimate(job, dataset, selection.schema, world, selection.work)
    with tracked(folder.location, job.mlflow, world), folder.claimed(dataset.key):
        result = folder.load(RESULT)
        if result is None:
            save_inferred(dataset, folder)
            result = selection.carry_out()
            world.from_leader(lambda: write_page(result, folder / "report.html"))
            folder.save(RESULT, result)
            selection.trials.store.tidy()
    show_selection(result, folder.location)


class Selection:
    """One run of `select`. Each stage is stored as it ends, so the same command picks up from there."""

    def __init__(self, job: SelectJob, dataset: Dataset, folder: RunFolder, world: World) -> None:
        self._job, self._dataset, self._folder, self._world = job, dataset, folder, world
        self.schema, self._costs, self.budget = plan_budget(dataset, job.budget, job.model)
        self._key, self._within_groups = search_key(dataset, self.schema), job.budget.metric == "gauc"
        self._earlier = [Location.of(job.from_run)] if job.from_run else []
        self._earlier_search = self._load_search(self._earlier[0]) if self._earlier else None
        self._folds = Folds(dataset, job.data, job.verdict, tolerance_of(job.budget), Cache(job.cache), world)

    @functools.cached_property
    def trials(self) -> Trials:
        return Trials(self._dataset, self._job, self._world, [self._folder.location, *self._earlier], full=self.schema)

    @property
    def work(self) -> Work:
        earlier = self._earlier_search
        looks = self._looks(earlier.get("folds", 1) if earlier else self._folds.count_after_search)
        return Work(looks, 0 if earlier else 1, not self.budget.limits)

    def carry_out(self) -> dict[str, Any]:
        job, costs = self._job, self._costs
        own = self._folder.load(SEARCH)
        stored = own if own and own["key"] == self._key else self._earlier_search or self._search()
        self._folder.save(SEARCH, stored)
        search, looks = Search.from_plain(stored).under(self.budget, costs), self._looks(stored.get("folds", 1))
        decided = bool(self.budget.limits) or search.rejected is not None
        attempts = [] if decided else self._confirm(search, stored.get("folds", 1), looks[-1])
        cleared = max((attempt.steps for attempt in attempts if attempt.cleared), default=0)
        cut = search.choose(self.budget, costs) if decided else search.cut_at(cleared, costs)
        pruned_schema, profile = self.schema.cut(cut), self._dataset.profile
        self._world.from_leader(lambda: pruned_schema.save(self._folder / "pruned.yaml"))

        models, tolerance = (self.schema, pruned_schema), tolerance_of(job.budget)
        retraining = Retraining(self.trials, self._folds, *models, tolerance, job.seed, job.spread)
        result = try_cut(retraining, looks, job.budget.ban)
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
                self._within_groups,
            ),
            "search": {key: stored.get(key) for key in _SEARCH_FACTS},
            "curve": self._curve(search, cut, attempts, verdict),
            **self._folder.provenance(),
        }

    def _looks(self, folds: int) -> list[Look]:
        """The looks that the verdict may take. `folds` is the number that the search kept away from."""
        return plan_looks(self._job.verdict.seeds, min(folds, self._folds.count))

    def _load_search(self, run: Location) -> dict[str, Any]:
        stored = load_document(run / SEARCH)
        if stored["key"] != self._key:
            raise FieldcutError(f"The data or budget.ban differ from those of {run}. Search again, without from_run=.")
        if stored.get("within_groups", False) != self._within_groups:
            raise FieldcutError(f"{run} was searched for another budget.metric. Search again, without from_run=.")
        return stored

    def _search(self) -> dict[str, Any]:
        job, may_be_the_model, folds = self._job, not self.budget.limits, self._folds.count_after_search
        # If no cut clears the tolerance, the first full model is the run's. The verdict needs the others in any case.
        seeds = max(self._looks(folds)[0].seeds, may_be_the_model or not job.selection.model)
        self.trials.get_all(
            [wanted(self.schema, self.schema, job.seed + n, may_be_the_model and not n) for n in range(seeds)],
            job.spread,
        )
        rows = self._folds.for_search(folds)
        about = {"key": self._key, "data_key": self._dataset.key, "folds": folds, "within_groups": self._within_groups}
        about["rows"] = (rows or self._dataset).splits["train"].rows
        if rows:
            say(
                f"The test rows are few, so the search learns from {about['rows']:,} rows and leaves the rest to judge."
            )
        return about | search_fields(self.trials, self.schema, self._costs, self.budget, job, rows)

    def _confirm(self, search: Search, folds: int, last: Look) -> list[Attempt]:
        """Retrain points of the curve to find a safe one.

        That is done on the rows that were left to the search, since it is part of choosing the cut.
        """
        job, rows, tolerance = self._job, self._folds.for_search(folds), tolerance_of(self._job.budget)
        trials = self.trials.of_data(rows, self.schema) if rows else self.trials

        def scores(schema: Schema, with_model: bool) -> Array:
            model = wanted(schema, self.schema, job.seed, with_model, " on the search's rows" * bool(rows))
            return trials.get_all([model], job.spread)[0].valid_scores

        valid, full = trials.valid, scores(self.schema, False)
        unused = ~valid.leading(search_rows(len(valid)))
        of_tasks = (tally(Parts.of(own))[0][0] for own in valid.scored(full, among=unused) if len(own.labels))
        if sum(not math.isnan(model.values[tolerance.tallied]) for model in of_tasks) < len(self._dataset.labels):
            raise FieldcutError("There are too few validation rows to confirm a cut. Use more, or set budget.fields.")

        def retrain(steps: int) -> Difference:
            pruned = scores(self.schema.cut(search.cut_at(steps, self._costs)), not rows)
            changes = [compare(own, tolerance.tallied) for own in valid.scored(full, pruned, unused)]
            return min(changes, key=lambda change: tolerance.gain(change.delta))

        growth = len(self.trials.test) * last.folds / self._folds.inflation(last.folds) / int(unused.sum())
        estimates = [-tolerance.gain(self._estimate(at.auc_loss, at.logloss_rise)) for at in search.curve(self._costs)]
        return confirm_cut(estimates, retrain, tolerance, growth, self._folds.floor * tolerance.loss / last.folds)

    def _count_verdict(self, cut: Cut) -> int:
        """Record this verdict, and return how many there have been.

        Each look at the test rows makes the next one less trustworthy, so runs that share a search keep count.

        An earlier run's folder is only read. Runs that start from it learn of each other through the cache.
        """
        job = self._job
        name = f"{digest(cut, job.model, job.train, job.seed, job.verdict, job.budget)}.json"
        search = digest(load_document(self._folder / SEARCH))
        folders = [self._folder / "verdicts", Location.of(Cache(job.cache).entry("verdicts", search))]
        for folder in folders:
            save_document(folder / name, {"kept": list(cut.fields)})
        folders += [Location.of(job.from_run) / "verdicts"] if job.from_run else []
        earlier = {info.base_name: folder.at(info.path) for folder in folders for info in folder.files()}
        for base_name, location in earlier.items():
            if not (folders[0] / base_name).exists():
                location.copy_to(folders[0] / base_name)
        return len(earlier)

    def _estimate(self, auc_loss: float, logloss_rise: float) -> float:
        return tolerance_of(self._job.budget).estimate(
            auc_loss, logloss_rise, entropy(self._dataset.click_rates("valid")[0])
        )

    def _curve(
        self, search: Search, cut: Cut, attempts: list[Attempt], verdict: dict[str, Any] | None
    ) -> dict[str, Any]:
        """The curve for `result.json`, with each cut that was retrained, and what the search had expected of it."""
        points = {
            point.steps: dataclasses.asdict(point) | {"estimate": self._estimate(point.auc_loss, point.logloss_rise)}
            for point in search.curve(self._costs)
        }
        for steps in points.keys() - {0}:
            points[steps]["move"] = dataclasses.asdict(search.steps[steps - 1].move)
        retrained = [
            {key: points[each.steps][key] for key in ("totals", "estimate")} | {"rows": "validation"} | each.change
            for each in attempts
        ]
        chosen = self._costs.of(cut)
        if verdict and verdict["changes"]:
            estimate = self._estimate(*search.losses_of(cut, self._costs))
            retrained.append({"totals": chosen, "estimate": estimate, "rows": "test", **deciding_change(verdict)})
        return {"rates": dict(search.rates), "points": list(points.values()), "chosen": chosen, "retrained": retrained}
