"""The level and power of the subset tests for bounded responses, unequal noise and clustered rows."""

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import binom
from sklearn.linear_model import LinearRegression

import pyro_invariance as inv

pytestmark = [
    pytest.mark.filterwarnings("ignore::pyro_invariance.NotInvariantWarning"),
    pytest.mark.filterwarnings("ignore::pyro_invariance.LowPowerWarning"),
]
N, RUNS = 1500, 100
MOST = binom.ppf(0.995, RUNS, 0.05)
ENVIRONMENTS = np.arange(N) % 3

RESPONSES = {
    "linear probability": lambda rng, x: 1.0 * (rng.random(N) < (0.5 + 0.1 * x).clip(0, 1)),
    "logistic": lambda rng, x: 1.0 * (rng.random(N) < expit(1.5 * x - 1)),
    "rare clicks": lambda rng, x: 1.0 * (rng.random(N) < expit(x - 4)),
    "counts": lambda rng, x: rng.poisson(np.exp(0.7 * x)),
    "overdispersed counts": lambda rng, x: rng.poisson(np.exp(0.7 * x) * rng.gamma(2, 1 / 2, N)),
    "spending": lambda rng, x: (rng.random(N) < 0.3) * np.exp(x / 2) * rng.gamma(3, size=N),
    "noise that follows x": lambda rng, x: x + np.exp(x / 2) * rng.normal(size=N),
}


def by_sets(x, y, **more):
    return inv.InvariantSets(candidates=[["x"]]).fit({"x": x}, y, ENVIRONMENTS, **more).set_p_values_["x",]


def by_gof(x, y, **more):
    return inv.causal_gof(LinearRegression(), x, y, ENVIRONMENTS, **more).p_value


def by_policy(x, y, **more):
    actions = np.random.default_rng(int(1e6 * abs(x[0]))).integers(2, size=N)
    policy = inv.InvariantPolicy(candidates=[["x"]]).fit({"x": x}, actions, y, ENVIRONMENTS, np.full(N, 0.5), **more)
    return policy.set_p_values_["x",]


def rejections(test, response, shift=0.0, runs=RUNS):
    count = 0
    for rng in map(np.random.default_rng, range(runs)):
        x = 0.8 * (ENVIRONMENTS - 1) + rng.normal(size=N)
        count += test(x, RESPONSES[response](rng, x + shift * (ENVIRONMENTS == 1))) <= 0.05
    return count


@pytest.mark.parametrize("test", [by_sets, by_gof, by_policy])
@pytest.mark.parametrize("response", RESPONSES)
def test_the_true_set_is_accepted_and_a_direct_effect_is_seen(test, response):
    assert rejections(test, response) <= MOST
    assert rejections(test, response, shift=1.8, runs=5) >= 4


def test_noise_that_follows_the_environment_is_still_seen(rng):
    x = 0.8 * (ENVIRONMENTS - 1) + rng.normal(size=N)
    assert by_sets(x, x + (1 + ENVIRONMENTS / 3) * rng.normal(size=N)) < 1e-4


@pytest.mark.parametrize("test", [by_sets, by_gof, by_policy])
@pytest.mark.parametrize("people", [np.arange(N) % 150, np.arange(N) // 10], ids=["nested", "crossed"])
def test_clusters_keep_the_level_and_some_power(test, people):
    def p_value(seed, shift=0.0, **more):
        rng = np.random.default_rng(seed)
        own_x, own_y = rng.normal(size=(2, 150))[:, people]
        x = 0.8 * (ENVIRONMENTS - 1) + own_x + rng.normal(size=N) / 2
        return test(x, x + own_y + rng.normal(size=N) / 2 + shift * (ENVIRONMENTS == 1), **more)

    assert sum(p_value(seed, clusters=people) <= 0.05 for seed in range(RUNS)) <= MOST
    assert p_value(0, shift=1.5, clusters=people) < 0.01


def test_intervals_count_repeated_rows_once(rng):
    environments = np.arange(600) % 3
    x = environments + rng.normal(size=600)
    once = x, x + rng.normal(size=600), environments
    repeated = [np.repeat(column, 8) for column in (*once, np.arange(600))]
    together = inv.InvariantSets().fit(*repeated[:3], clusters=repeated[3])
    np.testing.assert_allclose(together.conf_int(), inv.InvariantSets().fit(*once).conf_int(), rtol=1e-3)


def test_environments_that_are_single_clusters_are_refused(rng):
    with pytest.raises(ValueError, match="Too few clusters"):
        by_sets(*rng.normal(size=(2, N)), clusters=ENVIRONMENTS)


@pytest.mark.parametrize("greedy", [lambda x: x > 0, lambda x: np.abs(x) > 0.7], ids=["threshold", "band"])
def test_estimated_propensities_improve_on_a_nearly_greedy_logger(greedy):
    for rng in map(np.random.default_rng, range(3)):
        environments, (x, other, noise) = np.arange(9000) % 3, rng.normal(size=(3, 9000))
        x += 0.7 * (environments - 1)
        actions = 1 * (greedy(x) ^ (rng.random(9000) < 0.04))
        policy = inv.InvariantPolicy(fallback=1).fit(np.c_[x, other], actions, actions * x + noise, environments)
        assert np.mean(policy.predict(np.c_[x, other]) * x) > 0.98 * np.mean(x.clip(min=0))
