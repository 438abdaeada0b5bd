"""Splitting a history into clauses, and scoring by their OR."""

from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fieldcut.models.sequence.losses import Softmax
from fieldcut.models.sequence.sequence_model import History
from fieldcut.models.sequence.splitting import SplitController, split_by_rule
from fieldcut.pipeline.sequences.negatives import SharedNegatives
from tests.models.test_expressions import WIDTH, build, history_of


def one_by_one(items, first):
    """The similarity rule as the manual states it."""
    clause_of, directions = {len(items) - 1: 0}, F.normalize(items.detach(), dim=1)
    for place in range(len(items) - 2, first - 1, -1):
        cosine, nearest = (directions[place + 1 :] @ directions[place]).max(0)
        count = max(clause_of.values()) + 1
        clause_of[place] = count if cosine < 0.3 and count < 3 else clause_of[place + 1 + int(nearest)]
    return [sorted(place for place in clause_of if clause_of[place] == own) for own in set(clause_of.values())]


@pytest.mark.parametrize("n", [1, 2, 9, 17])
def test_the_batched_rule_is_the_stated_one_and_every_rule_uses_each_item_once(n):
    torch.manual_seed(n)
    lengths = torch.randint(1, n + 1, (60,)).tolist()
    history = history_of(lengths, n)
    expected = [one_by_one(items, n - length) for items, length in zip(history.items, lengths, strict=True)]
    assert split_by_rule(history, "similarity").places() == expected
    for rule, most in (("random", 3), ("items", n), ("one", 1)):
        members = split_by_rule(history, rule).members
        assert members.shape[1] <= most and torch.equal(members.sum(1), history.present.long())


def test_the_controller_starts_as_the_rule_and_draws_as_often_as_it_says():
    torch.manual_seed(0)
    history, controller = history_of([1, 3, 6, 6], 6), SplitController(WIDTH, 6, 4, 4.0, 1.0)
    assert controller.decode(history, False).places() == split_by_rule(history, "similarity").places()
    split, logs, _ = controller.explore(history_of([2], 6).repeated(4000))
    counts, chances = (
        Counter(map(str, split.places())),
        dict(zip(map(str, split.places()), logs.exp().tolist(), strict=True)),
    )
    assert len(counts) == 2 and {key: count / 4000 for key, count in counts.items()} == pytest.approx(chances, abs=0.03)


def test_clauses_read_as_text_with_dislikes_negated():
    items = torch.eye(WIDTH)[[0, 1, 0, 1]][None]
    history = History(items, torch.tensor([4]), torch.tensor([[True, False, False, False]]))
    (tree,) = split_by_rule(history, "similarity").trees(history.lengths)
    assert tree.text("ABCD") == "(B and D) or (not A and C)"


def test_fixed_shapes_give_the_same_loss():
    model, history, items = build("manas", 5), history_of([1, 5, 2, 4], 5), torch.randn(30, WIDTH)
    own = torch.arange(4)[:, None].repeat(1, 2)
    losses = (Softmax(items[:4], items, torch.zeros(30), own, 2, steady=steady) for steady in (False, True))
    torch.testing.assert_close(*(model.softmax_losses(history, each) for each in losses))


@pytest.mark.parametrize("size", [20, 150, 500])
def test_drawn_negatives_stand_for_the_whole_catalogue(size):
    counts = np.r_[5000 // np.arange(1, 201) ** 1.5 + 1, 0, 0]
    negatives, found = SharedNegatives(counts, size), np.zeros(204)
    for step in range(3000):
        ids, log_weights = negatives.draw(0, step)
        assert len(ids) == min(size, 200) and np.bincount(ids).max() <= 2 and (np.diff(ids) >= 0).all()
        np.add.at(found, ids, np.exp(log_weights) / 3000)
    assert found[2:202] == pytest.approx(1, abs=0.35 * (size < 200) + 1e-4) and found.sum() == pytest.approx(200, 0.02)
