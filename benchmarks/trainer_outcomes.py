"""Time, accuracy and status of default fits, on seeds that were not used in choosing the defaults."""

import time
import warnings

import numpy as np
from timing import duration, header, options, row

import pyro_invariance as inv

SEEDS = range(8000, 8040)


def demo_design(n):
    scm = inv.SCM(inv.zoo.underidentified_nonlinear)

    def draw(seed):
        data = scm.sample(n, seed)
        return {"X1": data["X1"], "X2": data["X2"]}, data["Y"], data["A"]

    shifts = [{"A": a} for a in range(4)]
    return inv.HSICX(), draw, lambda model: scm.risk(model, "Y", ["X1", "X2"], shifts, n=20_000).worst


def irrelevant_design(phi, valid):
    """Five predictors, four of them irrelevant. If A scales Y's own noise, no invariant function exists."""

    def draw(seed):
        a, h, e, f, *others = np.random.default_rng(seed).normal(size=(8, 1000))
        x = a + h + e / 2
        return np.column_stack([x, *others]), x + h + f * (1 if valid else np.exp(a / 2)), a

    return inv.HSICX(phi), draw, None


DESIGNS = {
    "demo model, n = 4,000: worst risk": lambda: demo_design(4000),
    "linear, an invariant function exists": lambda: irrelevant_design("linear", True),
    "linear, none exists": lambda: irrelevant_design("linear", False),
    "network, an invariant function exists": lambda: irrelevant_design("mlp", True),
    "network, none exists": lambda: irrelevant_design("mlp", False),
}

if __name__ == "__main__":
    device = options(__doc__).device
    warnings.simplefilter("ignore", inv.NotInvariantWarning)
    header("design", "mean score", "rejected", "median time")
    for name, design in DESIGNS.items():
        model, draw, score = design()
        model.set_params(device=device, progress=False)
        times, rejected, scores = [], [], []
        for seed in SEEDS:
            rows, start = draw(seed), time.perf_counter()
            model.fit(*rows)
            times.append(time.perf_counter() - start)
            rejected.append(model.status_ == "rejected")
            scores += [float(score(model))] if score else []
        row(
            name,
            f"{np.mean(scores):.2f}" if score else "",
            f"{sum(rejected)} of {len(SEEDS)}",
            duration(np.median(times)),
        )
