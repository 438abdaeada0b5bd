import dataclasses
import itertools
import json

import numpy as np
import pytest
from torchrec import DataType

from fieldcut import FieldcutError
from fieldcut.selection.budget import Budget
from fieldcut.selection.costs import DIMENSIONS, Costs, Move
from fieldcut.selection.curve import Search, Step
from fieldcut.selection.judging.confirm import confirm_cut
from fieldcut.selection.judging.difference import Difference
from fieldcut.selection.judging.tolerance import Tolerance
from fieldcut.selection.sizes import smallest_type
from fieldcut.selection.tables import Cut, embedding_bytes
from tests.helpers import table

SHARED = [table("items", 1000, "item", "history"), table("user", 100), table("wide", 100, "user", width=1)]


def ranked(*names):
    steps = [Step(Move((name,)), worth=0.01 * (index + 1)) for index, name in enumerate(names)]
    return Search(steps, {"fields": 1})


def test_a_shared_table_is_freed_only_with_its_last_field():
    costs = Costs(SHARED)
    assert costs.of(Cut(("history", "user")))["memory"] == costs.of()["memory"]
    assert costs.of(Cut(("user",)))["memory"] == costs.of()["memory"] - 1000 * 64
    assert [(kept.name, kept.feature_names) for kept in Cut(("history",)).apply(SHARED)] == [("items", ["history"])]


def test_bytes_count_padding_and_the_data_type():
    assert embedding_bytes([table("wide", 10, width=1)]) == 160
    assert embedding_bytes([dataclasses.replace(table("half", 10), data_type=DataType.FP16)]) == 320
    assert embedding_bytes([dataclasses.replace(table("bytes", 10), data_type=DataType.INT8)]) == 200


def test_tables_are_rounded_after_harmful_fields_go_and_before_useful_ones_do():
    costs = Costs([table("noise", 100), table("small", 100), table("large", 200)])
    search = Search([Step(Move(("noise",)), -0.01), *ranked("small", "large").steps], {"memory": 1})

    def chosen(memory, bits):
        budget = Budget({"memory": memory}, bits=bits)
        cut = search.under(budget, costs).choose(budget, costs)
        return cut.fields, cut.data_types

    assert chosen(300 * 64, 16) == (("small", "large"), {})
    assert chosen(200 * 64, 16) == (("small", "large"), {"large": "FP16"})
    assert chosen(120 * 64, 16) == (("large",), {"large": "FP16"})
    assert chosen(120 * 64, 8) == (("small", "large"), {"small": "FP16", "large": "INT8"})


@pytest.mark.parametrize("seed", range(200))
def test_a_budget_is_never_exceeded_and_refused_only_if_no_cut_meets_it(seed):
    random, names = np.random.default_rng(seed), list("abcdef")
    tables = [table("ab", 500, "a", "b"), *(table(name, int(random.integers(4, 900))) for name in "cdef")]
    costs = Costs(tables, dict(zip(names, random.integers(1, 9, 6), strict=True)), {n: random.random() for n in names})
    dimensions = random.choice(DIMENSIONS, random.integers(1, 4), replace=False)
    limits = {key: costs.of()[key] * random.uniform(0.1, 0.9) for key in dimensions}
    keep, group = (random.choice(names, size, replace=False).tolist() for size in (random.integers(2), 2))
    budget = Budget(limits, keep, [group], bits=(32, 16, 8)[seed % 3])

    def lawful(fields):
        rounded = {each.name: smallest_type(16, budget.bits) for each in tables}
        together = (group[0] in fields) == (group[1] in fields)
        return together and set(keep) <= set(fields) and budget.fits(costs.of(Cut(fields, data_types=rounded)))

    search = ranked(*random.permutation(names).tolist()).under(budget, costs)
    if any(lawful(fields) for size in range(1, 7) for fields in itertools.combinations(names, size)):
        cut = search.choose(budget, costs)
        assert cut.fields and lawful(cut.fields)
        assert costs.of(cut)["memory"] == embedding_bytes(cut.apply(tables))
    else:
        with pytest.raises(FieldcutError, match="cannot be met"):
            search.choose(budget, costs)


def test_room_left_by_a_large_field_goes_to_small_ones():
    costs = Costs([table("small", 10), table("large", 1000), table("best", 10)])
    assert ranked("small", "large", "best").choose(Budget({"memory": 2000}), costs).fields == ("small", "best")


def test_another_kind_of_budget_reorders_by_worth_per_cost():
    costs, budget = Costs([table("a", 400), table("b", 400), table("c", 900)]), Budget({"memory": 950 * 64})
    search = Search([Step(Move((name,)), 0.01 + index / 1000) for index, name in enumerate("abc")], {"fields": 1})
    assert search.under(budget, costs).choose(budget, costs).fields == ("a", "b")


def test_a_search_survives_being_stored():
    search = Search([Step(Move((), "t", "rows", 8), 0.1), Step(Move(("a", "b")), 0.2, 0.01, 0.3, "c")], {"memory": 1})
    assert Search.from_plain(json.loads(json.dumps(dataclasses.asdict(search)))).steps == search.steps


def confirmed(estimates, measured, error=5e-5, growth=1):
    return confirm_cut(estimates, lambda steps: Difference(-measured[steps], error, 9999, 0, 1, 0), Tolerance(), growth)


def test_a_lucky_retraining_on_few_rows_does_not_overrule_the_estimate():
    attempts = confirmed([0, 0, 0.0002, 0.0006, 0.0008], [-0.0005] * 5, error=0.0006, growth=7)
    assert [(attempt.steps, attempt.cleared) for attempt in attempts] == [(2, True), (3, False)]


def test_a_cut_at_the_boundary_is_not_chosen():
    losses = [0, 0, 0.0003, 0.00095, 0.02]
    assert max(attempt.steps for attempt in confirmed(losses, losses) if attempt.cleared) == 2


def test_a_hopeful_estimate_is_corrected_within_three_retrainings():
    attempts = confirmed([0] * 17, [0] * 9 + [0.005] * 8)
    assert len(attempts) <= 3 and not attempts[0].cleared
    assert 0 < max(attempt.steps for attempt in attempts if attempt.cleared) <= 8


def test_a_wary_estimate_is_tried_anyway():
    attempts = confirmed([0, 0, 0.0015, 0.03], [0, 0, 0, 0.03])
    assert max(attempt.steps for attempt in attempts if attempt.cleared) == 2


def test_when_every_cut_loses_too_much_none_clears():
    attempts = confirmed([0, 0.01, 0.02], [0, 0.01, 0.02])
    assert attempts and not any(attempt.cleared for attempt in attempts)
