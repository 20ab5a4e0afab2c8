import pyro
import pytest
import torch
from chirho.interventional.handlers import do as chirho_do
from pyro.distributions import Normal
from pyro.infer import SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from pyro.infer.inspect import get_model_relations
from pyro.nn import PyroModule, PyroParam

import pyro_invariance as inv


def one_row(slope=None):
    h = pyro.sample("H", Normal(0.0, 1.0))
    x = pyro.sample("X", Normal(h, 1.0))
    slope = pyro.param("slope", torch.tensor(0.0)) if slope is None else slope
    pyro.sample("Y", Normal(pyro.deterministic("M", slope * x) + h, 1.0))


def plated(n):
    with pyro.plate("rows", n):
        one_row()


class AsModule(PyroModule):
    def __init__(self):
        super().__init__()
        self.slope = PyroParam(torch.tensor(0.0))

    def forward(self):
        one_row(self.slope)


def learnt(model):
    scm = inv.SCM(model, ["H"])
    (slope,) = scm.program.tensors()
    slope.data.fill_(2.0)
    return scm


@pytest.mark.parametrize("make", [lambda: one_row, lambda: plated, AsModule])
@pytest.mark.parametrize(
    ("site", "value", "mean"),
    [
        ("X", 3, 3.0),
        ("M", 3.0, 3.0),
        ("X", Normal(3.0, 0.1), 3.0),
        ("X", lambda x: x + 3, 3.0),
        ("X", inv.Mechanism(lambda h: 3 - h, "H"), 3.0),
    ],
)
def test_a_trace_holds_what_was_learnt_and_intervened(make, site, value, mean):
    nodes = pyro.poutine.trace(learnt(make()).do({site: value}).as_pyro()).get_trace(5000).nodes
    assert nodes[site]["value"].shape == (5000,) and float(nodes[site]["value"].mean()) == pytest.approx(mean, abs=0.1)
    assert float((nodes["Y"]["value"] - nodes["M"]["value"] - nodes["H"]["value"]).std()) == pytest.approx(1, abs=0.05)
    assert site == "M" or torch.allclose(nodes["M"]["value"], 2 * nodes["X"]["value"])
    assert not list(pyro.get_param_store())


@pytest.mark.parametrize("parallel", [False, True])
def test_predictive(parallel):
    draws = Predictive(learnt(plated).do({"X": 3.0}).as_pyro(), num_samples=50, parallel=parallel)(40)
    assert draws["X"].shape == draws["Y"].shape == (50, 40) and (draws["X"] == 3).all()
    assert float(draws["Y"].mean()) == pytest.approx(6, abs=0.15)


def test_conditioning_infers_the_hidden_site_and_leaves_the_parameters():
    scm = learnt(one_row)
    given = pyro.condition(scm.do({"X": 1.0}).as_pyro(), {"Y": torch.tensor(6.0)})
    guide = AutoNormal(given)
    svi = SVI(given, guide, pyro.optim.Adam({"lr": 0.05}), Trace_ELBO(num_particles=32, vectorize_particles=True))
    for _ in range(150):
        svi.step()
    assert float(guide.median()["H"]) == pytest.approx(2, abs=0.2) and scm.program.tensors()[0].item() == 2


def test_chirho_and_the_graph_that_render_model_draws():
    scm = learnt(one_row)
    with chirho_do(actions={"X": torch.tensor(3.0)}):
        nodes = pyro.poutine.trace(scm.as_pyro()).get_trace(2000).nodes
    assert float(nodes["Y"]["value"].mean()) == pytest.approx(6, abs=0.15)
    assert get_model_relations(scm.as_pyro())["sample_sample"]["X"] == ["H"]
    assert get_model_relations(scm.do({"X": 1.0}).as_pyro(), include_deterministic=True)["sample_sample"]["X"] == []
