import numpy as np
import pytest
from sklearn.neighbors import KNeighborsRegressor

import pyro_invariance as inv

GRID = np.linspace(-2, 2, 9)


def interacting(rng, n=2000):
    """The mean of y under do(x) is sin x + x."""
    a, h, u, e = rng.normal(size=(4, n))
    x = 1.5 * a + (h + u / 2) * np.exp(a / 8)
    return x, np.sin(x) + x + (2 + x / 2) * h + e / 2, a


@pytest.mark.parametrize("learner", ["auto", "boosted", KNeighborsRegressor(150)], ids=str)
def test_the_causal_function_when_the_hidden_cause_changes_the_slope(rng, learner):
    model = inv.ControlFunction(learner, "causal").fit(*interacting(rng))
    assert np.mean((model.predict(GRID) - np.sin(GRID) - GRID) ** 2) < 0.1  # the ordinary fit has 0.8


def test_intervals_cover(rng):
    effects = [inv.ControlFunction("smooth", alpha=1e-6).fit(*interacting(rng, 500)).effect(-1, 1) for _ in range(100)]
    _, lower, upper = np.hstack(effects)
    assert np.mean((lower < 2 + 2 * np.sin(1)) & (upper > 2 + 2 * np.sin(1))) >= 0.88
    assert np.median(upper - lower) < 1.5


def test_a_linear_effect_has_about_the_interval_of_two_stage_least_squares(rng):
    a, h, w, e = rng.normal(size=(4, 4000))
    x = a + w + h
    rows = x, x + w + 2 * h + e / 2, a, w
    effect = inv.ControlFunction(goal="causal").fit(*rows).average_effect(x, x + 1, w)
    np.testing.assert_allclose([effect.lower, effect.upper], inv.KClass().fit(*rows).conf_int()[0], atol=0.025)


def test_unmoved_directions_keep_their_confounding_for_prediction(rng):
    def draw(size):
        a, u, v = rng.normal(size=(3, 3000))
        X = np.column_stack([size * a + u, size * a + v])
        return X, 3 * (X[:, 0] > 0) + 2 * u + rng.normal(size=3000) / 5, a

    training, (X, y, _) = draw(1), draw(4)
    model = inv.ControlFunction().fit(*training)
    assert (model.rank_, model.learner_) == (1, "boosted")
    assert np.mean((y - model.predict(X)) ** 2) < 2.5  # the best is 2, and the causal function has 4
    with pytest.warns(inv.NotIdentifiedWarning, match="only 1 direction"):
        model.set_params(goal="causal").fit(*training)
    with pytest.raises(ValueError, match="no effects"):
        model.effect(X[:1], X[1:2])


def test_a_treatment_that_breaks_the_assumption_is_rejected(rng):
    a, h, e = rng.normal(size=(3, 2000))
    x = 1.0 * (a + h > 0)
    with pytest.warns(inv.NotInvariantWarning, match="discrete"):
        assert inv.ControlFunction(goal="causal").fit(x, x + h + e, a).status_ == "rejected"
