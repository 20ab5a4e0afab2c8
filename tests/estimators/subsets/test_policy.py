import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.base import clone
from subset_helpers import draws, frame
from torch import nn

import pyro_invariance as inv

rejections_allowed = pytest.mark.filterwarnings("ignore::pyro_invariance.NotInvariantWarning")


def arguments(data):
    return frame(data), data["A"], data["R"], data["E"], data["P"]


@pytest.fixture(scope="module")
def log():
    return arguments(draws(inv.zoo.confounded_bandit(6), 3000)[0])


def under(policy, model):
    act = inv.Mechanism(lambda x1, x2: policy.predict({"X1": x1, "X2": x2}), ["X1", "X2"])
    return inv.SCM(model).do({"A": act}).sample(50_000, seed=1)


def uniform_log(rng, reward, n=2000):
    e, a = np.arange(n) % 2, rng.integers(2, size=n)
    x = rng.normal(e - 0.5)
    return x, a, reward(x, a) + 0.3 * rng.normal(size=n), e, np.full(n, 0.5)


def direct_p_value(X, a, r, e, p, columns):
    """The score test with explicit interactions, and each row's influence written out."""
    D = np.column_stack([np.ones(len(a)), X])
    F = D[:, [0, *(column + 1 for column in columns)]]
    Z = np.hstack([F * (e == name)[:, None] for name in np.unique(e)[1:]])
    Z -= F @ np.linalg.lstsq(F, Z)[0]
    tails = []
    for action in np.unique(a):
        mu, G, noise = np.zeros(len(a)), np.zeros(len(a)), np.zeros_like(Z)
        for inside in (e == name for name in np.unique(e)):
            own = inside & (a == action)
            solve = np.linalg.pinv(D[own])
            G[inside] = mu[inside] = D[inside] @ solve @ r[own]
            G[own] += (r - mu)[own] / p[own]
            imbalance = (D.T * inside * (1 - own / p)) @ Z
            held_out = (r - mu)[own] / (1 - np.diag(D[own] @ solve))
            noise[own] = (Z[own] / p[own, None] + solve.T @ imbalance) * held_out[:, None]
        influence = Z * (mu - F @ np.linalg.lstsq(F, G)[0])[:, None] + noise
        tails.append(stats.chi2.sf(G @ Z @ np.linalg.solve(influence.T @ influence, Z.T @ G), Z.shape[1]))
    return min(1, len(tails) * min(tails))


@rejections_allowed
@pytest.mark.parametrize("candidates", [None, [["X2"], ["X1", "X2", "X3"]]], ids=["from sums", "from rows"])
def test_batched_p_values_equal_their_definition(log, rng, candidates):
    X, *rest = log
    X = X.assign(X3=rng.normal(size=3000), X4=rng.normal(size=3000))
    for names, p_value in inv.InvariantPolicy(candidates=candidates).fit(X, *rest).set_p_values_.items():
        direct = direct_p_value(X.to_numpy(), *rest, [list(X).index(name) for name in names])
        assert np.log(p_value + 1e-200) == pytest.approx(np.log(direct + 1e-200), rel=0.02)


@rejections_allowed
@pytest.mark.parametrize(("environments", "varies", "known"), [(2, False, True), (6, True, True), (2, True, False)])
def test_level_and_power(environments, varies, known):
    logs = draws(inv.zoo.confounded_bandit(environments, varies), 1000, 80)
    fits = [inv.InvariantPolicy().fit(*arguments(data)[: 4 + known]).set_p_values_ for data in logs]
    assert sum(fit["X2",] <= 0.05 for fit in fits) <= 9
    assert sum(fit["X1", "X2"] <= 0.05 for fit in fits) >= 78


@rejections_allowed
def test_a_rare_category_does_not_make_the_test_reject(rng):
    outcomes = []
    for _ in range(60):
        x, a, r, e, p = uniform_log(rng, lambda x, a: a * x, n=300)
        kind = rng.choice(["common", "rare", "scarce"], 300, p=[0.95, 0.03, 0.02])
        model = inv.InvariantPolicy(candidates=[["x", "kind"]])
        outcomes.append(model.fit({"x": x, "kind": kind}, a, r + 2 * (kind == "rare"), e, p).status_)
    assert outcomes.count("rejected") <= 6


