"""One request is one fit, however it is spelt, and the plan says what that fit is."""

import numpy as np
import pytest
import torch
from helpers import confounded_rows, curved_rows, mlp, slopes
from torch import nn

import pyro_invariance as inv

GRID = np.linspace(-2, 2, 30)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), *mlp())


@pytest.fixture(scope="module", params=["prediction", "causal"])
def default(request):
    return inv.Trainer(goal=request.param).fit(network(), *curved_rows(800, 3))


def test_a_given_weight_repeats_the_fit(default):
    again = inv.Trainer(goal=default.goal, weight=default.weight).fit(network(), *curved_rows(800, 3))
    np.testing.assert_allclose(again.predict(GRID), default.predict(GRID), atol=1e-6)


@pytest.mark.parametrize("loss", [nn.MSELoss(), lambda prediction, response: 7 * (prediction - response) ** 2])
def test_the_squared_error_as_a_function_is_the_squared_error(default, loss):
    fit = inv.Trainer(goal=default.goal, loss=loss).fit(network(), *curved_rows(800, 3))
    assert fit.plan["loss"].choice == "squared"
    np.testing.assert_allclose(fit.predict(GRID), default.predict(GRID), atol=0.02)


def test_shaped_rows_are_flat_rows(default):
    x, y, a = curved_rows(800, 3)
    fit = inv.Trainer(goal=default.goal).fit(network(), x[:, None, None], y, a)
    np.testing.assert_allclose(fit.predict(GRID[:, None, None]), default.predict(GRID), atol=1e-6)


class Wrapper(inv.Penalty):
    invariance, is_chi_square = "independence", True

    def __init__(self):
        super().__init__()
        self.inner = inv.HSICPenalty()

    def forward(self, residual, instruments):
        return self.inner(residual, instruments)

    def test(self, residual, instruments):
        return self.inner.test(residual, instruments)


def test_a_penalty_that_wraps_hsic_is_treated_as_hsic(default):
    fit = inv.Trainer(Wrapper(), default.goal).fit(network(), *curved_rows(800, 3))
    assert fit.plan["allowance"] == default.plan["allowance"]
    np.testing.assert_allclose(fit.predict(GRID), default.predict(GRID), atol=0.02)


@pytest.mark.parametrize("base", [inv.HSICPenalty, inv.KernelMomentPenalty, inv.MomentPenalty])
def test_the_forward_of_a_subclass_is_what_is_minimised(base):
    class Silent(base):
        def forward(self, residual, instruments):
            return 0 * super().forward(residual, instruments)

    rows = confounded_rows()
    silent, plain = (inv.Trainer(kind(), weight=100).fit(nn.Linear(1, 1), *rows) for kind in (Silent, base))
    assert slopes(silent, 1) == pytest.approx(np.polyfit(*rows[:2], 1)[0], abs=1e-3)
    assert slopes(plain, 1) == pytest.approx(2, abs=0.2)


def test_the_plan_gives_each_choice_with_its_reason(default):
    assert {part: default.plan[part].choice for part in ("penalty", "allowance", "solver")} == {
        "penalty": "HSICPenalty",
        "allowance": "on",
        "solver": "Gauss-Newton",
    }
    assert float(default.plan["weight"].choice) == pytest.approx(default.weight, rel=1e-3)
    printed = " ".join(str(default.plan).split())
    assert all(f"{part} {choice}: {reason}" in printed for part, (choice, reason) in default.plan.items())


def test_the_allowance_can_be_turned_off_and_pays_when_on():
    x, y, a = curved_rows(800, 3)
    on, off = (inv.Trainer(goal="causal", allowance=choice).fit(network(), x, y, a) for choice in (True, False))
    assert off.plan["allowance"] == ("off", "given")
    error_on, error_off = (np.mean((fit.predict(x) - np.sin(2 * x)) ** 2) for fit in (on, off))
    assert 2 * error_on < error_off


def test_an_allowance_that_cannot_apply_is_refused_if_asked_for_and_else_explained():
    rows = confounded_rows()
    with pytest.raises(ValueError, match="needs the squared error"):
        inv.Trainer(loss=nn.HuberLoss(), allowance=True).fit(nn.Linear(1, 1), *rows)
    fit = inv.Trainer(loss=nn.HuberLoss()).fit(nn.Linear(1, 1), *rows)
    assert fit.plan["allowance"] == ("off", "it needs the squared error")
