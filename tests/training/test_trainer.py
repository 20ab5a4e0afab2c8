import pickle
import warnings

import numpy as np
import pyro
import pytest
import torch
from helpers import Covariance, confounded_rows, k_class, mlp, pulse, slopes
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import pyro_invariance as inv

moments = inv.MomentPenalty()


def underidentified(n=2000, seed=0):
    data = inv.SCM(inv.zoo.underidentified_linear).sample(n, seed=seed)
    return (
        torch.stack([data["X1"], data["X2"]], 1).double().numpy(),
        data["Y"].double().numpy(),
        data["A"].double().numpy(),
    )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_autograd_reaches_pulse_on_an_underidentified_model(seed, dtype):
    X, y, a = underidentified(seed=seed)
    fit = inv.Trainer(moments).fit(nn.Linear(2, 1, dtype=dtype), X, y, a)
    assert fit.status == "invariant"
    np.testing.assert_allclose(slopes(fit, 2), pulse(X, y, a), atol=1e-4)
    assert 0.05 <= fit.p_value <= 0.0505
    assert moments.test(y - fit.predict(X), a).p_value == pytest.approx(fit.p_value, rel=1e-4)
    assert (y - fit.predict(X)).mean() == pytest.approx(0, abs=1e-6)


@given(st.integers(0, 10**6), st.floats(-5, 5), st.floats(-100, 100))
def test_pulse_with_controls_in_any_units(seed, log_unit, offset):
    rng = np.random.default_rng(seed)
    w, h = rng.normal(size=(600, 2)), rng.normal(size=600)
    z = rng.normal(size=(600, 2)) + w
    X = z @ rng.uniform(0.5, 1, (2, 3)) + h[:, None] + rng.normal(size=(600, 3)) + z[:, :1] * [1, 0, 0]
    y = X.sum(1) + 4 * h + w[:, 0] + rng.normal(size=600)
    units = np.array([10**log_unit, 1, 10**-log_unit])
    fit = inv.Trainer(moments).fit(nn.Linear(5, 1).double(), (X + offset) * units, 1e3 * y + offset, z, w)
    np.testing.assert_allclose(slopes(fit, 3, controls=2) * units / 1e3, pulse(X, y, z, w), atol=2e-4)


def test_a_given_weight_minimises_the_documented_loss():
    x, y, a = (torch.tensor(column) for column in confounded_rows())
    for penalty in (moments, inv.HSICPenalty(), Covariance()):
        fit = inv.Trainer(penalty, weight=3.0).fit(nn.Linear(1, 1).double(), x, y, a)
        assert (fit.status, fit.weight) == ("fixed", 3.0)
        slope = torch.tensor(slopes(fit, 1)[0], requires_grad=True)
        residual = y - slope * x
        (residual.var() / y.var() + 3.0 * penalty.bind(a)(residual)).backward()
        assert abs(slope.grad) < 1e-4


def test_weight_zero_is_least_squares_and_the_path_trades_loss_for_invariance():
    x, y, a = confounded_rows()
    ordinary = inv.Trainer(moments, weight=0).fit(nn.Linear(1, 1), x, y, a)
    assert slopes(ordinary, 1) == pytest.approx(k_class(x, y, a, 0), abs=1e-4)
    weights, losses, penalties, _ = np.array(inv.Trainer(moments).fit(nn.Linear(1, 1), x, y, a).path).T
    assert weights[0] == 0
    assert (np.diff(losses) > -1e-5).all()
    assert (np.diff(penalties) < 1e-6).all()


def test_the_causal_goal_is_two_stage_least_squares():
    x, y, a = confounded_rows(5000)
    fit = inv.Trainer(moments, goal="causal").fit(nn.Linear(1, 1), x, y, a)
    assert slopes(fit, 1) == pytest.approx(k_class(x, y, a, 1e9), abs=2e-3)


def test_the_causal_goal_warns_when_moments_cannot_identify():
    with pytest.warns(inv.NotIdentifiedWarning, match="not the causal one"):
        inv.Trainer(moments, goal="causal").fit(nn.Linear(2, 1), *underidentified())


def test_a_users_penalty_steers_the_search_whatever_its_scale():
    x, y, a = confounded_rows()
    fit = inv.Trainer(Covariance()).fit(nn.Linear(1, 1), x, y * 1e4, a)
    assert fit.status == "invariant"
    assert slopes(fit, 1) / 1e4 == pytest.approx(pulse(x, y, a), abs=0.05)


def test_without_confounding_the_ordinary_fit_is_returned(rng):
    x, _, a = confounded_rows()
    for y in (x + rng.normal(size=1000), 2 * x + 1):
        fit = inv.Trainer().fit(nn.Linear(1, 1), x, y, a)
        assert (fit.status, fit.weight) == ("unconstrained", 0)