def test_the_policy_has_low_regret_in_new_environments(log, rng):
    policy = inv.InvariantPolicy().fit(*log)
    assert (policy.status_, policy.best_set_) == ("invariant", ("X2",))
    assert under(policy, inv.zoo.confounded_bandit(rng.normal(0, 4, (1000, 2))))["regret"].mean() < 0.3


@rejections_allowed
def test_the_value_is_unbiased_with_the_stated_error():
    model = inv.zoo.confounded_bandit(6)
    fits = [inv.InvariantPolicy(fallback=1).fit(*arguments(data)) for data in draws(model, 1500, 50)]
    contexts = frame(draws(model, 50_000, seed=1)[0])
    rewards = np.column_stack([inv.SCM(model).do({"A": action}).sample(50_000, 1)["R"] for action in range(3)])
    errors = [
        (fit.value_ - rewards[np.arange(50_000), fit.predict(contexts)].mean()) / fit.value_std_error_ for fit in fits
    ]
    assert abs(np.mean(errors)) < 0.5
    assert 0.7 < np.std(errors) < 1.3


@rejections_allowed
def test_fitting_noise_earns_no_value(rng):
    names, values = [f"x{j}" for j in range(20)], []
    for _ in range(20):
        _, a, r, e, p = uniform_log(rng, lambda x, a: 0, n=400)
        fit = inv.InvariantPolicy(candidates=[names], fallback=1).fit(rng.normal(size=(400, 20)), a, r, e, p)
        values.append(fit.value_)
    assert abs(np.mean(values)) < 0.02


def test_a_better_regression_does_not_win_with_a_worse_policy(rng):
    _, a, noise, e, p = uniform_log(rng, lambda x, a: 0)
    x = rng.normal(size=2000)
    fit = inv.InvariantPolicy().fit(x, a, a * (1 + 20 * (x > 1)) + noise, e, p)  # a line through this turns negative
    assert (fit.accepted_sets_, fit.best_set_) == ([(), ("x0",)], ())


def test_weak_covariates_are_kept_and_idle_ones_dropped(rng):
    _, a, noise, e, p = uniform_log(rng, lambda x, a: 0, n=4000)
    X = rng.normal(size=(4000, 4))
    assert inv.InvariantPolicy().fit(X, a, a * (X[:, 0] + 0.08 * X[:, 1]) + noise, e, p).best_set_ == ("x0", "x1")


def test_overlap_is_reported(rng):
    x, a, r, e, p = uniform_log(rng, lambda x, a: a)
    policy = inv.InvariantPolicy().fit(x, a, r, e, p)
    assert policy.best_set_ == ()
    assert policy.effective_sample_size_ == pytest.approx(a.sum())
    assert policy.overlap_[0] == pytest.approx((1000, 0.5, a[e == 0].sum(), 2 * a[e == 0].mean()))
    assert "Overlap is poor" not in policy.summary()
    seldom = (a == 0) | (e == 0)
    policy.fit(x[seldom], a[seldom], r[seldom], e[seldom], np.where(e == 0, 0.5, 1)[seldom])
    assert policy.untested_ == [(1, 1)]
    assert "Overlap is poor in the environments 1" in policy.summary()


def test_resampling_undoes_the_logger():
    (data,) = draws(inv.zoo.confounded_bandit(6), 9000)
    fits = [inv.InvariantPolicy(test="resampling", random_state=seed).fit(*arguments(data)) for seed in range(4)]
    assert all(("X2",) in fit.accepted_sets_ and () not in fit.accepted_sets_ for fit in fits)
    alone = inv.InvariantPolicy(test="resampling", candidates=[["X2"]])
    assert alone.fit(*arguments(data)).set_p_values_["X2",] == fits[0].set_p_values_["X2",]


def test_a_module_learns_what_a_line_cannot(rng):
    data = uniform_log(rng, lambda x, a: a * (x**2 - 1))
    with pytest.warns(inv.NotInvariantWarning, match="degree=3"):
        assert inv.InvariantPolicy(candidates=[["x0"]]).fit(*data).best_set_ is None
    network = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 2))
    before, state = pickle.dumps(network[0].weight.tolist()), torch.get_rng_state()
    for policy in ("greedy", network):
        fit = inv.InvariantPolicy(policy, degree=2, candidates=[["x0"]]).fit(*data)
        assert fit.predict([-2, -0.5, 0.5, 2]).tolist() == [1, 0, 0, 1]
        assert fit.value_ == pytest.approx(np.maximum(data[0] ** 2 - 1, 0).mean(), abs=0.04)
    assert before == pickle.dumps(network[0].weight.tolist())
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("policy", ["greedy", nn.Linear(2, 3)], ids=["greedy", "module"])
def test_a_policy_reads_only_its_set_and_pickles(log, policy):
    X = log[0]
    fit = clone(inv.InvariantPolicy(policy)).fit(*log)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fit)).predict(X.assign(X1=1e6)), fit.predict(X))
    assert under(fit, inv.zoo.confounded_bandit(6))["R"].mean() > 0.5
    assert fit.plot().get_yticklabels()[0].get_text() == "{X2}"


