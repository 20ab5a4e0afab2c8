import pickle
import warnings

import linearmodels
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone

import pyro_invariance as inv
from pyro_invariance import TimeSeriesIV
from pyro_invariance.zoo import VARModel

METHODS = pytest.mark.parametrize("method", ["nuisance", "conditional"])


def scalar(strength=0.8):
    return VARModel([[0.7, 0, 0, 0], [0, 0.6, 0, 0], [strength, 0.7, 0.3, 0], [0, 0.8, 0.5, 0.6]], 1)


def pair(second):
    """One instrument, which cannot tell X1 from X2 if ``second`` is -0.6."""
    equations = [[0.8, 0.7, -0.6, 0, 0], [0.5, -0.8, 0, second, 0], [0, 0.9, 0.7, 0.4, 0.3]]
    return VARModel(np.vstack([0.5 * np.eye(2, 5), equations]), 1)


def draw(model, n, seed=0):
    data = model.scm().sample(n, seed)
    X, instruments = (np.column_stack([data[name] for name in part]) for part in (model.predictors, model.instruments))
    return X, data["Y"].numpy(), instruments


def stretches(model, n, count):
    return zip(*(np.split(part, count) for part in draw(model, n * count)), strict=True)


DATA = draw(scalar(), 600)


def assert_same(model, other):
    np.testing.assert_allclose(model.lag_coef_, other.lag_coef_, rtol=1e-7)
    np.testing.assert_allclose(model.lag_std_errors_, other.lag_std_errors_, rtol=1e-7)
    assert model.n_rows_ == other.n_rows_


def textbook_gmm(X, y, instruments, times, series, lags, bandwidth):
    """Nuisance IV with an intercept per series, by looking up each time: the coefficients, their errors, and J."""
    row = {key: i for i, key in enumerate(zip(series, times, strict=True))}
    keys = [(s, t) for s, t in row if all((s, t - lag) in row for lag in range(lags + 2))]
    labels, clock = np.array(keys).T
    dummies = (labels[:, None] == np.unique(labels)).astype(float)

    def at(values, *steps):
        columns = np.column_stack([values[[row[s, t - step] for s, t in keys]] for step in steps])
        return columns - dummies @ np.linalg.lstsq(dummies, columns)[0]

    R, Z, response = np.hstack([at(X, 1), at(y, 1)]), at(instruments, *range(2, lags + 2)), at(y, 0)[:, 0]
    kernel = (1 - abs(clock[:, None] - clock) / (bandwidth + 1)).clip(min=0) * (labels[:, None] == labels)

    def step(weight):
        gain = np.linalg.solve(R.T @ Z @ weight @ Z.T @ R, R.T @ Z @ weight)
        moments = Z * (response - R @ gain @ Z.T @ response)[:, None]
        centred = moments - moments.mean(0)
        return gain, moments.sum(0), centred.T @ kernel @ centred

    weight = np.linalg.inv(step(np.linalg.inv(Z.T @ Z))[2])
    gain, moments, scatter = step(weight)
    return gain @ Z.T @ response, np.sqrt(np.diag(gain @ scatter @ gain.T)), moments @ weight @ moments


