"""NILE's accuracy and speed, beside the published recipe solved with dense n x n matrices."""

import warnings

import numpy as np
from scipy.interpolate import BSpline, CubicSpline
from scipy.optimize import minimize_scalar
from timing import compare, duration, header, options, row, seconds

import pyro_invariance as inv

# From four coefficients to the natural spline's values at its five knots, as R's splines::ns has it.
KNOT_VALUES = np.array(
    [
        [0, 0, 0, 0],
        [0.16666667, -0.16903085, 0.50709255, -0.33806170],
        [0.66666667, 0.11250419, 0.16248742, -0.10832495],
        [0.16666667, 0.59523810, 0.21428571, 0.02380952],
        [0, -0.14285714, 0.42857143, 0.71428571],
    ]
)
GRID = np.linspace(-2, 2, 100)


def straight_beyond(curve, low, high):
    return lambda x: curve(x.clip(low, high)) + (x - x.clip(low, high)) * curve(x.clip(low, high), 1)


def draw(shares, n, rng):
    """The design of Christiansen et al. (2021): the shares of A, H and noise in the variance of X."""
    weights = np.sqrt(np.array(shares) / sum(shares))
    end = np.quantile(weights @ rng.uniform(-1, 1, (3, 20_000)), 0.95)
    curve = CubicSpline(np.linspace(-end, end, 5), KNOT_VALUES @ rng.uniform(-1, 1, 4), bc_type="natural")
    f, (a, h, e, noise) = straight_beyond(curve, -end, end), rng.uniform(-1, 1, (4, n))
    x = weights @ [a, h, e]
    return (x, f(x) + 0.3 * h + 0.2 * noise, a), f


def penalised_splines(values, y):
    """Knots, basis, roughness matrix and the ten-fold cross-validated penalty."""
    breaks = np.linspace(values.min(), values.max(), 48)
    basis = BSpline(np.pad(breaks, 3, mode="edge"), np.eye(50), 3)
    half = (breaks[1] - breaks[0]) / 2
    bends = basis((breaks[:-1, None] + half * (1 + np.array([-1, 1]) / 3**0.5)).ravel(), 2)
    B, K = basis(values), half * bends.T @ bends
    unit, folds = np.sum(B**2) / K.trace(), [np.arange(len(y)) % 10 == k for k in range(10)]

    def cost(s):
        fits = (np.linalg.solve(B[~f].T @ B[~f] + unit * 256 ** (3 * s - 1) * K, B[~f].T @ y[~f]) for f in folds)
        return sum(np.sum((y[f] - B[f] @ fit) ** 2) for f, fit in zip(folds, fits, strict=True))

    return basis.t, B, K, unit * 256 ** (3 * minimize_scalar(cost, bounds=(0, 2), options={"xatol": 1.22e-4}).x - 1)


def recipe(x, y, a):
    """The smoother and its square are formed once, not at every step as in the R package."""
    (knots, B, K, gamma), (_, C, M, delta) = penalised_splines(x, y), penalised_splines(a, y - y.mean())
    P = C @ np.linalg.solve(C.T @ C + delta * M, C.T)
    square = P @ P
    gram, cross, mean, spread = B.T @ square @ B, B.T @ square @ y, square.trace(), np.sqrt(2 * np.sum(square**2))

    def solve(weight, gamma):
        return np.linalg.solve(B.T @ B + weight * gram + gamma * K, B.T @ y + weight * cross)

    def rejected(weight):
        r = y - B @ solve(weight, gamma)
        smooth = P @ r
        return (smooth @ smooth / np.var(r - smooth, ddof=1) - mean) / spread > 1.6449

    low, high = 0.0, 2.0
    while high < 1e6 and rejected(high):
        low, high = high, high**2
    while high - low > 1e-6:
        low, high = ((low + high) / 2, high) if rejected((low + high) / 2) else (low, (low + high) / 2)
    return straight_beyond(BSpline(knots, solve(high, (1 + high) * gamma), 3), x.min(), x.max())


def accuracy(device):
    header("shares of A, H, noise", "n (runs)", "to 1: ours / recipe", "to 2: ours / recipe")
    designs = [(shares, 200, 200) for shares in [(1, 0, 2), (1, 1, 1), (1, 2, 0), (0, 1, 2), (2, 1, 0)]]
    for shares, n, runs in [*designs, ((1, 1, 1), 2000, 60)]:
        rng, errors = np.random.default_rng(7000), []
        for rows, f in (draw(shares, n, rng) for _ in range(runs)):
            fits = inv.NILE(device=device).fit(*rows).predict, recipe(*rows)
            errors.append([(fit(GRID) - f(GRID)) ** 2 + 0.13 / 3 for fit in fits])
        worst = [np.array(errors)[..., abs(GRID) <= reach].max(2).mean(0) for reach in (1, 2)]
        row(":".join(map(str, shares)), f"{n} ({runs})", *(f"{ours:.3f} / {theirs:.3f}" for ours, theirs in worst))


def speed(device):
    header("job", "ours", "peer", "ratio")
    model, rng = inv.NILE(device=device), np.random.default_rng(0)
    for n in (200, 2000):
        rows, _ = draw((1, 1, 1), n, rng)
        compare(f"fit, n = {n:,}", lambda rows=rows: model.fit(*rows), lambda rows=rows: recipe(*rows))
    for n in (100_000, 1_000_000):
        rows, _ = draw((1, 1, 1), n, rng)
        row(f"fit, n = {n:,}", duration(seconds(lambda rows=rows: model.fit(*rows))), "", "")


if __name__ == "__main__":
    device = options(__doc__).device
    warnings.simplefilter("ignore", inv.NotIdentifiedWarning)
    speed(device)
    accuracy(device)
