"""Each model against a naive form of its equation."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torchrec import KeyedTensor

from fieldcut import FieldcutError
from fieldcut.configs.derived import named_settings
from fieldcut.models.interactions import WIDE_GAIN, pair_gain
from fieldcut.models.registry import MODELS, build_model
from fieldcut.selection.gates import FieldGates
from tests.helpers import table

ROWS = 5


class Case:
    """A model with random weights, and random embeddings for it. `fields` are padded to one width."""

    def __init__(self, name, widths, tasks=1):
        torch.manual_seed(0)
        self.names = [f"f{index}" for index in range(len(widths))]
        tables = [table(f"t{field}", 9, field, width=width) for field, width in zip(self.names, widths, strict=True)]
        tables += [table(f"w{field}", 9, field, width=4) for field in self.names] * MODELS[name].wide
        self.model = build_model(vars(named_settings("model", name)), tables, tasks).eval()
        for parameter in self.model.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter)
        self.parts = [torch.randn(ROWS, each.embedding_dim) for each in tables]
        keys = [f"{each.feature_names[0]}@{each.name}" for each in tables]
        self.pooled = KeyedTensor(keys, [each.embedding_dim for each in tables], torch.cat(self.parts, 1))
        self.joined = torch.cat(self.parts[: len(widths)], 1)
        self.fields = [F.pad(part, (0, max(widths) - part.shape[1])) for part in self.parts[: len(widths)]]
        self.linear = WIDE_GAIN * sum(part[:, 0] for part in self.parts[len(widths) :])

    def deep(self, x=None):
        return self.model.logit(self.model.tower(self.joined if x is None else x))


def products(vectors):
    return [(a * b).sum(1) for a, b in itertools.combinations(vectors, 2)]


def pairs(case):
    return pair_gain(len(case.fields)) * sum(products(case.fields))


def scaled_products(vectors):
    return [product[:, None] / vectors[0].shape[1] ** 0.5 for product in products(vectors)]


def cin(case):
    last, pooled = case.fields, []
    for weight in case.model.cin.weights:
        pairs = list(itertools.product(enumerate(last), enumerate(case.fields)))
        last = [sum(of_map[i, j] * a * b for (i, a), (j, b) in pairs) for of_map in weight]
        pooled += [each.mean(1) for each in last]
    return case.model.cin_logit(torch.stack(pooled, 1))


def dcn(case):
    cross = case.model.cross
    first = x = case.joined * cross.GAIN
    for weight, bias in zip(cross.kernels, cross.bias, strict=True):
        x = (first[:, :, None] * x[:, None, :] @ weight)[:, :, 0] + bias[:, 0] + x
    return case.model.cross_logit(x) + case.deep()


def dcn_v2(case):
    cross, x = case.model.cross, case.joined
    for up, down, bias in zip(cross.W_kernels, cross.V_kernels, cross.bias, strict=True):
        x = case.joined * (x @ (up @ down).T + bias) + x
    return case.model.cross_logit(x) + case.deep()


def dlrm(case):
    bottom = case.model.bottom(case.joined)
    inputs = [bottom / bottom.shape[1] ** 0.25, *scaled_products([bottom, *case.fields])]
    return case.model.logit(case.model.top(torch.cat(inputs, 1)))


def mmoe(case):
    experts, gates = [expert(case.joined) for expert in case.model.experts], case.model.gates(case.joined)
    logits = []
    for head, own in zip(case.model.heads, gates.split(len(experts), dim=1), strict=True):
        logits.append(head(sum(share[:, None] * each for share, each in zip(own.softmax(1).T, experts, strict=True))))
    return torch.stack(logits, 1)


EQUATIONS = {
    "mmoe": mmoe,
    "mlp": lambda case: case.deep(),
    "fm": lambda case: case.model.bias + case.linear + pairs(case),
    "wide_deep": lambda case: case.linear + case.deep(),
    "deepfm": lambda case: case.linear + pairs(case) + case.deep(),
    "xdeepfm": lambda case: case.linear + cin(case) + case.deep(),
    "ipnn": lambda case: case.deep(torch.cat([case.joined, *scaled_products(case.fields)], 1)),
    "dcn": dcn,
    "dcn_v2": dcn_v2,
    "dlrm": dlrm,
}


@pytest.mark.parametrize("widths", [[8], [8, 8, 8], [4, 16, 8, 4]], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_a_model_computes_its_equation(name, widths):
    case = Case(name, widths, tasks=1 + (name == "mmoe"))
    torch.testing.assert_close(case.model(case.pooled), EQUATIONS[name](case), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_a_closed_gate_leaves_no_path_from_any_table_of_its_field(name):
    case = Case(name, [4, 16, 8])
    values = case.pooled.values().requires_grad_()
    case.model(FieldGates(case.names)(case.pooled, torch.tensor([[1.0, 0.0, 1.0]]))).sum().backward()
    reached = [bool(part.any()) for part in values.grad.split(case.pooled.length_per_key(), dim=1)]
    assert reached == [True, False, True] * (1 + MODELS[name].wide)


@pytest.mark.parametrize("name", MODELS)
def test_a_rank_with_no_row_can_take_a_step_in_bf16(name):
    case = Case(name, [4, 8])
    values = case.pooled.values()[:0].bfloat16().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        logits = case.model.train()(KeyedTensor(case.pooled.keys(), case.pooled.length_per_key(), values))
    logits.sum().backward()
    assert (len(logits), logits.dtype) == (0, torch.float32)
    assert all(parameter.grad is not None for parameter in case.model.parameters())


@pytest.mark.parametrize("name", ["ipnn", "dlrm"])
def test_too_many_fields_for_their_pairs_are_refused(name):
    with pytest.raises(FieldcutError, match="at most 256"):
        Case(name, [4] * 300)
