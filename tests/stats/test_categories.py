"""A label column with many categories gives the results of its dummies, without forming them."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.optimize import minimize

import pyro_invariance as inv


def sites(n=900, count=90, seed=0):
    rng = np.random.default_rng(seed)
    codes = rng.permutation(np.concatenate([np.arange(count), rng.integers(count, size=n - count)]))
    (h, w, v), Z = rng.normal(size=(3, n)), rng.normal(size=(n, 3))
    X = rng.normal(size=(count, 2))[codes] + Z[:, :2] + h[:, None] + rng.normal(size=(n, 2)) + 50
    y = X @ [1.0, -2.0] + (h + rng.normal(size=n)) * (1 + abs(v))
    labelled = pd.DataFrame(
        {"w": w + 7, "site": pd.Categorical(codes), "v": v, "half": pd.Categorical(codes % 2 + (v > 0))}
    )
    return X, y, Z, labelled, codes


def as_dummies(table):
    return pd.get_dummies(table, drop_first=True, dtype=float)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("role", ["instruments", "controls", "both"])
@pytest.mark.parametrize("errors", ["classical", "robust", "clusters"])
def test_large_labels_give_the_fit_of_their_dummies(role, errors, weighted):
    X, y, Z, labelled, codes = sites(count=70)
    courts = pd.DataFrame({"court": pd.Categorical(codes // 4), "week": pd.Categorical(np.arange(900) % 15)})
    arguments = {
        "instruments": (labelled, pd.DataFrame({"z": Z[:, 0], "third": codes % 3})),  # the sites determine a control
        "controls": (pd.DataFrame(Z), labelled),
        "both": (labelled, courts),  # the sites are nested in the courts
    }[role]
    extras = {
        "sample_weight": np.random.default_rng(1).uniform(0.2, 3, 900) if weighted else None,
        "clusters": np.arange(900) % 41 if errors == "clusters" else None,
    }
    results = []
    for instruments, controls in (arguments, map(as_dummies, arguments)):
        model = inv.KClass(covariance="classical" if errors == "classical" else "auto")
        report = model.fit(X, y, instruments, controls, **extras).diagnostics_
        tests = report.liml_overidentification, report.rank_test, report.endogeneity
        results.append(np.r_[model.kappa_, model.coef_, model.std_errors_, model.predict(X, controls), *tests])
    np.testing.assert_allclose(*results, rtol=1e-7)


def test_a_control_that_the_categories_determine_is_named():
    X, y, Z, labelled, codes = sites()
    with pytest.raises(ValueError, match="column 'size' is constant within the categories of 'site'"):
        inv.diagnose(X, y, Z, labelled.assign(size=np.sqrt(codes)))


@pytest.mark.parametrize("count", [70, 200])
def test_a_classical_diagnosis_is_that_of_the_dummies(count):
    X, y, _, labelled, codes = sites(2500, count)
    forms = labelled["site"], np.eye(count)[codes, 1:]
    folded, plain = (inv.diagnose(X, y, one, covariance="classical") for one in forms)
    assert str(folded) == str(plain)


def test_categories_may_outnumber_the_limit_on_columns():
    X, y, _, labelled, _ = sites(40_000, 8000)
    with torch.device("meta"):
        report = inv.diagnose(X, y, labelled["site"])
    assert (report.n_instruments, report.rank) == (7999, 2)


def labelled_residual(n, count, effect=0.0, seed=0):
    rng = np.random.default_rng(seed)
    codes = rng.choice(count, n, p=rng.dirichlet(np.full(count, 3.0)))
    residual = rng.standard_t(4, size=n) + effect * rng.normal(size=count)[codes]
    return torch.tensor(residual, requires_grad=True), pd.Series(codes, dtype="category")


@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("kind", ["moments", "hsic"])
def test_sums_by_category_give_the_penalty_of_the_indicators(kind, unbiased):
    residual, labels = labelled_residual(600, 50, 0.3)
    if kind == "moments":
        bounds = [inv.MomentPenalty(unbiased=unbiased).bind(one) for one in (labels, pd.get_dummies(labels))]
    else:
        bounds = [inv.HSICPenalty(whiten=False, unbiased=unbiased, max_rank=rank).bind(labels) for rank in (8, 128)]
    assert bounds[0].features.shape[1] == 1 < bounds[1].features.shape[1]
    results = []
    for bound in bounds:
        with torch.device("meta"):
            values = [bound(residual), bound(residual[100:200], rows=slice(100, 200))]
            moments, jacobian, noise = bound.linearise(residual.detach(), residual.detach()[:, None].sin())
            parts = [*values, *torch.autograd.grad(sum(values), residual), moments @ jacobian, noise]
            results.append([*parts, bound.test(residual).p_value])
    torch.testing.assert_close(*results, rtol=1e-7, atol=1e-10)


@pytest.mark.parametrize("test", [inv.hsic_test, inv.HSICPenalty().test], ids=["hsic_test", "penalty"])
def test_independence_tests_keep_level_and_power_with_thousands_of_categories(test):
    under_null = [test(*labelled_residual(1000, 400, seed=seed)).p_value for seed in range(150)]
    assert 6 <= np.less(under_null, 0.1).sum() <= 26  # the central 99% of Binomial(150, 0.1)
    assert test(*labelled_residual(12_000, 3000, 0.7)).p_value < 1e-6


def test_the_test_by_category_has_the_exact_statistic_under_either_null_law():
    residual, labels = labelled_residual(1500, 300, 0.15)
    with torch.device("meta"):
        smooth, shuffled = inv.hsic_test(residual, labels), inv.hsic_test(labels, residual, permutations=499)
    assert smooth.statistic == pytest.approx(shuffled.statistic)
    assert smooth.statistic == pytest.approx(inv.hsic(residual, labels).item(), rel=1e-2)
    assert smooth.p_value == pytest.approx(shuffled.p_value, abs=0.06)


def test_exact_hsic_by_category_is_the_dense_formula():
    residual, labels = labelled_residual(900, 200, 0.5)
    codes = torch.tensor(labels.to_numpy(int))
    same = (codes[:, None] == codes).double()
    centred = same - same.mean(0) - same.mean(1, keepdim=True) + same.mean()
    expected = (torch.exp(-((residual[:, None] - residual) ** 2) / 0.08) * centred).mean()
    with torch.device("meta"):
        value = inv.hsic(residual, labels, bandwidth=0.2)
    torch.testing.assert_close(
        *((one, torch.autograd.grad(one, residual)) for one in (value, expected)), rtol=1e-7, atol=1e-11
    )
    coarse = ((codes[:, None] % 7 == codes % 7) * centred).mean()
    torch.testing.assert_close(inv.hsic(codes % 7, labels, kernel="discrete"), coarse)


@pytest.mark.parametrize("n", [8000, 40_000])
def test_hsicx_learns_from_every_category(n):
    rng = np.random.default_rng(0)
    codes, (h, e, noise) = rng.integers(2000, size=n), rng.normal(size=(3, n))
    x = rng.normal(size=2000)[codes] + h + e
    model = inv.HSICX("linear", "causal", alpha=0.001).fit(x, x + 2 * h + noise, pd.Categorical(codes))
    assert model.coef_[0] == pytest.approx(1, abs=0.08)  # least squares gives 1.67


def test_the_robust_test_finds_the_least_statistic():
    X, y, Z, _, _ = sites()
    model = inv.KClass().fit(np.column_stack([X, Z[:, 2] * X[:, 0]]), y, np.hstack([Z, Z**2]))
    for value in (0.5, 1.0, 1.2):
        joint = lambda others, value=value: 6 * model.anderson_rubin([value, *others]).statistic  # noqa: E731
        least = minimize(joint, model.coef_[1:], method="Nelder-Mead", tol=1e-10).fun
        assert 4 * model.anderson_rubin(value, 0).statistic == pytest.approx(least, rel=1e-6)
