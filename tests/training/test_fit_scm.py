import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from helpers import confounded, mlp
from pyro.distributions import Normal, constraints
from pyro.nn import PyroModule, PyroParam, PyroSample
from torch import nn

import pyro_invariance as inv

trainer = inv.Trainer(inv.MomentPenalty())


def data_of(effect, n=4000, seed=0):
    return inv.SCM(confounded(effect), "H").sample(n, seed=seed)


def two_stage(data):
    covariance = torch.stack([data["A"], data["X"], data["Y"]]).cov()
    return float(covariance[0, 2] / covariance[0, 1])


def effect_of(scm):
    low, high = (scm.do({"X": x}).sample(10, seed=0)["Y"] for x in (0.0, 1.0))
    return float((high - low).mean())


def with_param():
    return confounded(lambda x: pyro.param("slope", torch.tensor(0.0)) * x)


def with_constraint():
    return confounded(lambda x: (pyro.param("slope", torch.tensor(9.0), constraint=constraints.positive) - 9) * x)


def with_unregistered_module():
    layer = nn.Linear(1, 1)
    return confounded(lambda x: layer(x[..., None])[..., 0])


def with_registered_module():
    layer = nn.Linear(1, 1)
    return confounded(lambda x: pyro.module("layer", layer)(x[..., None])[..., 0])


def with_recorded_output():
    return confounded(lambda x: pyro.deterministic("f", pyro.param("slope", torch.tensor(0.0)) * x))


class WithPyroModule(PyroModule):
    def __init__(self):
        super().__init__()
        self.slope = PyroParam(torch.tensor(0.0))
        self.layer = PyroModule[nn.Linear](1, 1)

    def forward(self, n):
        with pyro.plate("rows", n):
            confounded(lambda x: self.slope * x + self.layer(x[:, None])[:, 0])()


@pytest.mark.parametrize(
    "make",
    [
        with_param,
        with_constraint,
        with_unregistered_module,
        with_registered_module,
        with_recorded_output,
        WithPyroModule,
    ],
)
@pytest.mark.parametrize("local", [False, True])
def test_do_runs_through_the_learnt_function_and_a_second_fit_trains_too(make, local):
    stale = pyro.param("slope", torch.tensor(7.0))
    with pyro.settings.context(module_local_params=local):
        for slope in (2.0, -3.0):
            scm, data = inv.SCM(make(), "H"), data_of(lambda x, slope=slope: slope * x)
            fit = trainer.fit_scm(scm, {**data, "f": data["X"]}, response="Y", instruments=["A"])
            assert effect_of(scm) == pytest.approx(two_stage(data), abs=0.01)
            assert np.diff(fit.predict([0.0, 1.0]))[0] == pytest.approx(effect_of(scm), abs=1e-4)
    assert dict(pyro.get_param_store()) == {"slope": stale}
    assert stale == 7


@pytest.mark.parametrize("penalty", [inv.MomentPenalty(), inv.HSICPenalty()], ids=["moments", "hsic"])
@pytest.mark.filterwarnings("ignore::pyro_invariance.NotInvariantWarning")
def test_no_lean_towards_least_squares(penalty):
    effects = {"causal": [], "prediction": []}
    for seed in range(30):
        for goal, found in effects.items():
            scm = inv.SCM(with_param(), "H")
            inv.Trainer(penalty, None if goal == "causal" else goal).fit_scm(
                scm, data_of(lambda x: 2 * x, seed=seed), "Y", "A"
            )
            found.append(effect_of(scm))
    margin = 3 * np.std(effects["causal"]) / 30**0.5
    assert margin < 0.04
    assert abs(np.mean(effects["causal"]) - 2) < margin < np.mean(effects["prediction"]) - 2


@pytest.mark.parametrize("unit", [1.0, 1000.0])
def test_a_network_learns_the_nonlinear_effect_in_any_units(unit):
    def model(f):
        def run():
            a, h = pyro.sample("A", dist.Uniform(-3.0, 3.0)), pyro.sample("H", Normal(0.0, 1.0))
            x = pyro.sample("X", Normal(unit * (10 + a + h), unit / 4))
            pyro.sample("Y", Normal(f(x) + 2 * unit * h, unit / 4))

        return inv.SCM(run, "H")

    def truth(x):
        return unit * (5 + 2 * torch.sin(x / unit))

    network = mlp()
    scm = model(lambda x: network(x[..., None])[..., 0])
    inv.Trainer(weight=0).fit_scm(scm, model(torch.neg).sample(500, seed=1), "Y", "A")  # must leave no trace
    fit = inv.Trainer().fit_scm(scm, model(truth).sample(4000, seed=0), "Y", "A")
    grid = unit * torch.linspace(8, 12, 5)
    means = torch.stack([scm.do({"X": x}).sample(20_000, seed=0)["Y"].mean() for x in grid])
    assert (means - truth(grid)).abs().max() < 0.3 * unit
    assert (means - fit.predict(grid)).abs().max() < 0.05 * unit
    assert set(fit.params) == set(network.state_dict())


