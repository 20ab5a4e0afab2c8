import itertools
import pickle

import causalicp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.base import clone
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsRegressor
from subset_helpers import draws, frame

import pyro_invariance as inv
from pyro_invariance.estimators.subsets import search
from pyro_invariance.estimators.subsets.linear import LinearSets
from pyro_invariance.inputs.labels import read_environments

rejections_allowed = pytest.mark.filterwarnings("ignore::pyro_invariance.NotInvariantWarning")


@pytest.fixture(scope="module")
def blanket():
    (data,) = draws(inv.zoo.stable_blanket(), 600)
    return frame(data), data["Y"], data["E"]


def least_squares(X, y):
    F = np.column_stack([np.ones(len(y)), X])
    coef = np.linalg.lstsq(F, y)[0]
    return F, coef, y - F @ coef


def robust_p_value(X, y, e):
    F, _, r = least_squares(X, y)
    Z = np.hstack([F * (e == name)[:, None] for name in np.unique(e)])
    left, values, _ = np.linalg.svd(Z - F @ np.linalg.lstsq(F, Z)[0], full_matrices=False)
    Z = left[:, values > 1e-8]
    slopes = stats.chi2.sf(r @ Z @ np.linalg.solve((Z.T * r**2) @ Z, Z.T @ r), Z.shape[1])
    return min(1, 2 * slopes, 2 * stats.levene(*(r[e == name] for name in np.unique(e))).pvalue)


def chow_p_value(X, y, e):
    F, _, r = least_squares(X, y)
    tails = []
    for inside in (e == name for name in np.unique(e)):
        rest, df = (least_squares(X[~inside], y[~inside])[2] ** 2).sum(), (~inside).sum() - F.shape[1]
        tails.append(stats.f.sf((r @ r - rest) / inside.sum() / (rest / df), inside.sum(), df))
    return min(1, len(tails) * min(tails))


@pytest.mark.parametrize(("test", "direct"), [("robust", robust_p_value), ("chow", chow_p_value)])
@pytest.mark.parametrize("candidates", [None, [["X1", "X2"], ["X2", "X4"], []]], ids=["from sums", "from rows"])
def test_batched_p_values_equal_their_definitions(blanket, test, direct, candidates):
    X, y, e = blanket
    model = inv.InvariantSets(test=test, candidates=candidates, fallback=1).fit(X, y, e)
    for names, p_value in model.set_p_values_.items():
        assert p_value == pytest.approx(direct(X[list(names)].to_numpy(), y, e), rel=1e-3)


def test_a_column_held_fixed_in_one_environment_costs_a_degree_of_freedom(rng):
    e = np.arange(300) % 3
    X = rng.normal(size=(300, 3))
    X[e == 1, 0], X[e == 2, 1] = 2.0, 3 * X[e == 2, 2]
    y = X.sum(1) + rng.normal(size=300) + 0.2 * (e == 0)
    model = inv.InvariantSets(fallback=1).fit(X, y, e)
    assert model.set_p_values_["x0", "x1", "x2"] == pytest.approx(robust_p_value(X, y, e), rel=1e-4)
    assert model.set_p_values_["x0", "x1", "x2"] < 1


def test_the_residual_test_reproduces_causalicp(blanket):
    X, y, e = blanket
    peer = causalicp.fit([np.column_stack([X, y])[e == name] for name in range(3)], 5)
    model = inv.InvariantSets(test="residual").fit(X, y, e)
    assert set(model.accepted_sets_) == {tuple(X.columns[sorted(own)]) for own in peer.accepted_sets}
    assert model.causal_predictors_ == tuple(X.columns[sorted(peer.estimate)])
    np.testing.assert_allclose(list(model.variable_p_values_.values()), [peer.pvalues[j] for j in range(5)], atol=1e-9)
    np.testing.assert_allclose(model.conf_int(), peer.conf_intervals.T[:5], atol=1e-8)


@rejections_allowed
@pytest.mark.parametrize(
    ("model", "low", "high"), [(inv.zoo.stable_blanket(heavy_tails=True), 1, 18), (inv.zoo.changing_slope, 198, 200)]
)
def test_level_under_heavy_tails_and_power_against_a_changing_slope(model, low, high):
    estimator = inv.InvariantSets(candidates=[["X1", "X2"]])
    outcomes = [estimator.fit(frame(data), data["Y"], data["E"]).status_ for data in draws(model, 600, 200)]
    assert low <= outcomes.count("rejected") <= high


