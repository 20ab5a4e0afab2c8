"""Learning whole Pyro models: accuracy, coverage, false rejections and time. The seeds were not used in tuning."""

import time
import warnings
from functools import partial

import numpy as np
import torch
import whole_models as models
from timing import duration, header, options, row, seconds
from torch import nn
from whole_models import TUNING, UNSEEN, learnt, network, true

import pyro_invariance as inv

SEED, ROWS = 1000, 4000


def fitted(scm, data):
    start = time.perf_counter()
    return inv.Trainer(progress=False).fit_scm(scm, data), time.perf_counter() - start


def drawn(scm, x, n=200_000):
    return scm.do({"X": x}).sample(n, seed=1)["Y"].double()


def parametric(design):
    truth = inv.SCM(partial(design.model, true), design.hidden)
    before, after = drawn(truth, design.before, 10**6), drawn(truth, design.after, 10**6)
    effect, results = float((after - before).mean()), []
    for seed in range(SEED, SEED + design.runs):
        fit, _ = fitted(inv.SCM(partial(design.model, learnt), design.hidden), truth.sample(ROWS, seed))
        if fit.status == "rejected":
            results.append((np.nan, np.nan, 1))
        else:
            found = fit.average_effect({"X": design.before}, {"X": design.after})
            results.append(((found.estimate - effect) ** 2, found.lower <= effect <= found.upper, 0))
    error, covered, rejected = np.nanmean(results, 0)
    return f"{effect:.3g}", f"{error**0.5:.2g}", f"{covered:.0%}", f"{rejected:.0%}"


def probit_error(scm, truth):
    return max(abs(float((drawn(scm, x) - drawn(truth, x)).mean())) for x in np.linspace(-3, 3, 7))


def quantile_error(scm, truth):
    levels = torch.tensor([0.1, 0.5, 0.9]).double()
    gaps = [drawn(scm, x).quantile(levels) - drawn(truth, x).quantile(levels) for x in np.linspace(-3, 3, 7)]
    return float(torch.stack(gaps).square().mean().sqrt())


def mean_error(scm, truth):
    x = truth.sample(500, seed=2)["X"].repeat_interleave(1000)
    return float((drawn(scm, x, len(x)) - drawn(truth, x, len(x))).view(500, -1).mean(1).square().mean())


def published():
    """Name, true model, the model to learn, hidden sites of both, rows, and the measure of error."""
    scaling = models.scaling_instrument, "HEF"
    return [
        (
            "probit; largest error of a probability",
            (partial(models.probit, true), "H"),
            (partial(models.probit, learnt), "H"),
            ROWS,
            probit_error,
        ),
        (
            "non-additive, a network; RMS error of three quantiles",
            (partial(models.non_additive, true), "H"),
            (partial(models.non_additive, learnt, network(2)), "H"),
            ROWS,
            quantile_error,
        ),
        (
            "scaling instrument, two networks with densities; MSE",
            scaling,
            (partial(models.two_networks, network(2, 2), network(2, 2)), "H"),
            10_000,
            mean_error,
        ),
        (
            "the same, two generators with 8 noise inputs",
            scaling,
            (partial(models.two_wide_generators, network(9, 1, nn.ReLU), network(9, 1, nn.ReLU)), "HEF"),
            10_000,
            mean_error,
        ),
        (
            "the same, with 2 noise inputs",
            scaling,
            (partial(models.two_generators, network(3), network(3)), "HEF"),
            10_000,
            mean_error,
        ),
    ]


def accuracy():
    header("design; error", "median of 5", "worst", "rejected", "time")
    results = {}
    for seed in range(SEED, SEED + 5):
        torch.manual_seed(seed)
        for name, *both, n, error in published():
            truth, scm = (inv.SCM(model, list(hidden)) for model, hidden in both)
            fit, elapsed = fitted(scm, truth.sample(n, seed))
            results.setdefault(name, []).append((error(scm, truth), fit.status == "rejected", elapsed))
    for name, found in results.items():
        errors, rejected, times = np.array(found).T
        row(name, f"{np.median(errors):.2g}", f"{errors.max():.2g}", int(rejected.sum()), duration(np.median(times)))


def coverage():
    header("model", "data sets", "effect", "RMS error", "95% interval covers", "rejected")
    for name, design in (TUNING | UNSEEN).items():
        row(name, design.runs, *parametric(design))


def speed():
    header("job", "time")
    truth = inv.SCM(partial(models.probit, true), ["H"])
    for n in (4000, 40_000, 400_000):
        row(
            f"learn the probit model, {n:,} rows",
            duration(fitted(inv.SCM(partial(models.probit, learnt), ["H"]), truth.sample(n, 0))[1]),
        )
    for name in ("linear", "0/1, count and skewed sites", "four hidden numbers"):
        scm = inv.SCM(partial(TUNING[name].model, true), TUNING[name].hidden)
        row(
            f"1,000 counterfactuals of 500 draws, {name}",
            duration(seconds(partial(scm.counterfactual, scm.sample(1000, 0), {"X": 1.0}))),
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    only = options(__doc__, only="speed, accuracy or coverage").only
    for part in (speed, accuracy, coverage):
        if only in part.__name__:
            part()
