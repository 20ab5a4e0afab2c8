"""Chunks must give what whole matrices give, in memory that does not grow with the model."""

import numpy as np
import pytest
import torch
from helpers import SummedCovariance, confounded, confounded_rows, mlp
from torch import nn
from torch.overrides import TorchFunctionMode

import pyro_invariance as inv
from pyro_invariance.inputs import streams
from pyro_invariance.inputs.dataset import Dataset
from pyro_invariance.rows import lazy

N = 40_000


def mixed_rows(n):
    x, y, a = confounded_rows(n)
    rng = np.random.default_rng(1)
    w = rng.normal(size=n)
    return x + w, y + w**2, {"a": a + w, "label": rng.choice(["u", "v", "w"], n)}, w


PENALTIES = [
    inv.HSICPenalty(),
    inv.HSICPenalty(unbiased=True),
    inv.MomentPenalty(robust=True),
    inv.MomentPenalty(unbiased=True),
    SummedCovariance(),
]


@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize("controlled", [False, True])
def test_a_lazy_penalty_equals_the_whole_one(penalty, controlled, monkeypatch):
    monkeypatch.setattr(lazy, "_KEPT_CELLS", 5000)  # so that some chunks are kept and others recomputed
    monkeypatch.setattr(lazy, "_KEPT_COLUMNS", 1)
    x, y, a, w = mixed_rows(900)
    data = Dataset.read(x, y, a, w if controlled else None, missing="raise", device=None)
    chunked = [streams.Stream(t, lazy.LazyRows(torch.clone, [t.values], data.shards, 128)) for t in data.tables[1:]]
    results = []
    for bound in (penalty.bind(*chunked), penalty.bind(*data.tables[1:])):
        residual = torch.tensor(np.sinh((y - 2 * x) / 3), requires_grad=True)
        value, batch = bound(residual), bound(residual[:50], rows=slice(50))
        results.append([value, batch, *torch.autograd.grad(value, residual), bound.test(residual).statistic])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-9)


def test_many_rows_still_give_pulse():
    x, y, a, w = mixed_rows(N)
    fit = inv.Trainer(inv.MomentPenalty()).fit(nn.Linear(2, 1).double(), x, y, a, w)
    np.testing.assert_allclose(fit.predict(x, w), inv.PULSE().fit(x, y, a, w).predict(x, w), atol=1e-3)


def test_a_network_never_sees_more_than_a_chunk_and_uses_all_rows():
    seen = set()
    scm = inv.SCM(inv.zoo.additive_instrument(torch.sin))
    torch.manual_seed(0)
    network = mlp()
    network.register_forward_pre_hook(lambda _, inputs: seen.add(len(inputs[0])))
    errors = []
    for data in (scm.sample(n, seed=0) for n in (1000, 60_000)):
        fit = inv.Trainer(goal="causal", progress=False).fit(network, data["X"], data["Y"], data["A1"])
        errors.append(float((fit.predict(data["X"]) - data["X"].sin()).square().mean()))
    assert max(seen) == streams.SAMPLE_ROWS
    assert errors[1] < errors[0] / 5


@pytest.mark.parametrize(("phi", "width"), [("linear", 0.08), ("spline", 0.5)])
def test_effects_after_a_fit_in_chunks(phi, width):
    model = inv.HSICX(phi, "causal", progress=False).fit(*confounded_rows(N))
    _, lower, upper = model.effect([0.0], [1.0])
    assert lower < 2 < upper < lower + width


def test_a_mechanism_is_learnt_in_chunks():
    slope = nn.Linear(1, 1)
    scm = inv.SCM(confounded(lambda x: slope(x[..., None])[..., 0]), "H")
    inv.Trainer(progress=False).fit_scm(scm, inv.SCM(confounded(), "H").sample(N, seed=0), "Y", "A")
    assert slope.weight.item() == pytest.approx(2, abs=0.05)


class LargestTensor(TorchFunctionMode):
    """Among those that are longer than a chunk or the sample, whose sizes do not grow with the rows."""

    cells = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.dtype == torch.float64 and max((0, *result.shape)) > N:
            self.cells = max(self.cells, result.numel())
        return result


@pytest.mark.parametrize(
    ("model", "dtype"),
    [(inv.PULSE(), np.int16), (inv.NILE(n_splines=5), np.float32), (inv.HSICX("linear", progress=False), np.float32)],
)
def test_a_memory_map_is_not_copied(model, dtype, tmp_path):
    x, y, a = confounded_rows(3 * N, seed=1)
    X = (100 * np.column_stack([x, np.random.default_rng(1).normal(size=(3 * N, 4))])).astype(dtype)
    np.save(tmp_path / "X.npy", X)
    with LargestTensor() as largest:
        model.fit(np.load(tmp_path / "X.npy", mmap_mode="r"), y, a)
    assert largest.cells < X.size
    assert np.mean(model.predict(X + np.array([100, 0, 0, 0, 0])) - model.predict(X)) == pytest.approx(2, abs=0.06)
