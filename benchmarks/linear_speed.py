"""The linear family beside its peers: 5 predictors, 10 instruments, 10 controls (PULSE: none)."""

import multiprocessing
import resource

import numpy as np
import pandas as pd
import pyfixest
from ivmodels import KClass
from ivmodels.models.anchor_regression import AnchorRegression
from ivmodels.models.pulse import PULSE
from ivmodels.tests import inverse_anderson_rubin_test
from linearmodels import IV2SLS
from timing import compare, duration, header, options, row, seconds

import pyro_invariance as inv


def design(n):
    """X, y, instruments and controls, filled in pieces so that making them sets no peak of memory."""
    rng = np.random.default_rng(n)
    first_stage, X, y = rng.normal(size=(10, 5)) / 3, np.empty((n, 5)), np.empty(n)
    Z, W = rng.normal(size=(n, 10)), rng.normal(size=(n, 10))
    for start in range(0, n, 1000):
        rows, h = slice(start, start + 1000), rng.normal(size=1000)
        X[rows] = Z[rows] @ first_stage + h[:, None] + rng.normal(size=(1000, 5))
        y[rows] = X[rows].sum(1) + W[rows, 0] + 2 * h + rng.normal(size=1000)
    return X, y, Z, W


def frame(values, prefix):
    return pd.DataFrame(values, columns=[f"{prefix}{i}" for i in range(values.shape[1])], copy=False)


def extra_megabytes(frames):
    inv.KClass("liml").fit(*design(3000))
    X, y, Z, W = design(10**6)
    data = (frame(X, "x"), pd.Series(y, copy=False), frame(Z, "z"), frame(W, "w")) if frames else (X, y, Z, W)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    inv.KClass("liml").fit(*data)
    inv.PULSE().fit(*data[:3])
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1000


def against_peers(n, device):
    X, y, Z, W = design(n)
    frames = frame(X, "x"), pd.Series(y), frame(Z, "z"), frame(W, "w")
    liml, pulse, anchor = (
        inv.KClass("liml", covariance="classical", device=device),
        inv.PULSE(covariance="classical", device=device),
        inv.AnchorRegression(5, device=device),
    )
    peer_liml, peer_pulse = KClass("liml"), PULSE()
    compare(f"LIML, n = {n:,}", lambda: liml.fit(X, y, Z, W), lambda: peer_liml.fit(X, y, Z, W))
    np.testing.assert_allclose(liml.coef_, peer_liml.coef_[:5])
    compare(f"LIML from DataFrames, n = {n:,}", lambda: liml.fit(*frames), lambda: peer_liml.fit(*frames))
    compare(f"PULSE, n = {n:,}", lambda: pulse.fit(X, y, Z), lambda: peer_pulse.fit(X, y, Z))
    np.testing.assert_allclose(pulse.coef_, peer_pulse.coef_, rtol=1e-3)
    compare(
        f"anchor regression, n = {n:,}",
        lambda: anchor.fit(X, y, Z, W),
        lambda: AnchorRegression(5).fit(X, y, Z, W),
    )
    robust, exogenous = inv.KClass("2sls", device=device), np.column_stack([np.ones(n), W])
    compare(
        f"2SLS with robust errors beside linearmodels, n = {n:,}",
        lambda: robust.fit(X, y, Z, W),
        lambda: IV2SLS(y, exogenous, X, Z).fit(cov_type="robust").std_errors,
    )
    compare(
        f"LIML and one Anderson-Rubin set, n = {n:,}",
        lambda: liml.fit(X, y, Z, W).conf_set(0),
        lambda: inverse_anderson_rubin_test(Z, X[:, :1], y, W=X[:, 1:], C=W),
    )


def against_pyfixest(n, moves, device):
    """Ten rows a worker and ten workers a firm. In each row a worker changes firm with probability ``moves``."""
    rng = np.random.default_rng(n)
    worker, (z, h, e) = np.arange(n) // 10, rng.normal(size=(3, n))
    spell = np.cumsum((np.arange(n) % 10 == 0) | (rng.random(n) < moves))
    firm = rng.integers(n // 100, size=n + 1)[spell]
    level = rng.normal(size=n)[worker] + rng.normal(size=n)[firm]
    table = pd.DataFrame({"z": z, "x": z + h + level, "worker": worker, "firm": firm})
    table["y"] = table["x"] + h + e + level
    model = inv.KClass("2sls", device=device)

    def ours():
        effects = table[["worker", "firm"]].astype("category")
        return model.fit(table["x"], table["y"], table["z"], effects, clusters=table["firm"]).std_errors_[0]

    def peer():
        return pyfixest.feols("y ~ 1 | worker + firm | x ~ z", table, vcov={"CRV1": "firm"}).se()["x"]

    compare(f"2SLS, two fixed effects, clusters, {moves:.0%} moves, beside pyfixest, n = {n:,}", ours, peer)
    np.testing.assert_allclose(ours(), peer(), rtol=1e-5)


if __name__ == "__main__":
    device = options(__doc__).device
    # First, and in fresh processes, since a peak of memory cannot be reset.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        memory = [pool.apply(extra_megabytes, [frames]) for frames in (False, True)]
    header("job", "ours", "peer", "ratio")
    for n in (3000, 10**6):
        against_peers(n, device)
        for moves in (1, 0.1):
            against_pyfixest(n, moves, device)
    header("job without a peer", "result")
    row("extra memory at 1e6 rows (208 MB of input): arrays, DataFrames", "{:.0f} MB, {:.0f} MB".format(*memory))
    scm = inv.SCM(inv.zoo.underidentified_linear, "H", device=device)
    row("`identify`, two predictors", duration(seconds(lambda: inv.identify(scm, "Y", ["X1", "X2"], "A"))))
