"""The batched child against a plain recursive evaluator, and the controller against its own probabilities."""

import itertools
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from fieldcut.configs.compose import as_plain, compose_job
from fieldcut.models.sequence.architecture import AND, OR, Architecture
from fieldcut.models.sequence.controller import Controller
from fieldcut.models.sequence.laws import violations
from fieldcut.models.sequence.losses import Softmax
from fieldcut.models.sequence.registry import SEQUENCE_MODELS, sequence_class
from fieldcut.models.sequence.sequence_model import History

WIDTH = 8


def build(name, n, *keys):
    torch.manual_seed(0)
    settings = as_plain(
        compose_job("manas", [f"model={name}", f"model.width={WIDTH}", f"model.history={n}", *keys]).model
    )
    kind, options = sequence_class(settings | {"slices": 1})
    model = kind(**options)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model.eval()


def history_of(lengths, n):
    lengths = torch.tensor(lengths)
    items = torch.randn(len(lengths), n, WIDTH) * History(torch.empty(0, n), lengths).present[:, :, None]
    return History(items.requires_grad_(), lengths)


def every_architecture(n):
    def rest(unused, node):
        if len(unused) == 1:
            yield []
        for pair, op, *flags in itertools.product(itertools.combinations(unused, 2), (AND, OR), *[(False, True)] * 2):
            others = [each for each in unused if each not in pair]
            yield from ([(op, pair, flags), *later] for later in rest([*others, node], node + 1))

    steps = list(rest(list(range(n)), n))
    return Architecture(*(torch.tensor([[step[part] for step in row] for row in steps]) for part in range(3)))


def network(layers, which, x):
    """One of the side-by-side modules, on its own."""
    units = layers.masks[which].bool()
    hidden = F.leaky_relu(layers.first.weight[units] @ x + layers.first.bias[units])
    return layers.second.weight[:, units] @ hidden + layers.biases[which]


def recursive(child, node, events, paper):
    if node.operands:
        x, y = (recursive(child, operand, events, paper) for operand in node.operands)
        value = network(child.binary, ("and", "or").index(node.word), torch.cat([x, y]))
        if not paper:
            of_x, of_y, correction = value.chunk(3)
            value = 2 * of_x.sigmoid() * x + 2 * of_y.sigmoid() * y + correction
    else:
        value = events[node.place]
    return negated(child, value, paper) if node.negated else value


def negated(child, x, paper):
    return network(child.unary, 0, x) - (0 if paper else x)


@pytest.mark.parametrize("mix", ["all 192 at n=3", "mixed lengths at n=6"])
@pytest.mark.parametrize("name", ["nanas", "manas_paper"])
def test_a_batch_gives_the_scores_and_gradients_of_a_recursive_evaluator(name, mix):
    n, paper = int(mix[-1]), name == "manas_paper"
    model, history = build(name, n), history_of([3] * 192 if n == 3 else [1, 6, 2, 4, 5, 3] * 4, n)
    architecture = every_architecture(3) if n == 3 else Architecture.random(history.present)
    child, candidates = model.child, torch.randn(3, WIDTH)
    batched = model.scores(model(history, architecture), model.keys(candidates))

    rows = []
    for tree, items in zip(architecture.trees(history.lengths), history.items, strict=True):
        events = items if paper else child.inputs.norm(items + child.inputs.positions) * child.recency
        not_premise = negated(child, recursive(child, tree, events, paper), paper)
        if paper:
            clauses = torch.stack([network(child.binary, OR, torch.cat([not_premise, item])) for item in candidates])
            rows.append(10 * F.cosine_similarity(clauses, child.truth[None]))
        else:
            rows.append(candidates @ child.norm(-not_premise))
    torch.testing.assert_close(batched, torch.stack(rows), atol=1e-3, rtol=1e-4)
    weights, inputs = torch.randn_like(batched), [history.items, *child.parameters()]
    ours, theirs = (torch.autograd.grad((scores * weights).sum(), inputs) for scores in (batched, torch.stack(rows)))
    torch.testing.assert_close(ours, theirs, atol=1e-2, rtol=1e-3)


def controller_and_copies(n, rows, adaptive=True):
    torch.manual_seed(0)
    controller = Controller(WIDTH, n, 8, squash=1.5, not_bias=0.5, chain_bias=0.5, adaptive=adaptive)
    for parameter in controller.parameters():
        parameter.data *= 8
    return controller, History(torch.randn(1, n, WIDTH).expand(rows, -1, -1), torch.full((rows,), n))


