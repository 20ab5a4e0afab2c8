"""A fit changes only what it is asked to, and hands on nothing that misleads."""

import threading

import numpy as np
import pyro
import pytest
import torch
from helpers import confounded, confounded_rows, curved_rows, mlp
from pyro.distributions import LogNormal, Normal, constraints
from pyro.nn import PyroModule, PyroParam, PyroSample
from torch import nn

import pyro_invariance as inv

GRID = torch.linspace(-2, 2, 9)


def market(sales, stock=None):
    def model():
        a, h = pyro.sample("A", Normal(0.0, 1.0)), pyro.sample("H", Normal(0.0, 1.0))
        x = pyro.sample("X", Normal(a + h, 0.5))
        pyro.sample("Y", sales(x, h))
        if stock:
            pyro.sample("W", Normal(stock(x), 1.0))

    return inv.SCM(model, hidden="H")


def fit_sales(scm, **settings):
    data = market(lambda x, h: Normal(2 * x.tanh() + 2 * h, 0.5)).sample(4000, seed=1)
    fit = inv.Trainer(progress=False, **settings).fit_scm(scm, data, "Y", "A")
    assert (fit.predict(GRID) - 2 * GRID.tanh()).abs().max() < 0.4
    return fit


@pytest.mark.parametrize("settings", [{}, {"lr": 0.03, "epochs": 60, "weight": 20}])
def test_the_strength_of_confounding_stays(settings):
    curve = mlp()
    scm = market(lambda x, h: Normal(curve(x[..., None])[..., 0] + pyro.param("c", torch.tensor(2.0)) * h, 0.5))
    fit = fit_sales(scm, **settings)
    assert "c" not in fit.params
    assert scm.do({"X": 1.0}).sample(20_000, seed=1)["Y"].std() == pytest.approx(4.25**0.5, abs=0.05)


@pytest.mark.parametrize("settings", [{}, {"lr": 0.05}])
def test_the_hidden_parents_entry_of_a_layer_stays(settings):
    layer = nn.Linear(2, 1)
    before = layer.weight[0, 1].item()
    fit_sales(market(lambda x, h: Normal(layer(torch.stack([x.tanh(), h], -1))[..., 0], 0.5)), **settings)
    assert layer.weight[0, 1].item() == before


def test_a_scale_head_gives_the_same_spread():
    network = nn.Sequential(nn.Linear(1, 24), nn.Tanh(), nn.Linear(24, 2))
    before = network(GRID[:, None])[:, 1].detach()

    def sales(x, h):
        centre, spread = network(x[..., None]).unbind(-1)
        return Normal(centre + 2 * h, spread.exp())

    fit = fit_sales(market(sales))
    assert torch.equal(network(GRID[:, None])[:, 1], before)
    assert fit.plan["left alone"].choice == "73 parameters"


def test_a_trunk_that_another_equation_shares_stays():
    trunk, own, other = nn.Sequential(nn.Linear(1, 24), nn.Tanh()), nn.Linear(24, 1), nn.Linear(24, 1)
    scm = market(
        lambda x, h: Normal(own(trunk(x[..., None]))[..., 0] + 2 * h, 0.5),
        lambda x: other(trunk(x[..., None]))[..., 0],
    )
    before = scm.sample(50, seed=0)["W"]
    fit_sales(scm)
    assert torch.equal(scm.sample(50, seed=0)["W"], before)


def test_a_coefficient_that_another_equation_shares_is_refused():
    def slope():
        return pyro.param("slope", torch.tensor(1.0))

    with pytest.raises(ValueError, match="shares parameters with the equation of 'W'"):
        fit_sales(market(lambda x, h: Normal(slope() * x + h, 1.0), lambda x: slope() * x))


def test_a_noise_scale_that_enters_the_mean_stays():
    def model():
        x = pyro.sample("X", Normal(pyro.sample("A", Normal(0.0, 1.0)), 0.5))
        pyro.sample("Y", LogNormal(pyro.param("slope", torch.tensor(0.2)) * x, pyro.param("noise", torch.tensor(0.3))))

    scm = inv.SCM(model)
    assert list(inv.Trainer().fit_scm(scm, scm.sample(1000, seed=0), "Y", "A").params) == ["slope"]


