import pickle
from functools import partial

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
import whole_models as models
from pyro.distributions import Normal
from scipy.stats import multivariate_normal
from torch import nn
from whole_models import TUNING, learnt, scale, standard, true

import pyro_invariance as inv

LOW, HIGH = {"X": 0.0}, {"X": 1.0}
train = inv.Trainer(alpha=0.01, progress=False).fit_scm


def pair(model, hidden=("H",)):
    return inv.SCM(partial(model, true), hidden), inv.SCM(partial(model, learnt), hidden)


@pytest.fixture(scope="module")
def linear():
    truth, scm = pair(models.linear)
    data = truth.sample(2000, seed=0)
    return truth, scm, data, train(scm, data)


def test_a_linear_model_gives_two_stage_least_squares_and_the_normal_likelihood(linear):
    _, _, data, fit = linear
    a, x, y = (data[name].double().numpy() for name in "AXY")
    p = {name: float(value) for name, value in fit.params.items()}
    errors = np.column_stack([x - p["a"] * a, y - p["b0"] - p["b"] * x])
    covariance = np.outer([p["hx"], p["hy"]], [p["hx"], p["hy"]]) + np.diag([p["sx"] ** 2, p["sy"] ** 2])
    assert fit.log_likelihood == pytest.approx(multivariate_normal(cov=covariance).logpdf(errors).sum(), abs=0.05)
    peer, effect = inv.KClass("2sls").fit(x, y, a), fit.average_effect(LOW, HIGH)
    assert effect.estimate == pytest.approx(peer.coef_[0], abs=0.005)
    assert (effect.upper - effect.lower) / 3.92 == pytest.approx(peer.std_errors_[0], rel=0.05)


def test_upstream_interventions_spreads_and_probabilities_are_learnt(linear):
    truth, scm, _, fit = linear
    expected, ours = (one.do({"A": 1.5}).sample(200_000, seed=0)["Y"] for one in (truth, scm))
    assert float(ours.std()) == pytest.approx(float(expected.std()), rel=0.05)
    answers = [
        (fit.mean("Y", {"A": 1.5}, alpha=0.01), expected.mean()),
        (fit.quantile("Y", [0.1, 0.9], {"A": 1.5}, alpha=0.01), expected.quantile(torch.tensor([0.1, 0.9]))),
        (fit.probability(lambda rows: rows["Y"] > 4, {"A": 1.5}, alpha=0.01), (expected > 4).float().mean()),
    ]
    for found, value in answers:
        assert np.all((found.lower < value.numpy()) & (value.numpy() < found.upper) & (found.upper - found.lower < 0.5))
    assert "Y" in fit.summary() and len(fit.plot().lines) == 3


@pytest.mark.parametrize("name", [name for name, design in TUNING.items() if design.runs > 5 and name != "linear"])
def test_every_kind_of_site(name):
    design = TUNING[name]
    truth, scm = pair(design.model, design.hidden)
    fit, settings = train(scm, truth.sample(1500, seed=3)), [{"X": design.before}, {"X": design.after}]
    before, after = (truth.do(setting).sample(200_000, seed=0)["Y"].double().mean() for setting in settings)
    found = fit.average_effect(*settings, alpha=0.002)
    assert fit.status == "invariant" and found.lower < after - before < found.upper
    assert found.upper - found.lower < 2.5 * abs(after - before)


def test_a_network_with_a_hidden_input_in_raw_units_and_again():
    truth, module = (
        inv.SCM(partial(models.non_additive, true), ["H"]),
        nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1)),
    )
    data, scm = truth.sample(1500, seed=0), inv.SCM(partial(models.non_additive, learnt, module), ["H"])
    levels = torch.tensor([0.1, 0.5, 0.9])
    expected = truth.do(HIGH).sample(50_000, seed=0)["Y"].quantile(levels).numpy()
    for _ in range(2):
        fit = train(scm, {"A": data["A"], "X": 100 * data["X"], "Y": 5000 + 1000 * data["Y"]})
        assert abs((fit.quantile("Y", levels, {"X": 100.0}).estimate - 5000) / 1000 - expected).max() < 0.25