def test_the_stable_blanket_predicts_and_the_parents_are_found(blanket):
    model = inv.InvariantSets().fit(*blanket)
    assert (model.status_, model.best_set_) == ("invariant", ("X1", "X2", "X4"))
    assert model.causal_predictors_ == ("X1", "X2")
    assert model.defining_sets_ == [("X1",), ("X2",)]
    low, high = model.conf_int().T
    assert np.all((low <= [1, -0.7, 0, 0, 0]) & (high >= [1, -0.7, 0, 0, 0]))
    shifts = [{"X3": lambda x: x - 8, "X2": lambda x: x + 3}]
    assert inv.SCM(inv.zoo.stable_blanket()).risk(model, "Y", list(blanket[0]), shifts, n=20_000).worst < 1.1 / 1.64


def test_the_average_is_that_of_the_sets_within_the_bootstrap_cutoff(blanket, rng):
    X, y, e = blanket
    model = inv.InvariantSets(prediction="average").fit(X, y, e)
    assert model.averaged_sets_ == [("X1", "X2", "X4"), ("X1", "X2", "X4", "X5")]
    fitted = [y - least_squares(X[list(names)], y)[2] for names in model.averaged_sets_]
    np.testing.assert_allclose(model.predict(X), np.mean(fitted, axis=0), atol=1e-8)
    F, _, residual = least_squares(X, y)
    refits = (np.linalg.lstsq(F[rows], y[rows])[0] for rows in rng.integers(600, size=(2000, 600)))
    bootstrap = np.quantile([np.mean((y - F @ coef) ** 2) for coef in refits], 0.95)
    data, labels = read_environments(X, ("y", y), np.arange(600) % 2, "raise", None)
    sets = LinearSets(data.design(), data, list(X), labels, 1, 0.05, 0)
    least = np.mean(residual**2)
    assert sets.cutoff(np.ones(5, bool)) - least == pytest.approx(bootstrap - least, rel=0.12)


@given(st.lists(st.booleans(), min_size=16, max_size=16))
def test_defining_sets_are_the_minimal_sets_that_meet_all_accepted_ones(accepted):
    members = np.array(sorted(itertools.product([False, True], repeat=4), key=sum))
    tested = search.TestedSets(members, np.where(accepted, 0.0, -9.0), 0.05)
    meeting = [own for own in members if any(accepted) and (members[accepted] & own).any(1).all()]
    minimal = {tuple(own) for own in meeting if sum((other <= own).all() for other in meeting) == 1}
    assert set(map(tuple, tested.defining_sets())) == minimal


def test_rejection_leaves_no_estimate_unless_a_ranking_is_asked_for(blanket):
    X, y, e = blanket
    y = y + np.random.default_rng(0).normal(size=600) * 4 * (e == 1)
    with pytest.warns(inv.NotInvariantWarning, match="no estimate"):
        model = inv.InvariantSets().fit(X, y, e)
    assert (model.status_, model.best_set_, model.causal_predictors_) == ("rejected", None, None)
    assert set(model.variable_p_values_.values()) == {1.0}
    assert "No invariant set" in model.summary()
    with pytest.raises(ValueError, match="fallback=1"):
        model.predict(X)
    with pytest.raises(ValueError, match="accepted set"):
        model.conf_int()
    with pytest.warns(inv.NotInvariantWarning, match="without guarantee"):
        model.set_params(fallback=1).fit(X, y, e)
    assert model.p_value_ == max(model.set_p_values_.values())
    assert model.predict(X).shape == (600,)
    assert inv.InvariantSets(test="mean").fit(X, y, e).accepted_sets_


def test_sets_are_still_ranked_after_their_p_values_underflow(rng):
    e, X = np.arange(20_000) % 2, rng.normal(size=(20_000, 2))
    X[:, 1] += e
    with pytest.warns(inv.NotInvariantWarning):
        model = inv.InvariantSets(fallback=1).fit(X, 3 * X[:, 1] + e + rng.normal(size=20_000), e)
    assert model.p_value_ == 0
    assert "x1" in model.best_set_


