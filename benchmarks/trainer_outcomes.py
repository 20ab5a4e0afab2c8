"""Time, accuracy and status of default fits, on seeds that were not used in choosing the defaults."""

import time
import warnings
from functools import partial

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


def irrelevant_design(phi, fault):
    """Five predictors, four of them irrelevant. The fault lets A scale Y's own noise, or act on Y itself."""

    def draw(seed):
        a, b, h, e, f, *others = np.random.default_rng(seed).normal(size=(9, 1000))
        x = a + h + e / 2
        noise = {"valid": f, "A scales the noise": f * np.exp(a / 2), "a second instrument acts on y": f + b / 3}[fault]
        return np.column_stack([x, *others]), x + h + noise, np.column_stack([a, b])

    return inv.HSICX(phi), draw, None


DESIGNS = {
    "demo model, n = 4,000: worst risk": lambda: demo_design(4000),
    **{
        f"{phi}, {fault}": partial(irrelevant_design, phi, fault)
        for phi in ("linear", "mlp")
        for fault in ("valid", "A scales the noise", "a second instrument acts on y")
    },
}

if __name__ == "__main__":
    device = options(__doc__).device
    warnings.simplefilter("ignore", inv.NotInvariantWarning)
    header("design", "mean score", "rejected", "only the mean", "median time")
    for name, design in DESIGNS.items():
        model, draw, score = design()
        model.set_params(device=device, progress=False)
        times, statuses, scores = [], [], []
        for seed in SEEDS:
            rows, start = draw(seed), time.perf_counter()
            model.fit(*rows)
            times.append(time.perf_counter() - start)
            statuses.append(model.status_)
            scores += [float(score(model))] if score else []
        row(
            name,
            f"{np.mean(scores):.2f}" if score else "",
            *(f"{statuses.count(status)} of {len(SEEDS)}" for status in ("rejected", "mean_invariant")),
            duration(np.median(times)),
        )
