"""CausalKinetiX on tables as users have them, its predictions and its reports."""

import pickle
from functools import cache

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone

import pyro_invariance as inv


@cache
def table():
    return pd.DataFrame(inv.zoo.maillard_study("Amadori", seed=0).data)


@cache
def clean_fit():
    return inv.CausalKinetiX(2).fit(table(), "Amadori")


@cache
def saturating():
    """A fit whose law holds Y and Z = 2 - Y, and an experiment that it has not seen."""
    data = pd.DataFrame(inv.zoo.large_study(6, 6, seed=2).data)
    fit = inv.CausalKinetiX(factors=["Y", "Z"]).fit(data.query("experiment < 6").round(5), "Y")
    return fit, data.query("experiment == 6")


@given(st.integers(0, 99), st.integers(-9, 9), st.integers(-3, 4), st.sampled_from([pd.DataFrame, pl.DataFrame, dict]))
def test_order_units_labels_and_container_do_not_matter(seed, amount, clock, container):
    data = table().sample(frac=1, random_state=seed).sample(frac=1, axis=1, random_state=seed)
    data = data.assign(
        Amadori=data.Amadori * 10.0**amount,
        Glu=data.Glu / 10.0**amount,
        time=(data.time + 1000) * 10.0**clock,
        experiment="dose " + data.experiment.astype(str),
    )
    fit = inv.CausalKinetiX(2).fit(container(data.to_dict("list")), "Amadori")
    assert (fit.best_terms_, fit.variable_ranking_) == (clean_fit().best_terms_, clean_fit().variable_ranking_)
    assert fit.variable_support_ == clean_fit().variable_support_
    assert fit.models_[0].score == pytest.approx(clean_fit().models_[0].score * 100.0**amount, rel=1e-6, abs=0)
    run = data.query("experiment == 'dose 2' and repetition == 1")
    expected = clean_fit().predict(table().loc[run.index]) * 10.0**amount
    np.testing.assert_allclose(fit.predict(run), expected, rtol=1e-4)


def test_keys_may_be_renamed_and_repetitions_left_out():
    data = table().query("repetition == 1")
    renamed = data.drop(columns="repetition").rename(columns={"time": "min", "experiment": "flask"})
    fit = inv.CausalKinetiX(2).fit(renamed, "Amadori", time="min", experiment="flask")
    np.testing.assert_allclose(fit.coef_, inv.CausalKinetiX(2).fit(data, "Amadori").coef_)
    repeated = table().rename(columns={"time": "min", "experiment": "flask"})
    np.testing.assert_allclose(fit.predict(repeated)[data.index], fit.predict(renamed), rtol=1e-5)


def test_incomplete_rows_can_be_dropped():
    data = table().assign(Fru=table().Fru.mask(table().index % 40 == 5))
    fit = inv.CausalKinetiX(2, missing="drop").fit(data, "Amadori")
    np.testing.assert_allclose(fit.coef_, inv.CausalKinetiX(2).fit(data.dropna(), "Amadori").coef_)
    assert fit.n_dropped_ == 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.assign(Fru=d.Fru.mask(d.index == 7)), "missing .* 'Fru'"),
        (lambda d: d.assign(experiment=d.experiment.mask(d.index == 7)), "missing .* 'experiment'"),
        (lambda d: d.drop(columns="repetition"), "several rows at time 0 of experiment 1"),
        (lambda d: d.drop(columns="time"), "no column 'time'"),
        (lambda d: d.drop(columns="Amadori"), "no species 'Amadori'"),
        (lambda d: d.assign(operator="Ann"), "'operator' must hold one number"),
        (lambda d: d.assign(time=pd.to_timedelta(d.time, "min")), "dates or times"),
        (lambda d: d.query("experiment == 1"), "one experiment"),
        (lambda d: d.query("time < 5 or experiment != 3"), "3 times in experiment 3"),
        (lambda d: d.assign(Amadori=d.experiment / 10), "never changes"),
        (lambda d: d.to_numpy(), "named columns"),
    ],
)
def test_faulty_tables_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        inv.CausalKinetiX().fit(change(table()), "Amadori")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"degree": 30}, "past the limit"),
        ({"n_terms": 9}, "limit is 8"),
        ({"terms": ["Glu", "Fru"]}, "class has 2"),
        ({"terms": ["Glu", "Fru", "glu"]}, "Did you mean 'Glu'"),
        ({"models": [[]]}, "at least one term"),
        ({"factors": ["Z"]}, "no species 'Z'"),
        ({"factors": {"Z": 2}}, "function of the target"),
        ({"factors": {"Z": lambda y: (y - 1).log()}}, "NaN or infinite"),
        ({"signs": {("Glu", "Glu", "Glu"): 1}}, "no term of the class"),
        ({"smoothing": {1: 2.0}}, "smoothing of experiment 2"),
        ({"ranking": "hypergeometric", "max_exhaustive": 0}, "needs the scores of all"),
        ({"criterion": "mean"}, "criterion must be"),
    ],
)
def test_faulty_settings_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        inv.CausalKinetiX(**options).fit(table(), "Amadori")