@pytest.mark.parametrize("goal", ["prediction", "causal"])
def test_invalid_instruments_are_rejected(rng, goal):
    x, y, a = confounded_rows()
    direct = rng.normal(size=1000)
    instruments = np.column_stack([a, direct])
    with pytest.warns(inv.NotInvariantWarning):
        fit = inv.Trainer(moments, goal).fit(nn.Linear(1, 1), x, y + 2 * direct, instruments)
    assert fit.status == "rejected"
    assert fit.p_value < 0.05
    assert moments.test(y + 2 * direct - fit.predict(x), instruments).statistic > 100


@pytest.mark.parametrize("seed", range(5))
def test_hiding_the_dependence_in_an_irrelevant_predictor_is_rejected(seed):
    a, h, e, f, irrelevant = np.random.default_rng(seed).normal(size=(5, 1000))
    X = np.column_stack([a + h + e / 2, irrelevant])
    with pytest.warns(inv.NotInvariantWarning):
        fit = inv.Trainer(inv.HSICPenalty()).fit(nn.Linear(2, 1), X, X[:, 0] + h + np.exp(a / 2) * f, a)
    assert fit.loss < 2 * fit.path[0].loss


@pytest.mark.parametrize("penalty", [moments, Covariance()], ids=["built in", "permutation test"])
def test_memorising_the_rows_is_rejected(rng, penalty):
    a, noise = rng.normal(size=(2, 600))
    network = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 1))
    with pytest.warns(inv.NotInvariantWarning, match="not on others"):
        fit = inv.Trainer(penalty, weight_decay=1e-3).fit(network, rng.normal(size=(600, 20)), a + noise, a)
    assert fit.holdout_p_value <= 0.005


@pytest.mark.filterwarnings("ignore::pyro_invariance.NotInvariantWarning")
@pytest.mark.parametrize("seed", [11, 12, 13])
def test_a_network_has_less_worst_case_risk_than_least_squares_and_the_causal_function(seed):
    scm = inv.SCM(inv.zoo.underidentified_nonlinear, hidden=["H1", "H2"])
    data = scm.sample(4000, seed=seed)
    rows = {"X1": data["X1"], "X2": data["X2"]}, data["Y"], data["A"]
    fits = [inv.Trainer(weight=weight).fit(mlp(2), *rows) for weight in ("auto", 0)]
    ours, ordinary = (scm.risk(fit, "Y", ["X1", "X2"], [{"A": a} for a in (-3, 0, 3)], n=20_000) for fit in fits)
    assert ours.worst < 3.5 < ordinary.worst  # the causal function's risk is 3.5


def test_fits_are_reproducible_and_touch_nothing_else():
    x, y, a = (torch.tensor(column) for column in confounded_rows(400))
    network = nn.Sequential(nn.Linear(1, 16), nn.Dropout(0.1), nn.Tanh(), nn.Linear(16, 1))
    inputs, weights, state = [x.clone(), y.clone(), a.clone()], pickle.dumps(network), torch.get_rng_state()
    fits = [inv.Trainer(weight=1, seed=seed, batch_size=100, epochs=3).fit(network, x, y, a) for seed in (1, 1, 2)]
    assert torch.equal(fits[0].predict(x), fits[1].predict(x))
    assert not torch.equal(fits[0].predict(x), fits[2].predict(x))
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close([x, y, a], inputs, atol=0, rtol=0)
    torch.testing.assert_close(network.state_dict(), pickle.loads(weights).state_dict(), atol=0, rtol=0)
    assert not pyro.get_param_store()


@pytest.mark.parametrize("options", [{}, {"batch_size": 250, "epochs": 20}])
def test_dropout_and_batch_norm_give_one_function_that_the_p_value_belongs_to(options):
    x, y, a = (torch.tensor(column) for column in confounded_rows())
    network = nn.Sequential(nn.LazyLinear(16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 1))
    fit = inv.Trainer(**options).fit(network, x, y, a)
    assert fit.status == "invariant"
    torch.testing.assert_close(fit.predict(x[:1]), fit.predict(x)[:1], atol=1e-5, rtol=0)
    torch.testing.assert_close(fit.model(x[:, None]), fit.predict(x))
    assert inv.HSICPenalty().test(y - fit.predict(x), a).p_value == pytest.approx(fit.p_value, rel=1e-3)
    torch.testing.assert_close(pickle.loads(pickle.dumps(fit)).predict(x), fit.predict(x))


@pytest.mark.parametrize(
    "options",
    [
        {"lr": 0.05},
        {"batch_size": 16, "epochs": 30},
        {"optimizer": torch.optim.SGD, "lr": 0.3},
        {"optimizer": torch.optim.SGD, "lr": 1e30},
        {"optimizer": lambda parameters: torch.optim.RMSprop(parameters, lr=0.01)},
        {"optimizer": torch.optim.LBFGS},
    ],
)
def test_a_users_optimiser_finds_the_same_solution(options):
    x, y, a = confounded_rows(600)
    expected = slopes(inv.Trainer(moments, weight=2).fit(nn.Linear(1, 1), x, y, a), 1)
    fit = inv.Trainer(moments, weight=2, **options).fit(nn.Linear(1, 1), x, y, a)
    assert slopes(fit, 1) == pytest.approx(expected, abs=0.03)


