import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import dense_hsic
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import pyro_invariance as inv
from pyro_invariance.stats.null_law import cross_product_and_law, raw_sums

LAWS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "cauchy": lambda rng, shape: rng.standard_cauchy(shape),
    "cubed cauchy": lambda rng, shape: rng.standard_cauchy(shape) ** 3,
    "ties": lambda rng, shape: rng.poisson(2, shape).astype(float),
    "offset": lambda rng, shape: 1e6 + rng.normal(size=shape),
}


@pytest.mark.parametrize("law", LAWS)
@pytest.mark.parametrize(
    ("n", "d", "bandwidth"), [(50, 1, 1), (2000, 1, 0.7), (1500, 1, 0.05), (1500, 2, 2), (900, 6, 2)]
)
@pytest.mark.parametrize("dependence", [0, 1])
def test_value_and_gradient_match_the_dense_definition(rng, law, n, d, bandwidth, dependence):
    x = torch.tensor(LAWS[law](rng, (n, d)), requires_grad=True)
    y = (dependence * x.detach()[:, 0] + torch.tensor(LAWS[law](rng, n))).requires_grad_()
    ours, dense = inv.hsic(x, y, bandwidth=(bandwidth, 1.3)), dense_hsic(x, y, bandwidth, 1.3)
    assert ours.item() == pytest.approx(dense.item(), rel=1e-6)
    for got, expected in zip(torch.autograd.grad(ours, (x, y)), torch.autograd.grad(dense, (x, y)), strict=True):
        assert (got - expected).norm() <= 1e-5 * expected.norm() + 1e-13


def test_float32_in_float32_out():
    x, y = torch.randn(2, 1000)
    value = inv.hsic(x, y, bandwidth=1.0)
    assert value.dtype == torch.float32
    assert value.item() == pytest.approx(dense_hsic(x.double(), y.double(), 1, 1).item(), rel=1e-6)


def test_default_bandwidth_is_the_median_rule():
    x = torch.randn(1500, dtype=torch.float64)
    y = x.square() + torch.randn(1500)
    rule = [float(torch.pdist(v[:, None]).median()) / 2**0.5 for v in (x, y)]
    assert inv.hsic(x, y).item() == pytest.approx(dense_hsic(x, y, *rule).item(), rel=0.03)


def test_mixed_columns_take_the_product_of_a_gaussian_and_the_equality_kernel(rng):
    x, number, code = rng.normal(size=800), rng.normal(size=800), rng.integers(4, size=800)
    table = pd.DataFrame({"number": number, "label": np.array(list("abcd"))[code]})
    far_apart = torch.tensor(np.column_stack([number, 100.0 * code]))
    expected = dense_hsic(torch.tensor(x), far_apart, 1, 1).item()
    assert inv.hsic(x, table, bandwidth=1.0).item() == pytest.approx(expected, rel=1e-6)
    as_codes = inv.hsic(x, code, kernel=("auto", "discrete"))
    assert as_codes.item() == pytest.approx(inv.hsic(x, table["label"]).item())


class LargestTensor(TorchDispatchMode):
    cells = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.cells = max(self.cells, result.numel())
        return result


@pytest.mark.parametrize("law", ["normal", "cauchy"])
def test_no_n_by_n_matrix_is_formed(rng, law):
    n = 20_000
    x, y = (torch.tensor(LAWS[law](rng, n), requires_grad=True) for _ in range(2))
    with LargestTensor() as seen:
        (inv.hsic(x, y) + inv.HSICPenalty()(x, y.detach())).backward()
        inv.hsic_test(x, y)
    assert n <= seen.cells <= 200 * n


def test_quadratic_work_on_very_many_rows_is_refused(rng):
    with pytest.raises(ValueError, match="limit is 200,000"):
        inv.hsic(rng.normal(size=(250_000, 8)), rng.normal(size=250_000))


def test_null_mean_and_variance_are_those_of_all_pairings():
    left, right = torch.randn(6, 2, dtype=torch.float64).exp(), torch.randn(6, 3, dtype=torch.float64)
    statistics = [
        cross_product_and_law(raw_sums(left[list(order)], right), left.shape[1])[0]
        for order in itertools.permutations(range(6))
    ]
    _, law = cross_product_and_law(raw_sums(left[:4], right[:4]) + raw_sums(left[4:], right[4:]), left.shape[1])
    assert (law.mean, law.variance) == pytest.approx((np.mean(statistics), np.var(statistics)))