@given(st.integers(0, 10**6), st.integers(1, 4), st.integers(0, 12))
def test_shuffled_series_with_gaps_match_the_definition(seed, count, bandwidth):
    rng = np.random.default_rng(seed)
    kept = rng.permutation(600)[:570]
    series, times = np.divmod(kept, 600 // count)
    X, y, instruments = (part[kept] for part in DATA)
    model = TimeSeriesIV(instrument_lags=3, hac_lags=bandwidth, rank_alpha=0.9)
    model.fit(X, y, instruments, time=times, series=series)
    coef, errors, j = textbook_gmm(X, y, instruments, times, series, 3, bandwidth)
    np.testing.assert_allclose([*model.lag_coef_, *model.lag_std_errors_, model.j_test_[0]], [*coef, *errors, j], 1e-6)


@METHODS
@pytest.mark.parametrize("weighting", ["efficient", "2sls"])
def test_agrees_with_linearmodels_over_several_chunks(method, weighting):
    X, y, instruments = draw(VARModel.random(1, 2, order=2, feedback=True, seed=1), 40_000)
    model = TimeSeriesIV(method, 2, weighting=weighting).fit(X, y, instruments)
    depth = len(y) - model.n_rows_

    def lags(values, *steps):
        return np.column_stack([values[depth - step : len(y) - step] for step in steps])

    ones = np.ones((model.n_rows_, 1))
    if method == "nuisance":
        parts = ones, np.hstack([lags(X, 1, 2), lags(y, 1, 2)]), lags(instruments, *range(2, depth + 1))
    else:
        parts = np.hstack([ones, lags(instruments, 3, 4), lags(X, 2), lags(y, 1)]), lags(X, 1), lags(instruments, 2)
    kernel = {"kernel": "bartlett", "bandwidth": 15}
    if weighting == "efficient":
        peer = linearmodels.IVGMM(y[depth:], *parts, weight_type="kernel", center=True, **kernel)
    else:
        peer = linearmodels.IV2SLS(y[depth:], *parts)
    result, d = peer.fit(cov_type="kernel", **kernel), len(model.lag_coef_)
    np.testing.assert_allclose(model.lag_coef_, result.params.iloc[-d:], atol=1e-9)
    np.testing.assert_allclose(model.lag_std_errors_, result.std_errors.iloc[-d:], rtol=5e-3)


@METHODS
def test_units_and_offsets_change_no_slope(method):
    X, y, instruments = DATA
    model = TimeSeriesIV(method).fit(*DATA)
    moved = TimeSeriesIV(method).fit(1e-6 * X - 1, 1e3 * y + 1e9, 1e5 * instruments + 1e8)
    np.testing.assert_allclose([moved.coef_, moved.std_errors_], [1e9 * model.coef_, 1e9 * model.std_errors_], 1e-6)
    forecast = moved.predict_do(5e-6 - 1, 1e-6 * X - 1, 1e3 * y + 1e9)
    assert (forecast - 1e9) / 1e3 == pytest.approx(model.predict_do(5, X, y), abs=1e-5)


@METHODS
def test_intervals_cover_and_j_holds_its_level(method):
    truth = VARModel.random(2, 3, seed=0)
    fits = [TimeSeriesIV(method).fit(*data) for data in stretches(truth, 1500, 300)]
    low, high = np.array([model.conf_int() for model in fits]).transpose(2, 0, 1)
    assert 0.92 <= np.mean((low < truth.effect) & (truth.effect < high)) <= 0.98
    assert 0.02 <= np.mean([model.j_test_.p_value < 0.05 for model in fits]) <= 0.09


def test_persistent_moments_lengthen_the_window():
    equations = [[0.8, 0, 0.7, 0.3, 0, 0], [0, 0.8, -0.5, 0, 0.3, 0], [0, 0, 0.8, 0.5, 0.5, 0.3]]
    series = list(stretches(VARModel(np.vstack([0.95 * np.eye(3, 6), equations]), 2), 4000, 150))
    default, usual = (
        np.mean([abs(m.coef_ - 0.5) < 1.96 * m.std_errors_ for m in (model.fit(*data) for data in series)])
        for model in (TimeSeriesIV(), TimeSeriesIV(hac_lags=9))
    )
    assert usual < 0.92 <= default


def test_j_finds_an_instrument_that_acts_on_y():
    lags = scalar().lags.copy()
    lags[0, 3, 0] = 0.5
    model = TimeSeriesIV().fit(*draw(VARModel(lags, 1), 20_000))
    assert model.p_value_ < 1e-4
    assert model.conf_set() == []
    assert "contradict" in model.summary()


def test_one_instrument_identifies_two_effects():
    data = draw(pair(0.9), 200_000)
    model = TimeSeriesIV().fit(*data)
    assert (model.identified_, model.status_, model.instrument_lags_) == (True, "fixed", 4)
    np.testing.assert_allclose(model.lag_coef_, [0.7, 0.4, 0.3], atol=0.05)
    with pytest.raises(ValueError, match="under-identified"):
        TimeSeriesIV("conditional").fit(*data)


@METHODS
@pytest.mark.parametrize(("effect_lag", "delay"), [(0, None), (1, 0), (2, None)])
def test_other_timings(method, effect_lag, delay):
    effects = np.zeros((3, 4, 4))
    effects[1] = [[0.7, 0, 0, 0], [0, 0.6, 0, 0], [0, 0.7, 0.3, 0.1], [0, 0.8, 0, 0.5]]
    effects[effect_lag, 3, 2], effects[int(effect_lag == 2), 2, 0] = 0.5, 0.8
    truth = VARModel(effects[1:], 1, same_time=effects[0])
    X, y, instruments = draw(truth, 30_000)
    model = TimeSeriesIV(method, effect_lag=effect_lag, instrument_delay=delay).fit(X, y, instruments)
    assert model.coef_ == pytest.approx([0.5], abs=0.03)
    times = np.arange(20, 8000, 20)
    X, y, _ = draw(truth.intervene({"X1": 30.0}, times - effect_lag), 8000, seed=1)
    errors = [model.predict_do(30.0, X[t - 5 : t], y[t - 5 : t]) - y[t] for t in times]
    assert np.mean(np.square(errors)) < 2.4  # the noise of y and H leaves about 1.9


@METHODS
def test_seasonal_controls(method):
    X, y, instruments = draw(scalar(), 6000)
    season = np.arange(6000) % 4
    wave, labels = np.array([3.0, -1, 0, 5])[season], np.array(list("abcd"))[season]
    plain = TimeSeriesIV(method).fit(X, y, instruments, labels)
    model = TimeSeriesIV(method).fit(X[:, 0] - wave, y + 2 * wave, instruments[:, 0] + wave, labels)
    assert_same(model, plain)
    forecast = model.predict_do([[1 - wave[-1]], [2 - wave[-1]]], X[:, 0] - wave, y + 2 * wave, controls="a")
    np.testing.assert_allclose(forecast - 2 * wave[0], plain.predict_do([1, 2], X, y, controls="a"))


def test_predicting_a_stretch_that_lacks_a_category():
    X, y, instruments = DATA
    labels = np.repeat(list("abc"), 200)
    model = TimeSeriesIV(missing="drop").fit(X, y, instruments, labels)
    stretch = model.predict(X[300:], np.append(y[300:-1], np.nan), labels[300:])
    np.testing.assert_allclose(stretch[1:-1], model.predict(X, y, labels)[301:-1])


def test_the_under_identified_estimate_keeps_its_risk():
    truth = pair(-0.6)
    with pytest.warns(inv.NotIdentifiedWarning, match="most predictive invariant"):
        model = TimeSeriesIV().fit(*draw(truth, 50_000))
    assert (model.identified_, model.rank_, model.status_) == (False, 2, "invariant")
    np.testing.assert_allclose(model.lag_coef_, [0.7917, 0.2532, 0.3], atol=0.02)
    np.testing.assert_allclose(model.unidentified_directions_, truth.identify().unidentified_directions, atol=0.03)
    assert np.isinf([*model.std_errors_, *model.conf_int().ravel()]).all()
    for change in (lambda path: path, lambda path: 10 * path, lambda path: 10 * path.sign() + 5):
        X, y, _ = draw(truth.intervene({"I1": change}), 100_000, seed=1)
        assert np.nanmean((model.predict(X, y) - y) ** 2) == pytest.approx(1.996, abs=0.05)  # causal: 2.08
    with pytest.warns(inv.NotIdentifiedWarning, match="nothing under do"):
        model.predict_do([1, 1], X, y)
    assert "not the causal one" in model.summary()
    assert "not causal" in model.plot().get_legend_handles_labels()[1][-1]
    plt.close()


@pytest.mark.filterwarnings("ignore::pyro_invariance.NotIdentifiedWarning")
def test_statuses_without_identification(rng):
    X, y, instruments = draw(pair(-0.6), 5000)
    assert TimeSeriesIV().fit(X, y, rng.normal(size=5000)).status_ == "unconstrained"
    assert "raise instrument_lags" in TimeSeriesIV(instrument_lags=1).fit(X, y, instruments).summary()
    with pytest.warns(inv.NotInvariantWarning):
        assert TimeSeriesIV().fit(X, y + np.roll(instruments[:, 0], 5), instruments).status_ == "rejected"
    # A direction that the rank test overlooks still gets the weight that invariance needs.
    model = TimeSeriesIV(rank_alpha=1e-300).fit(*draw(scalar(), 3000))
    assert (model.status_, model.p_value_) == ("invariant", pytest.approx(0.05))


def test_the_set_covers_with_weak_instruments():
    with warnings.catch_warnings(action="ignore"):
        sets = [TimeSeriesIV().fit(*data).conf_set() for data in stretches(scalar(0.15), 1000, 120)]
    assert sum(any(low < 0.5 < high for low, high in parts) for parts in sets) >= 108  # fewer has probability 0.7%
    model = TimeSeriesIV("conditional").fit(*draw(scalar(), 20_000))
    np.testing.assert_allclose(model.conf_set(), model.conf_int(), atol=2e-3)


def test_prediction_under_a_large_intervention_beats_least_squares():
    X, y, instruments = draw(scalar(), 5000)
    model = TimeSeriesIV().fit(X, y, instruments)
    ordinary = np.linalg.lstsq(np.column_stack([X[2:-1], X[1:-2], X[:-3], y[2:-1], y[1:-2]]), y[3:])[0]
    times = np.arange(30, 9000, 30)
    X, y, _ = draw(scalar().intervene({"X1": 20.0}, times), 9000, seed=1)
    ours = [model.predict_do(20.0, X[: t + 1], y[: t + 1]) for t in times]
    theirs = np.column_stack([X[times], X[times - 1], X[times - 2], y[times], y[times - 1]]) @ ordinary
    assert np.mean((ours - y[times + 1]) ** 2) < 2.5 < np.mean((theirs - y[times + 1]) ** 2)


def test_spellings_of_an_intervention():
    X, y, instruments = draw(VARModel.random(2, 3, seed=0), 3000)
    dates = pd.date_range("2020", periods=3000)
    frame, response = pd.DataFrame(X, dates, ["u", "v"]), pd.Series(y, dates)
    model = TimeSeriesIV().fit(frame, response, instruments)
    expected = model.predict_do([1, 2], X, y)
    assert isinstance(expected, float)
    for arguments in [
        ({"v": 2, "u": 1}, frame[["v", "u"]][::-1], response[::-1]),
        (pd.Series({"v": 2, "u": 1}), frame[:-1], response),
        (pl.DataFrame({"v": [2], "u": [1]}), np.vstack([X[-3:-1], [np.nan, np.nan]]), y[-3:]),
        (torch.tensor([1.0, 2.0]), X[:-1], y),
    ]:
        np.testing.assert_allclose(model.predict_do(*arguments), expected, rtol=1e-6)
    for history in [(X[-2:], y[-2:]), (frame.drop(dates[-2])[-3:], response.drop(dates[-2])[-3:])]:
        with pytest.raises(ValueError, match="3 consecutive steps"):
            model.predict_do([1, 2], *history)
    with pytest.raises(ValueError, match="y_history has missing"):
        model.predict_do([1, 2], X, np.append(y[:-1], np.nan))


TIMES = {
    "decimal years": (2000 + np.arange(600) / 12).round(2),
    "months": pd.date_range("1970", periods=600, freq="ME"),
    "quarters": pd.period_range("1870", periods=600, freq="Q"),
    "working days": pd.bdate_range("2020", periods=600),
    "local hours": pd.date_range("2024-10-20", periods=600, freq="h", tz="Europe/Berlin"),
    "local days": pl.Series(pd.date_range("2024", periods=600, tz="Europe/Berlin")),
    "dates": pd.date_range("2024", periods=600).date,
    "text": pd.date_range("2024", periods=600).strftime("%Y-%m-%d"),
    "durations": pd.to_timedelta(np.arange(600), "ms"),
    "tensor": 5 * torch.arange(600),
}


@pytest.mark.parametrize("kind", TIMES)
def test_kinds_of_time(kind, rng):
    kept = rng.permutation(600)[:580]
    data, times = [part[kept] for part in DATA], TIMES[kind][kept]
    expected = TimeSeriesIV().fit(*data, time=kept)
    assert_same(TimeSeriesIV().fit(*data, time=times), expected)
    if isinstance(times, pd.Index):
        assert_same(TimeSeriesIV().fit(*(pd.DataFrame(part, times) for part in data)), expected)


def test_a_dropped_row_leaves_a_gap():
    frame = pd.DataFrame(np.column_stack(DATA), columns=["x", "y", "i"])
    frame.loc[[100, 300], "x"] = np.nan
    model = TimeSeriesIV(missing="drop").fit(frame.x, frame.y, frame.i)
    assert (model.n_dropped_, model.n_rows_) == (2, 600 - 4 - 2 * 5)
    complete = frame.dropna()
    assert_same(TimeSeriesIV().fit(complete.x, complete.y, complete.i), model)
    unknown = np.where(frame.x.isna(), np.nan, 1)
    assert_same(TimeSeriesIV(missing="drop").fit(*DATA, series=unknown), model)
    assert_same(TimeSeriesIV(missing="drop").fit(*DATA, time=unknown * np.arange(600)), model)
    assert np.flatnonzero(np.isnan(model.predict(frame.x, frame.y))).tolist() == [0, 100, 101, 300, 301]


def test_each_series_has_its_own_level(rng):
    labels, levels = np.repeat(["b", "a", "c"], 200), np.repeat([50.0, -20, 0], 200)
    plain = TimeSeriesIV().fit(*DATA, series=labels)
    index = pd.MultiIndex.from_arrays([np.tile(pd.date_range("2020", periods=200), 3), labels])
    order = rng.permutation(600)
    X, y, instruments = (pd.DataFrame(part, index).add(levels, axis=0).iloc[order] for part in DATA)
    model = TimeSeriesIV().fit(X, y, instruments)
    assert_same(model, plain)
    fitted = plain.predict(*DATA[:2], series=labels)
    np.testing.assert_allclose(model.predict(X, y), (fitted + levels)[order])
    assert (DATA[1] - fitted).reshape(3, 200)[:, 4:].mean(1) == pytest.approx(0)
    with pytest.raises(ValueError, match="no intercept was fitted for 'z'"):
        plain.predict(*DATA[:2], series=["z"] * 600)
    pooled = TimeSeriesIV(series_intercepts=False).fit(*DATA, series=labels)
    assert_same(pooled, TimeSeriesIV().fit(*DATA, time=np.arange(600) + np.repeat([0, 1000, 2000], 200)))


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({}, {"time": np.arange(600) // 2}, "duplicate times, as in rows 0 and 1"),
        ({}, {"time": np.append(np.arange(599), 7.5)}, "under a step"),
        ({}, {"time": ["1/2/2020"] * 600}, "ISO 8601"),
        ({}, {"time": "date"}, "one column"),
        ({}, {"time": np.arange(599)}, "lengths must be equal"),
        ({}, {"time": np.append(np.arange(599), np.nan)}, "time has missing"),
        ({}, {"y": pd.Series(DATA[1]).sample(frac=1, random_state=0)}, "index is out of order"),
        ({}, {"series": np.arange(600) // 3}, "Too few rows"),
        ({}, {"instruments": None}, "instruments is None"),
        ({"method": "naive"}, {}, "method must be"),
        ({"method": "conditional", "instrument_lags": 3}, {}, "older lags are invalid"),
        ({"order": 0}, {}, "order must be"),
        ({"order": 30}, {}, "past the limit"),
        ({"order": 10**9}, {}, "Too few rows"),
        ({"hac_lags": 10**9}, {}, "not below"),
    ],
)
def test_errors_name_their_cause(settings, arguments, message):
    with pytest.raises(ValueError, match=message):
        TimeSeriesIV(**settings).fit(**dict(zip(("X", "y", "instruments"), DATA, strict=True)) | arguments)


@METHODS
def test_clones_pickles_and_reports(method):
    X, y, instruments = draw(scalar(), 20_000)
    model = TimeSeriesIV(method).fit({"<b>$x_$": X}, y, instruments)
    saved = pickle.dumps(model)
    assert len(saved) < 20_000
    assert pickle.loads(saved).predict_do(1, X, y) == clone(model).fit(X, y, instruments).predict_do(1, X, y)
    assert "&lt;b&gt;$x_$(t-1)" in model.summary().html
    assert f"instrument lags  {model.instrument_lags_}" in model.summary()
    ax = model.plot()
    ax.figure.canvas.draw()
    assert ax.get_yticklabels()[0].get_text() == "<b>$x_$(t-1)"
    plt.close()


def on_device(device):
    X, y, instruments = (torch.tensor(part[::-1].copy(), device=device) for part in DATA)
    places = {"time": -torch.arange(600, device=device), "series": torch.arange(600, device=device) // 300}
    y[50] = torch.nan
    model = TimeSeriesIV(missing="drop").fit(X, y, instruments, **places)
    forecast = model.predict_do(X[:3], X, y, time=places["time"])
    return torch.cat([model.predict(X, y, **places).nan_to_num(), forecast, y.new_tensor(model.std_errors_)])


def test_no_tensor_is_made_on_the_default_device():
    with torch.device("meta"):
        result = on_device("cpu")
    torch.testing.assert_close(result, on_device("cpu"))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_agrees_with_the_cpu():
    result = on_device("cuda")
    assert result.is_cuda
    torch.testing.assert_close(result.cpu(), on_device("cpu"))
