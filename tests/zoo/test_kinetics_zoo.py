"""The kinetic designs obey their own laws."""

import numpy as np
import pandas as pd
import pytest
from pyro.distributions import Uniform
from scipy.integrate import cumulative_simpson

from pyro_invariance import zoo


def test_do_changes_initial_values_and_rates():
    scm = zoo.maillard(noise=0.0).scm()
    draws = scm.do({"lys_R_0": Uniform(10.0, 20.0), "k5": 0.0}).sample(4, seed=0)
    lysine = draws["lys_R"] + draws["Amadori"] + draws["AMP"] + draws["Melanoidin"]
    np.testing.assert_allclose(lysine, draws["lys_R_0"][:, None].expand(4, 11), rtol=1e-6)
    assert draws["lys_R_0"].std() > 0
    assert draws["Triose"].abs().max() < 1e-5 < 1 < scm.sample(1, seed=0)["Triose"].max()


def test_the_decoy_equals_the_hidden_cause_until_its_rate_is_changed():
    scm = zoo.hidden_pathway(noise=0.0).scm()
    same, apart = (scm.do(do).sample(1, seed=0, include_hidden=True) for do in ({}, {"k7": 0.02}))
    assert (same["X2"] - same["H2"]).abs().max() < 1e-5 < 0.5 < (apart["X2"] - apart["H2"]).abs().max()
    study = zoo.hidden_pathway_study(seed=0)
    assert study.parents == {"X3"}
    assert not {"H1", "H2"} & set(study.data)


@pytest.mark.parametrize(
    "study",
    [
        lambda: zoo.maillard_study("Fru", noise=0.0, seed=1),
        lambda: zoo.maillard_study("Triose", noise=0.0, seed=2),
        lambda: zoo.large_study(8, noise=0.0, seed=0),
    ],
)
def test_the_stated_law_holds_in_every_experiment(study):
    study = study()
    for _, run in pd.DataFrame(study.data).groupby(["experiment", "repetition"]):
        slope = sum(rate * run[list(term)].prod(axis=1) for term, rate in study.law.items())
        y = run[study.target].to_numpy()
        np.testing.assert_allclose(y[0] + cumulative_simpson(slope, x=run.time), y[1:], atol=0.03 * np.ptp(y) + 1e-4)


@pytest.mark.parametrize("study", [lambda **o: zoo.maillard_study("Cn", **o), lambda **o: zoo.large_study(6, **o)])
def test_noise_is_seeded_and_relative_to_the_range(study):
    exact, noisy, again = (study(repetitions=20, noise=noise, seed=5) for noise in (0.0, 0.1, 0.1))
    y, measured = (one.data[one.target].reshape(5, -1) for one in (exact, noisy))
    np.testing.assert_array_equal(again.data[again.target], measured.ravel())
    np.testing.assert_allclose((measured - y).std(1), 0.1 * np.ptp(y, axis=1), rtol=0.2, atol=1e-6)


def test_reactions_are_checked():
    with pytest.raises(ValueError, match="no species 'C'"):
        zoo.ReactionNetwork({"A": 1.0}, {"A -> C": 1.0}, [0, 1])
    with pytest.raises(ValueError, match="must look like"):
        zoo.ReactionNetwork({"A": 1.0}, {"A = A": 1.0}, [0, 1])
