"""Weights for an average of models, from their residuals in held-out environments."""

from __future__ import annotations

import numpy as np
from scipy.optimize import nnls

from pyro_invariance.stats.environments import LARGE_SHIFT, Environments, environment_weights

_TRUST_MEAN, _TRUST_VARIANCE = 0.25, 0.125
"""The prior on how far to move from the default weights towards those that did best."""
_MOST_COST = 1.5
"""The factor in held-out error that is paid for an average whose bias vanishes in new environments."""
_LEAST_WEIGHT = 0.01  # a smaller one is not worth a fit to all rows


def choose_weights(
    residuals: np.ndarray,
    environments: Environments,
    default: np.ndarray,
    is_ordinary: np.ndarray,
    is_stable: np.ndarray,
) -> tuple[np.ndarray, str]:
    """Non-negative weights that add up to one, and the reason for them. ``residuals`` has shape (n, models).

    A stable model has passed a test of invariance that the ordinary one failed.
    """
    errors, codes = environments.errors(residuals), environments.codes.cpu().numpy()
    # An environment in which all models do badly says less about which is best.
    difficulty = np.sqrt(environments.errors(residuals @ default[:, None]).squares[:, 0]) + 1e-12
    shares, present = np.zeros(len(environments.sizes)), environments.sizes > 0
    shares[present] = environment_weights(errors.sizes) / difficulty / errors.sizes
    scaled, folds = residuals * np.sqrt(shares[codes, None]), environments.fold[codes]
    grams = np.array([scaled[folds == fold].T @ scaled[folds == fold] for fold in range(folds.max() + 1)])

    trust = _trust(scaled, codes, folds, grams, default, environments.sizes * shares)
    weights = default + trust * (_least_error(grams.sum(0)) - default)
    reason = f"The weights lie {trust:.0%} of the way from a default mix to the mix with the least held-out error."

    ordinary = np.flatnonzero(is_ordinary)[errors.error[is_ordinary].argmin()]
    if (unbiased := errors.removes_bias(ordinary) | is_stable).any():
        invariant = np.zeros(len(default))
        biases = errors.means * np.sqrt(shares[present] * errors.sizes)[:, None]
        under_large_shifts = grams.sum(0) + (LARGE_SHIFT**2 - 1) * biases.T @ biases
        invariant[unbiased] = _least_error(under_large_shifts[np.ix_(unbiased, unbiased)])
        cautious, bold = environments.errors(residuals @ np.column_stack([weights, invariant])).error
        if bold <= _MOST_COST * cautious:
            weights = invariant
            reason = (
                "The ordinary fit changes with the environment, and some candidates do not. So invariance "
                "seems real, and only those are averaged, which also guards against larger shifts."
            )
    weights = weights * (weights >= _LEAST_WEIGHT)
    return weights / weights.sum(), reason


def _least_error(gram: np.ndarray) -> np.ndarray:
    """The weights w of least ``w' gram w``. Asking softly for their sum to be one only changes their scale."""
    sizes, axes = np.linalg.eigh(gram / (gram.diagonal().min() + 1e-300) + 1e-9 * np.eye(len(gram)))
    system = np.vstack([(axes * np.sqrt(sizes.clip(min=0))).T, np.ones(len(gram))])
    weights = nnls(system, np.eye(len(system))[-1], maxiter=100 * len(gram))[0]
    return weights / weights.sum()


def _trust(
    scaled: np.ndarray, codes: np.ndarray, folds: np.ndarray, grams: np.ndarray, default: np.ndarray, shares: np.ndarray
) -> float:
    """How much of the step from the default to the best weights carries over to folds that did not choose them.

    With few or wild environments that is uncertain, and the prior prevails.
    """
    steps = np.array([_least_error(grams.sum(0) - gram) - default for gram in grams])
    changes = (scaled * steps[folds]).sum(1)
    gains, sizes = np.bincount(codes, -changes * (scaled @ default)), np.bincount(codes, changes**2)
    total = sizes.sum() + 1e-300
    slope, concentration = gains.sum() / total, np.square(shares / shares.sum()).sum()
    variance = np.square((gains - slope * sizes) / total).sum() / max(1e-9, 1 - concentration)
    return float(np.clip((slope * _TRUST_VARIANCE + _TRUST_MEAN * variance) / (_TRUST_VARIANCE + variance), 0, 1))
