"""Every estimator, with a table that it fits. A new one inherits the contract tests by being listed here."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

import pyro_invariance as inv

# Names that HTML and matplotlib would take for markup.
FIRST, SECOND = "<b>", "$x_$"


def survey(n=600):
    rng = np.random.default_rng(0)
    site, action, (a, h, e, f, g, w) = rng.integers(3, size=n), rng.integers(2, size=n), rng.normal(size=(6, n))
    first, second = site + a + h + e / 2, a - site + g
    return pd.DataFrame(
        {
            FIRST: first,
            SECOND: second,
            "a": a,
            "site": np.array(["north", "south", "юг"])[site],
            "w": w,
            "confounded": first - second + h + w + f / 2,
            "unconfounded": first + f,
            "lagged": np.roll(first - second + h, 1) + f / 2,
            "is_high": (first + f > 1).astype(int),
            "action": action,
            "reward": (2 * action - 1) * (first - 1) + f,
            "day": np.arange(n),
        }
    )


def reactor():
    rng, times, runs = np.random.default_rng(0), np.linspace(0, 3, 10), []
    for experiment, (rate, pace) in enumerate([(1.0, 0.5), (2.0, 2.0), (0.5, 1.0), (1.5, 3.0)]):
        curves = {FIRST: np.cos(rate * times), SECOND: np.sin(pace * times), "y": np.sin(rate * times) / rate}
        for repetition in range(2):
            noisy = {name: values + 0.01 * rng.normal(size=10) for name, values in curves.items()}
            runs.append(
                pd.DataFrame({**noisy, "time": times, "experiment": f"e{experiment}", "repetition": repetition})
            )
    return pd.concat(runs, ignore_index=True)


@dataclass
class Case:
    model: object
    roles: dict
    """For each argument of ``fit``, its column or columns."""
    predicts_from: tuple = ("X",)
    settings: dict = field(default_factory=dict)
    table: pd.DataFrame = field(default_factory=survey)
    tolerance: float = 1e-6
    """Between fits to equivalent data."""

    def arguments(self, table=None):
        return {role: (self.table if table is None else table)[columns].copy() for role, columns in self.roles.items()}

    def fit(self, model, arguments):
        return model.fit(**arguments, **self.settings)

    def predict(self, model, arguments):
        return model.predict(**{role: arguments[role] for role in self.predicts_from})


X = [FIRST, SECOND]
CONTROLLED = {"X": X, "y": "confounded", "instruments": ["a", "site"], "controls": ["w"]}, ("X", "controls")
CASES = {
    "KClass": Case(inv.KClass("liml"), *CONTROLLED),
    "AnchorRegression": Case(inv.AnchorRegression(4.0), *CONTROLLED),
    "PULSE": Case(inv.PULSE(), *CONTROLLED),
    "HSICX": Case(inv.HSICX("linear", progress=False), *CONTROLLED, tolerance=1e-3),
    "HSICX, network": Case(inv.HSICX(progress=False), *CONTROLLED, tolerance=0.02),
    "ControlFunction": Case(inv.ControlFunction(), *CONTROLLED, tolerance=0.02),
    "ShiftRobustRegressor": Case(
        inv.ShiftRobustRegressor(), {"X": X, "y": "confounded", "environments": "site"}, tolerance=1e-3
    ),
    "ShiftRobustClassifier": Case(inv.ShiftRobustClassifier(), {"X": X, "y": "is_high", "environments": "site"}),
    "NILE": Case(inv.NILE(), {"X": X, "y": "confounded", "instruments": ["a", "site"]}, tolerance=1e-4),
    "TimeSeriesIV": Case(
        inv.TimeSeriesIV(instrument_lags=2, instrument_delay=0),
        {"X": X, "y": "lagged", "instruments": ["a", "site"], "time": "day"},
        ("X", "y", "time"),
    ),
    "InvariantSets": Case(inv.InvariantSets(), {"X": X, "y": "unconfounded", "environments": "site"}),
    "InvariantPolicy": Case(
        inv.InvariantPolicy(), {"X": X, "rewards": "reward", "environments": "site", "actions": "action"}
    ),
    "CausalKinetiX": Case(
        inv.CausalKinetiX(1, 1, progress=False),
        {"data": [*X, "y", "time", "experiment", "repetition"]},
        ("data",),
        {"target": "y"},
        reactor(),
    ),
}
