"""A residual in units of its own spread, which is what keeps a penalty free of scale."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from pyro_invariance.rows.shards import Shards

CLIP = 4.0
"""Normal noise passes four standard deviations in one row of 16,000, so clipping there costs it no efficiency."""


def z_scores(residual: Tensor, shards: Shards) -> Tensor:
    """A constant residual has scores and gradient zero."""
    return _Scores.apply(residual, shards, False)[0]


def robust_scores(residual: Tensor, shards: Shards) -> Tensor:
    """Scores that have mean 0 and variance 1 once they are clipped at 4 (Huber's proposal 2).

    Without outliers these are the z-scores. With them they keep the bulk of the rows from being squeezed
    into a point, and unlike a median they leave the penalty smooth.
    """
    return _Scores.apply(residual, shards, True)[0]


class _Scores(torch.autograd.Function):
    """``scores = (residual - centre) * factor``, and the factor, which second derivatives pass through.

    The gradient has a closed form. Autograd would make dozens of temporary vectors, which on millions of rows
    cost more than all the arithmetic of a fit.
    """

    @staticmethod
    def forward(ctx: Any, residual: Tensor, shards: Shards, is_robust: bool) -> tuple[Tensor, Tensor]:
        scores = residual - shards.mean(residual)
        variance = shards.sum(scores @ scores) / shards.n_rows(residual)
        factor = variance.masked_fill(variance == 0, torch.inf).rsqrt()
        scores.mul_(factor)
        ctx.shards, ctx.clipped = shards, scores.new_empty(0, dtype=torch.long)
        if is_robust:
            scores, factor, ctx.clipped = _clipped(residual, scores, factor, ctx.clipped, shards)
        ctx.save_for_backward(scores, factor)
        return scores, factor

    @staticmethod
    def backward(ctx: Any, of_scores: Tensor, of_factor: Tensor) -> tuple[Tensor, None, None]:
        """The centre and the scale absorb the regression of any change on ``(1, scores)`` in the unclipped rows."""
        (scores, factor), clipped = ctx.saved_tensors, ctx.clipped
        n, outliers = ctx.shards.n_rows(scores), scores[clipped]
        local = [of_scores.sum(), of_scores @ scores + of_factor * factor, outliers.sign().sum(), outliers.ne(0).sum()]
        total, product, signs, count = ctx.shards.sum(torch.stack(local))
        # The unclipped scores' mean and squares follow from the two equations that define the scores.
        mean = -CLIP * signs / (n - count)
        slope = (product - mean * total) / (n - CLIP**2 * count - (n - count) * mean**2)
        gradient = of_scores.addcmul(scores, slope, value=-1).sub_(total / (n - count) - slope * mean)
        return gradient.index_copy_(0, clipped, of_scores[clipped]).mul_(factor), None, None


def _clipped(
    residual: Tensor, scores: Tensor, factor: Tensor, clipped: Tensor, shards: Shards
) -> tuple[Tensor, Tensor, Tensor]:
    """From the z-scores, clip more rows until no more lie outside. Given these, both equations have a closed form."""
    n, count, spare = shards.n_rows(residual), 0.0, torch.empty_like(scores)
    while True:
        outside = ((scores > CLIP) | (scores < -CLIP)).nonzero()[:, 0]
        signs = scores[outside].sign()
        found, balance = shards.sum(torch.stack([signs.abs().sum(), signs.sum()])).tolist()
        if found <= count:
            return scores, factor, clipped
        count, mean = found, -CLIP * balance / (n - found)
        room = n - CLIP**2 * count - mean**2 * (n - count)
        centre = shards.sum(spare.copy_(residual).index_fill_(0, outside, 0).sum()) / (n - count)
        inside, outliers = spare.sub_(centre).index_fill_(0, outside, 0), residual[outside] - centre
        squares = shards.sum(inside @ inside)
        if room <= 0 or squares <= 1e-24 * shards.sum(outliers @ outliers):
            return scores, factor, clipped  # nearly all rows are tied
        factor, clipped = (room / squares).sqrt(), outside
        scores, spare = inside.index_copy_(0, outside, outliers).mul_(factor).add_(mean), scores
