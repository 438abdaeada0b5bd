import itertools

import numpy as np
import pytest
import torch
from torchrec import KeyedTensor

from fieldcut.selection.budget import Budget
from fieldcut.selection.costs import Costs
from fieldcut.selection.elimination.schedule import Elimination
from fieldcut.selection.gates import FieldGates, keyed_uniform, name_keys
from fieldcut.selection.rivals.autofield import AutoField
from tests.helpers import table

CPU = torch.device("cpu")
COSTS = Costs([table(name, 10) for name in "abc"])


@pytest.mark.parametrize("keys", list(itertools.permutations(["a@deep", "b", "a@wide", "c@d"])))
@pytest.mark.parametrize("widths", [[4, 4, 4, 4], [8, 4, 1, 4]])
def test_gates_follow_names_not_positions(keys, widths):
    pooled = KeyedTensor(list(keys), widths, torch.ones(2, sum(widths)))
    gated = FieldGates(["a", "b", "c@d"])(pooled, torch.tensor([[2.0, 3.0, 5.0]]))
    assert {key: gated[key].unique().item() for key in keys} == {"a@deep": 2, "a@wide": 2, "b": 3, "c@d": 5}


def test_noise_is_uniform_independent_and_tied_to_its_keys():
    rows, columns = torch.arange(20_000), name_keys(["a", "b"])
    noise = keyed_uniform(rows, columns, 0)
    assert np.histogram(noise, 10, (0, 1))[0].tolist() == pytest.approx([4000] * 10, rel=0.06)
    others = torch.stack([noise[:, 0], noise[:, 1], noise[:, 0].roll(1), keyed_uniform(rows, columns, 1)[:, 0]])
    assert (torch.corrcoef(others) - torch.eye(4)).abs().max() < 0.03
    assert torch.equal(keyed_uniform(rows[5:9], columns.flip(0), 0), noise[5:9].flip(1))


def test_a_cold_gumbel_gate_opens_with_the_keep_probability():
    selector = AutoField(COSTS, Budget(), 10, 0, CPU, min_temperature=0.01)
    selector.load_state_dict({"step": 10, "logits": torch.tensor([0.1, 0.5, 0.8]).logit()})
    assert selector.gate_values(torch.arange(20_000)).mean(0).tolist() == pytest.approx([0.1, 0.5, 0.8], abs=0.015)


@pytest.mark.parametrize(("cooling", "steps", "last"), [(None, 50, 0.2), (None, 10**6, 0.2), (0.00005, 1000, 0.95)])
def test_the_temperature_fits_the_run_unless_a_rate_is_given(cooling, steps, last):
    selector = AutoField(COSTS, Budget(), steps, 0, CPU, cooling=cooling)
    assert selector.temperature == 1
    selector.load_state_dict({"step": steps})
    assert selector.temperature == pytest.approx(last)


def test_a_group_shares_a_gate_and_a_must_keep_field_stays_open():
    gates = Elimination(COSTS, Budget(keep=["c"], groups=[["a", "b"]]), 10, 0, CPU).gate_values(torch.arange(500))
    assert torch.equal(gates[:, 0], gates[:, 1]) and not gates[:, 0].all()
    assert gates[:, 2].all()