def sorted_rows(rng, n):
    x = np.sort(rng.normal(size=n))
    return x, rng.normal(size=n)


NULLS = {
    "normal": lambda rng, n: rng.normal(size=(2, n)),
    "ties": lambda rng, n: (rng.poisson(1, n), rng.integers(3, size=n)),
    "rare binary": lambda rng, n: (rng.normal(size=n), np.arange(n) < 4),
    "rare categories": lambda rng, n: (
        rng.normal(size=n),
        rng.choice(list("abcd"), n, p=[0.94, 0.04, 0.01, 0.01]),
    ),
    "mostly zero": lambda rng, n: (rng.normal(size=n), rng.exponential(size=n) * (rng.random(n) < 0.1)),
    "heavy tails": lambda rng, n: rng.standard_cauchy((2, n)),
    "sorted rows": sorted_rows,
    "odd units": lambda rng, n: (1e9 + 1e3 * rng.normal(size=n), rng.normal(size=(n, 2)) * [1e-9, 1e6]),
}


@pytest.mark.parametrize("null", NULLS)
@pytest.mark.parametrize("test", [inv.hsic_test, inv.HSICPenalty().test], ids=["hsic_test", "penalty"])
def test_level(rng, null, test):
    rejections = np.mean([test(*NULLS[null](rng, 200)).p_value <= 0.05 for _ in range(1200)])
    assert 0.02 <= rejections <= 0.08


def test_level_holds_with_rare_values_on_both_sides(rng):
    # One coincidence has probability 0.12 here, which a smooth null law would call significant.
    rare = np.arange(200) < 5
    coincidence = np.roll(rare, 4)
    assert inv.hsic_test(rare, coincidence).p_value == pytest.approx(0.12, abs=0.04)


@pytest.mark.parametrize("units", [1e-8, 1.0, 1e8])
def test_power_against_a_change_of_spread_in_one_of_two_columns(rng, units):
    a = rng.normal(size=(400, 2))
    assert inv.hsic_test(a[:, 0] * rng.normal(size=400), a * [units, 1.0]).p_value < 1e-3


def test_power_with_many_binary_columns(rng):
    a = rng.random((600, 12)) < 0.5
    assert inv.hsic_test(a[:, 0] + rng.normal(size=600), a).p_value < 1e-3


def test_permutations_agree_with_the_gamma_law(rng):
    x = rng.normal(size=300)
    y = 0.1 * x + rng.normal(size=300)
    quick, permuted = inv.hsic_test(x, y), inv.hsic_test(x, y, permutations=4000)
    assert [quick.statistic, permuted.statistic] == pytest.approx([inv.hsic(x, y).item()] * 2, rel=1e-3)
    assert quick.p_value == pytest.approx(permuted.p_value, abs=0.025)


def test_a_constant_is_independent_of_everything(rng):
    assert inv.hsic_test(np.ones(100), rng.normal(size=100)).p_value == 1


@given(st.integers(0, 10**6), st.floats(-6, 6), st.floats(-1e3, 1e3), st.sampled_from([60, 900]))
def test_result_ignores_units_offsets_and_order(seed, log_scale, offset, n):
    rng = np.random.default_rng(seed)
    x, y, order = rng.normal(size=n), rng.standard_t(4, (n, 2)), rng.permutation(n)
    moved = ((y + offset) * [10**log_scale, 1])[order, ::-1]
    assert inv.hsic_test(x[order], moved).p_value == pytest.approx(inv.hsic_test(x, y).p_value, abs=1e-3)


@pytest.mark.parametrize("columns", [1, 2])
def test_whole_kernels_and_their_features_give_the_same_test(columns, monkeypatch):
    rows = torch.randn(300, 1 + columns, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    x, y = rows[:, 0] + rows[:, 1] / 8, rows[:, 1:]
    whole = inv.hsic_test(x, y)
    assert whole.statistic == pytest.approx(float(inv.hsic(x, y)), rel=1e-10)
    monkeypatch.setattr("pyro_invariance.penalties.criterion._FEW_ROWS", 0)
    assert inv.hsic_test(x, y).p_value == pytest.approx(whole.p_value, rel=0.01)
