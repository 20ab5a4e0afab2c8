import numpy as np
import pandas as pd
import pytest
import torch
from classification_designs import child_of_the_label, shortcuts
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression, PoissonRegressor
from torch import nn

import pyro_invariance as inv


def trainer(**settings):
    return inv.Trainer(progress=False, **settings)


def test_a_classifier_takes_text_and_drops_a_child_of_the_label(rng):
    (X, y, site), (new_X, new_y) = child_of_the_label(rng)
    words = np.array(["no", "yes"])
    fit = trainer(loss="logistic").fit(nn.Linear(3, 1), X, pd.Series(words[y]), site)
    assert fit.status == "mean_invariant" and fit.classes_.tolist() == ["no", "yes"]
    assert np.mean(fit.predict(new_X) != words[new_y]) < 0.25
    probability = fit.predict_proba(X)[:, 1]
    for rows in ((site == one) & (side == (probability > 0.5)) for one in range(3) for side in (True, False)):
        assert probability[rows].mean() == pytest.approx(y[rows].mean(), abs=0.04)


def test_the_front_door_drops_it_too(rng):
    training, (new_X, new_y) = child_of_the_label(rng)
    model = inv.ShiftRobustClassifier().fit(*training)
    assert np.mean(model.predict(new_X) != new_y) < 0.25
    np.testing.assert_allclose(model.predict_proba(new_X).sum(1), 1)


def test_separated_classes_do_not_pass_by_a_shortcut(rng):
    training, (new_X, new_y) = shortcuts(rng, 1000)
    fit = trainer(loss="logistic").fit(nn.Linear(10, 1), *training)
    assert np.mean(fit.predict(new_X) != new_y) < 0.05 and "no errors" in fit.plan["loss"].reason


def three_classes(rng, slopes, n=1500):
    site = np.repeat(np.arange(len(slopes)), n)
    X = rng.normal(size=(len(site), 2))
    y = (3 * X @ [[1, -1, 0], [0, 1, -1]] + 2 * rng.gumbel(size=(len(site), 3))).argmax(1)
    return np.column_stack([X, np.array(slopes)[site] * (y - 1) + rng.normal(size=len(site))]), y, site


def test_three_classes(rng):
    (X, y, site), (new_X, new_y, _) = three_classes(rng, [3, 1.5, 0.3]), three_classes(rng, [-2])
    ordinary, fit = (trainer(loss="multinomial", weight=w).fit(nn.Linear(3, 3), X, y, site) for w in (0, "auto"))
    peer = LogisticRegression(C=1e9, tol=1e-8).fit(X, y)
    np.testing.assert_allclose(ordinary.predict_proba(X), peer.predict_proba(X), atol=2e-3)
    oracle = LogisticRegression().fit(X[:, :2], y).score(new_X[:, :2], new_y)
    assert np.mean(fit.predict(new_X) == new_y) > oracle - 0.04 > np.mean(ordinary.predict(new_X) == new_y) + 0.1
    np.testing.assert_allclose(softmax(fit.model(torch.tensor(X)).detach(), 1), fit.predict_proba(X))
    assert inv.ShiftRobustClassifier().fit(X[:, :2], y, site).score(new_X[:, :2], new_y) > oracle - 0.02


def test_pytorchs_spelling_and_two_logits_give_the_same_classifier(rng):
    (X, y, site), _ = child_of_the_label(rng, 500)
    cases = [("logistic", 1), (nn.BCEWithLogitsLoss(), 1), ("logistic", 2), (nn.CrossEntropyLoss(), 2)]
    first, *others = (trainer(loss=loss, weight=0).fit(nn.Linear(3, k), X, y == 1, site) for loss, k in cases)
    for fit in others:
        np.testing.assert_allclose(fit.predict_proba(X), first.predict_proba(X), atol=2e-3)
    assert first.predict(X).dtype == bool


def counts(rng, n=6000):
    a, h, e = rng.normal(size=(3, n))
    x = a + h / 2 + e / 2
    return x, rng.poisson(np.exp(0.5 + 0.5 * x + 0.6 * h)), a


def test_counts(rng):
    x, y, a = counts(rng)
    ordinary, peer = (
        trainer(loss="poisson", weight=0).fit(nn.Linear(1, 1), x, y, a),
        PoissonRegressor(alpha=0, tol=1e-9),
    )
    np.testing.assert_allclose(ordinary.predict(x), peer.fit(x[:, None], y).predict(x[:, None]), rtol=2e-3)
    for residual in (None, lambda prediction, y: y * (-prediction).exp() - 1):
        fit = trainer(loss="poisson", goal="causal", residual=residual).fit(nn.Linear(1, 1), x, y, a)
        at_0, at_1 = fit.predict([0.0, 1.0])
        assert np.log(at_1 / at_0) == pytest.approx(0.5, abs=0.05) and peer.coef_[0] > 0.65
        assert at_0 == pytest.approx(np.exp(0.5 + 0.18), rel=0.08)


def test_a_vector_response_in_different_units(rng):
    a, h, e, u, v = rng.normal(size=(5, 3000))
    x, network = a + h + e / 2, nn.Linear(1, 2)
    fit = trainer(goal="causal").fit(network, x, np.column_stack([2 * x + 2 * h + u, 1e4 * (7 - x + h + v)]), a)
    assert fit.status == "invariant"
    np.testing.assert_allclose(fit.predict([0.0, 1.0]) / [1, 1e4], [[0, 7], [2, 6]], atol=0.2)
    network.load_state_dict(fit.params)
    np.testing.assert_allclose(network(torch.ones(1, 1)).detach(), fit.predict([1.0]), rtol=1e-4)


def log_loss(prediction, y):
    return torch.nn.functional.softplus(prediction) - y * prediction


@pytest.mark.parametrize("loss", ["logistic", nn.BCEWithLogitsLoss(), log_loss])
def test_a_causal_classifier_is_refused(rng, loss):
    a, h, e = rng.normal(size=(3, 500))
    with pytest.raises(ValueError, match=r"not identified.*ControlFunction"):
        trainer(loss=loss, goal="causal").fit(nn.Linear(1, 1), a + h, 1.0 * (rng.random(500) < expit(a + e)), a)


@pytest.mark.parametrize(
    ("settings", "y", "message"),
    [
        ({}, ["u", "v"] * 30, "logistic"),
        ({"loss": "logistic"}, ["u", "v", "w"] * 20, "multinomial"),
        ({"loss": "multinomial"}, ["u", "v", "w"] * 20, r"\(n, 3\)"),
        ({"loss": "multinomial"}, np.linspace(0, 1, 60), "60 classes"),
        ({"loss": "logistic"}, ["u"] * 60, "single class"),
        ({"loss": "poisson"}, np.linspace(-1, 1, 60), "negative"),
    ],
)
def test_a_response_that_does_not_suit_the_loss(rng, settings, y, message):
    with pytest.raises(ValueError, match=message):
        trainer(**settings).fit(nn.Linear(1, 1), rng.normal(size=60), y, rng.normal(size=60))
