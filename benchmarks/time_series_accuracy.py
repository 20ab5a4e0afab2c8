"""TimeSeriesIV by simulation: error, coverage, prediction under do(X), and the under-identified estimate."""

import warnings

import numpy as np
from timing import header, row

import pyro_invariance as inv
from pyro_invariance.zoo import VARModel

SEED, RUNS = 0, 1000
CONDITIONAL = {"method": "conditional"}


def scalar(strength=0.8, effect=0.5):
    return VARModel([[0.7, 0, 0, 0], [0, 0.6, 0, 0], [strength, 0.7, 0.3, 0], [0, 0.8, effect, 0.6]], 1)


def twins():
    """X1 and X2 have the same dynamics, so one instrument cannot tell them apart."""
    equations = [[0.8, 0.7, -0.6, 0, 0], [0.5, -0.8, 0, -0.6, 0], [0, 0.9, 0.7, 0.4, 0.3]]
    return VARModel([[0.5, 0, 0, 0, 0], [0, 0.5, 0, 0, 0], *equations], 1)


def draw(model, steps, count, seed):
    """X, y and the instruments of ``count`` stretches of one long series, 50 steps apart."""
    data = model.scm().sample((steps + 50) * count, SEED + seed)
    parts = (np.column_stack([data[name] for name in names]) for names in (model.predictors, "Y", model.instruments))
    return list(zip(*(part.reshape(count, steps + 50, -1)[:, :steps] for part in parts), strict=True))


def fit(settings, *data, **more):
    """None where conditional IV refuses."""
    try:
        return inv.TimeSeriesIV(**settings).fit(*data, **more)
    except ValueError as error:
        if "under-identified" not in str(error):
            raise
        return None


def covers(model, truth):
    low, high = model.conf_int().T
    return np.mean((low <= truth) & (truth <= high))


def design_a():
    header("design A, T = 1,000", "median error", "identified", "coverage if identified")
    variants = {
        "default": {},
        "1 lag": {"instrument_lags": 1},
        "6 lags": {"instrument_lags": 6},
        "conditional": CONDITIONAL,
    }
    results = {name: [] for name in variants}
    for seed in range(RUNS):
        truth = VARModel.random(2, 3, seed=SEED + seed)
        series = draw(truth, 1000, 10, seed)
        for name, settings in variants.items():
            fits = [model for data in series if (model := fit(settings, *data))]
            errors = [np.square(model.coef_ - truth.effect).sum() for model in fits]
            covered = [covers(model, truth.effect) for model in fits if model.identified_]
            results[name].append((np.mean(errors) if fits else np.inf, len(covered), sum(covered)))
    for name, values in results.items():
        errors, identified, covered = np.array(values).T
        row(
            name, f"{np.median(errors):.4f}", f"{identified.mean() / 10:.1%}", f"{covered.sum() / identified.sum():.1%}"
        )


