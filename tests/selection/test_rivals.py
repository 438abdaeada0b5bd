"""The rival selectors' scores against their definitions."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor

from fieldcut.selection.budget import Budget
from fieldcut.selection.costs import Costs
from fieldcut.selection.registry import SELECTORS
from fieldcut.selection.rivals.row_sample import RowSample
from fieldcut.selection.rows import Rows
from fieldcut.selection.selector import Probe
from tests.helpers import table

TABLES = [table("a", 50, width=4), table("b", 50, width=8), table("wide", 50, "a", "b", width=4)]
ROWS = 40


def selector(name, **options):
    return SELECTORS[name](Costs(TABLES), Budget(), 10, 0, torch.device("cpu"), **options)


def features_of(*columns):
    ids = torch.cat(columns)
    return KeyedJaggedTensor(["a", "b"], ids, lengths=torch.ones(len(ids), dtype=torch.int32))


@pytest.fixture
def probe():
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(20, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    features, labels = features_of(torch.arange(ROWS), torch.arange(ROWS)), torch.rand(ROWS, 1).round()
    lookup = EmbeddingBagCollection(TABLES)
    return Probe(Rows(features, labels, torch.ones(ROWS, 1)), lookup, lambda pooled: network(pooled.values()))


def test_shark_takes_the_absolute_value_per_row_and_over_all_tables_of_a_field(probe):
    pooled, expected = probe.pooled(), torch.zeros(2)
    for row, label in zip(pooled.values(), probe.labels, strict=True):
        row = row.clone().requires_grad_()
        logit = probe.head(type(pooled)(pooled.keys(), pooled.length_per_key(), row[None]))[0]
        terms = torch.autograd.grad(F.binary_cross_entropy_with_logits(logit, label), row)[0]
        a, b, wide_a, wide_b = (part.sum() for part in (terms * (pooled.values().mean(0) - row)).split([4, 8, 4, 4]))
        expected += torch.stack([a + wide_a, b + wide_b]).abs().detach() / ROWS
    assert selector("shark").scores([probe]) == pytest.approx(expected.tolist(), rel=1e-4)


def test_a_shut_shuffle_gate_moves_a_whole_field_to_one_other_row(probe):
    shuffling, pooled = selector("shufflegate"), probe.pooled()
    shuffling.logits.data = torch.tensor([-50.0, 50.0])
    gated = shuffling.gate(pooled)
    sources = torch.cdist(gated["a@a"], pooled["a@a"]).argmin(1)
    assert sorted(sources.tolist()) == list(range(ROWS)) != sources.tolist()
    torch.testing.assert_close(gated["a@wide"], pooled["a@wide"][sources])
    torch.testing.assert_close(gated["b@b"], pooled["b@b"])


@pytest.mark.parametrize(("rescale", "total"), [(True, 2), (False, 1)])
def test_idarts_gates_share_one_total(rescale, total):
    competing = selector("idarts", rescale=rescale)
    competing.logits.data = torch.tensor([0.0, np.log(3)], dtype=torch.float32)
    assert competing.gate_values(torch.arange(3)).tolist() == [pytest.approx([total / 4, 3 * total / 4])]


def test_autofield_without_noise_gates_by_its_keep_probability():
    plain = selector("al3")
    plain.logits.data = torch.tensor([0.2, 0.9]).logit()
    assert plain.gate_values(torch.arange(3)).tolist() == [pytest.approx([0.2, 0.9])]


def test_variational_dropout_keeps_at_its_rate_and_the_penalty_alone_closes_gates(probe):
    dropout = selector("variational_dropout", learning_rate=0.1)
    dropout.logits.data = torch.tensor([0.2, 0.9]).logit()
    assert dropout.gate_values(torch.arange(20_000)).mean(0).tolist() == pytest.approx([0.2, 0.9], abs=0.015)
    before = dropout.keep_probabilities()
    (0 * dropout.gate(probe.pooled()).values().sum()).backward()
    dropout.after_step([probe])
    assert (dropout.keep_probabilities() < before).all()


def test_click_rates_never_hold_a_rows_own_label_even_in_a_second_epoch():
    torch.manual_seed(0)
    labels, keys, sample = torch.rand(1000).round(), torch.arange(1000), RowSample(["a", "b"], rows=5000)
    for _ in range(3):
        sample.add(Rows(features_of(keys, labels.long()), labels[:, None], torch.ones(1000, 1), keys))
    unique_ids, telling = next(sample.numbers("rates")).columns.T
    assert not unique_ids.any()
    assert np.corrcoef(telling, labels)[0, 1] > 0.99
    assert next(sample.numbers("codes")).columns[:, 0].tolist() == keys.tolist()