@pytest.mark.parametrize(("n", "count"), [(2, 8), (3, 192), (4, 9216)])
def test_the_probabilities_of_all_architectures_add_up_to_one(n, count):
    controller, history = controller_and_copies(n, count)
    assert controller.explore(history, every_architecture(n))[1].exp().sum().item() == pytest.approx(1, abs=1e-4)


def test_sampling_follows_those_probabilities_and_greedy_decoding_never_varies():
    controller, history = controller_and_copies(3, 192)
    every = every_architecture(3)
    chances = controller.explore(history, every)[1].exp().tolist()
    many = controller_and_copies(3, 40_000)[1]
    drawn = Counter(controller.decode(many, sample=True).trees(many.lengths))
    found = [drawn[tree] / 40_000 for tree in every.trees(history.lengths)]
    assert found == pytest.approx(chances, abs=0.006) and max(chances) > 0.02
    assert len(set(controller.decode(history, sample=False).trees(history.lengths))) == 1


@pytest.mark.parametrize("adaptive", [True, False])
def test_only_an_adaptive_controller_reads_the_items_and_from_its_first_decision(adaptive):
    controller, _ = controller_and_copies(4, 1, adaptive)
    history = history_of([4] * 200, 4)
    assert len(controller.decode(history, sample=False).op[:, 0].unique()) == 1 + adaptive
    controller.explore(history)[1].sum().backward()
    assert history.items.grad is None


@pytest.mark.parametrize("name", ["manas", "and_chain", "random_expression"])
def test_each_item_appears_once_in_an_expression_of_any_length(name):
    history = history_of(list(range(1, 15)), 14)
    trees = build(name, 14).architecture(history, sample=True).trees(history.lengths)
    for length, tree in enumerate(trees, 1):
        words = tree.text([str(place) for place in range(14)]).replace("(", "").replace(")", "").split()
        assert sorted(int(word) for word in words if word.isdigit()) == list(range(14 - length, 14))


def test_an_expression_reads_as_text():
    operands, negate = torch.tensor([[[0, 1], [2, 3]]]), torch.tensor([[[False, True], [False, False]]])
    (tree,) = Architecture(torch.tensor([[AND, OR]]), operands, negate).trees(torch.tensor([3]))
    assert tree.text("ABC") == "C or (A and not B)"
    assert tree.text(["not", "B (1999)", "C"]) == 'C or ("not" and not "B (1999)")'


@pytest.mark.parametrize("name", sorted(SEQUENCE_MODELS.keys() - {"random_expression"}))
def test_a_rows_query_does_not_depend_on_the_other_rows(name):
    model, history = build(name, 5), history_of([1, 5, 2, 4], 5)
    alone = [model(History(history.items[row : row + 1], history.lengths[row : row + 1])) for row in range(4)]
    torch.testing.assert_close(model(history), torch.cat(alone), atol=1e-4, rtol=1e-4)


def test_every_law_has_a_gradient_and_can_be_learned():
    child, x = build("manas_paper", 3).child, torch.randn(64, WIDTH)
    before = violations(child, x)
    assert len(before) == 15
    for law in before.values():
        assert any(
            slope is not None and slope.any()
            for slope in torch.autograd.grad(law, [*child.parameters()], retain_graph=True, allow_unused=True)
        )
    optimiser = torch.optim.Adam(child.parameters(), 0.01)
    for _ in range(150):
        optimiser.zero_grad()
        (total := sum(violations(child, x).values())).backward()
        optimiser.step()
    assert total < sum(before.values()) / 4


def test_the_shared_softmax_over_the_whole_catalogue_is_cross_entropy():
    queries, items = torch.randn(9, WIDTH, requires_grad=True), torch.randn(30, WIDTH, requires_grad=True)
    targets = torch.randint(30, (9,))
    ours, plain = (
        -Softmax(items[targets], items, torch.zeros(30), targets[:, None].repeat(1, 2))(queries)[0][:, 0],
        F.cross_entropy(queries @ items.T, targets, reduction="none"),
    )
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss.sum(), [queries, items]) for loss in (ours, plain)), atol=1e-4, rtol=1e-4
    )
