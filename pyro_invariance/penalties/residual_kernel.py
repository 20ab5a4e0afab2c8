"""The Gaussian kernel of a one-dimensional residual, as a few fixed features."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from pyro_invariance.penalties.kernels import SMALLEST_EXPONENT, TO_BASE_TWO
from pyro_invariance.rows.chunks import chunk_rows

WHITENED_BANDWIDTH = 1.5  # wide, since whitening brings out the fine features anyway
MEDIAN_RULE_BANDWIDTH = 0.6745  # of a standard normal sample
_RIDGE = 0.015  # of the total variance: whitening further would weigh noise in the tails


@cache
def lattice(whiten: bool) -> tuple[float, Tensor, Tensor]:
    """A bandwidth s, nodes t and a matrix M: the features of u are ``exp(-(u / s - t)^2) M``.

    A Gaussian kernel is the integral of a product of two such bumps over t, and the trapezoid rule with
    step h takes that integral with relative error ``2 exp(-pi^2 / (2 h^2))``. Rows beyond the last node,
    about six standard deviations out, count as one far value.
    """
    bandwidth, step, reach = (WHITENED_BANDWIDTH, 0.8, 5) if whiten else (MEDIAN_RULE_BANDWIDTH, 0.6, 18)
    with torch.inference_mode(False):
        nodes = step * torch.arange(-reach, reach + 1, dtype=torch.float64, device="cpu")
        mixing = torch.diag(torch.full_like(nodes, (step * math.sqrt(2 / math.pi)) ** 0.5))
        if whiten:
            # Under a normal reference, not the sample, so that the features stay fixed during training.
            points = torch.linspace(-8, 8, 321, dtype=torch.float64, device="cpu")
            mass = (-points.square() / 2).softmax(0)
            features = bumps(points / bandwidth, nodes).T @ mixing
            features -= mass @ features
            covariance = features.T @ (mass[:, None] * features)
            mixing = mixing @ whitening(covariance, _RIDGE * float(covariance.trace()))
    return bandwidth, nodes, mixing


def whitening(covariance: Tensor, ridge: float) -> Tensor:
    """``(S + ridge)^(-1/2)`` in the eigenbasis of S, without the directions that it leaves negligible."""
    variances, directions = torch.linalg.eigh(covariance)
    kept = variances > 0.01 * ridge
    return directions[:, kept] * (variances[kept] + ridge).rsqrt()


def bumps(points: Tensor, nodes: Tensor) -> Tensor:
    """Shape (nodes, points)."""
    differences = points - nodes[:, None]
    squares = differences.square() if points.requires_grad else differences.square_()
    return squares.mul_(-TO_BASE_TWO).clamp_(min=SMALLEST_EXPONENT * TO_BASE_TWO).exp2_()


def _chunks(points: Tensor, nodes: Tensor, features: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    step = chunk_rows(len(nodes), points.device)
    return zip(points.split(step), features.split(step), strict=True)


class BumpProduct(torch.autograd.Function):
    """``bumps(points, nodes) @ features`` in chunks, keeping nothing for the gradient but its inputs."""

    @staticmethod
    def forward(ctx: Any, points: Tensor, nodes: Tensor, features: Tensor) -> Tensor:
        ctx.save_for_backward(points, nodes, features)
        product = features.new_zeros(len(nodes), features.shape[1])
        for some_points, some_features in _chunks(points, nodes, features):
            product.addmm_(bumps(some_points, nodes), some_features)
        return product

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        points, nodes, features = ctx.saved_tensors
        gradients = []
        for some_points, some_features in _chunks(points, nodes, features):
            pull = (upstream @ some_features.T) * bumps(some_points, nodes)
            gradients.append(2 * (nodes @ pull - some_points * pull.sum(0)))
        return torch.cat(gradients), None, None
