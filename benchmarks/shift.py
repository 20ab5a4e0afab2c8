"""ShiftRobustRegressor on real tables, with whole environments held out; and its time."""

import warnings

import numpy as np
from anchorboosting import AnchorBooster
from shift_tables import TUNING, UNSEEN
from sklearn.base import BaseEstimator
from timing import duration, header, row, seconds

import pyro_invariance as inv


class AnchorBoosting(BaseEstimator):
    def fit(self, X, y, environments):
        self.model_ = AnchorBooster(gamma=2, verbosity=-1).fit(X.to_numpy(), y, Z=environments.groups().numpy())
        return self

    def predict(self, X):
        return self.model_.predict(X.to_numpy())


ESTIMATORS = {
    "`ShiftRobustRegressor()`": inv.ShiftRobustRegressor(),
    "anchorboosting, gamma 2": AnchorBoosting(),
    "`AnchorRegression()`": inv.AnchorRegression(),
    "`PULSE()`": inv.PULSE(),
}


def relative_errors(X, y, environments):
    """The mean and the worst error, each over that of the better of least squares and boosting."""
    result = inv.compare(ESTIMATORS, X, y, environments)
    kinds = result.mean, result.worst
    return [[kind[name] / min(kind["least squares"], kind["boosting"]) for kind in kinds] for name in ESTIMATORS]


def cells(ratios):
    return [f"{mean:.2f} / {worst:.2f}" for mean, worst in ratios]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    header("table; environment", *ESTIMATORS)
    for label, tables in {"used in tuning": TUNING, "not used in tuning": UNSEEN}.items():
        ratios = {name: relative_errors(*read()) for name, read in tables.items()}
        for name, found in ratios.items():
            row(name, *cells(found))
        row(f"**geometric mean, {label}**", *cells(np.exp(np.log(list(ratios.values())).mean(0))))
    header("rows (8 predictors, 12 environments)", "fit")
    for n in (5000, 100_000, 1_000_000):
        rng = np.random.default_rng(n)
        site = rng.integers(12, size=n)
        X = rng.normal(size=(12, 8))[site] + rng.normal(size=(n, 8))
        y = np.sin(X[:, 0]) + X[:, 1] * X[:, 2] + rng.normal(size=12)[site] + rng.normal(size=n)
        row(f"{n:,}", duration(seconds(lambda: inv.ShiftRobustRegressor().fit(X, y, site), patience=4)))  # noqa: B023