def test_a_site_without_a_density_is_learnt_by_the_energy_score():
    def model(p):
        a, h, e = standard("A", "H", "E")
        x = pyro.sample("X", Normal(p("a", 1.0) * a + p("hx", 1.0) * h, scale(p, "sx", 0.5)))
        pyro.deterministic("Y", p("b", 2.0) * x + p("hy", -1.5) * h + p("e", 0.5) * e**2)

    truth, scm = pair(model, ["H", "E"])
    fit = inv.Trainer(progress=False, epochs=60).fit_scm(scm, truth.sample(3000, seed=0))
    found = fit.average_effect(LOW, HIGH)
    assert fit.plan["method"].choice == "energy score" and abs(found.estimate - 2) < 0.15 and np.isnan(found.lower)


def test_conditional_effects_and_roots_from_the_data(rng):
    def model(p):
        a, w, h = standard("A", "W", "H")
        x = pyro.sample("X", Normal(p("a", 0.0) * a + p("hx", 0.0) * h, scale(p, "sx", 1.0)))
        pyro.sample("Y", Normal((p("b", 0.0) + p("bw", 0.0) * w) * x + p("hy", 0.0) * h, scale(p, "sy", 1.0)))

    a, w, (h, e, u) = rng.integers(2, size=2000), rng.uniform(20, 60, 2000), rng.normal(size=(3, 2000))
    x = 2 * a + h + e
    table, scm = pd.DataFrame({"A": a == 1, "W": w, "X": x, "Y": w / 20 * x + h + u, "other": "text"}), pair(model)[1]
    fit = train(scm, table)
    found = fit.effect(LOW, HIGH, given={"W": [20.0, 60.0]}, alpha=0.01)
    assert ((found.lower < [1, 3]) & (found.upper > [1, 3]) & (found.upper - found.lower < 0.4)).all()
    assert fit.average_effect(LOW, HIGH).estimate == pytest.approx(2, abs=0.1)
    assert float(scm.do(HIGH).sample(20_000, 0, roots=table)["Y"].mean()) == pytest.approx(2, abs=0.1)
    again = train(pair(model)[1], table.sample(frac=1, random_state=0))
    assert again.log_likelihood == fit.log_likelihood


def test_with_no_instrument_the_effect_is_not_identified():
    def model(p):
        (h,) = standard("H")
        x = pyro.sample("X", Normal(p("hx", 1.0) * h, scale(p, "sx", 1.0)))
        y = pyro.sample("Y", Normal(p("b", 1.0) * x + p("hy", 1.0) * h, scale(p, "sy", 1.0)))
        pyro.sample("Z", Normal(p("c", 1.0) * y, 1.0))

    truth, scm = pair(model)
    with pytest.warns(inv.NotIdentifiedWarning, match="'X' on 'Y'"):
        fit = train(scm, truth.sample(2000, seed=0))
    with pytest.warns(inv.NotIdentifiedWarning):
        assert fit.average_effect(LOW, HIGH, "Y").upper == np.inf
    assert fit.average_effect({"Y": 0.0}, {"Y": 1.0}).upper == pytest.approx(1, abs=0.05)


def test_a_network_with_no_instrument_is_not_identified_either(rng):
    module = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))

    def model():
        (h,) = standard("H")
        x = pyro.sample("X", Normal(learnt("hx", 1.0) * h, scale(learnt, "sx", 1.0)))
        pyro.sample("Y", Normal(models.applied(module, x) + learnt("hy", 1.0) * h, scale(learnt, "sy", 1.0)))

    h, e, u = rng.normal(size=(3, 2000))
    with pytest.warns(inv.NotIdentifiedWarning):
        train(inv.SCM(model, ["H"]), {"X": h + e, "Y": np.sin(h + e) + h + u})


@pytest.mark.parametrize(
    ("extra", "failed"),
    [
        (lambda x, b, u: x**2 / 3 + u, "distributions"),
        (lambda x, b, u: np.exp(u), "distributions"),
        (lambda x, b, u: b / 2 + u, "invariance"),
    ],
)
def test_a_model_that_cannot_reproduce_the_data_is_rejected(rng, extra, failed):
    def model(p):
        a, b, h = standard("A", "B", "H")
        x = pyro.sample("X", Normal(p("a", 1.0) * a + p("a2", 1.0) * b + p("hx", 1.0) * h, scale(p, "sx", 1.0)))
        pyro.sample("Y", Normal(p("b0", 0.0) + p("b", 1.0) * x + p("hy", 1.0) * h, scale(p, "sy", 1.0)))

    a, b, h, e, u = rng.normal(size=(5, 2000))
    x = a + b + h + e
    with pytest.warns(inv.NotInvariantWarning):
        fit = train(pair(model)[1], {"A": a, "B": b, "X": x, "Y": x + h + extra(x, b, u)})
    assert fit.status == "rejected" and failed in [check.name for check in fit.checks if not check.passed]
    with pytest.raises(ValueError, match="cannot reproduce"):
        fit.average_effect(LOW, HIGH)


