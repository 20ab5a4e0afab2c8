"""The sampling covariance of K-class estimates."""

from __future__ import annotations

import numpy as np

from pyro_invariance.stats.linear.factorisation import Factorisation
from pyro_invariance.stats.linear.noise import Noise


def coefficient_covariance(data: Factorisation, ols_share: float, noise: Noise, many: bool) -> tuple[np.ndarray, float]:
    """Of the coefficients of the control columns and then of X, with the degrees of freedom of their t statistics.

    ``many`` takes the terms of LIML's own first-order condition, whose scatter is a robust form of Bekker's (1994).
    The textbook sandwich uses the fitted predictors, which is right only while the instruments are few.
    """
    path, c, used = data.path, data.controls.shape[1], data.c + data.d
    residual = data.residual(path.coef(ols_share))
    # How the coefficients respond to a unit step along each orthonormal control, and each of X's directions.
    regressors, response = data.predictors @ path.directions, np.zeros((c + data.d, c + data.d))
    response[:c] = data.column_coef(-np.hstack([data.controls, regressors]))
    response[c:, c:] = path.directions
    curvature, values = np.concatenate([np.ones(c), path.curvature(ols_share)]), data.values(residual)
    if type(noise) is Noise:
        return values @ values / noise.df(used) * (response / curvature) @ response.T, noise.df(used)
    if many:
        regressors = regressors - np.outer(residual, values @ data.values(regressors)) / (values @ values)
    fitted = data.instruments @ (data.Z.T @ data.values(regressors))
    share = ols_share if many or ols_share == 1 else 0.0
    steps, response = np.hstack([data.controls, share * regressors + (1 - share) * fitted]), response / curvature

    def sandwich(definite: bool) -> np.ndarray:
        return noise.inflation(used) * response @ noise.scatters(steps, residual[:, None], definite)[0] @ response.T

    # Two-way clustering subtracts one scatter from others, which can leave a negative variance.
    covariance = sandwich(False)
    scales = np.sqrt(abs(covariance.diagonal()[c:])) + 1e-300
    if np.linalg.eigvalsh(covariance[c:, c:] / np.outer(scales, scales))[0] < -1e-9:
        return sandwich(True), noise.df(used)
    if (negative := np.flatnonzero(covariance.diagonal() < 0)).size:
        covariance[negative, negative] = sandwich(True)[negative, negative]
    return covariance, noise.df(used)
