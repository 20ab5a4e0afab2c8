"""The weak-instrument study of the PULSE paper (Jakobsen and Peters, 2022), and Anderson-Rubin coverage on it."""

import warnings

import numpy as np
from timing import header, row

import pyro_invariance as inv

RUNS = 15_000
# (instruments, correlation of the noises, first-stage R^2, rows): the RMSE in the authors' stored results.
PUBLISHED = {
    (1, 0.1, 0.01, 50): (0.174, None, 0.428, 0.238, 0.193),
    (5, 0.1, 0.01, 50): (0.173, 0.549, 0.652, 0.332, 0.181),
    (5, 0.5, 0.1, 100): (0.457, 0.293, 0.347, 0.269, 0.437),
    (5, 0.9, 0.1, 100): (0.812, 0.315, 0.272, 0.290, 0.500),
    (2, 0.9, 0.3, 150): (0.631, 0.130, 0.128, 0.119, 0.236),
}
MODELS = {
    **{
        kappa: inv.KClass(kappa, covariance="classical", fit_intercept=False)
        for kappa in ("ols", "2sls", "fuller(1)", "fuller(4)")
    },
    "PULSE": inv.PULSE(convention="pulse_r_package", beyond_2sls=False, covariance="classical", fit_intercept=False),
}


def one_run(rng, k, correlation, r_squared, n):
    z, (u, e) = rng.normal(size=(n, k)), rng.normal(size=(2, n))
    x = np.sqrt(r_squared / (k * (1 - r_squared))) * z.sum(1) + u
    y = x + correlation * u + np.sqrt(1 - correlation**2) * e
    squared_errors = [(model.fit(x, y, z).coef_[0] - 1) ** 2 for model in MODELS.values()]
    sets = MODELS["2sls"].conf_set(), MODELS["2sls"].conf_int()
    return squared_errors + [any(low <= 1 <= high for low, high in intervals) for intervals in sets]


def beside(squared_errors, published):
    if published is None:
        return "no moments"
    rmse = np.sqrt(squared_errors.mean())
    return f"{rmse:.3f} ± {squared_errors.std() / (2 * rmse * RUNS**0.5):.3f} ({published:.3f})"


if __name__ == "__main__":
    warnings.simplefilter("ignore", inv.NotInvariantWarning)
    rng = np.random.default_rng(2022)
    header("k, correlation, R², n", *MODELS, "Anderson-Rubin covers", "Wald covers")
    for cell, published in PUBLISHED.items():
        *errors, anderson_rubin, wald = np.array([one_run(rng, *cell) for _ in range(RUNS)]).T
        row(
            ", ".join(map(str, cell)),
            *map(beside, errors, published),
            f"{anderson_rubin.mean():.1%}",
            f"{wald.mean():.1%}",
        )