def test_a_new_experiment_is_predicted_to_within_its_noise():
    fit, new = saturating()
    new = new.sample(frac=1, random_state=0)
    assert np.sqrt(np.mean((fit.predict(new) - new.Y) ** 2)) < 0.05 * np.ptp(new.Y)


def test_the_measured_target_does_not_leak_into_predictions():
    fit, new = saturating()
    assert {"Y", "Z"} <= {term[0] for term in fit.best_terms_}
    hidden = new.assign(Y=new.Y.where(new.time == 0), Z=-7.0)
    np.testing.assert_array_equal(fit.predict(hidden), fit.predict(new))
    bare = new.query("repetition == 1").drop(columns=["Y", "Z", "experiment", "repetition"])
    np.testing.assert_allclose(fit.predict(bare, initial=new.Y.iloc[0]), fit.predict(new)[:11], rtol=1e-6)
    assert fit.predict(new, initial={6: 0.5, (6, 2): 1.0})[::11].tolist() == [0.5, 1.0, 0.5]
    with pytest.raises(ValueError, match="initial value of 'Y'"):
        fit.predict(bare)


def test_integration_matches_closed_forms_and_reports_divergence():
    times = np.linspace(0, 1, 21)
    data = {"time": np.tile(times, 2), "experiment": np.repeat([1, 2], 21)}
    data["Y"] = 1 / (1 + data["experiment"] - data["time"])
    fit = inv.CausalKinetiX(1).fit(data, "Y")
    assert fit.best_terms_ == [("Y", "Y")]
    square, linear = fit.models_
    np.testing.assert_allclose(fit.predict({"time": times}, initial=0.5), 1 / (2 - square.coefficients * times), 1e-5)
    predicted = fit.predict({"time": times}, initial=1.0, model=linear)
    np.testing.assert_allclose(predicted, np.exp(linear.coefficients * times), 1e-5)
    with pytest.warns(RuntimeWarning, match="diverges"):
        assert np.isnan(fit.predict({"time": [0, 1, 3, 4]}, initial=0.5)).tolist() == [False, False, True, True]


def test_fits_clone_and_pickle():
    fit, new = saturating()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fit)).predict(new), fit.predict(new))
    assert clone(fit).get_params() == fit.get_params()
    assert not hasattr(clone(fit), "models_")


def test_plots_show_held_out_fitted_and_new_trajectories():
    fit, new = saturating()
    for options, styles in [({}, ["-", "--"] * 5), ({"experiment": 2}, ["-", "--"]), ({"data": new}, ["-"])]:
        ax = fit.plot(**options)
        lines = [line for line in ax.lines if line.get_linestyle() != "None" and len(line.get_xdata())]
        assert [line.get_linestyle() for line in lines] == styles
        plt.close(ax.figure)
    np.testing.assert_allclose(lines[0].get_ydata(), fit.predict(new).reshape(3, 11).mean(0))


def test_names_stay_text():
    name = "<b>$\\oops$"
    data = table().rename(columns={"Amadori": name}).assign(experiment=name + table().experiment.astype(str))
    fit = inv.CausalKinetiX(2).fit(data, name)
    assert "<b>" not in fit.summary().html
    assert f"d{name}/dt" in fit.summary()
    figure = fit.plot(experiment=name + "1").figure
    figure.canvas.draw()
    plt.close(figure)
