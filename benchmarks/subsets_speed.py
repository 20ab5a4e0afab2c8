"""The search over subsets beside causalicp. Three environments; the response has two parents and one child."""

import causalicp
import numpy as np
import pandas as pd
from timing import compare, duration, header, options, row, seconds

import pyro_invariance as inv


def design(n, d, shift=1):
    """Without a shift nearly every set is accepted, which is the slowest case."""
    rng, environments = np.random.default_rng(0), np.arange(n) % 3
    X = rng.normal(size=(n, d))
    X[:, :2] += shift * environments[:, None]
    y = X[:, 0] - 0.5 * X[:, 1] + rng.normal(size=n)
    X[:, 2] += y + shift * environments
    return X, y, environments


def against_peer(label, model, X, y, environments):
    table = np.column_stack([X, y])
    parts = [table[environments == name] for name in np.unique(environments)]
    compare(label, lambda: model.fit(X, y, environments), lambda: causalicp.fit(parts, X.shape[1]))


def bandit(n, d):
    log = inv.SCM(inv.zoo.confounded_bandit(6)).sample(n, seed=1)
    X = np.column_stack([log["X1"], log["X2"], np.random.default_rng(0).normal(size=(n, d - 2))])
    return X, log["A"], log["R"], log["E"], log["P"]


if __name__ == "__main__":
    device = options(__doc__).device
    model = inv.InvariantSets(device=device)
    header("job", "ours", "causalicp", "ratio")
    X, y, environments = design(3000, 11)
    against_peer("11 predictors, 3,000 rows", model, X, y, environments)
    frames = pd.DataFrame(X).add_prefix("x"), pd.Series(y), pd.Series(environments).map("site {}".format)
    against_peer("the same from a DataFrame, with text labels", model, *frames)
    against_peer("the same with identical environments", model, *design(3000, 11, shift=0))
    against_peer("5 predictors, 600 rows", model, *design(600, 5))
    against_peer("8 predictors, 100,000 rows", model, *design(100_000, 8))
    header("job without a peer", "time")
    for label, data in {"": design(3000, 16), ", identical environments": design(3000, 16, shift=0)}.items():
        row(f"16 predictors, 3,000 rows{label}", duration(seconds(lambda data=data: model.fit(*data))))
    rng = np.random.default_rng(1)
    for label, sizes in {"5 rows": 5, "10 to 90 rows": rng.integers(10, 90, 2000)}.items():
        codes = np.repeat(np.arange(2000), sizes)
        data = *design(len(codes), 5)[:2], rng.permutation(codes)
        row(f"5 predictors, 2,000 environments of {label}", duration(seconds(lambda data=data: model.fit(*data))))
    policy = inv.InvariantPolicy(device=device)
    for n, d in ((3000, 2), (3000, 10), (10**6, 2)):
        log = bandit(n, d)
        row(f"`InvariantPolicy`, {d} covariates, {n:,} rows", duration(seconds(lambda log=log: policy.fit(*log))))
