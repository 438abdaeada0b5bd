import pytest
import torch

from fieldcut.models import layers
from fieldcut.models.field_layers import FieldDropout, FieldLinear
from fieldcut.models.layers import BatchNorm, Dropout, Linear, Logit


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_dropout_drops_its_rate_everywhere_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    dropped = Dropout(rate)(torch.ones(40_000, 8))
    assert (dropped == 0).float().mean(dim=0).tolist() == pytest.approx([rate] * 8, abs=0.012)
    assert dropped.mean().item() == pytest.approx(1, abs=0.02)


def test_dropout_masks_are_unrelated_between_steps_and_between_neighbours():
    torch.manual_seed(0)
    first, second = (Dropout(0.5)(torch.ones(2000, 50)) for _ in range(2))
    pairs = torch.stack([first[1:], second[1:], first[:-1], first[1:].roll(1, 1)]).flatten(1)
    assert (pairs.corrcoef() - torch.eye(4)).abs().max() < 0.02


def test_a_large_product_has_the_values_and_gradients_of_a_plain_one(monkeypatch):
    monkeypatch.setattr(layers, "_prefers_onednn", torch.backends.mkldnn.is_available)
    layer, x = Linear(7, 5), torch.randn(300, 14, requires_grad=True)
    ours, plain = layer(x[:, ::2]), torch.nn.Linear.forward(layer, x[:, ::2])
    slopes = (torch.autograd.grad(y.square().sum(), [x, *layer.parameters()]) for y in (ours, plain))
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*slopes, atol=1e-3, rtol=1e-4)


def test_dropout_is_off_in_evaluation():
    assert Dropout(0.5).eval()(torch.ones(100)).eq(1).all()


@pytest.mark.parametrize("rows", [0, 1])
def test_batch_norm_takes_a_short_batch_and_learns_nothing_from_it(rows):
    norm = BatchNorm(3)
    assert norm(torch.full((rows, 3), 5.0)).shape == (rows, 3)
    assert norm.running_mean.eq(0).all()


def test_logits_stay_in_full_precision_outside_training():
    with torch.autocast("cpu", torch.bfloat16):
        logits = Logit(4).eval()(torch.rand(9, 4).bfloat16())
    assert not torch.equal(logits, logits.bfloat16().float())


def test_a_field_starts_and_drops_out_alike_whatever_other_fields_there_are():
    def draws(fields):
        torch.manual_seed(0)
        layer = FieldLinear(fields, 8)
        torch.manual_seed(0)
        return layer.weight * layer.in_features**0.5, FieldDropout(fields, 0.25)(torch.ones(4000, layer.in_features))

    full, pruned = draws([("a", 4), ("b", 8), ("c", 4)]), draws([("b", 4), ("c", 4)])
    for of_full, of_pruned in zip(full, pruned, strict=True):
        assert torch.allclose(of_full[:, [4, 5, 6, 7, 12, 13, 14, 15]], of_pruned)
    assert full[1].mean(0).sub(1).abs().max() < 0.04 and full[1].eq(0).float().mean() == pytest.approx(0.25, abs=0.01)
