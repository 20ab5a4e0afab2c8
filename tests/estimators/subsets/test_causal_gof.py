import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from subset_helpers import draws, frame

import pyro_invariance as inv

FOREST = RandomForestRegressor(4, min_samples_leaf=3)


@pytest.fixture
def linear(rng):
    e = np.arange(2000) % 2
    X = pd.DataFrame({"a": rng.normal(e), "b": rng.normal(size=2000), "c": rng.normal(size=2000)})
    return X, 2 * X.a + X.b + rng.normal(size=2000), e


def test_a_forest_holds_the_level_on_a_nonlinear_design():
    samples = draws(inv.zoo.nonlinear_environments, 400, 60)
    p_values = [inv.causal_gof(FOREST, frame(data)[["X1", "X2"]], data["Y"], data["E"]).p_value for data in samples]
    assert sum(p <= 0.05 for p in p_values) <= 7


@pytest.mark.parametrize(
    ("model", "names", "part"),
    [
        (inv.zoo.nonlinear_environments, ["X1", "X2", "X3"], "mean"),
        (inv.zoo.changing_slope, ["X1", "X2"], "slopes"),
    ],
)
def test_an_effect_of_the_response_is_rejected(model, names, part):
    (data,) = draws(model, 900)
    result = inv.causal_gof(FOREST, frame(data)[names], data["Y"], data["E"])
    assert max(result.p_value, result.p_values[part]) < 1e-4
    assert "must not be read" in result.summary().replace("\n", " ")


def test_spread_may_follow_the_covariates_but_not_the_environment(linear, rng):
    X, _, e = linear
    noise = rng.normal(size=2000)
    assert inv.causal_gof(LinearRegression(), X, X.a + noise * np.exp(X.a / 2), e).p_value > 0.05
    assert inv.causal_gof(LinearRegression(), X, X.a + noise * (1 + e), e).p_values["spread"] < 1e-10


def test_error_and_importance_are_those_of_the_model(linear):
    X, y, e = linear
    result = inv.causal_gof(LinearRegression(), X, y, e)
    assert result.cv_error == pytest.approx(1, abs=0.1)
    assert result.importance == pytest.approx({"a": 5 / 7, "b": 1 / 7, "c": 0}, abs=0.05)
    assert result.low_power is None
    assert "fits poorly" not in result.summary()
    grouped = inv.causal_gof(LinearRegression(), X, y, e, groups={"both": ["a", "b"]})
    assert grouped.importance == pytest.approx({"both": 6 / 7, "c": 0}, abs=0.05)
    assert "fits poorly" in inv.causal_gof(LinearRegression(), X, y + 3 * X.b**2, e).summary()


def test_the_error_is_out_of_fold(linear):
    assert inv.causal_gof(KNeighborsRegressor(1), *linear).cv_error > 1.8


@pytest.mark.parametrize(("shift", "message"), [(0, "differ too little"), (9, "overlap too little")])
def test_it_says_when_it_has_no_power(rng, shift, message):
    e = np.arange(600) % 2
    x = rng.normal(shift * e)
    with pytest.warns(inv.LowPowerWarning, match=message):
        result = inv.causal_gof(FOREST, x, np.sin(x) + rng.normal(size=600), e)
    assert message in result.summary()


def test_an_exact_fit_is_not_rejected_for_its_rounding(linear):
    X, _, e = linear
    assert inv.causal_gof(LinearRegression(), X, 2 * X.a - X.b, e).p_value == 1


def test_it_is_repeatable_in_any_row_order_and_changes_nothing(linear, rng):
    X, y, e = linear
    rows, state = rng.permutation(2000), pickle.dumps(np.random.get_state())  # noqa: NPY002
    result = inv.causal_gof(FOREST, X, y, e)
    assert pickle.loads(pickle.dumps(result)) == inv.causal_gof(FOREST, X.iloc[rows], y.iloc[rows], e[rows])
    assert state == pickle.dumps(np.random.get_state())  # noqa: NPY002
    assert not hasattr(FOREST, "estimators_")


@pytest.mark.parametrize("container", [pd.DataFrame, pl.from_pandas])
def test_a_pipeline_may_pick_columns_by_name(linear, rng, container):
    X, y, e = linear
    X = X.assign(**{"$\\soil$": (soil := rng.choice(["clay", "loam", "sand"], 2000))})
    y = y + 3 * (soil == "loam")
    encode = make_column_transformer((OneHotEncoder(drop="first"), ["$\\soil$"]), remainder="passthrough")
    result = inv.causal_gof(make_pipeline(encode, LinearRegression()), container(X), y, e)
    assert result.importance == pytest.approx(inv.causal_gof(LinearRegression(), X, y, e).importance)
    assert result.importance["$\\soil$"] == pytest.approx(2 / 9, abs=0.04)
    result.plot().figure.canvas.draw()


def test_bad_input_is_named(linear):
    X, y, e = linear
    with pytest.raises(ValueError, match="scikit-learn regressor"):
        inv.causal_gof(LogisticRegression(), X, y, e)
    with pytest.raises(ValueError, match="limit of 200"):
        inv.causal_gof(FOREST, X, y, np.arange(2000) % 250)
    with pytest.raises(ValueError, match="at least 20"):
        inv.causal_gof(FOREST, X[:12], y[:12], e[:12])