def test_a_fit_keeps_its_function_when_the_scm_is_refitted():
    initial = torch.tensor(0.0)
    scm = inv.SCM(confounded(lambda x: pyro.param("slope", initial) * x), "H")
    first = trainer.fit_scm(scm, pd.DataFrame(data_of(lambda x: 2 * x)), "Y", "A")
    second = trainer.fit_scm(scm, data_of(lambda x: -3 * x), "Y", "A")
    assert (first.predict({"X": [1.0]})[0], first.params["slope"]) == pytest.approx((2, 2), abs=0.15)
    assert (effect_of(scm), second.params["slope"]) == pytest.approx((-3, -3), abs=0.15)
    assert initial == 0
    assert not initial.requires_grad


def test_vector_parents_controls_and_a_hidden_term_with_a_mean():
    def model(weights, shift):
        def run():
            w = pyro.sample("W", dist.Bernoulli(0.5))
            a = pyro.sample("A", Normal(w[..., None].expand(*w.shape, 2), 1.0).to_event(1))
            h = pyro.sample("H", Normal(0.0, 1.0))
            x = pyro.sample("X", Normal(a + h[..., None], 0.5).to_event(1))
            noise = pyro.sample("noise", Normal(0.0, pyro.param("scale", torch.tensor(0.5))))
            pyro.deterministic("Y", x @ weights()[:2] + weights()[2] * w + shift() + h + h**2 + noise)

        return inv.SCM(run, ["H", "noise"])

    data = model(lambda: torch.tensor([1.0, -2.0, 3.0]), lambda: 4.0).sample(20_000, seed=0)
    scm = model(lambda: pyro.param("weights", torch.zeros(3)), lambda: pyro.param("shift", torch.tensor(0.0)))
    fit = trainer.fit_scm(scm, data, "Y", "A", controls="W")
    assert list(fit.params) == ["shift", "weights"]
    assert [*fit.params["weights"], fit.params["shift"]] == pytest.approx([1, -2, 3, 4], abs=0.08)
    assert (data["Y"] - fit.predict(data, data)).mean() == pytest.approx(0, abs=5e-3)  # its standard error is 0.013


def slope():
    return pyro.param("slope", torch.tensor(0.0))


@pytest.mark.parametrize(
    ("mean", "message"),
    [
        (lambda a, h, x: slope() * x * h + x, "additively"),
        (lambda a, h, x: torch.tanh(slope() * x + h), "additively"),
        (lambda a, h, x: 2 * x + h, "no learnable parameters"),
        (lambda a, h, x: slope() * x + a, "instrument 'A' enters"),
        (lambda a, h, x: slope() * x + pyro.sample("U", Normal(0.0, 1.0)), "data lacks 'U'"),
        (lambda a, h, x: slope() + h, "no observed parent"),
    ],
)
def test_mechanisms_that_cannot_be_learnt_are_refused(mean, message):
    def model():
        a, h = pyro.sample("A", Normal(0.0, 1.0)), pyro.sample("H", Normal(0.0, 1.0))
        pyro.sample("Y", Normal(mean(a, h, pyro.sample("X", Normal(a + h, 1.0))), 1.0))

    with pytest.raises(ValueError, match=message):
        trainer.fit_scm(inv.SCM(model, "H"), data_of(lambda x: x, 50), "Y", "A")


def test_hidden_mediators_priors_and_an_intervened_response_are_refused():
    data = data_of(lambda x: x, 50)
    mediated = confounded(lambda x: slope() * pyro.sample("M", Normal(x, 1.0)))
    with pytest.raises(ValueError, match="'M' of 'Y' is caused by"):
        trainer.fit_scm(inv.SCM(mediated, ["H", "M"]), data, "Y", "A")
    with pytest.raises(ValueError, match="intervened on"):
        trainer.fit_scm(inv.SCM(with_param(), "H").do({"Y": 0}), data, "Y", "A")

    class Bayesian(PyroModule):
        @PyroSample
        def prior(self):
            return Normal(0.0, 1.0)

        def forward(self, n):
            prior = self.prior
            with pyro.plate("rows", n):
                confounded(lambda x: slope() + prior * x)()

    with pytest.raises(ValueError, match="like a prior"):
        trainer.fit_scm(inv.SCM(Bayesian(), "H"), data, "Y", "A")