def test_params_make_the_bare_network_predict_in_raw_units():
    x, y, a = curved_rows(600, 0)
    fit, network = inv.Trainer().fit(mlp(), 30 + 4 * x, 20 + 7 * y, a), mlp()
    network.load_state_dict(fit.params)
    torch.testing.assert_close(network(30 + 4 * GRID[:, None])[:, 0], fit.predict(30 + 4 * GRID), atol=1e-3, rtol=0)


def test_params_that_cannot_hold_the_scaling_refuse_to_load_and_state_it():
    def make():
        return nn.Sequential(nn.Tanh(), nn.Linear(1, 1))

    x, y, a = confounded_rows()
    fit, network = inv.Trainer(weight=0).fit(make(), 30 + 4 * x, y, a), make()
    with pytest.raises(RuntimeError, match=r"scaling\.centre"):
        network.load_state_dict(fit.params)
    network.load_state_dict(fit.params, strict=False)
    centre, scale, intercept, spread = (fit.params[f"scaling.{n}"] for n in ("centre", "scale", "intercept", "spread"))
    by_hand = intercept + spread * network(((30 + GRID[:, None] - centre) / scale).float())[:, 0]
    torch.testing.assert_close(by_hand.float(), fit.predict(30 + GRID))


def test_the_state_dict_of_the_model_is_complete():
    x, y, a = confounded_rows()
    first, second = (inv.Trainer(weight=0).fit(nn.Linear(1, 1), unit * x, unit**2 * y, a) for unit in (1, 9))
    second.model.load_state_dict(first.model.state_dict())
    torch.testing.assert_close(second.predict(GRID), first.predict(GRID))


class Rate(PyroModule):
    def __init__(self):
        super().__init__()
        self.inner = PyroModule[nn.Linear](1, 1)
        self.rate = PyroParam(torch.tensor(0.5), constraints.positive)

    def forward(self, x):
        return self.rate * self.inner(x)


def test_fits_of_a_pyro_module_are_independent():
    x, y, a = confounded_rows()
    fits = [inv.Trainer(inv.MomentPenalty(), "causal", standardize=False).fit(Rate(), x, k * y, a) for k in (1, 5)]
    assert [float(fit.predict(GRID).diff().mean()) * 2 for fit in fits] == pytest.approx([2, 10], rel=0.1)
    assert not pyro.get_param_store()


def test_a_network_with_priors_is_refused():
    network = Rate()
    network.offset = PyroSample(Normal(0.0, 1.0))
    with pytest.raises(ValueError, match="'offset' from a prior"):
        inv.Trainer().fit(network, *confounded_rows())


def draws():
    return float(np.random.random()), float(torch.rand(()))  # noqa: NPY002


@pytest.mark.parametrize("job", ["fit", "minibatches", "fit_scm", "sample"])
def test_another_thread_keeps_its_random_stream(job):
    x, y, a = confounded_rows(300)
    network, seen = nn.Sequential(nn.Dropout(0.1), nn.Linear(1, 1)), []
    scm = inv.SCM(confounded(lambda x: network(x[..., None])[..., 0]), "H")

    def draw_in_another_thread(*_):
        thread = threading.Thread(target=lambda: seen.append(draws()))
        thread.start()
        thread.join()

    network.register_forward_hook(draw_in_another_thread)
    pyro.set_rng_seed(1)
    {
        "fit": lambda: inv.Trainer().fit(network, x, y, a),
        "minibatches": lambda: inv.Trainer(weight=1, batch_size=100, epochs=2).fit(network, x, y, a),
        "fit_scm": lambda: inv.Trainer().fit_scm(scm, {"X": x, "Y": y, "A": a}, "Y", "A"),
        "sample": lambda: scm.sample(10, seed=0),
    }[job]()
    seen.append(draws())
    pyro.set_rng_seed(1)
    assert len(seen) > 1
    assert seen == [draws() for _ in seen]
