"""The time and memory of whole CausalKinetiX fits."""

import resource
import time

from timing import duration, header, options, row, seconds

import pyro_invariance as inv


def peak_memory():
    """Of the process so far, which is why the jobs run from small to large."""
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GB"


def enumeration(label, study, **settings):
    model = inv.CausalKinetiX(device=DEVICE, progress=False, **settings)
    took = seconds(lambda: model.fit(study.data, study.target))
    row(label, f"{model.n_models_:,}", duration(took), f"{model.n_models_ / took:,.0f}", peak_memory())


def longest_search(predictors):
    """With the target's drivers replaced, no law stands out and the search cannot stop early."""
    study, other = (inv.zoo.large_study(predictors, seed=seed) for seed in (30_000, 30_001))
    data = study.data | {name: other.data[name] for name in study.parents - {"Y", "Z"}}
    start = time.perf_counter()
    fit = inv.CausalKinetiX(factors=["Y", "Z"], device=DEVICE, progress=False).fit(data, "Y")
    row(predictors, f"{fit.n_sweeps_:,}", duration(time.perf_counter() - start), peak_memory())


if __name__ == "__main__":
    DEVICE = options(__doc__).device
    maillard, large = inv.zoo.maillard_study("Amadori", seed=30_000), inv.zoo.large_study(20, seed=30_000)
    header("exhaustive fit", "models", "time", "models a second", "peak memory")
    enumeration("Maillard, defaults", maillard)
    enumeration("Maillard, 4 terms", maillard, n_terms=4)
    enumeration("20 predictors", large, factors=["Y", "Z"])
    enumeration("the same, published score", large, factors=["Y", "Z"], criterion="absolute", average=False)
    header("predictors", "sweeps", "time", "peak memory")
    for predictors in (30, 60, 411):
        longest_search(predictors)
    header("prediction", "time")
    many = inv.zoo.maillard_study("Amadori", repetitions=100, seed=30_000).data
    fit = inv.CausalKinetiX(n_terms=2, device=DEVICE).fit(many, "Amadori")
    row("5,500 rows in 500 runs", duration(seconds(lambda: fit.predict(many))))
