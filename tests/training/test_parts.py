"""The parts of the objective and its solver, each against its definition."""

import numpy as np
import pytest
import torch
from helpers import curved_rows, mlp
from torch import nn

from pyro_invariance.inputs.dataset import Dataset
from pyro_invariance.training.allowance import Allowance
from pyro_invariance.training.layout import Layout
from pyro_invariance.training.losses.base import Loss
from pyro_invariance.training.losses.choice import resolve_loss
from pyro_invariance.training.moved import Moved
from pyro_invariance.training.objective import Objective
from pyro_invariance.training.prior import Prior
from pyro_invariance.training.problem import INDEPENDENCE, Parameters, Problem
from pyro_invariance.training.regressor import Head
from pyro_invariance.training.solvers import FullBatch
from pyro_invariance.training.tangents import Tangents


def head_of(network, X):
    return Head(network.double(), Layout(X.shape[1:], "joined", None), X, Loss(X[:, 0], "causal"), X[:, 0], False)


def problem_of(network, X, y, a):
    data = Dataset.read(X, y, a, None, missing="raise", device=None)
    head, loss = head_of(network, data.design()), Loss(data.response, "causal")
    parts = {"parameters": Parameters(list(head.parameters())), "modules": list(head.modules()), "loss": loss}
    return Problem.of(data, data, nn.Identity(), function=head, free_intercept=True, **parts)


def minimise(objective, tune=False):
    return FullBatch(None).minimise(objective, objective.problem.parameters.read(), lambda point: None, tune)


@pytest.mark.parametrize(
    ("function", "is_squared"),
    [(nn.MSELoss(), True), (nn.L1Loss(), False), (nn.HuberLoss(delta=5.0), False), (lambda p, r: (p - r) ** 4, False)],
)
def test_only_the_squared_error_is_taken_for_it(function, is_squared):
    assert resolve_loss(function, torch.randn(500, dtype=torch.float64)).is_squared == is_squared


class Awkward(nn.Module):
    """A layer that is called twice, an activation that works in place, and a parameter outside any layer."""

    def __init__(self):
        super().__init__()
        self.first, self.twice, self.last = nn.Linear(2, 3), nn.Linear(3, 3), nn.Linear(3, 1)
        self.rate = nn.Parameter(torch.tensor(0.7))

    def forward(self, X):
        return self.last(self.twice(self.twice(self.first(X).relu_()).tanh()) * self.rate)


@pytest.mark.parametrize("make", [lambda: mlp(2), Awkward])
def test_tangents_are_the_jacobian(make):
    function = head_of(make(), X := torch.randn(40, 2, dtype=torch.float64))
    parameters = Parameters(list(function.parameters()))
    expected = torch.stack([parameters.gradient(function(row[None])[0]) for row in X], 1)
    torch.testing.assert_close(Tangents.of(function, parameters.tensors, function.modules(), X)(X), expected)


def test_the_allowance_is_generalised_least_squares():
    problem = problem_of(mlp(), *curved_rows(300, 0))
    allowance = Allowance.of(problem, Moved.of(problem.rows, problem.rows), noise=0.3)
    features, residual = allowance.features, torch.randn(300, dtype=torch.float64)
    covariance = features * allowance.variances[allowance.owner] @ features.T + 0.3 * torch.eye(300)
    assert float(allowance.loss(residual)) == pytest.approx(
        float(residual @ torch.linalg.solve(covariance, residual)) / 300, rel=1e-5
    )


def test_the_solvers_gradient_is_that_of_the_declared_objective():
    problem = problem_of(mlp(), *curved_rows(300, 0))
    allowance = Allowance.of(problem, Moved.of(problem.rows, problem.rows), noise=0.3)
    objective = Objective(problem, 2.0, Prior.of(problem, 1.5), INDEPENDENCE, weight=4.0, allowance=allowance)
    point = problem.parameters.read()
    step = 1e-6 * torch.randn_like(point)
    value, gradient = objective.value_and_gradient(point)
    assert value == pytest.approx(objective.value_at(point))
    change = objective.value_at(point + step) - objective.value_at(point - step)
    assert change == pytest.approx(float(2 * gradient @ step), rel=1e-3)


def test_gauss_newton_solves_an_ill_conditioned_ridge_regression(rng):
    x, y, a = curved_rows(300, 0)
    X = np.column_stack([x**power for power in range(1, 8)])
    problem = problem_of(nn.Linear(7, 1, bias=False), X, y, a)
    solution = minimise(Objective(problem, 1.0, Prior.of(problem, 2.0)))
    X = X - X.mean(0)
    assert solution.converged
    np.testing.assert_allclose(solution.point, np.linalg.solve(X.T @ X + 2 * np.eye(7), X.T @ y), rtol=1e-5)


def test_the_evidence_finds_the_noise_and_switches_off_idle_inputs(rng):
    X = rng.normal(size=(1000, 4))
    problem = problem_of(mlp(4), X, np.sin(2 * X[:, 0]) + 0.3 * rng.normal(size=1000), X[:, 0])
    objective = Objective(problem, problem.loss_of_constant / 10, Prior.of(problem, None))
    tuned = minimise(objective, tune=True).objective
    assert tuned.reference == pytest.approx(0.09, rel=0.15)
    needed, *idle = tuned.prior.variances[tuned.prior.is_input].tolist()
    assert max(idle) < needed / 100


def test_moved_columns_are_told_from_the_rest(rng):
    a, *noise = rng.normal(size=(4, 2000))
    X = np.column_stack([noise[0], a**2 + noise[1], a * noise[2]])
    for columns, expected in (([0, 1, 2], ([1, 2], True)), ([0, 2], ([1], False))):
        rows = problem_of(nn.Linear(len(columns), 1), X[:, columns], X.sum(1), a).rows
        moved = Moved.of(rows, rows)
        assert (moved.columns.tolist(), moved.in_mean) == expected


class PositiveFactor(nn.Module):
    def __init__(self, slope):
        super().__init__()
        self.log_factor, self.slope = nn.Parameter(torch.tensor(-0.7)), nn.Parameter(torch.tensor(slope))

    def forward(self, x):
        return self.log_factor.exp() * self.slope * x


@pytest.mark.parametrize("start", [-0.8, -0.2, 0.01, 3.0])
@pytest.mark.parametrize("truth", [0.1, 15.0, 400.0])
def test_a_curved_function_is_not_lost_on_a_plateau(rng, start, truth):
    x, noise = rng.normal(size=(2, 300))
    problem = problem_of(PositiveFactor(start), x, truth * (x + noise), x)
    log_factor, slope = minimise(Objective(problem, problem.loss_of_constant, Prior.of(problem, 0.0))).point
    assert float(log_factor.exp() * slope) == pytest.approx(np.polyfit(x, truth * (x + noise), 1)[0], rel=1e-4)