@pytest.mark.parametrize(
    "names",
    [["low", "mid", "high"], [30, 10, 2**60], [17.5, 28.0, 46.0], [("a", 1), ("a", 2), ("b", 1)], ["01", "2", 3]],
)
def test_actions_come_back_as_they_went_in(log, names):
    X, a, *rest = log
    expected = [names[action] for action in inv.InvariantPolicy().fit(*log).predict(X)]
    for container in (list, pd.Series):
        predicted = inv.InvariantPolicy().fit(X, container([names[action] for action in a]), *rest).predict(X).tolist()
        assert predicted == expected
        assert type(predicted[0]) is type(expected[0])


@given(seed=st.integers(0, 99), scale=st.sampled_from([1e-9, 1.0, 1e9]), offset=st.sampled_from([0, 1e6]))
def test_results_do_not_depend_on_units_or_order(log, seed, scale, offset):
    X, a, r, e, p = log
    rows = np.random.default_rng(seed).permutation(3000)
    moved = ((X + offset) * [scale, -1 / scale]).iloc[rows, ::-1]
    fit = inv.InvariantPolicy().fit(*log)
    other = inv.InvariantPolicy().fit(moved, a[rows], (r[rows] + offset) * scale, -e[rows], p[rows])
    assert (other.p_value_, other.value_ / scale - offset) == pytest.approx((fit.p_value_, fit.value_), abs=1e-6)
    np.testing.assert_array_equal(other.predict(moved), fit.predict(X)[rows])


def test_propensities_may_have_a_column_for_each_action(log):
    *rest, p = log
    table = np.where(log[1][:, None] == np.arange(3), p[:, None], (1 - p[:, None]) / 2)
    for given_as in (table, pd.DataFrame(table, columns=list("012"))[list("201")]):
        assert inv.InvariantPolicy().fit(*rest, given_as).value_ == inv.InvariantPolicy().fit(*log).value_


def test_screening_keeps_what_the_rewards_depend_on(log, rng):
    X, *rest = log
    wide = pd.concat([pd.DataFrame(rng.normal(size=(3000, 30))).add_prefix("noise"), X], axis=1)
    with pytest.raises(ValueError, match="Too many subsets"):
        inv.InvariantPolicy().fit(wide, *rest)
    fit = inv.InvariantPolicy(screen=3).fit(wide, *rest)
    assert fit.best_set_ == ("X2",)
    assert np.mean(fit.predict(wide) == inv.InvariantPolicy().fit(*log).predict(X)) > 0.98


@pytest.mark.parametrize(
    ("settings", "position", "change", "message"),
    [
        ({}, 1, lambda a: 0 * a, "between 2 and"),
        ({}, 1, lambda a: np.arange(3000), "continuous action"),
        ({}, 1, lambda a: None, "actions is None"),
        ({}, 2, lambda r: 0 * r, "rewards is constant"),
        ({}, 3, lambda e: np.arange(3000) // 6, "Too few rows"),
        ({}, 4, lambda p: 100 * p, r"in \(0, 1\]"),
        ({}, 4, lambda p: np.column_stack([p, p]), "one for each"),
        ({}, 4, lambda p: np.column_stack([p, p, p]), "sum to one"),
        ({"policy": nn.Linear(2, 2)}, 1, np.copy, "3 logits"),
        ({"policy": nn.Linear(1, 3)}, 1, np.copy, "the 2 columns"),
        ({"policy": nn.Identity()}, 1, np.copy, "no parameters"),
    ],
)
def test_bad_input_is_named(log, settings, position, change, message):
    with pytest.raises(ValueError, match=message):
        inv.InvariantPolicy(**settings).fit(*log[:position], change(log[position]), *log[position + 1 :])
