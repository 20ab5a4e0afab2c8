"""ControlFunction where the hidden cause interacts with X, and where the instruments move only some directions."""

import time
import warnings

import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor
from timing import duration, header, row

import pyro_invariance as inv

RUNS, ROWS = 40, 1000
RESPONSES = {
    "adds": lambda x, h: np.sin(2 * x) + x + 2 * h,
    "changes the slope": lambda x, h: x + (1 + x / 2) * h,
    "moves a threshold": lambda x, h: 3 * np.tanh(x - h),
}


def causal(rng, response):
    """The error of the mean under do(X), that of HSICX, and whether the interval of one effect covers it."""
    a, h, u, e = rng.normal(size=(4, ROWS))
    x = 1.5 * a + (h + u / 2) * np.exp(a / 8)
    y, grid = response(x, h) + e / 2, np.linspace(-2.5, 2.5, 11)
    truth = response(grid[:, None], np.r_[h, -h]).mean(1)
    ours, other = inv.ControlFunction(goal="causal").fit(x, y, a), inv.HSICX(goal="causal", progress=False).fit(x, y, a)
    effect = None if ours.status_ == "rejected" else ours.effect(-1.0, 1.0)
    covers = np.nan if effect is None else effect.lower[0] <= truth[7] - truth[3] <= effect.upper[0]
    return [*(np.mean((model.predict(grid) - truth) ** 2) for model in (ours, other)), covers, effect is None]


def prediction(rng):
    """Ten instruments move five of ten directions. The risk under shifts of 1, 4 and 10 times their size."""
    axes, loadings, confounding = (
        np.linalg.qr(rng.normal(size=(10, 10))).Q,
        rng.normal(size=(10, 5)),
        rng.normal(size=10),
    )

    def steps(X):
        return 2 * (X[:, 0] > 0) * np.sign(X[:, 1] - 0.5) + (X[:, 2] > -0.5)

    def draw(size):
        a, v = rng.normal(size=(2, ROWS, 10))
        X = size * a @ loadings @ axes[:5] / 3 + v
        return X, steps(X) + 0.6 * v @ confounding + rng.normal(size=ROWS) / 10, a

    def oracle(X):
        return steps(X) + 0.6 * X @ axes[5:].T @ axes[5:] @ confounding

    (X, y, a), tests, start = draw(1), [draw(size) for size in (1, 4, 10)], time.perf_counter()
    ours, elapsed = inv.ControlFunction().fit(X, y, a), time.perf_counter() - start
    models = oracle, ours.predict, HistGradientBoostingRegressor().fit(X, y).predict
    return [[np.mean((new_y - predict(new_X)) ** 2) for new_X, new_y, _ in tests] for predict in models], elapsed


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    rng = np.random.default_rng(2027)
    header("the hidden cause", "error", "error of `HSICX`", "95% interval covers", "rejected")
    for name, response in RESPONSES.items():
        ours, other, covered, rejected = np.nanmean([causal(rng, response) for _ in range(RUNS)], 0)
        row(name, f"{ours:.3f}", f"{other:.3f}", f"{covered:.0%}", f"{rejected:.0%}")
    risks, times = zip(*(prediction(rng) for _ in range(RUNS)), strict=True)
    header("risk under a shift of", 1, 4, 10)
    names = "oracle", f"`ControlFunction()`, {duration(np.median(times))}", "boosting"
    for name, values in zip(names, np.mean(risks, 0), strict=True):
        row(name, *(f"{value:.2f}" for value in values))
