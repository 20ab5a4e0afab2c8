"""Functions that a plain network misses, and a seeded sample of the random designs."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import pyro_invariance as inv

_spec = importlib.util.spec_from_file_location(
    "random_designs", Path(__file__).parents[3] / "benchmarks/random_designs.py"
)
random_designs = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(random_designs)


@pytest.mark.parametrize("seed", range(4))
def test_a_fast_sine_is_not_taken_for_a_line(seed):
    a, h, e, f = np.random.default_rng(seed).normal(size=(4, 1000))
    x = 2.5 * a + h + e
    model = inv.HSICX(goal="causal").fit(x, 2 * x + 3 * np.sin(2 * x) - 3 * h + f, a)
    grid = np.linspace(-4, 4, 100)
    assert np.mean((model.predict(grid) - 2 * grid - 3 * np.sin(2 * grid)) ** 2) < 0.4  # a line has 4.5


def test_many_weak_valid_instruments_are_not_rejected(rng):
    alleles, (h, e, f) = rng.binomial(2, 0.4, (5000, 16)), rng.normal(size=(3, 5000))
    x = alleles.mean(1) + h + 0.1 * e
    model = inv.HSICX(goal="causal").fit(x, x + h + 0.1 * f, alleles)
    (estimate,), (lower,), (upper,) = model.effect(0, 1)
    assert lower < 1 < upper < 1.5  # least squares has 2
    assert estimate == pytest.approx(1, abs=0.25)


def pictures(rng, n):
    a, h, e, f = rng.normal(size=(4, n))
    x = a + h + 0.3 * e
    bump = np.exp(-((np.linspace(-5, 5, 48) - x[:, None]) ** 2) / 4)
    return bump + 0.03 * rng.normal(size=(n, 48)), x + 2 * h + 0.5 * f, a, x


def test_a_treatment_that_is_seen_only_in_pictures(rng):
    (*rows, _), (new, _, _, x) = pictures(rng, 2000), pictures(rng, 500)
    model = inv.HSICX(goal="causal").fit(*rows)
    assert "canonical variates" in model.plan_["inputs"].choice
    assert np.mean((model.predict(new) - x) ** 2) < 0.2  # least squares has 1.9


def test_a_linear_head_on_a_frozen_extractor(rng):
    (*rows, _), (new, _, _, x) = pictures(rng, 2000), pictures(rng, 500)
    extractor = nn.Sequential(nn.Linear(48, 16), nn.BatchNorm1d(16), nn.Tanh()).eval().requires_grad_(False)
    fit = inv.Trainer(goal="causal").fit(nn.Sequential(extractor, nn.Linear(16, 1)), *rows)
    assert np.mean((fit.predict(new) - x) ** 2) < 0.3
    torch.testing.assert_close(
        {name: fit.params[f"0.{name}"] for name in extractor.state_dict()}, extractor.state_dict()
    )


@pytest.mark.filterwarnings("ignore::pyro_invariance.NotInvariantWarning")
@pytest.mark.filterwarnings("ignore::pyro_invariance.NotIdentifiedWarning")
def test_random_designs_beat_least_squares_and_are_covered():
    ratios, covered = [], []
    for design in (random_designs.draw(seed, rows=1000) for seed in range(20_000, 20_016)):
        rows = design.X, design.y, design.instruments, design.controls
        model = inv.HSICX(design.phi, "causal", progress=False).fit(*rows, clusters=design.clusters)
        ratios.append(design.error(model.predict) / design.error(inv.HSICX(design.phi, weight=0).fit(*rows).predict))
        if model.status_ != "rejected":
            *settings, truth = design.contrasts()
            _, lower, upper = model.effect(*settings)
            covered.append(np.mean((lower <= truth) & (truth <= upper)))
    assert len(covered) >= 14
    assert np.mean(covered) > 0.9
    assert np.median(ratios) < 1 / 3
    assert np.sum(np.array(ratios) > 1.001) <= 1
