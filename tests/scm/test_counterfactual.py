import pyro
import pyro.distributions as dist
import pytest
import torch
from chirho.counterfactual.handlers import MultiWorldCounterfactual
from chirho.indexed.ops import IndexSet, gather
from chirho.interventional.handlers import do as chirho_do
from pyro.distributions import Normal
from scipy.stats import ks_2samp

import pyro_invariance as inv


def interacting():
    a, h = pyro.sample("A", Normal(0.0, 1.0)), pyro.sample("H", Normal(0.0, 1.0))
    x = pyro.sample("X", Normal(a + h, 0.5))
    pyro.sample("Y", Normal(2 * x + h, 0.7))
    pyro.sample("Z", Normal(x * h, 1.0))


def with_noise_sites():
    h, ux, uy = (pyro.sample(name, Normal(0.0, 1.0)) for name in ("H", "UX", "UY"))
    x = pyro.deterministic("X", h + 0.5 * ux, event_dim=0)
    return pyro.deterministic("Y", torch.sin(x) + x * h + 0.7 * uy, event_dim=0)


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_the_closed_form_of_a_linear_gaussian_model(size):
    def model():
        h = pyro.sample("H", Normal(0.0, size**-0.5).expand([size]).to_event(1)).sum(-1)
        x = pyro.sample("X", Normal(h, 0.5))
        pyro.sample("Y", Normal(2 * x + h, 0.7))

    scm = inv.SCM(model, ["H"])
    rows = scm.sample(40, seed=0)
    found = scm.counterfactual(rows, {"X": 2.0}, num_samples=2000)
    assert found["Y"].shape == (2000, 40) and found["H"].shape == (2000, 40, size) and (found["X"] == 2).all()
    torch.testing.assert_close(found["Y"], (rows["Y"] + 2 * (2 - rows["X"])).expand(2000, 40), atol=1e-4, rtol=0)
    precision, h = 1 + 1 / 0.25 + 1 / 0.49, found["H"].sum(-1)
    mean = (rows["X"] / 0.25 + (rows["Y"] - 2 * rows["X"]) / 0.49) / precision
    assert (h.mean(0) - mean).abs().max() < 0.04 and (h.std(0) * precision**0.5 - 1).abs().max() < 0.08


def test_the_observed_value_returns_the_observed_row():
    scm = inv.SCM(interacting, ["H"])
    rows = scm.sample(700, seed=0)
    found = scm.counterfactual(rows, {"X": rows["X"]}, num_samples=300)
    assert all(torch.equal(found[name], value.expand(300, -1)) for name, value in rows.items())


def test_chirhos_twin_worlds_agree():
    x, y, n = 0.8, 1.9, 200_000
    h = torch.randn(n)
    ux, uy = (x - h) / 0.5, (y - torch.sin(torch.tensor(x)) - x * h) / 0.7
    weights = (-(ux**2 + uy**2) / 2).softmax(0)
    given = pyro.condition(with_noise_sites, {"H": h, "UX": ux, "UY": uy})
    with MultiWorldCounterfactual(-2), chirho_do(actions={"X": torch.tensor(-1.0)}), pyro.plate("draws", n):
        twin = gather(given(), IndexSet(X={1})).flatten()
    ours = inv.SCM(with_noise_sites, ["H", "UX", "UY"]).counterfactual({"X": x, "Y": y}, {"X": -1.0}, 4000)["Y"]
    assert float(ours.mean()) == pytest.approx(float(weights @ twin), abs=0.01)
    assert float(ours.var()) == pytest.approx(float(weights @ (twin - weights @ twin) ** 2), rel=0.03)


