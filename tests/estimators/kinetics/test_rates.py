"""The rates of the chosen law, and samples that must not change which law that is."""

import numpy as np
import pandas as pd
import pytest
from scipy.integrate import solve_ivp

import pyro_invariance as inv

TIMES = np.linspace(0, 8, 14)
LAW = {("B",): 0.6, ("Y",): -0.4}


def run(rng, times, start):
    first, second = rng.uniform(0.2, 0.9, 2)

    def slopes(_, amounts):
        a, b, c, y = amounts
        return [-first * a, first * a - second * b, -0.1 * a * c, 0.6 * b - 0.4 * y]

    return solve_ivp(slopes, times[[0, -1]], start, t_eval=times, rtol=1e-9, atol=1e-12).y.T


def study(seed, noise, times=TIMES, repetitions=1, extra=None):
    """``noise`` is a share of each curve's range. ``extra`` is the start of one more experiment."""
    rng, tables = np.random.default_rng(seed), []
    starts = [[*rng.uniform(1, 5, 3), rng.uniform(0, 1)] for _ in range(6)] + [extra] * (extra is not None)
    for experiment, start in enumerate(starts):
        clean = run(rng, times, start)
        for repetition in range(repetitions):
            table = pd.DataFrame(
                clean + noise * np.ptp(clean, axis=0) * rng.normal(size=clean.shape), columns=[*"ABCY"]
            )
            tables.append(table.assign(time=times, experiment=experiment, repetition=repetition))
    return pd.concat(tables, ignore_index=True)


def finds_the_law(table):
    fit = inv.CausalKinetiX(2, 2, progress=False).fit(table, "Y")
    return dict(zip(fit.best_terms_, fit.coef_, strict=True)) == pytest.approx(LAW, rel=0.05)


def test_noisy_data_give_unbiased_rates_with_intervals_that_cover():
    fits = [inv.CausalKinetiX(models=[list(LAW)]).fit(study(seed, 0.1, repetitions=3), "Y") for seed in range(80)]
    truth, (lower, upper) = np.array([*LAW.values()]), np.array([fit.conf_int() for fit in fits]).T
    assert np.median([fit.coef_ for fit in fits], axis=0) == pytest.approx(truth, rel=0.03)
    assert np.mean((truth >= lower.T) & (truth <= upper.T)) >= 0.9
    assert np.median(upper - lower) < 0.15


@pytest.mark.parametrize("extras", [[1e-5], [0.01], [0.1], [1e-3, 2e-3]])
@pytest.mark.parametrize("place", [0, 5])
def test_samples_at_nearly_the_same_time_leave_the_law(place, extras):
    times = np.sort(np.append(TIMES, TIMES[place] + np.array(extras)))
    assert sum(finds_the_law(study(seed, 0.005, times)) for seed in range(4)) == 4


@pytest.mark.parametrize("background", [0, 0.02])
@pytest.mark.parametrize("level", [0, 1.5])
def test_an_experiment_with_a_flat_target_leaves_the_law(rng, level, background):
    for seed in range(4):
        table = study(seed, 0.01, extra=[0, 0, 3, 0])
        is_flat = table["experiment"] == 6
        table.loc[is_flat, "Y"] = level  # at rest, or below the limit of detection
        table.loc[is_flat, "B"] = level * 0.4 / 0.6
        table.loc[is_flat, ["A", "B", "C"]] += background * rng.normal(size=(len(TIMES), 3))
        assert finds_the_law(table)
