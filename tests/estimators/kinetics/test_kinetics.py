"""CausalKinetiX: its scores against their definition, what it recovers, and its search."""

import itertools
import math
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import integrate, interpolate, linalg, optimize, stats
from sklearn.metrics import roc_auc_score

import pyro_invariance as inv
from pyro_invariance.estimators.kinetics.shortlist import Shortlist, all_subsets
from pyro_invariance.estimators.kinetics.smoothing import CurveSmoother

TERMS = [("Amadori",), ("Glu",), ("Fru",), ("Glu", "lys_R"), ("AMP", "Amadori")]


@cache
def ragged():
    """Its own times in each experiment, and one to three repetitions."""
    data = pd.DataFrame(inv.zoo.maillard_study("Amadori", 4, seed=3).data)
    step = data.groupby(["experiment", "repetition"]).cumcount()
    return data[(step != data.experiment + 3) & (data.repetition <= data.experiment)]


def spline_residual(times, y, smoothing, slopes=None):
    """From the Lagrange conditions, with SciPy's splines and numerical integration."""
    basis = interpolate.BSpline(np.pad(times, 3, mode="edge"), np.eye(len(times) + 2), 3)
    pieces = [
        integrate.fixed_quad(lambda t: np.einsum("ta,tb->abt", basis(t, 2), basis(t, 2)), *ends)[0]
        for ends in itertools.pairwise(times)
    ]
    B, D = basis(times), basis(times, 1)[: 0 if slopes is None else None]
    system = np.block([[B.T @ B + smoothing * sum(pieces), D.T], [D, np.zeros((len(D), len(D)))]])
    return y - B @ linalg.solve(system, np.append(B.T @ y, [] if slopes is None else slopes))[: B.shape[1]]


def published_score(data, terms, criterion, signed):
    runs = [
        (
            label,
            run.time.to_numpy(),
            run.Amadori.to_numpy(),
            np.column_stack([run[list(t)].prod(axis=1) for t in terms]),
        )
        for (label, _), run in data.groupby(["experiment", "repetition"])
    ]
    signs, misfits = np.array([-1 if "Amadori" in term else 1 for term in terms]), []
    for label, times, y, features in runs:
        others = [run[1:] for run in runs if run[0] != label]
        Z = np.vstack([np.diff(t)[:, None] * (phi[1:] + phi[:-1]) / 2 for t, _, phi in others])
        z = np.concatenate([np.diff(target) for _, target, _ in others])
        coefficients = signs * optimize.nnls(Z * signs, z)[0] if signed else np.linalg.lstsq(Z, z)[0]
        forced, free = (np.sum(spline_residual(times, y, 9.0, g) ** 2) for g in (features @ coefficients, None))
        misfits.append(forced / free - 1 if "relative" in criterion else forced)
    return max(misfits) if "max" in criterion else np.mean(misfits)


def auroc(fit, study):
    return roc_auc_score([name in study.parents for name in fit.variable_ranking_], -np.arange(fit.n_features_in_))


@pytest.mark.parametrize("signs", [None, "mass_action"])
@pytest.mark.parametrize("criterion", ["absolute", "relative", "max_absolute", "max_relative"])
def test_published_scores_follow_their_definition(criterion, signs):
    models = [TERMS[:1], [TERMS[0], TERMS[3]], TERMS[1:4], TERMS[1:]]
    estimator = inv.CausalKinetiX(models=models, criterion=criterion, signs=signs, average=False, smoothing=9.0)
    fit = estimator.fit(ragged(), "Amadori")
    assert sorted(len(model.terms) for model in fit.models_) == [1, 2, 3, 4]
    for model in fit.models_:
        assert model.score == pytest.approx(published_score(ragged(), model.terms, criterion, signs), rel=1e-7)


@pytest.mark.parametrize("smoothing", [1e-3, 10.0, 1e4])
def test_the_free_smoother_agrees_with_scipy(smoothing, rng):
    times, y = np.cumsum(rng.uniform(0.1, 3, 12)), rng.normal(size=12)
    fitted = CurveSmoother(torch.tensor(times)).fits(
        torch.tensor(y), torch.tensor([smoothing, 1e20], dtype=torch.float64)
    )
    np.testing.assert_allclose(fitted[0], interpolate.make_smoothing_spline(times, y, lam=smoothing)(times), atol=1e-7)
    np.testing.assert_allclose(fitted[1], np.polyval(np.polyfit(times, y, 1), times), atol=1e-9)


