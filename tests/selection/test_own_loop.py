"""A user's own unsharded model, with mixed pooling, a shared table and batch norm."""

import copy
import sys

import pytest
import torch
from torch import nn
from torchrec import DataType, EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType

from fieldcut import FieldcutError
from fieldcut.selection.budget import Budget
from fieldcut.selection.carry import carry_dense, carry_tables, kept_columns
from fieldcut.selection.own_loop import FieldSearch
from tests.helpers import shell

TABLES = [
    EmbeddingBagConfig(30, 6, "catalogue", feature_names=["item", "last_item"], pooling=PoolingType.MEAN),
    EmbeddingBagConfig(500, 8, "noise", feature_names=["noise"]),
    EmbeddingBagConfig(10, 4, "sites", feature_names=["site"], data_type=DataType.FP32),
]


class Model(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables, width = EmbeddingBagCollection(tables), sum(t.embedding_dim * t.num_features() for t in tables)
        self.layers = nn.Sequential(nn.Linear(width, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 1))

    def forward(self, features):
        return self.layers(self.tables(features).values())


def batches(count):
    for _ in range(count):
        ids = {name: torch.randint(table.num_embeddings, (512,)) for table in TABLES for name in table.feature_names}
        labels = (3 * (ids["item"] % 2 - 0.5) + 2 * (ids["site"] % 2 - 0.5)).sigmoid().bernoulli()
        yield KeyedJaggedTensor(list(ids), torch.cat([*ids.values()]), lengths=torch.ones(2048).int()), labels


def search_on(model, steps, **options):
    return FieldSearch(
        model, TABLES, batches(6), lambda model, batch: model(batch[0]), lambda batch: batch[1], steps, **options
    )


def train(model, search=None):
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for batch in batches(60):
        optimiser.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(batch[0])[:, 0], batch[1]).backward()
        optimiser.step()
        search and search.step(batch)
    return model


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("selector", ["elimination", "variational_dropout", "lasso"])
def test_a_search_keeps_the_configs_own_settings_and_leaves_no_gate_behind(selector):
    model = Model(TABLES)
    search = search_on(model, 60, budget=Budget({"fields": 2}), selector=selector)
    train(model, search)
    curve = search.finish()
    pruned = curve.prune()
    assert (pruned.kept, pruned.dropped, curve.prune(fields=1).kept) == (
        ["item", "site"],
        ["last_item", "noise"],
        ["item"],
    )
    assert pruned.tables[1] == TABLES[2] and vars(pruned.tables[0]) == vars(TABLES[0]) | {"feature_names": ["item"]}
    assert pruned.diff.splitlines()[:2] == [
        "~ catalogue: 30 x 6 for item, last_item -> 30 x 6 for item",
        "- noise: 500 x 8 for noise",
    ]
    features = next(batches(1))[0]
    assert model.training and model.tables(features).values().ne(0).all()


def test_a_trained_model_is_ranked_unchanged_and_its_weights_carry_over():
    model = train(Model(TABLES))
    before = copy.deepcopy(model.state_dict())
    curve = search_on(model, 0).finish()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert curve.ranking[:2] == ["item", "site"] and len(curve.points) == 4

    pruned = curve.prune(fields=2)
    small, features = Model(pruned.tables), next(batches(1))[0]
    carry_tables(model, small)
    assert carry_dense(model.layers.state_dict(), small.layers, kept_columns(TABLES, pruned.tables), 24) == []
    pooled = model.tables(features).values() * torch.tensor([1] * 6 + [0] * 14 + [1] * 4)
    torch.testing.assert_close(small.eval()(features), model.eval().layers(pooled))


class TwoTowers(nn.Module):
    """Both collections have tables of the same names."""

    def __init__(self, left, right):
        super().__init__()
        self.left, self.right = Model(left), Model(right)

    def forward(self, features):
        return self.left(features) + self.right(features)


def test_a_field_in_two_collections_has_one_gate_and_both_lose_it():
    model = TwoTowers(TABLES, TABLES[:2])
    search = FieldSearch(
        model, None, batches(6), lambda model, batch: model(batch[0]), lambda batch: batch[1], 60, training=batches(20)
    )
    train(model, search)
    curve = search.finish()
    pruned = curve.prune(fields=2)
    assert curve.points[0].totals["lookups"] == 7 and len(curve.points) == 4
    assert {path: [table.feature_names for table in own] for path, own in pruned.collections.items()} == {
        "left.tables": [["item"], ["site"]],
        "right.tables": [["item"]],
    }
    small = TwoTowers(*pruned.collections.values())
    carry_tables(model, small)
    for side in ("left", "right"):
        before, after = (getattr(each, side).tables.embedding_bags["catalogue"].weight for each in (model, small))
        assert torch.equal(before, after)


def test_mistakes_are_named():
    with pytest.raises(FieldcutError, match="no embedding collection"):
        FieldSearch(nn.Linear(2, 1), None, [], None, None, 1)
    with pytest.raises(FieldcutError, match="'botom', which is no submodule"):
        search_on(Model(TABLES), 1, dense={"botom": ["age"]})
    with pytest.raises(FieldcutError, match=r"takes 'age' must be \[rows, 1\]"):
        search_on(Model(TABLES), 1, dense={"layers": ["age"]})
    with pytest.raises(FieldcutError, match="No training batch"):
        search_on(Model(TABLES), 1).step(next(batches(1)))
    with pytest.raises(FieldcutError, match="'feilds' is not a limit"):
        search_on(Model(TABLES), 0).finish().prune(feilds=2)
    with pytest.raises(FieldcutError, match="'itm', which is not a field"):
        search_on(Model(TABLES), 0, budget=Budget(keep=["itm"]))


def test_it_needs_no_hydra_no_torchx_and_no_pipeline():
    imported = "import sys, fieldcut.selection.own_loop, fieldcut.selection.carry; print(*sys.modules)"
    modules = shell(sys.executable, "-c", imported).stdout.split()
    assert not {"hydra", "torchx", "fieldcut.pipeline", "fieldcut.configs"} & set(modules)