def coverage():
    header("design", "steps", "nuisance: identified", "coverage", "conditional: identified", "coverage")
    same_time = np.zeros((4, 4))
    same_time[2, 0], same_time[3, 2] = 0.8, 0.5
    instant = VARModel([[0.7, 0, 0, 0], [0, 0.6, 0, 0], [0, 0.7, 0.3, 0.1], [0, 0.8, 0, 0.5]], 1, same_time=same_time)
    second = VARModel([scalar().lags[0], [[-0.3, 0, 0, 0], [0, 0.1, 0, 0], [0.3, 0, -0.3, 0.1], [0, 0, 0.3, -0.3]]], 1)
    equations = [[0.8, 0, 0.7, 0.3, 0, 0], [0, 0.8, -0.5, 0, 0.3, 0], [0, 0, 0.8, 0.5, 0.5, 0.3]]
    persistent = VARModel(np.vstack([0.95 * np.eye(3, 6), equations]), 2)
    designs = [
        ("scalar", scalar(), 200, {}),
        ("scalar", scalar(), 1000, {}),
        ("two predictors, I and H with memory 0.95", persistent, 5000, {}),
        ("the same with the usual `hac_lags=9`", persistent, 5000, {"hac_lags": 9}),
        ("VAR(2) with feedback", second, 2000, {"order": 2}),
        ("same-time effects", instant, 1000, {"effect_lag": 0}),
        ("40 series with their own levels", scalar(), 50, {}),
        ("200 series with their own levels", scalar(), 15, {}),
    ]
    rng = np.random.default_rng(SEED)
    for name, truth, steps, settings in designs:
        count = int(name.split()[0]) if "levels" in name else 1
        labels, fits = np.repeat(np.arange(count), steps), {"nuisance": [], "conditional": []}
        for batch in range(RUNS // 50):
            stretches = draw(truth, steps, 50 * count, batch)
            for start in range(0, len(stretches), count):
                levels = 3 * rng.normal(size=count)[labels, None]
                data = [np.vstack(part) + levels for part in zip(*stretches[start : start + count], strict=True)]
                for method, kept in fits.items():
                    if (model := fit({"method": method, **settings}, *data, series=labels)) and model.identified_:
                        kept.append(covers(model, 0.5))
        row(
            name,
            f"{steps:,}",
            *(f"{share:.1%}" for kept in fits.values() for share in (len(kept) / RUNS, np.mean(kept))),
        )


def weak_instruments():
    header("T = 1,000", "identified", "`conf_set` covers", "is bounded")
    designs = {
        "no strength": scalar(strength=0),
        "strength 0.1": scalar(strength=0.1),
        "strength 0.8": scalar(),
        "no effect": scalar(effect=0),
    }
    for seed, (name, truth) in enumerate(designs.items()):
        fits = [fit({}, *data) for data in draw(truth, 1000, RUNS // 5, seed)]
        sets = [model.conf_set() for model in fits]
        covered = [any(low <= truth.effect[0] <= high for low, high in parts) for parts in sets]
        shares = [model.identified_ for model in fits], covered, [np.isfinite(parts).all() for parts in sets]
        row(name, *(f"{np.mean(share):.1%}" for share in shares))


def least_squares_prediction(x, X, y):
    """From X(t) and the history that predict_do uses."""
    design = np.column_stack([np.ones(len(y) - 2), X[2:], X[1:-1], X[:-2], y[2:], y[1:-1]])
    coef = np.linalg.lstsq(design[:-1], y[3:, 0])[0]
    return design[-1] @ coef + (x - X[-1, 0]) * coef[1]


def design_d():
    header("design D, T = 3,000", "do(X) at 1 sd: median", "mean", "at 5 sd: median", "mean")
    errors = {"least squares": [], "nuisance": [], "conditional": []}
    for seed in range(RUNS // 10):
        truth = VARModel.random(1, 1, confounding=0.5, seed=SEED + seed)
        squares = {name: [] for name in errors}
        for X, y, instruments in draw(truth, 3001, 100, seed):
            x = np.array([1, 5]) * X.std()
            outcomes = y[-1] + truth.effect * (x - X[-2])  # under do, with the same noise
            X, y, instruments = X[:-1], y[:-1], instruments[:-1]
            squares["least squares"].append((least_squares_prediction(x, X, y) - outcomes) ** 2)
            for method in ("nuisance", "conditional"):
                if model := fit({"method": method}, X, y, instruments):
                    squares[method].append((model.predict_do(x, X, y) - outcomes) ** 2)
        for name, values in squares.items():
            errors[name].append(np.mean(values, 0))
    for name, values in errors.items():
        row(name, *(f"{average(column):.2f}" for column in np.array(values).T for average in (np.median, np.mean)))


def under_identified():
    header("mean squared error, T = 4,000", "as trained: median", "I times 10: median", "95th percentile")
    truth, risks = twins(), {"least squares": [], "causal coefficients": [], "nuisance IV": []}
    tests = []
    for world in (truth, truth.intervene({"I1": lambda path: 10 * path})):
        ((X, y, _),) = draw(world, 500_000, 1, 1)
        columns = np.column_stack([np.ones(len(y) - 1), X[:-1], y[:-1], y[1:]])
        tests.append(columns.T @ columns / len(columns))
    flagged = []
    for X, y, instruments in draw(truth, 4000, RUNS // 2, 0):
        model = fit({}, X, y, instruments)
        flagged.append(not model.identified_)
        ordinary = np.linalg.lstsq(np.column_stack([np.ones(len(y) - 1), X[:-1], y[:-1]]), y[1:, 0])[0]
        for name, coef in zip(risks, (ordinary, [0, 0.7, 0.4, 0.3], [model.intercept_, *model.lag_coef_]), strict=True):
            weights = np.append(coef, -1)
            risks[name].append([weights @ moments @ weights for moments in tests])
    for name, values in risks.items():
        row(name, *(f"{value:.2f}" for value in (*np.median(values, 0), np.quantile(values, 0.95, axis=0)[1])))
    print(f"\nLabelled as under-identified: {np.mean(flagged):.1%}")


if __name__ == "__main__":
    warnings.simplefilter("ignore", inv.NotIdentifiedWarning)
    warnings.simplefilter("ignore", inv.NotInvariantWarning)
    for study in (design_a, coverage, weak_instruments, design_d, under_identified):
        study()