def test_degrees_of_freedom_that_tend_to_infinity(linear):
    def model(p):
        a, h = standard("A", "H")
        x = pyro.sample("X", Normal(p("a", 0.0) * a + p("hx", 0.0) * h, scale(p, "sx", 1.0)))
        mean = p("b0", 0.0) + p("b", 0.0) * x + p("hy", 0.0) * h
        pyro.sample("Y", dist.StudentT(scale(p, "df", 1.0), mean, scale(p, "sy", 1.0)))

    fit = train(pair(model)[1], linear[2])
    assert fit.log_likelihood == pytest.approx(linear[3].log_likelihood, abs=2)


def test_repeated_rows_in_clusters_do_not_narrow_the_interval(linear):
    _, _, data, fit = linear
    fourfold = {name: value.repeat(4) for name, value in data.items()}
    clustered = train(pair(models.linear)[1], fourfold, clusters=np.tile(np.arange(2000), 4))
    assert tuple(clustered.average_effect(LOW, HIGH)) == pytest.approx(fit.average_effect(LOW, HIGH), abs=0.006)


def test_the_response_by_invariance_and_the_rest_by_likelihood(linear):
    truth, _, data, whole = linear
    alone, scm = train(pair(models.linear)[1], data, "Y", "A"), pair(models.linear)[1]
    fit = train(scm, data, "Y", "A", rest="likelihood")
    assert fit.params["b"] == alone.params["b"] and fit.response_fit.status == alone.status
    assert float(scm.sample(50_000, 0)["Y"].std()) == pytest.approx(float(truth.sample(50_000, 0)["Y"].std()), rel=0.05)
    assert tuple(fit.average_effect(LOW, HIGH)) == pytest.approx(tuple(whole.average_effect(LOW, HIGH)), abs=0.03)


@pytest.mark.parametrize("settings", [{"batch_size": 300}, {"lr": 0.05, "epochs": 40}])
def test_minibatches_find_the_same_effect(linear, settings):
    fit = inv.Trainer(progress=False, **settings).fit_scm(pair(models.linear)[1], linear[2])
    assert fit.params["b"].item() == pytest.approx(linear[3].params["b"].item(), abs=0.03)


def test_a_pickle_holds_no_rows(linear):
    assert linear[3]._questions.roots_for(2000, 0)["A"].sort().values.equal(linear[2]["A"].sort().values)
    assert linear[2]["A"][1000].numpy().tobytes() not in pickle.dumps(linear[3])


def test_errors_name_the_site_and_leave_the_parameters(linear):
    def model(law):
        pyro.sample("Y", law(pyro.param("b", torch.tensor(0.5)) * pyro.sample("X", Normal(0.0, 1.0))))

    def with_prior(n):
        slope = pyro.sample("w", Normal(0.0, 1.0))
        with pyro.plate("rows", n):
            pyro.sample("Y", Normal(slope * pyro.sample("X", Normal(0.0, 1.0)), 1.0))

    data, counts = linear[2], inv.SCM(partial(model, lambda m: dist.Poisson(m.exp())))
    cases = [
        (counts, data, "Site 'Y' is .* Poisson"),
        (counts, {"X": data["X"]}, "lacks the site 'Y'"),
        (counts, {"X": ["low", "high"] * 1000, "Y": data["Y"]}, "'X' holds the labels"),
        (counts, {"X": data["X"] * torch.nan, "Y": data["Y"]}, "missing"),
        (counts.do(HIGH), data, "'X' is intervened on"),
        (inv.SCM(with_prior), data, "'w' is drawn once"),
        (linear[0], data, "no learnable parameters"),
    ]
    for scm, table, message in cases:
        with pytest.raises(ValueError, match=message):
            train(scm, table)
    assert counts.program.tensors()[0].item() == 0.5


def test_an_interrupt_leaves_the_parameters(linear):
    calls = []

    def model():
        calls.append(None)
        if len(calls) == 120:
            raise KeyboardInterrupt
        models.linear(learnt)

    scm = inv.SCM(model, ["H"])
    with pytest.raises(KeyboardInterrupt):
        train(scm, linear[2])
    assert all((tensor == 0).all() for tensor in scm.program.tensors())