@pytest.mark.parametrize("options", [{}, {"criterion": "max_relative", "average": False}, {"signs": "mass_action"}])
def test_enumeration_keeps_the_models_that_score_best_one_by_one(options):
    species = ["Amadori", "Glu", "Fru", "lys_R", "AMP", "Triose"]
    terms = [*species, *itertools.combinations_with_replacement(species, 2)]
    whole = inv.CausalKinetiX(terms=terms, **options).fit(ragged(), "Amadori")
    listed = inv.CausalKinetiX(models=list(itertools.combinations(terms, 3)), **options).fit(ragged(), "Amadori")
    assert whole.exhaustive_
    assert len(whole.models_) < whole.n_scored_ == whole.n_models_ == len(listed.models_) == math.comb(27, 3)
    scores = [model.score for model in whole.models_]
    np.testing.assert_allclose(scores, [model.score for model in listed.models_[: len(scores)]], rtol=1e-7)


@pytest.mark.parametrize(("n", "k"), [(1, 1), (6, 1), (7, 3), (9, 5), (4, 4)])
def test_subsets_come_once_each(n, k):
    found = torch.cat(list(all_subsets(n, k, 4, torch.device("cpu")))).tolist()
    assert sorted(map(tuple, found)) == list(itertools.combinations(range(n), k))


def test_the_hypergeometric_ranking_counts_the_best_models():
    fit = inv.CausalKinetiX(2, terms=TERMS, ranking="hypergeometric").fit(ragged(), "Amadori")
    for name, tail in fit.variable_scores_.items():
        uses = [any(name in term for term in model.terms) for model in fit.models_]
        assert tail == pytest.approx(stats.hypergeom.sf(sum(uses[:4]), 10, sum(uses), 4) if any(uses) else np.inf)
    assert list(fit.variable_scores_.values()) == sorted(fit.variable_scores_.values())


def test_defaults_rank_the_parents_first_and_the_bootstrap_knows_when():
    areas, sure = [], []
    for seed, target in enumerate(inv.zoo.maillard().species, 500):
        study = inv.zoo.maillard_study(target, noise=0.05, seed=seed)
        fit = inv.CausalKinetiX().fit(study.data, target)
        areas.append(auroc(fit, study))
        sure += [(support > 0.9, name in study.parents) for name, support in fit.variable_support_.items()]
    supported, parent = np.array(sure).T
    assert np.mean(areas) > 0.93
    assert parent[supported].mean() > 0.7 > 0.15 > parent[~supported].mean()


def test_rates_are_recovered_from_ragged_data():
    fit = inv.CausalKinetiX(2).fit(ragged(), "Amadori")
    assert dict(zip(fit.best_terms_, fit.coef_, strict=True)) == pytest.approx(inv.zoo.maillard().law("Amadori"), 0.1)
    assert fit.variable_rank_intervals_["Amadori"] == (1, 3)
    assert str(fit.models_[0]) == f"dAmadori/dt = - {-fit.coef_[0]:.4g} * Amadori + {fit.coef_[1]:.4g} * Glu * lys_R"


def test_held_out_coefficients_are_those_of_a_fit_without_the_experiment():
    estimator = inv.CausalKinetiX(models=[TERMS[:4], TERMS[:1]], criterion="absolute")
    best, other = (model.held_out_coefficients[2] for model in estimator.fit(ragged(), "Amadori").models_)
    without = estimator.fit(ragged().query("experiment != 2"), "Amadori")
    np.testing.assert_allclose(other, without.models_[1].coefficients)
    assert (abs(best - without.coef_) < without.std_errors_ / 10).all()  # one step from the fit to all experiments


@pytest.mark.parametrize("scatter", [0.0, 0.1])
def test_a_flat_control_experiment_does_not_decide(scatter, rng):
    data = pd.DataFrame(inv.zoo.maillard_study("Amadori", repetitions=1, seed=1).data)
    control = data.query("experiment == 1").assign(experiment=0)
    control[inv.zoo.maillard().species] = scatter * rng.normal(size=(11, 11))
    fit = inv.CausalKinetiX(2).fit(pd.concat([data, control]), "Amadori")
    assert dict(zip(fit.best_terms_, fit.coef_, strict=True)) == pytest.approx(inv.zoo.maillard().law("Amadori"), 0.15)


def test_copies_constants_and_zeros_are_harmless():
    data = ragged().assign(Twin=ragged().Glu, Level=3.0, Absent=0.0)
    for limit in (10**7, 0):
        fit = inv.CausalKinetiX(max_exhaustive=limit, budget=1000).fit(data, "Amadori")
        assert all(np.isfinite(model.coefficients).all() for model in fit.models_)
        assert fit.variable_scores_["Amadori"] > 0.9
        assert fit.variable_scores_["lys_R"] > 0.9