@given(seed=st.integers(0, 99), scale=st.sampled_from([1e-9, 1.0, 1e9]), offset=st.sampled_from([0, 1e6]))
def test_results_do_not_depend_on_units_or_order(blanket, seed, scale, offset):
    X, y, e = blanket
    rows = np.random.default_rng(seed).permutation(600)
    moved = ((X + offset) * [scale, 1, 1 / scale, -1, 1]).iloc[rows, ::-1]
    model, other = (
        inv.InvariantSets().fit(X, y, e),
        inv.InvariantSets().fit(moved, (y[rows] + offset) * scale, -e[rows]),
    )
    for names, p_value in model.set_p_values_.items():
        assert other.set_p_values_[names[::-1]] == pytest.approx(p_value, abs=1e-6)
    np.testing.assert_allclose(other.predict(moved) / scale - offset, model.predict(X)[rows], atol=1e-6)


@pytest.mark.parametrize(
    "relabel",
    [
        lambda e: [("site", int(k)) for k in e],
        lambda e: e + 2**60,
        lambda e: np.datetime64("2020-01-01") + e,
        lambda e: pd.Series(pd.to_datetime(e, unit="D")),
        lambda e: pd.Categorical(e, categories=[5, 2, 1, 0]),
        lambda e: pl.Series([f"00{k}" for k in e]),
        lambda e: pd.DataFrame({"north": e == 1, "year": e // 2}),
        torch.tensor,
    ],
)
def test_any_labels_name_environments(blanket, relabel):
    X, y, e = blanket
    model = inv.InvariantSets().fit(pl.from_pandas(X), y, relabel(e))
    assert model.set_p_values_ == pytest.approx(inv.InvariantSets().fit(X, y, e).set_p_values_)


def test_dummies_and_groups_move_together(rng):
    e = np.arange(900) % 3
    soil = np.where(rng.random(900) < 0.2 + 0.3 * e, "sand", rng.choice(["clay", "loam"], 900))
    X = pd.DataFrame({"rain": rng.normal(e), "soil": soil, "heat": rng.normal(size=900)})
    y = X.rain + 2 * (soil == "sand") + rng.normal(size=900)
    model = inv.InvariantSets(groups={"climate": ["rain", "heat"]}).fit(X, y, e)
    assert list(model.set_p_values_) == [(), ("climate",), ("soil",), ("climate", "soil")]
    assert model.status_ == "unconstrained"
    assert list(model.coef_names_) == ["rain", "soil[loam]", "soil[sand]", "heat"]
    np.testing.assert_allclose(model.coef_, [1, 0, 2, 0], atol=0.2)


def test_too_many_covariates_are_refused_and_each_way_out_works(blanket, rng):
    X, y, e = blanket
    wide = pd.concat([pd.DataFrame(rng.normal(size=(600, 35))).add_prefix("noise"), X], axis=1)
    with pytest.raises(ValueError, match=r"max_size=4.*candidates.*screen=18.*voids the guarantee"):
        inv.InvariantSets().fit(wide, y, e)
    for way in ({"max_size": 3}, {"screen": 6}, {"candidates": [["X4", "X2", "X1"], ["X3"]]}):
        model = inv.InvariantSets(**way).fit(wide, y, e)
        assert model.best_set_ == ("X1", "X2", "X4")
        assert "guarantee" in model.summary()
        np.testing.assert_allclose(model.predict(wide), y - least_squares(X[["X1", "X2", "X4"]], y)[2], atol=1e-8)


def test_a_regressor_finds_the_parents_of_a_nonlinear_response():
    (data,) = draws(inv.zoo.nonlinear_environments, 900)
    X, regressor = frame(data), KNeighborsRegressor()
    model = inv.InvariantSets(regressor).fit(X, data["Y"], data["E"])
    assert model.best_set_ == model.causal_predictors_ == ("X1", "X2")
    parents = X[["X1", "X2"]].to_numpy()
    np.testing.assert_allclose(model.predict(X), regressor.fit(parents, data["Y"]).predict(parents))


def test_a_set_that_gives_the_environment_away_is_not_used_to_predict(rng):
    e = np.arange(600) % 2
    y = (cause := rng.normal(e)) + rng.normal(size=600)
    X = {"cause": cause, "effect": 20 * e + y + 0.1 * rng.normal(size=600)}
    model = inv.InvariantSets(KNeighborsRegressor(20)).fit(X, y, e)
    assert ("effect",) in model.accepted_sets_
    assert model.best_set_ == ("cause",)
    with pytest.warns(inv.LowPowerWarning):
        model.set_params(candidates=[["effect"]]).fit(X, y, e)


@pytest.mark.parametrize(
    ("settings", "change", "message"),
    [
        ({}, lambda X, y, e: (X, y, 0 * e), "environments is constant"),
        ({}, lambda X, y, e: (X, y, y), "fewer than 5"),
        ({}, lambda X, y, e: (X, y, None), "environments is None"),
        ({}, lambda X, y, e: (X, y, [None, *e[1:]]), "environments has missing"),
        ({}, lambda X, y, e: (X, y, pd.Series(e)[::-1]), "indexes"),
        ({}, lambda X, y, e: (X.assign(copy=2 * X.X1), y, e), "collinear: column 'X1', 'copy'"),
        ({}, lambda X, y, e: (X.assign(leak=y), y, e), "exact linear function.*leak"),
        ({"candidates": [["X9"]]}, None, "no covariate 'X9'"),
        ({"candidates": []}, None, "between 1 and"),
        ({"candidates": [["X1"]], "screen": 2}, None, "must be None"),
        ({"groups": {"a": ["X1"], "b": ["X1"]}}, None, "two groups"),
        ({"groups": {"X2": ["X1"]}}, None, "another column"),
        ({"regressor": LinearRegression(), "test": "chow"}, None, "with a regressor"),
        ({"regressor": LinearRegression}, None, "scikit-learn regressor"),
        ({"alpha": 5}, None, "alpha"),
    ],
)
def test_bad_input_is_named(blanket, settings, change, message):
    with pytest.raises(ValueError, match=message):
        inv.InvariantSets(**settings).fit(*(change(*blanket) if change else blanket))


def test_incomplete_rows_can_be_dropped(blanket):
    X, y, e = blanket
    model = inv.InvariantSets(missing="drop").fit(X, y, pd.Series([None, *e[1:]], dtype="Int64"))
    assert model.n_dropped_ == 1
    np.testing.assert_allclose(model.coef_, inv.InvariantSets().fit(X[1:], y[1:], e[1:]).coef_)


@pytest.mark.parametrize("regressor", [None, LinearRegression()])
def test_it_clones_pickles_and_keeps_names_as_text(blanket, regressor):
    X, y, e = blanket
    X = X[["X1", "X2", "X3"]].rename(columns={"X1": r"<b>$\bad$"})
    model = clone(inv.InvariantSets(regressor, prediction="average")).fit(X, y, e)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X.iloc[:, ::-1]), model.predict(X))
    assert isinstance(model.predict(torch.tensor(X.to_numpy())), torch.Tensor)
    assert "<b>" not in model.summary().html
    model.plot().figure.canvas.draw()


@pytest.mark.parametrize("kind", ["robust", "residual", "chow", "binary", "clustered"])
def test_stacked_environments_give_the_p_values_of_separate_ones(kind, monkeypatch):
    rng = np.random.default_rng(0)
    environments = rng.permutation(np.repeat(np.arange(30), rng.integers(40, 44, 30)))
    X = rng.normal(size=(len(environments), 3)) + rng.normal(size=(30, 3))[environments] / 3
    y = X[:, 0] + rng.normal(size=len(X))
    clusters = rng.integers(400, size=len(X)) if kind == "clustered" else None
    model = inv.InvariantSets(test=kind if kind in ("residual", "chow") else "robust", alpha=0.001, fallback=1)

    def p_values():
        return model.fit(X, y > 0 if kind == "binary" else y, environments, clusters=clusters).set_p_values_

    together = p_values()
    monkeypatch.setattr("pyro_invariance.estimators.subsets.stacks._STACKED_ROWS", 1)
    assert together == pytest.approx(p_values(), rel=1e-6, abs=0)
