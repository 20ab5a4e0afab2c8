"""The data of breadth.py in each of its forms, and the register of jobs."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pandas as pd
import polars as pl
import torch

CATEGORIES = 2000
MOST_DENSE_ROWS = 3000  # for peers that form n x n matrices
CONTAINERS = ("pandas", "polars", "tensors")
COUNTS = ("1 instrument", "10 instruments")
EVERY = (*CONTAINERS, *COUNTS, "categories")
JOBS = {}


def job(name, n, variants=EVERY, peer=""):
    return lambda make: JOBS.setdefault(name, (make, n, variants, peer))[0]


@dataclass
class Case:
    """One confounded predictor, three instruments and two controls, as arrays, unless the variant says otherwise."""

    n: int
    variant: str
    device: str

    def __post_init__(self):
        rng, self.k = np.random.default_rng(0), dict(zip(COUNTS, (1, 10), strict=True)).get(self.variant, 3)
        self.Z, self.W, (h, e, noise) = (rng.normal(size=s) for s in ((self.n, self.k), (self.n, 2), (3, self.n)))
        self.codes, self.labelled = rng.permutation(self.n) % CATEGORIES, self.variant == "categories"
        shift = rng.normal(size=CATEGORIES)[self.codes] if self.labelled else self.Z.sum(1) / self.k**0.5
        self.X, self.residual = (shift + h + e)[:, None], h + noise
        self.y = self.X[:, 0] + self.residual

    def held(self, values, prefix="x"):
        """In the variant's container."""
        if self.variant == "tensors":
            return torch.as_tensor(values, device=self.device)
        if self.variant not in CONTAINERS:
            return np.asarray(values)
        library, values = pd if self.variant == "pandas" else pl, np.asarray(values)
        if values.ndim == 1:
            return library.Series(values)
        return library.DataFrame({f"{prefix}{i}": column for i, column in enumerate(values.T)})

    @cached_property
    def labels(self):
        return pd.Series(self.codes, dtype="category", name="site")

    @cached_property
    def ours(self):
        """X, y, instruments and controls."""
        instruments = self.labels if self.labelled else self.held(self.Z, "a")
        return self.held(self.X), self.held(self.y), instruments, self.held(self.W, "w")

    @cached_property
    def theirs(self):
        """For ivmodels: the same pandas frames, and otherwise arrays with any dummies made beforehand."""
        if self.variant == "pandas":
            return self.ours[0], self.y, *self.ours[2:]
        return self.X, self.y, np.eye(CATEGORIES)[self.codes, 1:] if self.labelled else self.Z, self.W

    def beside(self, ours, peer, quadratic=False):
        """Peers take many seconds on thousands of dummies, so only the first job runs one there."""
        return ours if self.labelled or (quadratic and self.n > MOST_DENSE_ROWS) else (ours, peer)

    def fitted(self, estimator, *settings, arguments=4, **options):
        return estimator(*settings, device=self.device, **options).fit(*self.ours[:arguments])


def methods(owner, fit, n, calls, variants=EVERY):
    """Jobs for the methods of a fitted model. ``calls`` gives, by name, the arguments for a case."""
    for method, arguments in calls.items():
        own = variants if arguments else tuple(name for name in variants if name not in CONTAINERS)
        job(f"`{owner}.{method}`", n, own)(
            lambda c, method=method, arguments=arguments: partial(
                getattr(fit(c), method), *(arguments(c) if arguments else ())
            )
        )