def test_a_users_loss_sets_the_intercept(rng):
    x, y, a = confounded_rows(3000)

    def pinball(prediction, response):
        return torch.maximum(0.9 * (response - prediction), 0.1 * (prediction - response))

    fit = inv.Trainer(loss=pinball).fit(nn.Linear(1, 1), x, y, a)
    assert fit.status == "invariant"
    assert np.mean(y < fit.predict(x)) == pytest.approx(0.9, abs=0.01)


class Power(nn.Module):
    def __init__(self):
        super().__init__()
        self.exponent = nn.Parameter(torch.tensor(1.0))

    def forward(self, x):
        return x**self.exponent


def test_a_network_that_needs_raw_values_fails_loudly_or_gets_them():
    x, y, a = confounded_rows(3000)
    positive = np.exp(x / 4)
    rows = positive, positive**2.5 + (y - 2 * x) / 5, a
    with pytest.raises(ValueError, match="NaN"):
        inv.Trainer().fit(Power(), *rows)
    fit = inv.Trainer(goal="causal", standardize=False).fit(Power(), *rows)
    assert fit.params["exponent"].item() == pytest.approx(2.5, abs=0.05)
    with pytest.raises(ValueError, match="NaN"):
        fit.predict([-1.0])


def test_rows_may_be_images(rng):
    x, y, a = confounded_rows(500)
    images = x[:, None, None, None] + 0.01 * rng.normal(size=(500, 1, 3, 3))
    network = nn.Sequential(nn.AvgPool2d(3), nn.Flatten(), nn.Linear(1, 1))
    fit = inv.Trainer(moments).fit(network, images, y, a)
    assert np.polyfit(x, fit.predict(images), 1)[0] == pytest.approx(pulse(x, y, a)[0], abs=0.01)


@pytest.mark.parametrize("make", [lambda: nn.Linear(1, 1), mlp])
@pytest.mark.parametrize("share", [0.3, 0.6, 0.95])
def test_an_interrupt_keeps_the_best_model_so_far(make, share):
    x, y, a = confounded_rows()
    network, calls, stop = make(), [], [None]

    def count(*_):
        calls.append(None)
        if len(calls) == stop[0]:
            raise KeyboardInterrupt

    network.register_forward_hook(count)
    inv.Trainer().fit(network, x, y, a)
    stop[0] = len(calls) + int(share * len(calls))
    with pytest.warns(inv.NotConvergedWarning, match="interrupted"):
        fit = inv.Trainer().fit(network, x, y, a)
    assert fit.status == "interrupted"
    assert np.mean((y - fit.predict(x)) ** 2) == pytest.approx(fit.loss, rel=1e-5)
    assert fit.loss < y.var() / 2
    assert fit.p_value >= min(0.05, max(point.p_value for point in fit.path))


def test_too_few_epochs_are_reported():
    with pytest.warns(inv.NotConvergedWarning):
        assert inv.Trainer(lr=1e-5, epochs=2).fit(nn.Linear(1, 1), *confounded_rows()).status == "not_converged"


def test_only_long_fits_show_progress(capsys, monkeypatch):
    rows = confounded_rows()
    with warnings.catch_warnings(action="ignore"):
        monkeypatch.setattr("pyro_invariance.report.progress.DELAY", 1e3)
        inv.Trainer().fit(nn.Linear(1, 1), *rows)
        monkeypatch.setattr("pyro_invariance.report.progress.DELAY", 0)
        inv.Trainer(progress=False).fit(nn.Linear(1, 1), *rows)
        assert capsys.readouterr().err == ""
        inv.Trainer().fit(nn.Linear(1, 1), *rows)
    assert "Training" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options",
    [
        {"goal": "both"},
        {"alpha": 1},
        {"weight": -1},
        {"weight": "big"},
        {"epochs": 0},
        {"lr": 0},
        {"batch_size": 2},
        {"penalty": inv.HSICPenalty},
        {"loss": "mse"},
        {"missing": "fill"},
    ],
)
def test_bad_settings_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        inv.Trainer(**options)


@pytest.mark.parametrize(
    ("network", "message"),
    [(nn.Linear(3, 1), "columns 'x0'"), (nn.Linear(1, 2), "one number per row"), (nn.Tanh(), "trainable")],
)
def test_unusable_networks_are_named(network, message):
    with pytest.raises(ValueError, match=message):
        inv.Trainer().fit(network, *confounded_rows(50))
