"""TimeSeriesIV beside linearmodels' IVGMM on the same lags: 2 predictors, 3 instruments. The peer's lags are given."""

import multiprocessing
import resource
import time
from functools import partial

import numpy as np
import pandas as pd
from linearmodels import IVGMM
from threadpoolctl import threadpool_limits
from timing import duration, header, options, row, seconds

import pyro_invariance as inv

TRUTH = inv.zoo.VARModel.random(2, 3, seed=0)


def design(n):
    data = TRUTH.scm().sample(n, seed=0)
    X, instruments = (
        np.column_stack([data[name] for name in names]) for names in (TRUTH.predictors, TRUTH.instruments)
    )
    return X, data["Y"].numpy(), instruments


def peer_fit(model, X, y, instruments):
    """A job that repeats this fit."""
    depth = len(y) - model.n_rows_

    def lags(values, *steps):
        return np.column_stack([values[depth - step : len(y) - step] for step in steps])

    given = np.ones((model.n_rows_, 1))
    if model.method == "nuisance":
        parts = given, np.hstack([lags(X, 1), lags(y, 1)]), lags(instruments, *range(2, depth + 1))
    else:
        parts = np.hstack([given, lags(instruments, 3), lags(X, 2), lags(y, 1)]), lags(X, 1), lags(instruments, 2)
    kernel = {"kernel": "bartlett", "bandwidth": model.hac_lags_, "center": True}
    return lambda: IVGMM(y[depth:], *parts, weight_type="kernel", **kernel).fit(cov_type="kernel", **kernel)


def once(job):
    start = time.perf_counter()
    return job(), time.perf_counter() - start


def against_peer(data, method, device):
    """The peer gets the better of all BLAS threads and one. Where it takes seconds, it runs once with each."""
    n, model = len(data[1]), inv.TimeSeriesIV(method, device=device).fit(*data)
    peer, times = peer_fit(model, *data), []
    for threads in (1, None):
        with threadpool_limits(threads, user_api="blas"):
            result, taken = once(peer)
            times.append(taken if taken > 1 else seconds(peer, 0.2))
    np.testing.assert_allclose(model.lag_coef_, result.params.iloc[-len(model.lag_coef_) :], atol=1e-7)
    dates = pd.date_range("2020", periods=n, freq="min")
    for label, inputs in {"arrays": data, "dated frames": [pd.DataFrame(part, dates) for part in data]}.items():
        ours = seconds(partial(model.fit, *inputs), 0.2)
        row(f"{method} IV, {label}, T = {n:,}", duration(ours), duration(min(times)), f"{min(times) / ours:.1f}x")


def speed(device):
    header("job", "ours", "peer", "ratio")
    for n in (1000, 10**6):
        data, taken = once(partial(design, n))
        for method in ("nuisance", "conditional"):
            against_peer(data, method, device)
    row("drawing 1e6 steps of 7 series", duration(taken), "", "")


def extra_megabytes(n):
    """On data that takes no more memory to make than to hold."""
    rng = np.random.default_rng(0)
    inv.TimeSeriesIV().fit(*design(3000))
    instruments, X, y = rng.normal(size=(n, 3)), rng.normal(size=(n, 2)), rng.normal(size=n)
    X[1:] += instruments[:-1, :2]
    y[1:] += X[:-1, 0]
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    inv.TimeSeriesIV().fit(X, y, instruments)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1000


if __name__ == "__main__":
    device = options(__doc__).device
    # First, and in fresh processes, since a peak of memory cannot be reset.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        memory = [pool.apply(extra_megabytes, [n]) for n in (10**6, 4 * 10**6)]
    print("Extra memory at T = 1e6 and 4e6 (48 and 192 MB of input): {:.0f} MB, {:.0f} MB".format(*memory))
    speed(device)
