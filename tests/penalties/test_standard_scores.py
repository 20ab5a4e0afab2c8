import pytest
import torch

from pyro_invariance.penalties.standard_scores import CLIP, robust_scores, z_scores
from pyro_invariance.rows.shards import ALONE


def with_outliers():
    values = torch.randn(120, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    values[:3] = torch.tensor([50.0, 9.0, -20.0])
    return values.requires_grad_()


def test_clipped_scores_have_mean_zero_and_variance_one():
    scores = robust_scores(with_outliers(), ALONE).detach()
    clipped = scores.clamp(-CLIP, CLIP)
    assert (scores.abs() > CLIP).sum() == 3
    assert [float(clipped.mean()), float(clipped.square().mean())] == pytest.approx([0, 1], abs=1e-12)


@pytest.mark.parametrize("scores", [z_scores, robust_scores])
def test_two_derivatives_agree_with_differences(scores):
    assert torch.autograd.gradcheck(lambda values: scores(values, ALONE), with_outliers())
    assert torch.autograd.gradgradcheck(lambda values: scores(values, ALONE), with_outliers())
