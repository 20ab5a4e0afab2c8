"""Valid instruments, with data on which the residual is not independent of them, or says little."""

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from helpers import confounded_rows, k_class, slopes
from pyro.distributions import Normal, Poisson
from torch import nn

import pyro_invariance as inv


def trial(rng, n, response):
    """A randomised offer, which those with a high hidden score take up more often."""
    offer, hidden = rng.integers(2, size=n), rng.uniform(-1, 1, n)
    treated = 1.0 * (rng.random(n) < 0.2 + 0.6 * offer + 0.2 * hidden)
    return treated, response(rng, 0.3 + 0.3 * treated + 0.25 * hidden), offer


RESPONSES = {
    "0/1": lambda rng, mean: 1.0 * (rng.random(len(mean)) < mean),
    "counts": lambda rng, mean: rng.poisson(mean),
    "mostly zero": lambda rng, mean: (rng.random(len(mean)) < mean) * rng.gamma(4, 1 / 4, len(mean)),
}


@pytest.mark.parametrize("response", RESPONSES)
def test_a_response_with_ties_gets_the_conditional_mean(rng, response):
    rows = trial(rng, 4000, RESPONSES[response])
    model = inv.HSICX("linear", "causal").fit(*rows)
    assert (model.status_, model.plan_["penalty"].choice) == ("mean_invariant", "KernelMomentPenalty")
    (estimate,), (lower,), (upper,) = model.effect(0, 1)
    two_stage = inv.KClass("2sls", covariance="robust").fit(*rows)
    assert estimate == pytest.approx(two_stage.coef_[0], abs=0.005)
    assert upper - lower == pytest.approx(2 * 1.96 * two_stage.std_errors_[0], rel=0.15)


def noise_follows_instrument(rng, n=2000):
    a, (h, e, f) = 1.0 * (rng.random(n) < 0.25), rng.normal(size=(3, n))
    x = 2 * a + h + e
    return x, x + (h + f) * (1 + 3 * a), a


def test_noise_that_follows_the_instrument_gives_two_stage_least_squares(rng):
    rows = noise_follows_instrument(rng)
    model = inv.HSICX("linear", "causal").fit(*rows)
    assert model.status_ == "mean_invariant"
    assert model.coef_ == pytest.approx(k_class(*rows, 1e9), abs=0.02)
    assert {check.name: check.passed for check in model.fit_.checks}["conditional mean"]
    assert any(low < 1 < high for low, high in model.conf_set())


def test_independence_that_was_asked_for_is_rejected_and_the_mean_fit_kept(rng):
    rows = noise_follows_instrument(rng)
    with pytest.warns(inv.NotInvariantWarning):
        model = inv.HSICX("linear", "causal", invariance="independence").fit(*rows)
    assert model.coef_ == pytest.approx(k_class(*rows, 1e9), abs=0.02)
    with pytest.raises(ValueError, match="rejected"):
        model.effect(0, 1)


def test_the_mean_can_be_asked_for():
    model = inv.HSICX("linear", "causal", invariance="mean").fit(*confounded_rows())
    assert (model.status_, model.plan_["penalty"]) == ("mean_invariant", ("KernelMomentPenalty", "given"))


def test_a_poisson_equation_is_learnt():
    def visits(slope):
        def model():
            a, h = pyro.sample("A", Normal(0.0, 1.0)), pyro.sample("H", Normal(0.0, 1.0))
            x = pyro.sample("X", Normal(a + h, 0.5))
            pyro.sample("Y", Poisson((slope() * x).exp() + 2 + 2 * h.tanh()))

        return inv.SCM(model, hidden="H")

    data = visits(lambda: 0.6).sample(5000, seed=0)
    fit = inv.Trainer().fit_scm(visits(lambda: pyro.param("slope", torch.tensor(0.2))), data, "Y", "A")
    assert fit.status == "mean_invariant"
    assert float(fit.params["slope"]) == pytest.approx(0.6, abs=0.03)


@pytest.mark.filterwarnings("ignore::pyro_invariance.NotInvariantWarning")
@pytest.mark.parametrize("seed", range(3))
def test_a_slightly_invalid_instrument_still_gives_a_useful_fit(seed):
    a, h, e, f = np.random.default_rng(seed).normal(size=(4, 800))
    x = a + 2 * np.sign(h) + 0.1 * e
    model = inv.HSICX().fit(x, np.cos(x) + 3 * np.sign(h) + 0.1 * f + 0.2 * np.sin(3 * a), a)
    assert np.mean((model.predict(x) - np.cos(x)) ** 2) < 2  # least squares has 9


@pytest.mark.filterwarnings("ignore::pyro_invariance.NotIdentifiedWarning")
def test_intervals_widen_as_the_instrument_weakens(rng):
    a, h, e, f, w = rng.normal(size=(5, 2000))
    widths = []
    for strength in (1, 0.2, 0):
        x = strength * a + h + e + w**2
        _, (lower,), (upper,) = inv.HSICX("linear", "causal").fit(x, x + h + f + w**2, a, np.c_[w, w**2]).effect(0, 1)
        assert lower < 1 < upper
        widths.append(upper - lower)
    assert 9 * widths[0] < 3 * widths[1] < widths[2]


def test_an_instrument_that_moves_nothing_is_reported(rng):
    x, y, _ = confounded_rows()
    with pytest.warns(inv.NotIdentifiedWarning, match="move no predictor"):
        fit = inv.Trainer(goal="causal").fit(nn.Linear(1, 1), x, y, rng.normal(size=1000))
    assert slopes(fit, 1) == pytest.approx(k_class(x, y, x, 0), abs=1e-3)


def test_repeated_rows_count_once_if_their_clusters_are_named():
    once = confounded_rows(400)
    repeated = [np.repeat(column, 10) for column in once]
    person = np.repeat([f"person {number}" for number in range(400)], 10)
    alone = inv.HSICX("linear", "causal").fit(*once).effect(0, 1)
    together = inv.HSICX("linear", "causal").fit(*repeated, clusters=person).effect(0, 1)
    assert together.upper - together.lower == pytest.approx(alone.upper - alone.lower, rel=0.2)


def test_an_identifier_among_the_predictors_is_refused():
    x, y, a = confounded_rows(20_000)
    with pytest.raises(ValueError, match="customer"):
        inv.HSICX().fit(pd.DataFrame({"x": x, "customer": [f"c{row}" for row in range(len(x))]}), y, a)
