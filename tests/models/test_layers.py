import pytest
import torch

from fieldcut.models.layers import BatchNorm, Dropout, Logit


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_dropout_drops_its_rate_everywhere_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    dropped = Dropout(rate)(torch.ones(40_000, 8))
    assert (dropped == 0).float().mean(dim=0).tolist() == pytest.approx([rate] * 8, abs=0.012)
    assert dropped.mean().item() == pytest.approx(1, abs=0.02)


def test_dropout_is_off_in_evaluation():
    assert Dropout(0.5).eval()(torch.ones(100)).eq(1).all()


@pytest.mark.parametrize("rows", [0, 1])
def test_batch_norm_takes_a_short_batch_and_learns_nothing_from_it(rows):
    norm = BatchNorm(3)
    assert norm(torch.full((rows, 3), 5.0)).shape == (rows, 3)
    assert norm.running_mean.eq(0).all()


def test_logits_stay_in_full_precision():
    with torch.autocast("cpu", torch.bfloat16):
        assert Logit(4)(torch.ones(2, 4, dtype=torch.bfloat16)).dtype == torch.float32
