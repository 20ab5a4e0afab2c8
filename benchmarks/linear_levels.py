"""How often the default tests of KClass reject a true hypothesis at the 5% level."""

import numpy as np
import pandas as pd
from scipy.signal import lfilter
from timing import header, row

import pyro_invariance as inv

RUNS = 1000


def draws(rng, n, k, shared=()):
    """Instruments and two noises, with a part in common for the rows of each group in ``shared``."""
    values = rng.normal(size=(n, k + 2))
    for groups in shared:
        values += rng.normal(size=(groups.max() + 1, k + 2))[groups]
    return values[:, :k], *values[:, k:].T


def unequal(rng, n=500, k=3, strength=0.5):
    z, v, e = draws(rng, n, k)
    return {"z": z, "moved": strength * z.sum(1), "v": v, "e": e, "spread": 0.5 + abs(z[:, 0])}


def clustered(rng, count=40):
    groups = rng.integers(count, size=1000)
    z, v, e = draws(rng, 1000, 3, [groups])
    return {"z": z, "moved": z.sum(1), "v": v, "e": e, "clusters": groups}


def two_way(rng):
    firm, year = np.divmod(np.arange(1200), 30)
    z, v, e = draws(rng, 1200, 2, [firm, year])
    return {"z": z, "moved": z.sum(1), "v": v, "e": e, "clusters": np.column_stack([firm, year])}


def panel(rng, periods=2, cluster=False):
    unit = np.arange(600) // periods
    return unequal(rng, 600) | {"controls": pd.Categorical(unit), "clusters": unit if cluster else None}


def judges(rng, courts=False, cluster=False):
    judge = np.r_[np.arange(600) % 200, rng.choice(200, 1400, p=rng.dirichlet(np.ones(200)))]
    groups = rng.integers(300, size=2000)
    _, v, e = draws(rng, 2000, 0, [groups] if cluster else [])
    parts = {"z": pd.Categorical(judge), "moved": 0.5 * rng.normal(size=200)[judge], "v": v, "e": e}
    parts |= {"controls": pd.Categorical(judge // 5) if courts else None, "clusters": groups if cluster else None}
    return parts | {"spread": rng.uniform(0.5, 2, 200)[judge]}


def series(rng):
    z, v, e = (lfilter([1], [1, -0.7], part, axis=0) for part in draws(rng, 1000, 2))
    return {"z": z, "moved": z.sum(1), "v": v, "e": e, "covariance": "hac"}


DESIGNS = {
    "unequal noise": unequal,
    "3 weak instruments": lambda rng: unequal(rng, strength=0.03),
    "50 instruments, 500 rows": lambda rng: unequal(rng, k=50, strength=0.08),
    "40 clusters": clustered,
    "15 clusters": lambda rng: clustered(rng, 15),
    "40 by 30 clusters": two_way,
    "two periods": panel,
    "three periods, clustered": lambda rng: panel(rng, 3, cluster=True),
    "200 judges": judges,
    "200 judges in 40 courts": lambda rng: judges(rng, courts=True),
    "200 judges, clustered": lambda rng: judges(rng, cluster=True),
    "autocorrelation 0.7, hac": series,
}


def rejections(z, moved, v, e, spread=1, controls=None, clusters=None, covariance="auto"):
    """Of the effect by three tests, of agreement, and of no confounding where there is none."""
    x, model = moved + v, inv.KClass(covariance=covariance)
    exogenous = model.fit(x, x + spread * e, z, controls, clusters=clusters).diagnostics_.endogeneity
    ((low, high),) = model.fit(x, x + spread * (0.7 * v + 0.7 * e), z, controls, clusters=clusters).conf_int()
    by_ratio = np.nan
    if not isinstance(z, pd.Categorical):
        by_ratio = not any(start <= 1 <= stop for start, stop in model.conf_set(method="clr"))
    tests = model.anderson_rubin(1), model.diagnostics_.hansen_j, exogenous
    return [not low <= 1 <= high, by_ratio, *(test.p_value < 0.05 for test in tests)]


if __name__ == "__main__":
    header("design", "Wald", "likelihood ratio", "Anderson-Rubin", "Hansen's J", "endogeneity")
    for name, design in DESIGNS.items():
        rng = np.random.default_rng(2027)
        rates = np.mean([rejections(**design(rng)) for _ in range(RUNS)], 0)
        row(name, *("" if np.isnan(rate) else f"{rate:.1%}" for rate in rates))
