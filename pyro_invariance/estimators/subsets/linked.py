"""A second look at sets that fail the linear test, for a response that no line can describe.

The mean of a 0/1 response, a count or an amount that is mostly zero is bounded, so it bends where environments shift
the covariates. A set stands if a logistic or log-linear model on it is the same in all environments.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from pyro_invariance.estimators.subsets.moments import factorise, hansen_test
from pyro_invariance.estimators.subsets.stacks import of_equal_size, sums_by_cluster, with_intercept
from pyro_invariance.estimators.subsets.tails import log_chi2_tail
from pyro_invariance.rows.chunks import chunk_rows
from pyro_invariance.stats.projection import Standardiser

_LEAST_ZEROS = 0.02  # a continuous amount has no ties, so this many zeros mark a bound
_NEWTON_STEPS = 25


def link_of(response: Tensor) -> str | None:
    low, high = response.aminmax()
    if ((response == low) | (response == high)).all():
        return "logit"
    is_count = bool((response == response.round()).all())
    return "log" if low >= 0 and (is_count or (response == 0).double().mean() > _LEAST_ZEROS) else None


def unseen_variance(residual: Tensor) -> Tensor:
    """That of two more events. An environment that happens to have none would otherwise seem free of noise."""
    return 2 * residual.pow(4).sum(-1) / residual.square().sum(-1).clamp(min=1e-300)


class LinkedSets:
    """``outcomes`` have the mean of ``response`` given the design: they are that, or its doubly robust form."""

    def __init__(
        self,
        design: Tensor,
        response: Tensor,
        outcomes: Tensor,
        environments: Sequence[Tensor],
        clusters: Tensor | None,
    ) -> None:
        stacks = [rows for _, rows in of_equal_size(environments, len(environments))]
        self.is_logistic, order = link_of(response) == "logit", torch.cat([rows.flatten() for rows in stacks])
        low, high = response.aminmax()
        self.y = ((outcomes - low) / (high - low) if self.is_logistic else outcomes / response.mean())[order]
        self.columns = with_intercept(Standardiser(design)(design))[order].T.contiguous()
        self.shapes = [rows.shape for rows in stacks]
        self.clusters = [None if clusters is None else clusters[rows][:, None, None] for rows in stacks]

    def second_look(self, columns: Tensor, log_p_values: np.ndarray, level: float) -> np.ndarray:
        """The greater of the two p-values, for the sets that the first rejects at this level."""
        log_p_values, doubted = log_p_values.copy(), np.flatnonzero(np.exp(log_p_values) <= level)
        step = max(1, chunk_rows(len(self.y) * (columns.shape[1] + 1) // 16, columns.device) // 4)
        for part in np.split(doubted, range(step, len(doubted), step)) if len(doubted) else ():
            index = torch.nn.functional.pad(columns[torch.as_tensor(part, device=columns.device)] + 1, (1, 0))
            log_p_values[part] = np.fmax(log_p_values[part], self._test(self.columns[index]))
        return log_p_values

    def _mean_and_slope(self, linear: Tensor) -> tuple[Tensor, Tensor]:
        mean = linear.sigmoid() if self.is_logistic else linear.clamp(max=30).exp()
        return mean, mean * (1 - mean) if self.is_logistic else mean

    def _fit(self, X: Tensor) -> tuple[Tensor, Tensor]:
        """Newton's method for a batch of sets, X of shape (sets, columns, n). A faint ridge survives separation."""
        coef, ridge = torch.zeros_like(X[:, :, :1]), 1e-4 * torch.eye(X.shape[1], dtype=X.dtype, device=X.device)
        coef[:, 0] = self.y.mean().logit(1e-6) if self.is_logistic else 0.0
        for _ in range(_NEWTON_STEPS):
            mean, slope = self._mean_and_slope(coef.mT @ X)
            gradient = X @ (self.y - mean).mT - ridge @ coef
            step = torch.linalg.solve_ex((X * slope) @ X.mT + ridge, gradient).result.nan_to_num(0, 0, 0)
            if (step * gradient).sum(1).max() < 0.01:  # the test takes one more step itself
                break
            coef += step / (step.abs().amax(1, keepdim=True)).clamp(min=1)
        return self.y - mean, slope

    def _by_stack(self, values: Tensor) -> list[Tensor]:
        """From (sets, columns, n) to (environments, sets, columns, rows) for each stack."""
        parts = values.split([shape.numel() for shape in self.shapes], -1)
        return [part.unflatten(-1, shape).movedim(-2, 0) for part, shape in zip(parts, self.shapes, strict=True)]

    def _test(self, X: Tensor) -> np.ndarray:
        residual, slope = self._fit(X)
        unseen = unseen_variance(residual)[:, :, None]
        parts = list(zip(*map(self._by_stack, (X, residual, slope)), self.clusters, strict=True))
        products = [own @ own.mT / own.shape[-1] for own, *_ in parts]

        def blocks() -> Iterator[tuple[Tensor, Tensor, int]]:
            for (own, errors, slopes, clusters), product in zip(parts, products, strict=True):
                scores = sums_by_cluster(own * errors, clusters)
                variance = scores @ scores.mT + unseen * product
                variance.diagonal(dim1=-2, dim2=-1).add_(1e-9 * variance.amax((-2, -1))[..., None] + 1e-30)
                yield variance, torch.cat([(own * slopes) @ own.mT, scores.sum(-1, keepdim=True)], -1), 1

        df = sum(factorise(product)[1].sum(0) for product in products) - factorise(X @ X.mT / X.shape[2])[1]
        return log_chi2_tail(hansen_test(blocks()).cpu().numpy(), df.cpu().numpy())
