"""The test of the conditional mean, and every built-in test on clustered rows."""

import numpy as np
import pytest
from scipy.stats import binom

import pyro_invariance as inv

RUNS = 300
FEWEST, MOST = binom.interval(0.999, RUNS, 0.05)


def rejections(test):
    return sum(test(np.random.default_rng(seed)).p_value < 0.05 for seed in range(RUNS))


def unequal_noise(rng):
    a, noise = rng.normal(size=(2, 400))
    return np.exp(np.tanh(a)) * noise, a


def zero_or_one(rng):
    a = rng.uniform(0.05, 0.6, 400)
    return (rng.random(400) < a) - a, a


def many_labels(rng):
    codes = rng.integers(200, size=2000)
    return (1 + codes % 4) * rng.normal(size=2000), [f"site {code}" for code in codes]


def with_a_control(rng):
    w, a, noise = rng.normal(size=(3, 400))
    return np.sin(2 * w) + np.exp(np.tanh(a)) * noise, a + w, w


@pytest.mark.parametrize("null", [unequal_noise, zero_or_one, many_labels, with_a_control])
def test_the_level_holds_whenever_the_mean_is_zero(null):
    assert FEWEST <= rejections(lambda rng: inv.KernelMomentPenalty().test(*null(rng))) <= MOST


def test_a_curve_that_is_uncorrelated_with_the_instrument_is_seen(rng):
    a, noise = rng.normal(size=(2, 500))
    residual = np.cos(2 * a) + noise
    assert inv.KernelMomentPenalty().test(residual, a).p_value < 1e-6
    assert inv.MomentPenalty().test(residual, a).p_value > 0.01


@pytest.mark.parametrize("penalty", [inv.HSICPenalty(), inv.KernelMomentPenalty(), inv.MomentPenalty()], ids=str)
def test_clusters_keep_the_level_on_repeated_measurements(penalty):
    people = np.repeat(np.arange(100), 6)

    def test(rng, clusters):
        a, own = rng.normal(size=(2, 100))[:, people]
        return penalty.bind(a, clusters=clusters).test(own + rng.normal(size=600))

    assert FEWEST <= rejections(lambda rng: test(rng, people)) <= MOST
    assert rejections(lambda rng: test(rng, None)) > RUNS / 5
