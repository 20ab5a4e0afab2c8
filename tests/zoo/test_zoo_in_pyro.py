"""The library's models are ordinary Pyro programs."""

import pyro
import pytest
import torch
from chirho.counterfactual.handlers import MultiWorldCounterfactual
from chirho.interventional.handlers import do
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoNormal

from pyro_invariance import zoo

# A model, one of its continuous sites, and a site downstream of that.
MODELS = {
    "underidentified_nonlinear": (zoo.underidentified_nonlinear, "X1", "Y"),
    "spread": (zoo.spread(torch.neg), "X", "Y"),
    "shift": (zoo.shift(torch.add), "X1", "Y"),
    "additive_instrument": (zoo.additive_instrument(torch.neg), "X", "Y"),
    "confounded_bandit": (zoo.confounded_bandit(), "X2", "R"),
    "stable_blanket": (zoo.stable_blanket(), "X1", "Y"),
}
every = pytest.mark.parametrize(("model", "site", "effect"), MODELS.values(), ids=MODELS)


def run(model):
    return poutine.trace(poutine.seed(model, 0)).get_trace()


@every
def test_trace_condition_and_do(model, site, effect):
    value = torch.tensor(7.0)
    natural, conditioned, intervened = map(
        run, [model, poutine.condition(model, {site: value}), do(model, {site: value})]
    )
    assert natural.log_prob_sum().isfinite()
    assert conditioned.nodes[site]["is_observed"]
    assert conditioned.log_prob_sum() < natural.log_prob_sum()
    assert intervened.nodes[effect]["value"] != natural.nodes[effect]["value"]


@every
def test_predictive(model, site, effect):
    draws = Predictive(model, num_samples=20, return_sites=[site, effect])()
    assert all(values.numel() == 20 and values.std() > 0 for values in draws.values())


def test_a_chirho_counterfactual_has_the_models_effect():
    model = zoo.additive_instrument(torch.neg)
    with MultiWorldCounterfactual(-1), do(actions={"X": lambda x: x + 2}), poutine.trace() as tracer:
        model()
    factual, counterfactual = tracer.trace.nodes["Y"]["fn"].loc
    assert float(counterfactual - factual) == pytest.approx(-2, abs=1e-5)


def test_svi_infers_the_hidden_cause():
    seen = {"A": torch.tensor(1.0), "X": torch.tensor(0.0), "Y": torch.tensor(-4.0)}
    model = poutine.condition(zoo.spread(torch.neg), seen)
    guide = AutoNormal(model)
    pyro.set_rng_seed(0)
    with pyro.get_param_store().scope():
        svi = SVI(model, guide, pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.985}), Trace_ELBO())
        for _ in range(300):
            svi.step()
        assert float(guide.median()["H"]) == pytest.approx(16 / 18, abs=0.1)


@pytest.mark.parametrize(
    ("model", "arguments", "site", "shape"),
    [
        (zoo.VARModel.random(1, 1, seed=0), (30,), "Y", (30,)),
        (zoo.maillard(), (2,), "Amadori", (2, 11)),
        (zoo.LinearSCM.random(2, 1, seed=0), (), "Y", ()),
    ],
)
def test_models_with_their_own_solvers_run_under_predictive(model, arguments, site, shape):
    draws = Predictive(model, num_samples=3, return_sites=[site])(*arguments)[site].squeeze()
    assert draws.shape == (3, *shape)
    assert not torch.equal(draws[0], draws[1])
