"""An SCM among Pyro's own handlers, settings and habits."""

import numpy as np
import pyro
import pytest
import torch
from chirho.interventional.handlers import do as chirho_do
from helpers import confounded, confounded_rows
from pyro.distributions import Normal
from pyro.infer.reparam import LocScaleReparam
from scipy.stats import binom

import pyro_invariance as inv

model = confounded()
scm = inv.SCM(model, "H")
expected = scm.do({"X": 1.5}).sample(20, seed=0)


@pytest.mark.parametrize("handler", [pyro.poutine.do(data={"X": 1.5, "other": 0}), chirho_do(actions={"X": 1.5})])
def test_a_do_around_a_call_acts_or_is_refused(handler):
    with handler:
        torch.testing.assert_close(scm.sample(20, seed=0), expected)
        with pytest.raises(ValueError, match=r"scm\.do"):
            inv.identify(scm, "Y", "X", "A")


def test_chirhos_do_may_wrap_the_model_or_lie_inside_it():
    def inside():
        with chirho_do(actions={"X": torch.tensor(1.5)}):
            model()

    for intervened in (inv.SCM(chirho_do(actions={"X": 1.5})(model), "H"), inv.SCM(inside, "H")):
        torch.testing.assert_close(intervened.sample(20, seed=0), expected)
        assert intervened.graph["X"] == ()


def test_an_unseeded_sample_follows_pyros_seed():
    pairs = []
    for _ in range(2):
        pyro.set_rng_seed(3)
        pairs.append([scm.sample(5)["X"] for _ in range(2)])
    torch.testing.assert_close(*pairs)
    assert not torch.equal(*pairs[0])


def test_a_model_that_draws_from_numpy_is_seeded_too():
    def by_numpy(n):
        with pyro.plate("rows", n):
            pyro.sample("X", Normal(torch.tensor(np.random.normal(size=n)), 1.0))  # noqa: NPY002

    before = np.random.get_state()[1].tolist()  # noqa: NPY002
    torch.testing.assert_close(*(inv.SCM(by_numpy).sample(5, seed=0) for _ in range(2)))
    assert np.random.get_state()[1].tolist() == before  # noqa: NPY002


def test_a_reparameterised_site_keeps_its_parents():
    decentred = inv.SCM(pyro.poutine.reparam(model, {"X": LocScaleReparam(0.0)}), ["H", "X_decentered"])
    assert {"A", "H"} < set(decentred.graph["X"])
    assert decentred.do({"X": 1.5}).sample(20_000, seed=0)["Y"].mean() == pytest.approx(3, abs=0.1)
    assert inv.identify(decentred, "Y", "X", "A", n=5000).valid_instruments


def test_a_model_that_takes_data_is_told_why_it_cannot():
    def regression(x, y=None):
        with pyro.plate("rows", len(x)):
            pyro.sample("y", Normal(2 * x, 1.0), obs=y)

    with pytest.raises(ValueError, match=r"takes no data\. Draw 'x'"):
        inv.SCM(regression)


def test_validation_that_was_turned_off_stays_off():
    torch.distributions.Distribution.set_default_validate_args(False)
    try:
        assert inv.SCM(model).graph["Y"] == ("H", "X")
        assert torch.distributions.Normal(0.0, -1.0).scale == -1
    finally:
        torch.distributions.Distribution.set_default_validate_args(True)


def test_the_graph_of_many_sites_takes_few_runs():
    runs = []

    def chain():
        runs.append(None)
        values = [pyro.sample("S0", Normal(0.0, 1.0))]
        for number in range(1, 100):
            through_numpy = torch.from_numpy(np.tanh(values[number // 2].detach().numpy()))
            values.append(pyro.sample(f"S{number}", Normal(through_numpy, 1.0)))

    assert inv.SCM(chain).graph == {"S0": ()} | {f"S{number}": (f"S{number // 2}",) for number in range(1, 100)}
    assert len(runs) < 20


@pytest.mark.parametrize("penalty", [inv.MomentPenalty(), inv.KernelMomentPenalty()], ids=str)
@pytest.mark.parametrize("noise_follows_instrument", [False, True])
def test_the_manuals_quasi_posterior_covers(penalty, noise_follows_instrument):
    grid, runs, covered = torch.linspace(1, 3, 81, dtype=torch.float64), 80, 0

    def quasi_posterior(x, y, spread, bound):
        with pyro.plate("num_particles_vectorized", len(grid), dim=-2):
            slope = pyro.sample("slope", Normal(0.0, 5.0), obs=grid[:, None])
            inv.invariance_factor("invariance", (y - slope * x) / spread, None, bound)

    for seed in range(runs):
        x, y, a = map(torch.tensor, confounded_rows(1000, seed))
        spread = 0.5 + a.abs() if noise_follows_instrument else 1.0
        trace = pyro.poutine.trace(quasi_posterior).get_trace(x, 2 * x + spread * (y - 2 * x), spread, penalty.bind(a))
        trace.compute_log_prob()
        below = (
            (trace.nodes["slope"]["log_prob"] + trace.nodes["invariance"]["log_prob"]).flatten().softmax(0).cumsum(0)
        )
        covered += 0.025 < below[39:41].mean() < 0.975
    assert covered >= binom.ppf(0.005, runs, 0.95)
