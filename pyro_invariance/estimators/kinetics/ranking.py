"""Ranking the species by their part in the best models."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from scipy.stats import hypergeom, rankdata
from torch import Tensor

from pyro_invariance.estimators.kinetics.scoring import Criterion
from pyro_invariance.estimators.kinetics.terms import Terms

SHARPNESS = 12  # a model that scores 6% worse gets half the weight
RESAMPLES = 200

Importance: TypeAlias = Callable[[Tensor], np.ndarray]
"""From the scores of the models to a number per species; higher is better."""


def weighted(uses: Tensor) -> Importance:
    """The share of the weight ``score ** -SHARPNESS`` that lies on the models which use a species."""
    uses = uses.double()
    return lambda scores: ((-SHARPNESS * scores.clamp_min(1e-300).log()).softmax(0) @ uses).cpu().numpy()


def hypergeometric(uses: Tensor, terms: Terms, size: int) -> Importance:
    """The published rule: minus the chance that as many random models as the best would use a species more often."""
    p = len(terms)
    with_species = terms.species_in(torch.arange(p, device=uses.device)[:, None]).sum(0).tolist()
    total, best = math.comb(p, size), p - size + 1
    holding = np.array([total - math.comb(p - count, size) for count in with_species])

    def importance(scores: Tensor) -> np.ndarray:
        counts = uses[scores.argsort(stable=True)[:best]].sum(0).cpu().numpy()
        return np.where(holding > 0, -hypergeom.sf(counts, total, holding, best), -np.inf)

    return importance


@dataclass(frozen=True)
class Ranking:
    """The species' numbers from best to worst, and what the bootstrap says of each in that order."""

    order: np.ndarray
    importance: np.ndarray
    support: np.ndarray
    intervals: np.ndarray

    @classmethod
    def of(
        cls, losses: Tensor, uses: Tensor, criterion: Criterion, importance: Importance, ties: np.ndarray, seed: int
    ) -> Ranking:
        """Resample the experiments, the independent units, and so reweigh the models' held-out losses.

        Species of equal importance are in the order of their ``ties``.
        """
        n = losses.shape[1]
        ranks, winners = [], []
        for counts in np.random.default_rng(seed).multinomial(n, np.full(n, 1 / n), RESAMPLES):
            scores = criterion.scores(losses, losses.new_tensor(counts))
            ranks.append(-_rounded(importance(scores)))
            winners.append(scores.argmin())
        support = uses[torch.stack(winners)].double().mean(0).cpu().numpy()
        low = np.quantile(rankdata(ranks, "min", axis=1), 0.05, axis=0, method="lower")
        high = np.quantile(rankdata(ranks, "max", axis=1), 0.95, axis=0, method="higher")
        values = importance(criterion.scores(losses))
        order = np.lexsort((ties, -_rounded(values)))
        return cls(order, np.abs(values[order]), support[order], np.column_stack([low, high])[order].astype(int))


def _rounded(values: np.ndarray) -> np.ndarray:
    """To nine digits, so that rounding errors break no ties."""
    mantissas, exponents = np.frexp(values)
    return np.ldexp(mantissas.round(9), exponents)
