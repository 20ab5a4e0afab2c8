import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.distributions import Normal

import pyro_invariance as inv
from pyro_invariance.scm.graph import open_path


def noisy(name, mean, scale=1.0):
    return pyro.sample(name, Normal(mean, scale))


def two_instruments(direct=lambda b: 0.0, confounding=0.0, effect=lambda x: 2 * x):
    def model():
        h, a = noisy("H", 0.0), noisy("A", 0.0)
        b = noisy("B", confounding * h)
        x = noisy("X", a + b + h)
        y = noisy("Y", effect(x) + h + direct(b))
        noisy("D", y)

    return inv.SCM(model, "H")


def report(scm, predictors="X", instruments=("A", "B"), **options):
    return inv.identify(scm, "Y", predictors, instruments, n=50_000, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"direct": lambda b: 0 * b},
        {"effect": lambda x: pyro.deterministic("f", 2 * x)},
        {"effect": lambda x: noisy("M", x)},
    ],
    ids=["plain", "edge of weight zero", "recorded output", "mediator"],
)
def test_valid_instruments_identify_one_effect(options):
    found = report(two_instruments(**options))
    assert (found.valid_instruments, found.invalid_instruments, found.rank, found.identified) == (True, [], 1, True)
    assert found.unidentified_directions.shape == (0, 1)
    assert found.identified_by_independence is found.linear_effect is True
    assert "KClass" in str(found)
    assert "(1, A, B) (Y - b0 - b1 X)" in found.equation


@pytest.mark.parametrize(
    ("options", "path"),
    [
        ({"direct": lambda b: 0.01 * b}, "B -> Y"),
        ({"direct": lambda b: torch.from_numpy(np.where(b.numpy() > 3, 1.0, 0.0))}, "B -> Y"),
        ({"direct": lambda b: pyro.param("unlearnt", torch.tensor(0.0)) * b}, "B -> Y"),
        ({"confounding": 0.5}, "B <- H -> Y"),
    ],
    ids=["slight", "rare and untraced", "learnable", "confounded"],
)
def test_the_offender_and_its_path_are_named(options, path):
    found = report(two_instruments(**options))
    assert (found.valid_instruments, found.invalid_instruments) == (False, ["B"])
    assert path in str(found)


def test_a_given_graph_counts_but_simulation_can_overrule_it():
    assert report(two_instruments(), graph={"Y": ["X", "H", "A"]}).invalid_instruments == ["A"]
    assert "intervening" in report(two_instruments(direct=torch.sin), graph={"Y": ["X", "H"]}).reasons["B"]
    assert "depends on Y" in report(two_instruments(confounding=0.5), graph={"B": []}).reasons["B"]


def test_controls_can_close_and_open_paths():
    def model():
        w, h, u = noisy("W", 0.0), noisy("H", 0.0), noisy("U", 0.0)
        a = noisy("A", w + u)
        noisy("C", u + h)
        noisy("Y", noisy("X", a + h) + w + h)

    scm = inv.SCM(model, ["H", "U"])
    assert not report(scm, instruments="A").valid_instruments
    assert report(scm, instruments="A", controls="W").valid_instruments
    assert "A <- U -> C <- H -> Y" in report(scm, instruments="A", controls=["W", "C"]).reasons["A"]
    assert "effect of Y" in report(two_instruments(), controls="D").reasons["A"]


def test_a_colliders_descendant_opens_it():
    graph = {"A": [], "B": [], "C": ["A", "B"], "D": ["C"]}
    assert open_path(graph, "A", "B", []) is None
    assert open_path(graph, "A", "B", ["D"]) == "A -> C <- B"


def test_an_underidentified_model_leaves_a_direction_open():
    found = report(inv.SCM(inv.zoo.underidentified_linear, "H"), ["X1", "X2"], "A")
    assert (found.valid_instruments, found.rank, found.identified_by_independence) == (True, 1, False)
    np.testing.assert_allclose(found.unidentified_directions, [np.array([2.25, -1]) / np.hypot(2.25, 1)], atol=0.01)
    assert "PULSE" in found.recommendation


@pytest.mark.parametrize("seed", range(8))
def test_the_rank_of_random_linear_models_is_the_exact_one(seed):
    model = inv.zoo.LinearSCM.random(3, 1 + seed % 3, cyclic=seed % 2 == 0, seed=seed)
    found = inv.identify(model.scm(), "Y", model.predictors, model.instruments)
    moments = model.moments()[1][: len(model.instruments), -4:-1]
    assert (found.valid_instruments, found.linear_effect) == (True, True)
    assert found.rank == np.linalg.matrix_rank(moments, tol=1e-9)
    assert found.identified_by_independence == found.identified
    np.testing.assert_allclose(moments @ found.unidentified_directions.T, 0, atol=0.05)


def test_each_category_of_an_instrument_counts():
    def model():
        a, h = pyro.sample("A", dist.Categorical(torch.ones(3))), noisy("H", 0.0)
        noisy("Y", noisy("X1", h + (a == 1)) + noisy("X2", h + (a == 2)) + h)

    assert report(inv.SCM(model, "H"), ["X1", "X2"], "A").rank == 2


def test_as_many_instruments_as_predictors_need_not_give_full_rank():
    def model():
        a = pyro.sample("A", Normal(torch.zeros(2), 1.0).to_event(1)).sum(-1, keepdim=True)
        x = pyro.sample("X", Normal(a * torch.tensor([1e-4, 1e4]), torch.tensor([1e-4, 1e4])).to_event(1))
        noisy("Y", x @ torch.tensor([1e4, 1e-4]))

    found = report(inv.SCM(model), instruments="A")
    assert (found.names, found.rank, found.identified_by_independence) == (("X[0]", "X[1]"), 1, False)


@pytest.mark.parametrize("seed", range(3))
def test_independence_identifies_what_moments_cannot(seed):
    found = report(inv.SCM(inv.zoo.spread(lambda x: -2 * x), "H"), instruments="A", seed=seed)
    assert (found.valid_instruments, found.rank, found.identified_by_independence) == (True, 0, True)
    assert "HSICX" in found.recommendation


def test_no_verdict_where_the_instrument_moves_rows_but_not_their_law():
    def model():
        a, h = pyro.sample("A", dist.Bernoulli(0.5)), noisy("H", 0.0)
        noisy("Y", pyro.deterministic("X", (2 * a - 1) * noisy("E", 0.0) + h) + h)

    assert report(inv.SCM(model, ["H", "E"]), instruments="A").identified_by_independence is None


def test_a_nonlinear_effect_calls_for_a_nonlinear_method():
    found = report(two_instruments(effect=torch.sin))
    assert (found.valid_instruments, found.linear_effect) == (True, False)
    assert "network" in found.recommendation


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"instruments": "H"}, "no observed site 'H'"),
        ({"instruments": "X"}, "named twice"),
        ({"instruments": []}, "empty"),
    ],
)
def test_bad_roles_are_named(roles, message):
    with pytest.raises(ValueError, match=message):
        report(two_instruments(), **roles)
