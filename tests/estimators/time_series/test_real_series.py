"""Series with trends, small effects, gaps and seasons."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter
from scipy.stats import binom

import pyro_invariance as inv


def lag(values):
    return np.append(0, values[:-1])


def simulate(seed, n=1000, effect=1.0, memory=(1, -0.5)):
    """X, y and the instrument. ``memory`` is y's own lag polynomial."""
    noise = np.random.default_rng(seed).normal(size=(4, n))
    instrument, hidden = lfilter([1], [1, -0.6], noise[:2])
    x = lfilter([1], [1, -0.3], lag(instrument + hidden) + noise[2])
    return x, lfilter([1], memory, lag(effect * x + hidden) + noise[3]), instrument


def assert_covers(fits, effect, width):
    lower, upper = np.array([fit.conf_int()[0] for fit in fits]).T
    assert np.sum((lower <= effect) & (effect <= upper)) >= binom.ppf(0.005, len(fits), 0.94)
    assert np.quantile(upper - lower, 0.9) < width


@pytest.mark.parametrize("shape", [lambda t: t, lambda t: np.exp(2 * t) / 3, lambda t: np.sin(3 * t)])
def test_a_shared_trend_does_not_pass_for_an_effect(shape):
    trend = shape(np.linspace(0, 1, 1000))
    rows = (np.add(simulate(seed), np.outer([4, -15, 3], trend)) for seed in range(40))
    assert_covers([inv.TimeSeriesIV().fit(*one) for one in rows], 1, width=0.4)


def test_series_without_a_trend_are_left_as_they_are():
    assert [inv.TimeSeriesIV().fit(*simulate(seed)).trend_degree_ for seed in range(30)] == [0] * 30


def test_a_trend_among_the_controls_is_not_added_again():
    time = np.arange(1000.0)
    rows = np.add(simulate(0), np.outer([4, -15, 3], time / 1000))
    own, automatic = inv.TimeSeriesIV().fit(*rows, time), inv.TimeSeriesIV().fit(*rows)
    assert (own.trend_degree_, automatic.trend_degree_) == (0, 1)
    assert own.coef_ == pytest.approx(automatic.coef_)
    np.testing.assert_allclose(automatic.predict(*rows[:2]), own.predict(*rows[:2], time))


def test_predictions_follow_the_trend_to_later_times():
    table = pd.DataFrame(np.add(simulate(0, 1500), np.outer([4, 40, 3], np.arange(1500) / 1000)).T)
    past, future = table[:1000], table[1000:]
    model = inv.TimeSeriesIV().fit(past[0], past[1], past[2])
    assert np.nanmean(future[1] - model.predict(future[0], future[1])) == pytest.approx(0, abs=1)
    with pytest.raises(ValueError, match="needs each row's time"):
        model.predict(future[0].to_numpy(), future[1].to_numpy())


@pytest.mark.parametrize("effect", [0, 0.1])
def test_a_small_effect_gets_a_short_interval(effect):
    fits = [inv.TimeSeriesIV().fit(*simulate(seed, effect=effect)) for seed in range(40)]
    assert_covers(fits, effect, width=0.4)
    assert np.isfinite(fits[0].predict(*simulate(0)[:2])[1:]).all()


def test_gaps_may_outnumber_the_steps(rng):
    time = np.flatnonzero(rng.random(60_000) < 0.45)
    model = inv.TimeSeriesIV().fit(*(column[time] for column in simulate(0, 60_000)), time=time)
    assert_covers([model], 1, width=0.4)


def test_gaps_are_named_when_they_leave_too_little(rng):
    time = np.flatnonzero(rng.random(1000) < 0.5)
    x, y, instrument = (column[time] for column in simulate(0))
    with pytest.warns(inv.NotIdentifiedWarning, match="Gaps may be the cause"):
        inv.TimeSeriesIV().fit(x, y, instrument + 3 * rng.normal(size=len(x)), time=time)


SEASONS = np.bincount([0, 1, 24, 168], [1, -0.3, -0.3, -0.2])


@pytest.mark.parametrize("method", ["nuisance", "conditional"])
def test_seasonal_lags_reach_across_gaps(rng, method):
    time = np.flatnonzero(rng.random(20_000) < 0.97)  # hardly a week is unbroken
    x, y, instrument = (column[time] for column in simulate(0, 20_000, memory=SEASONS))
    model = inv.TimeSeriesIV(method, order=[1, 24, 168]).fit(x, y, instrument, time=time)
    assert_covers([model], 1, width=0.1)
    assert model.n_rows_ > 12_000
    if method == "nuisance":
        assert model.lag_coef_ == pytest.approx([1, 0, 0, 0.3, 0.3, 0.2], abs=0.05)
        assert np.nanvar(y - model.predict(x, y, time=time)) == pytest.approx(1 + 1 / 0.64, rel=0.1)


def test_a_list_of_consecutive_lags_is_an_order():
    rows = simulate(0, 5000, memory=(1, -0.3, -0.4))
    listed, counted = inv.TimeSeriesIV("nuisance", [2, 1], range(2, 8)), inv.TimeSeriesIV("nuisance", 2, 6)
    np.testing.assert_array_equal(listed.fit(*rows).lag_coef_, counted.fit(*rows).lag_coef_)
    with pytest.raises(ValueError, match="at least 2"):
        inv.TimeSeriesIV(instrument_lags=[1, 2]).fit(*rows)
