"""How often the tests reject a true null hypothesis at 5%."""

import numpy as np
from timing import header, row

import pyro_invariance as inv

RUNS = 2000
NULLS = {
    "normal": lambda rng, n: rng.normal(size=(2, n)),
    "ties on both sides": lambda rng, n: (rng.poisson(1, n), rng.integers(3, size=n)),
    "a category of three rows": lambda rng, n: (rng.normal(size=n), np.arange(n) < 3),
    "90% zeros": lambda rng, n: (rng.normal(size=n), rng.exponential(size=n) * (np.arange(n) % 10 == 0)),
    "Cauchy on both sides": lambda rng, n: rng.standard_cauchy((2, n)),
    "sorted rows": lambda rng, n: (np.sort(rng.lognormal(size=n)), rng.normal(size=n)),
    "columns in units 1e-9, 1 and 1e6": lambda rng, n: (rng.normal(size=n), rng.normal(size=(n, 3)) * [1e-9, 1, 1e6]),
}


def rate(results):
    return f"{np.mean([result.p_value <= 0.05 for result in results]):.1%}"


def given_a_control(rng, n):
    w = rng.normal(size=n)
    return np.exp(w / 2) * rng.normal(size=n) + w, w + w**2 / 2 + rng.normal(size=n), w


if __name__ == "__main__":
    rng = np.random.default_rng(7)
    header("null", "`hsic_test`, n = 100", "n = 1,000", "`HSICPenalty().test`, n = 100", "n = 1,000")
    for name, draw in NULLS.items():
        tests = inv.hsic_test, inv.HSICPenalty().test
        row(name, *(rate(test(*draw(rng, n)) for _ in range(RUNS)) for test in tests for n in (100, 1000)))
    rates = [rate(inv.HSICPenalty().test(*given_a_control(rng, n)) for _ in range(RUNS)) for n in (100, 1000)]
    row("spread depends on a control", "", "", *rates)
