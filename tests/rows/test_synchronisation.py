"""On a GPU, some calls wait for the device or copy to it. Counted on the CPU, they must not grow with the rows."""

import inspect
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import confounded_rows, mlp
from torch.overrides import TorchFunctionMode

import pyro_invariance as inv
from pyro_invariance.rows import chunks

TO_HOST = {"item", "__float__", "__int__", "__index__", "__bool__", "tolist", "cpu", "equal"}
SHAPED_BY_VALUES = {"nonzero", "unique", "unique_consecutive", "bincount", "masked_select"}
CHECKED_ON_HOST = {"linalg_cholesky", "linalg_eigh", "linalg_eigvalsh", "linalg_svd", "linalg_solve", "linalg_inv"}
FROM_HOST = {"tensor", "as_tensor", "new_tensor"}
PACKAGE = str(Path(inv.__file__).parent)


def waits(name, args):
    if name in ("__getitem__", "__setitem__"):
        parts = args[1] if isinstance(args[1], tuple) else args[1:2]
        return any(isinstance(part, list | np.ndarray) or getattr(part, "dtype", None) == torch.bool for part in parts)
    if name in FROM_HOST:
        return not isinstance(args[-1], torch.Tensor)
    return name in TO_HOST | SHAPED_BY_VALUES | CHECKED_ON_HOST


class Waits(TorchFunctionMode):
    """Counts by line of the package; separately, those in the loops over the chunks of a lazy matrix."""

    def __init__(self):
        super().__init__()
        self.everywhere, self.in_streams = Counter(), Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if waits(getattr(func, "__name__", ""), args):
            frame, own = inspect.currentframe(), []
            while frame := frame.f_back:
                own += [frame] * frame.f_code.co_filename.startswith(PACKAGE)
            if own:
                line = f"{Path(own[0].f_code.co_filename).name}:{own[0].f_lineno}"
                self.everywhere[line] += 1
                loops = "_Total.forward", "_Collect.forward", "LazyRows._compute"
                self.in_streams[line] += any(frame.f_code.co_qualname in loops for frame in own)
        return func(*args, **(kwargs or {}))


@pytest.fixture(autouse=True)
def gpu_branches(monkeypatch):
    """Shortcuts that are taken only on a CPU cannot wait for a GPU, so the code is told that it is not on one."""
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)


def count(job, n):
    x, y, a = confounded_rows(n)
    with Waits() as mode, warnings.catch_warnings(action="ignore"):
        job(x, y, a)
    assert mode.everywhere
    return mode


def labels(x, count):
    return pd.Categorical(np.arange(len(x)) % count)


def penalty(kind, categories=0, controlled=False):
    def job(x, y, a):
        bound = kind().bind(labels(x, categories) if categories else a, np.cos(a[::-1]) if controlled else None)
        bound(torch.tensor(y))
        bound.test(y)

    return job


def policy(x, y, a):
    log = inv.SCM(inv.zoo.confounded_bandit(6)).sample(len(x), seed=0)
    inv.InvariantPolicy().fit({"X1": log["X1"], "X2": log["X2"]}, log["A"], log["R"], log["E"], log["P"])


def series_with_gaps(x, y, a):
    time = np.arange(len(x))
    inv.TimeSeriesIV().fit(np.roll(x, 1), np.roll(y, 2), a, time=time + time // 100)


DIRECT = {
    "clusters": lambda x, y, a: inv.KClass().fit(x, y, a, labels(x, 70), clusters=labels(x, 30)),
    "anchor": lambda x, y, a: inv.AnchorRegression("cv").fit(x, y, a, environments=labels(x, 5)),
    "diagnose": lambda x, y, a: inv.diagnose(x, y, labels(x, 300)),
    "nile": lambda x, y, a: inv.NILE().fit(x, y, a).predict(x),
    "series": series_with_gaps,
    "sets": lambda x, y, a: inv.InvariantSets().fit(np.column_stack([x, a]), y, labels(x, 3)),
    "policy": policy,
    "hsic_test": lambda x, y, a: inv.hsic_test(x, y),
    "hsic penalty": penalty(inv.HSICPenalty),
    "given controls": penalty(inv.HSICPenalty, controlled=True),
    "by category": penalty(inv.HSICPenalty, 300),
    "moments": penalty(partial(inv.MomentPenalty, robust=True)),
    "sample": lambda x, y, a: inv.SCM(inv.zoo.underidentified_linear).do({"A": 1.0}).sample(len(x), seed=0),
}


@pytest.mark.parametrize("name", DIRECT)
def test_four_times_the_chunks_take_no_more_waits(name, monkeypatch):
    monkeypatch.setattr(chunks, "_CELLS", 2**11)
    few, many = (count(DIRECT[name], n).everywhere for n in (2000, 8000))
    # The rounds of an iteration depend a little on the data.
    assert not {line: (few[line], many[line]) for line in many if many[line] > few[line] + 4}


def test_no_chunk_of_a_streamed_fit_waits():
    trainer = inv.Trainer(weight=1, epochs=2, progress=False)
    counts = count(lambda x, y, a: trainer.fit(mlp(2), x, y, a, labels(x, 2)), 34_000)
    assert not +counts.in_streams
