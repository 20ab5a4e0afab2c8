import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.integrate import quad_vec
from scipy.interpolate import BSpline

import pyro_invariance as inv

GRID = np.linspace(-2.5, 2.5, 21)


def rows(n=500, seed=0, strength=1.0):
    a, h, e = np.random.default_rng(seed).uniform(-1, 1, size=(3, n))
    x = strength * a + h
    return x, np.sin(x) + h + e / 4, a


def splines(values, size):
    """The basis and its roughness, from SciPy."""
    breaks = np.linspace(values.min(), values.max(), size - 2)
    basis = BSpline(np.pad(breaks, 3, mode="edge"), np.eye(size), 3)
    return basis, quad_vec(lambda t: np.outer(basis(t, 2), basis(t, 2)), breaks[0], breaks[-1], points=breaks)[0]


@pytest.mark.parametrize("weight", [0.0, 3.0, np.inf])
def test_agrees_with_the_dense_definition(weight):
    x, y, a = rows(200)
    (basis, K), (of_a, M) = splines(x, 12), splines(a, 9)
    B, C = basis(x), of_a(a)
    P = C @ np.linalg.solve(C.T @ C + 0.5 * M, C.T)
    metric = P @ P if weight == np.inf else np.eye(200) + weight * P @ P
    theta = np.linalg.solve(B.T @ metric @ B + 0.02 * K, B.T @ metric @ y)
    inside, r = GRID.clip(x.min(), x.max()), y - B @ theta
    s2, nu = np.var(r - P @ r, ddof=1), np.linalg.eigvalsh(P)
    model = inv.NILE(weight, smoothing=0.02, instrument_smoothing=0.5, n_splines=12, n_instrument_splines=9).fit(
        x, y, a
    )
    np.testing.assert_allclose(
        model.predict(GRID), (basis(inside) + (GRID - inside)[:, None] * basis(inside, 1)) @ theta, atol=1e-8
    )
    assert model.statistic_ == pytest.approx((r @ P @ P @ r / s2 - nu @ nu) / (2 * np.sum(nu**4)) ** 0.5)
    assert model.status_ == "fixed"


@pytest.mark.parametrize("seed", range(5))
def test_the_returned_fit_is_the_tested_one_at_the_edge(seed):
    model = inv.NILE().fit(*rows(seed=seed))
    again = inv.NILE(model.weight_, smoothing=model.smoothing_, instrument_smoothing=model.instrument_smoothing_)
    assert model.status_ == "invariant"
    assert 0.05 <= model.p_value_ < 0.0501
    assert again.fit(*rows(seed=seed)).p_value_ == pytest.approx(model.p_value_)
    np.testing.assert_allclose(again.predict(GRID), model.predict(GRID))


def test_it_converges_to_the_causal_function():
    x, y, a = rows(50_000)
    errors = [np.mean((inv.NILE(weight).fit(x, y, a).predict(x) - np.sin(x)) ** 2) for weight in ("auto", 0)]
    assert errors[0] < 0.002 < 0.15 < errors[1]


@settings(max_examples=10, derandomize=True, deadline=None)
@given(st.lists(st.floats(-6, 6), min_size=3, max_size=3), st.floats(-1000, 1000))
def test_units_offsets_and_row_order_change_nothing(exponents, offset):
    data, units, order = np.array(rows()), 10.0 ** np.array(exponents), np.random.default_rng(0).permutation(500)
    model = inv.NILE().fit(*((data[:, order] + offset) * units[:, None]))
    prediction = model.predict((GRID + offset) * units[0]) / units[1] - offset
    np.testing.assert_allclose(prediction, inv.NILE().fit(*data).predict(GRID), atol=1e-5)


def test_binary_labelled_redundant_and_several_instruments(rng):
    a, (b, h, e) = rng.integers(2, size=4000), rng.uniform(-1, 1, size=(3, 4000))
    x = a + b + h
    y = 2 * x + h + e / 4
    binary, labelled = (inv.NILE().fit(x, y, values).predict(GRID) for values in (a, np.array(["u", "v"])[a]))
    np.testing.assert_allclose(binary, labelled, atol=1e-4)
    for instruments in (a, np.c_[a, b], np.c_[a, a, 0 * a, b, 2 * b]):
        assert np.mean((inv.NILE().fit(x, y, instruments).predict(x) - 2 * x) ** 2) < 0.01


def test_several_predictors_add_up(rng):
    x, y, a = rows(20_000)
    X = pd.DataFrame({"site": rng.choice(["u", "v"], len(x)), "x": x, "z": rng.normal(size=len(x))})
    rest = X["z"].abs() + (X["site"] == "v")
    model = inv.NILE().fit(X, y + rest, a)
    assert np.mean((model.predict(X.iloc[:, ::-1]) - np.sin(x) - rest) ** 2) < 0.01
    assert (model.instrument_p_values_ < 0.001).tolist() == [False, True, False]
    assert model.plot(predictor="z").get_xlabel() == "z"


def test_an_outlier_does_not_use_up_the_splines():
    x, _, a = rows(5000)
    x[0] = 1e4
    assert np.mean((inv.NILE(0).fit(x, np.sin(3 * x), a).predict(x) - np.sin(3 * x))[1:] ** 2) < 1e-4


def test_a_useless_instrument_is_reported():
    with pytest.warns(inv.NotIdentifiedWarning, match="no effect"):
        model = inv.NILE().fit(*rows(strength=0))
    assert model.status_ == "unconstrained"
    assert "no effect" in model.summary()


def test_an_invalid_instrument_is_rejected():
    x, y, a = rows(2000)
    with pytest.warns(inv.NotInvariantWarning):
        model = inv.NILE().fit(x, y + np.sin(12 * a), a)
    assert (model.status_, model.p_value_ < 0.05) == ("rejected", True)
    assert np.mean((model.predict(x) - np.sin(x)) ** 2) < 0.2


@pytest.mark.parametrize("setting", [{"weight": -1}, {"smoothing": 0}, {"n_splines": 3}, {"n_splines": 10**5}])
def test_bad_settings_are_refused(setting):
    with pytest.raises(ValueError, match=r"must be|past the limit"):
        inv.NILE(**setting).fit(*rows())


@pytest.mark.filterwarnings("ignore::pyro_invariance.NotInvariantWarning")
def test_a_valid_instrument_with_hundreds_of_levels_keeps_the_level():
    judges, rejected = np.arange(1200) % 400, 0
    for rng in map(np.random.default_rng, range(40)):
        hidden, noise = rng.normal(size=(2, 1200))
        x = rng.normal(size=400)[judges] + hidden
        rejected += inv.NILE().fit(x, x + hidden + noise, [f"judge {j}" for j in judges]).status_ == "rejected"
    assert rejected <= 6  # more has probability 0.3%
