"""The default selector in a plain loop, on an unsharded collection, with no process group of its own."""

import pytest
import torch
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor

from fieldcut import FieldcutError
from fieldcut.selection.budget import Budget
from fieldcut.selection.click_counts import ClickCounts
from fieldcut.selection.costs import Costs, Move
from fieldcut.selection.curve import Search, Step
from fieldcut.selection.elimination.counted import Counted, EffectMoments, lasting_shares
from fieldcut.selection.elimination.overlap import overlaps
from fieldcut.selection.elimination.pairs import pair_worths
from fieldcut.selection.elimination.schedule import Elimination
from fieldcut.selection.rows import Rows
from fieldcut.selection.selector import Probe
from tests.helpers import table

ROWS = 6000


@pytest.fixture
def ids():
    torch.manual_seed(0)
    user = torch.randint(400, (ROWS,))
    columns = {"user": user, "zip": user // 2, "gender": user % 2, "twin": 399 - user}
    columns |= {"left": torch.randint(4, (ROWS,)), "right": torch.randint(4, (ROWS,))}
    return columns | {f"noise{size}": torch.randint(size, (ROWS,)) for size in range(2, 60)}


def probe_of(ids, chances, head=lambda pooled: pooled.values().sum(dim=1) * 0):
    tables = [table(name, 400, width=8) for name in ids]
    lengths = torch.ones(ROWS * len(ids), dtype=torch.int32)
    features = KeyedJaggedTensor(list(ids), torch.cat(list(ids.values())), lengths=lengths)
    rows = Rows(features, chances.bernoulli()[:, None], torch.ones(ROWS, 1))
    return Probe(rows, EmbeddingBagCollection(tables), lambda pooled: head(pooled)[:, None]), Costs(tables)


def test_an_unlearned_pair_is_found_at_about_its_worth_and_copies_are_not_pairs(ids):
    together = torch.where(ids["left"] % 2 == ids["right"] % 2, 0.15, -0.15)
    probe, _ = probe_of(ids, 0.5 + together + (ids["gender"] - 0.5) * 0.2)
    assert pair_worths([probe.rows]) == {("left", "right"): pytest.approx(0.04, abs=0.015)}


def test_overlaps_say_how_nearly_a_determined_field_is_a_copy(ids):
    found = overlaps([probe_of(ids, torch.full((ROWS,), 0.5))[0]])
    assert set(found) == {"user", "twin", "zip", "gender"}
    assert [found[name]["user"] for name in ("twin", "zip", "gender")] == pytest.approx([1, 0.5, 0], abs=0.12)


@pytest.mark.parametrize("pace", [0.1, 1])
def test_the_curve_drops_every_field_once_at_any_pace(ids, pace):
    probe, costs = probe_of(ids, torch.full((ROWS,), 0.5), lambda pooled: pooled.values().mean(dim=1))
    selector = Elimination(costs, Budget(), 2, 0, torch.device("cpu"), pace=pace)
    selector.after_step([probe])
    assert sorted(step.move.fields[0] for step in selector.finish([probe]).steps) == sorted(ids)


def test_a_model_that_gives_nan_stops_the_search(ids):
    probe, costs = probe_of(ids, torch.full((ROWS,), 0.5), lambda pooled: pooled.values().sum(dim=1) * torch.nan)
    with pytest.raises(FieldcutError, match="not finite"):
        Elimination(costs, Budget(), 2, 0, torch.device("cpu")).finish([probe])


def test_a_model_that_gives_nan_only_without_a_field_stops_the_search(ids):
    def by_direction(pooled):
        fields = pooled.values().unflatten(1, (-1, 8))
        return (fields / fields.norm(dim=2, keepdim=True)).mean(dim=(1, 2))

    probe, costs = probe_of(ids, torch.full((ROWS,), 0.5), by_direction)
    with pytest.raises(FieldcutError, match="when a field is left out"):
        Elimination(costs, Budget(), 2, 0, torch.device("cpu")).finish([probe])


def test_fields_that_went_together_share_their_loss():
    costs = Costs([table("shared", 9, "a", "b"), table("c", 9)])
    search = Search([Step(Move(("a", "b")), 0.2, auc_loss=0.1), Step(Move(("c",)), 0.5)], Budget().rates(costs))
    assert search.under(Budget(), costs).curve(costs)[-1].auc_loss == pytest.approx(0.1)


def test_fields_that_depend_on_each_other_are_no_pair_for_their_separate_effects(ids):
    near = torch.where(torch.rand(ROWS) < 0.25, ids["left"], ids["right"])
    chances = (2.5 * (ids["left"] == 0) + 2.5 * (near == 1) - 2).sigmoid()
    assert not pair_worths([probe_of({"left": ids["left"], "near": near}, chances)[0].rows])


def test_counts_tell_a_weak_field_from_noise_and_one_that_lasts_from_one_that_does_not():
    torch.manual_seed(0)
    effects, sizes = torch.tensor([1.0, -1.0]).repeat(50), {"weak": 100, "drifting": 100, "noise": 5000}

    def rows(count, drift):
        ids = {name: torch.randint(size, (count,)) for name, size in sizes.items()}
        logits = 0.15 * effects[ids["weak"]] + 0.4 * drift * effects[ids["drifting"]] - 3.5
        features = KeyedJaggedTensor(list(ids), torch.cat([*ids.values()]), lengths=torch.ones(3 * count).int())
        return Rows(features, logits.sigmoid().bernoulli()[:, None], torch.ones(count, 1))

    counts, training = ClickCounts(sizes, 1, torch.device("cpu")), rows(500_000, drift=1)
    counts.add(training, training.items())
    weak, drifting, noise = counts.effects().variances[:, 0].tolist()
    assert weak == pytest.approx(0.017, abs=0.006) and drifting > 0.1 and noise < weak / 20
    shares = lasting_shares(counts.effects(), [rows(200_000, drift=0)])
    assert shares[0] > 0.3 and shares[1] == pytest.approx(-1, abs=0.25)


@pytest.mark.parametrize("seed", range(5))
def test_a_field_with_one_id_on_all_validation_rows_is_worth_nothing_by_its_counts(seed):
    torch.manual_seed(seed)

    def rows(days):
        day, ad = torch.randint(days, (ROWS,)), torch.randint(4, (ROWS,))
        features = KeyedJaggedTensor(["day", "ad"], torch.cat([day, ad]), lengths=torch.ones(2 * ROWS).int())
        return Rows(features, (day / 2 + ad / 2 - 2).sigmoid().bernoulli()[:, None], torch.ones(ROWS, 1))

    counts, training, validation = ClickCounts({"day": 5, "ad": 4}, 1, torch.device("cpu")), rows(5), [rows(1)]
    counts.add(training, training.items())
    effects = counts.effects()
    surgeons = EffectMoments(effects, validation, [[5, 4]]).surgeons([0, 1])
    counted = Counted(surgeons, lasting_shares(effects, validation))
    assert abs(counted.worth([0])) < 1e-5 and 0.01 < counted.worth([1]) < 0.04
