import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro.distributions import Normal

import pyro_invariance as inv
from pyro_invariance.zoo import LinearSCM

feedback = LinearSCM(beta=[1.0, 0.5], G=[1.0, 0.0], C=[1.0, -1.0], F=[2.0], B=[[0, 0.2], [0.3, 0]], gamma=[0.2, 0.4])


@given(st.integers(0, 10**6), st.integers(1, 5), st.integers(1, 4), st.booleans())
def test_the_most_predictive_invariant_coefficient_is_minimax(seed, d, k, cyclic):
    model, rng = LinearSCM.random(d, k, h=2, cyclic=cyclic, seed=seed), np.random.default_rng(seed)
    levels = [np.zeros(k), *(size * rng.normal(size=k) for size in (1, 10, 1e3, 1e5) for _ in range(3))]

    def risks(coef):
        return [model.risk(coef, dict(zip(model.instruments, level, strict=True))) for level in levels]

    best = model.most_predictive_invariant()
    np.testing.assert_allclose(risks(best), model.risk(best), rtol=1e-6)

    moments = model.moments()[1][:k, -1 - d : -1]
    still_invariant = np.eye(d) - np.linalg.pinv(moments, rcond=1e-9) @ moments
    steps = [size * rng.normal(size=d) for size in (1e-2, 0.1, 1) for _ in range(3)]
    rivals = [model.matrix[-1, -1 - d : -1], model.anchor_coef(1), model.anchor_coef(10)]
    rivals += [best + step for step in steps] + [best + still_invariant @ step for step in steps]
    assert min(max(risks(rival)) for rival in rivals) >= model.risk(best) * (1 - 1e-6)


@pytest.mark.parametrize(
    "interventions",
    [{}, {"A1": 3.0}, {"X1": 2.0}, {"Y": Normal(1.0, 2.0)}, {"X2": lambda x: x / 2 + 3, "H1": lambda h: h + 1}],
)
def test_draws_have_the_exact_moments(interventions):
    data = feedback.scm().do(interventions).sample(200_000, seed=0, include_hidden=True)
    values = torch.stack([data[name] for name in feedback.names])
    mean, covariance = feedback.moments(interventions)
    np.testing.assert_allclose(values.mean(1), mean, atol=0.04)
    np.testing.assert_allclose(values.cov(), covariance, atol=0.01 * covariance.max())


def test_an_intervention_cuts_one_equation_and_the_others_still_hold():
    scm = feedback.scm().do({"X1": 1.0}).do({"X1": lambda x: x + 1})
    data = scm.sample(20, seed=0, include_hidden=True)
    assert data["X1"].tolist() == pytest.approx([2] * 20)
    torch.testing.assert_close(data["Y"], data["X1"] + 0.5 * data["X2"] + 2 * data["H1"] + data["noise"][:, -1])
    torch.testing.assert_close(data["X2"], 0.3 * data["X1"] + 0.4 * data["Y"] - data["H1"] + data["noise"][:, -2])
    assert (scm.graph["X1"], scm.graph["X2"]) == ((), ("H1", "X1", "Y"))
    policy = feedback.scm().do({"X2": inv.Mechanism(torch.sin, "A1")}).sample(5)
    torch.testing.assert_close(policy["X2"], policy["A1"].sin())


def test_estimates_and_simulated_risks_tend_to_the_population_values():
    scm = feedback.scm()
    data = scm.sample(200_000, seed=0)
    rows = {name: data[name] for name in feedback.predictors}, data["Y"], data["A1"]
    for model in (inv.AnchorRegression(np.inf), inv.PULSE()):
        np.testing.assert_allclose(model.fit(*rows).coef_, feedback.most_predictive_invariant(), atol=0.02)
    risk = scm.risk(model, "Y", feedback.predictors, [{"A1": 4.0}])
    assert risk.worst == pytest.approx(feedback.risk(model.coef_, {"A1": 4.0}, model.intercept_), rel=0.02)


def test_unsolvable_systems_are_refused():
    with pytest.raises(ValueError, match="no unique solution"):
        LinearSCM(beta=[2.0], G=[1.0], gamma=[0.5])
    with pytest.raises(ValueError, match="not an affine function"):
        feedback.scm().do({"X1": torch.tanh})
    with pytest.raises(ValueError, match="G must have shape"):
        LinearSCM(beta=[1.0, 1.0], G=np.ones((3, 2)))
