"""The Bayesian regression behind the allowance for confounding, and what is built on it."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import BayesianRidge

from pyro_invariance.stats.evidence import Evidence
from pyro_invariance.stats.first_stage import AdditiveCurves, Explaining, FirstStage, unskewing
from pyro_invariance.stats.projection import standard_columns
from pyro_invariance.stats.reduction import Reduction


def normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def correlation(first, second):
    return abs(float(torch.corrcoef(torch.stack([first, second]))[0, 1]))


def test_the_evidence_agrees_with_scikit_learn():
    X = standard_columns(normal(200, 30))
    y = standard_columns(X @ normal(30) + 5 * normal(200))
    ours, theirs = Evidence.of([X], y), BayesianRidge(fit_intercept=False, tol=1e-10).fit(X, y)
    np.testing.assert_allclose(ours.mean, theirs.coef_, rtol=1e-3)
    assert (float(ours.variances), ours.noise) == pytest.approx((1 / theirs.lambda_, 1 / theirs.alpha_), rel=1e-3)


def test_the_control_variable_is_recovered_when_the_instrument_moves_mean_and_spread():
    a, v = normal(2, 3000, 1)
    x = standard_columns((2 * a).sin() + (a / 2).exp() * v)[:, 0]
    given = Explaining([a - a.mean(), *AdditiveCurves(a)(a)], [], [])
    assert correlation(FirstStage(x, given)(x, given), v[:, 0]) > 0.98


def test_the_control_variable_is_recovered_among_many_categories():
    codes, v, a = torch.randint(300, (6000,)), normal(6000), normal(6000, 1)
    x = standard_columns(2 * normal(300)[codes] + v)
    given = Explaining([a], [], [(codes[:, None].double(), 300)])
    assert correlation(FirstStage(x, given)(x, given), v) > 0.96  # each mean takes a twentieth of the variance


@pytest.mark.parametrize("sign", [1, -1])
def test_only_a_skewed_column_gets_a_logarithm(sign):
    cause = normal(2000)
    skewed = standard_columns(sign * cause.exp())
    assert correlation(unskewing(skewed)(skewed), cause) > 0.98
    assert unskewing(standard_columns(cause)) is None


def test_a_canonical_variate_finds_what_a_picture_says_about_the_instrument():
    a = 2 * torch.rand(3000, dtype=torch.float64) - 1
    pictures = (-8 * (torch.linspace(-1, 1, 40) - a[:, None]) ** 2).exp() + 0.3 * normal(3000, 40)
    reduction = Reduction(pictures[:2000], standard_columns(a[:2000, None]), most=5)
    (variate,) = reduction(pictures[2000:]).T
    assert correlation(variate, a[2000:]) > 0.97