def test_factors_as_columns_and_as_functions_give_one_class():
    data = inv.zoo.large_study(6, seed=0).data
    columns = inv.CausalKinetiX(factors=["Y", "Z"]).fit(data, "Y")
    functions = inv.CausalKinetiX(factors={"Y": lambda y: y, "Z": lambda y: 2 - y})
    functions.fit({name: values for name, values in data.items() if name != "Z"}, "Y")
    assert columns.n_models_ == functions.n_models_ == math.comb(2 * (1 + 6 + 21), 3)
    assert columns.best_terms_ == functions.best_terms_
    np.testing.assert_allclose(columns.coef_, functions.coef_)
    assert sorted(functions.variable_ranking_) == ["X1", "X2", "X3", "X4", "X5", "X6", "Y"]


def test_signs_bind_only_the_terms_named():
    fit = inv.CausalKinetiX(models=[[("lys_R", "Glu"), "Amadori"]], signs={"Amadori": 1}).fit(ragged(), "Amadori")
    assert fit.coef_[0] != 0 == fit.coef_[1]


@pytest.mark.parametrize(("seed", "signs"), [(900, None), (901, None), (902, "mass_action")])
def test_the_guided_search_finds_one_law_among_nine_billion(seed, signs):
    study = inv.zoo.large_study(60, seed=seed)
    fit = inv.CausalKinetiX(factors=["Y", "Z"], signs=signs, budget=20_000).fit(study.data, "Y")
    assert dict(zip(fit.best_terms_, fit.coef_, strict=True)) == pytest.approx(study.law, rel=0.1)
    assert set(fit.variable_ranking_[:8]) == study.parents
    assert not fit.exhaustive_
    assert "not exhaustive" in fit.summary()


@pytest.mark.parametrize("n_terms", [2, 3, 4])
def test_the_guided_search_agrees_with_enumeration_within_its_budget(n_terms):
    data = inv.zoo.maillard_study("lys_R", 10, seed=4).data
    whole = inv.CausalKinetiX(n_terms).fit(data, "lys_R")
    guided = inv.CausalKinetiX(n_terms, max_exhaustive=0, budget=5000).fit(data, "lys_R")
    assert guided.best_terms_ == whole.best_terms_
    assert 0 < guided.n_sweeps_ <= 5000
    assert len({model.terms for model in guided.models_}) == len(guided.models_)
    assert all(len(set(model.terms)) == n_terms for model in guided.models_)


def test_an_interrupted_search_keeps_its_best_models(monkeypatch):
    add = Shortlist.add

    def add_then_interrupt(self, *arguments):
        add(self, *arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(Shortlist, "add", add_then_interrupt)
    with pytest.warns(inv.NotConvergedWarning, match="interrupted"):
        fit = inv.CausalKinetiX().fit(ragged(), "Amadori")
    assert (fit.status_, fit.exhaustive_) == ("interrupted", False)
    assert 0 < fit.n_scored_ < fit.n_models_


@pytest.mark.parametrize("progress", [True, False])
def test_progress_is_shown_on_request(progress, monkeypatch, capsys):
    monkeypatch.setattr("pyro_invariance.report.progress.DELAY", 0)
    inv.CausalKinetiX(max_exhaustive=0, budget=1000, progress=progress).fit(ragged(), "Amadori")
    assert ("sweeps" in capsys.readouterr().err) == progress


def on_device(device, **options):
    data = {name: torch.tensor(values, device=device) for name, values in inv.zoo.large_study(6, seed=1).data.items()}
    fit = inv.CausalKinetiX(factors={"Y": lambda y: y, "Z": lambda y: 2 - y}, **options).fit(data, "Y")
    return fit.predict(data)


DEVICE_JOBS = [
    {"criterion": "max_relative", "ranking": "hypergeometric", "average": False, "smoothing": 1.0},
    {"max_exhaustive": 0, "budget": 1000, "signs": "mass_action"},
    {"models": [["X1"], [("Z", "X2"), "Y"]]},
]


@pytest.mark.parametrize("options", DEVICE_JOBS)
def test_no_tensor_is_made_on_the_default_device(options):
    expected = on_device("cpu", **options)
    with torch.device("meta"):
        result = on_device("cpu", **options)
    torch.testing.assert_close(result, expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("options", DEVICE_JOBS)
def test_cuda_agrees_with_the_cpu(options):
    result = on_device("cuda", **options)
    assert result.is_cuda
    torch.testing.assert_close(result.cpu(), on_device("cpu", **options), rtol=1e-5, atol=1e-6)