LAWS = {
    "Gamma": lambda m: dist.Gamma(1 + m.exp(), 2.0),
    "Beta": lambda m: dist.Beta(1 + m.exp(), 2.0),
    "Poisson": lambda m: dist.Poisson(3 * m.exp()),
    "Binomial": lambda m: dist.Binomial(30, logits=m),
    "NegativeBinomial": lambda m: dist.NegativeBinomial(3.0, logits=m),
    "Bernoulli": lambda m: dist.Bernoulli(logits=m),
    "LogNormal": lambda m: dist.LogNormal(m, 0.5),
    "StudentT": lambda m: dist.StudentT(4.0, m, 0.5),
    "Exponential": lambda m: dist.Exponential((-m).exp()),
    "OrderedLogistic": lambda m: dist.OrderedLogistic(m, torch.tensor([-1.0, 0.0, 1.0])),
    "Dirichlet": lambda m: dist.Dirichlet(torch.stack([1 + m.exp(), 2 + 0 * m, 1 + 0 * m], -1)),
}


def with_response(law):
    def model():
        h = pyro.sample("H", Normal(0.0, 1.0))
        pyro.sample("Y", law(pyro.sample("X", Normal(h, 1.0)) / 2 + h / 2))

    return inv.SCM(model, ["H"])


@pytest.mark.parametrize("name", LAWS)
def test_counterfactuals_rise_with_the_cause_and_average_to_the_intervention(name):
    scm = with_response(LAWS[name])
    rows = scm.sample(4000, seed=0)
    found = scm.counterfactual(rows, {"X": lambda x: x + 1}, num_samples=2)["Y"][0].reshape(4000, -1)[:, 0]
    assert (found >= rows["Y"].reshape(4000, -1)[:, 0] - 1e-4).all()
    expected = scm.do({"X": lambda x: x + 1}).sample(20_000, seed=1)["Y"].reshape(20_000, -1)[:, 0]
    assert ks_2samp(found, expected).pvalue > 0.001


@pytest.mark.parametrize("name", [name for name in LAWS if name != "OrderedLogistic"])
def test_one_seed_gives_one_noise_under_every_intervention(name):
    scm = with_response(LAWS[name])
    low, high = (scm.do({"X": x}).sample(5000, seed=0, include_hidden=True) for x in (0.0, 0.5))
    first = (..., 0) if name == "Dirichlet" else ...
    assert (high["Y"][first] >= low["Y"][first]).all()
    assert ks_2samp(low["Y"][first], LAWS[name](low["H"] / 2).sample()[first]).pvalue > 0.001


def test_a_hidden_class_and_a_threshold_are_inferred():
    def model():
        c, u = pyro.sample("C", dist.Bernoulli(0.3)), pyro.sample("U", Normal(0.0, 1.0))
        x = pyro.sample("X", Normal(c, 1.0))
        pyro.deterministic("Y", (x + u > 0).float())

    found = inv.SCM(model, ["C", "U"]).counterfactual({"X": 1.0, "Y": 1.0}, {"X": 0.0}, 4000)
    assert float(found["Y"].mean()) == pytest.approx(0.5 / 0.8413, abs=0.01)
    assert float(found["C"].mean()) == pytest.approx(0.3 / (0.3 + 0.7 * 0.6065), abs=0.01)


def test_what_cannot_be_answered_names_the_site():
    def squared_noise():
        pyro.deterministic("Y", pyro.sample("X", Normal(0.0, 1.0)) + pyro.sample("U", Normal(0.0, 1.0)) ** 2)

    with pytest.raises(ValueError, match="'Y' cannot be recovered"):
        inv.SCM(squared_noise, ["U"]).counterfactual({"X": 0.0, "Y": 1.0}, {"X": 1.0})
    with pytest.raises(ValueError, match="lacks the site 'Y'"):
        with_response(LAWS["Poisson"]).counterfactual({"X": 0.0}, {"X": 1.0})
    with pytest.raises(ValueError, match=r"'Y' is 1\.5 in row 0"):
        with_response(LAWS["Poisson"]).counterfactual({"X": 0.0, "Y": 1.5}, {"X": 1.0})
    with pytest.raises(ValueError, match="'Y' has a VonMises"):
        with_response(lambda m: dist.VonMises(m, 1.0)).counterfactual({"X": 0.0, "Y": 1.5}, {"X": 1.0})
