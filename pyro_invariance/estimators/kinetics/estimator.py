"""The estimator."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from scipy.special import stdtrit
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from pyro_invariance.estimators.base import Estimator
from pyro_invariance.estimators.kinetics import ranking as rankings
from pyro_invariance.estimators.kinetics.describe import describe
from pyro_invariance.estimators.kinetics.design import Design
from pyro_invariance.estimators.kinetics.figures import plot_trajectories
from pyro_invariance.estimators.kinetics.guided import MIN_BUDGET
from pyro_invariance.estimators.kinetics.law import Integrator, KineticModel, fit_models
from pyro_invariance.estimators.kinetics.prediction import Predictor
from pyro_invariance.estimators.kinetics.rates import PaddedCurves, refitted
from pyro_invariance.estimators.kinetics.runs import read_study, replicates
from pyro_invariance.estimators.kinetics.scoring import CRITERIA, Scorer
from pyro_invariance.estimators.kinetics.search import LawSearch, affordable
from pyro_invariance.estimators.kinetics.shortlist import Shortlist
from pyro_invariance.estimators.kinetics.terms import Function, Terms, Variables
from pyro_invariance.inputs.dataset import answer_like
from pyro_invariance.inputs.seeding import resolve_seed
from pyro_invariance.inputs.settings import Device, as_names, require_choice, require_count, require_number
from pyro_invariance.report.summary import Summary
from pyro_invariance.rows.private import Private

if TYPE_CHECKING:
    from matplotlib.axes import Axes

KEPT_MODELS = 2000
MAX_TERMS = 8


class CausalKinetiX(Estimator):
    """Rank kinetic laws ``dY/dt = sum_j b_j phi_j(X)`` by how well they hold in experiments they were not fitted to.

    A smoother of the held-out target is forced to have the slopes that the law predicts, and its misfit is the
    score. It assumes that no experiment changes the target's law, and that the species in it are measured.
    After Pfister, Bauer and Peters, "Learning stable and predictive structures in kinetic systems", PNAS, 2019.

    Parameters
    ----------
    n_terms, degree : int
        A model has ``n_terms`` terms, each a product of up to ``degree`` species.
    factors : names, or {name: function of the target as a tensor}, optional
        Each term takes exactly one, which does not count towards the degree.
    terms, models : lists, optional
        The terms to choose from, or the models to compare, instead. A term is a name or a tuple of names.
    signs : "mass_action" or {term: 1 or -1}, optional
        Under mass action, terms that hold the target are losses and all others gains.
    criterion : "geometric", "absolute", "relative", "max_absolute" or "max_relative"
        The first is the geometric mean over experiments of the mean squared misfit; the others are as published.
    ranking : "weighted" or "hypergeometric"
        Rank species by the weight of the models that use them, or as published.
    average : bool
        Average the repetitions that share their times.
    smoothing : "auto", number, or dict by experiment or (experiment, repetition)
        The weight of the splines' roughness. By default it is cross-validated for each curve.
    max_exhaustive, budget : int
        Up to ``max_exhaustive`` models are all scored. A larger class is searched with at most ``budget``
        sweeps, each of which tries every term as the next one of a partial model.
    missing, device, progress
        As in :class:`Trainer`.
    random_state : int or None
        Seeds the bootstrap. The search is not random.

    Attributes
    ----------
    models_, best_terms_, coef_, std_errors_
        The best :class:`KineticModel` objects in order, and the first one's terms and coefficients. Only those are
        refitted to the trajectories; the other models keep the rougher ones of the search.
    variable_ranking_
        All species, best first. ``variable_scores_`` maps each to its weight or hypergeometric tail.
    variable_support_, variable_rank_intervals_
        Over resamples of the experiments: how often the best model uses a species, and 90% of its ranks.
    exhaustive_, n_models_, n_scored_, n_sweeps_, status_
        Whether every model was scored, the size of the class, and the work done.

    Examples
    --------
    >>> from pyro_invariance import zoo
    >>> study = zoo.maillard_study("Amadori", seed=0)
    >>> fit = CausalKinetiX(n_terms=2).fit(study.data, target="Amadori")
    >>> fit.best_terms_, sorted(fit.variable_ranking_[:3])
    ([('Amadori',), ('Glu', 'lys_R')], ['Amadori', 'Glu', 'lys_R'])
    """

    def __init__(
        self,
        n_terms: int = 3,
        degree: int = 2,
        factors: str | Sequence[str] | Mapping[str, Function] | None = None,
        *,
        terms: Sequence[Any] | None = None,
        models: Sequence[Sequence[Any]] | None = None,
        signs: str | Mapping[Any, int] | None = None,
        criterion: str = "geometric",
        ranking: str = "weighted",
        average: bool = True,
        smoothing: float | Mapping[Any, float] | str = "auto",
        max_exhaustive: int = 30_000_000,
        budget: int = 300_000,
        missing: str = "raise",
        device: Device = None,
        random_state: int | None = 0,
        progress: bool = True,
    ) -> None:
        self.n_terms = n_terms
        self.degree = degree
        self.factors = factors
        self.terms = terms
        self.models = models
        self.signs = signs
        self.criterion = criterion
        self.ranking = ranking
        self.average = average
        self.smoothing = smoothing
        self.max_exhaustive = max_exhaustive
        self.budget = budget
        self.missing = missing
        self.device = device
        self.random_state = random_state
        self.progress = progress

    def fit(
        self,
        data: Any,
        target: str,
        time: str = "time",
        experiment: str = "experiment",
        repetition: str | None = "repetition",
    ) -> Self:
        """Fit to a long table with a row per time of each run, in any order. All other columns are species."""
        self._forget()
        require_choice("criterion", self.criterion, CRITERIA)
        require_choice("ranking", self.ranking, ("weighted", "hypergeometric"))
        require_choice("average", self.average, (True, False))
        require_count("budget", self.budget, MIN_BUDGET)
        require_number("max_exhaustive", self.max_exhaustive, zero=True)
        seed = resolve_seed(self.random_state, "random_state")
        keys, species, runs, dropped = read_study(data, target, time, experiment, repetition, self.missing, self.device)
        variables = Variables(species, target, self.factors)
        curves = replicates(runs) if self.average else [[run] for run in runs]
        terms, listed, size = self._class(variables, sum(len(group[0].times) for group in curves), runs[0].times.device)
        signs = terms.signs(self.signs)
        scorer = Scorer(
            Design.build(curves, terms, self.smoothing, self.criterion != "geometric"), self.criterion, signs
        )
        search, models = self._search(scorer, listed, size)

        experiments = list(dict.fromkeys(run.experiment for run in runs))
        self.models_, models, losses = fit_models(scorer, models, terms, experiments)
        self._rank(scorer, terms, models, losses, seed)
        self.status_ = "interrupted" if search.interrupted else "fixed"
        self.n_models_ = math.comb(len(terms), size) if listed is None else len(listed)
        self.n_scored_, self.n_sweeps_ = search.shortlist.seen, search.sweeps
        self.exhaustive_ = not (search.sweeps or search.interrupted)
        self.n_features_in_, self.n_dropped_ = len(species), dropped
        self.feature_names_in_ = np.array(species, dtype=object)
        measured = torch.cat([run.values for run in runs])
        scale = float(measured[:, species.index(target)].abs().max())
        following, best = variables.following_target(measured), self.models_[0]
        self.predictor_ = Predictor(keys, species, Private(runs), Integrator(following, scale))
        self._sizes = len(measured), len(runs)

        own_signs = np.zeros(len(best.terms)) if signs is None else signs[models[0, : len(best.terms)]].cpu().numpy()
        trajectories = PaddedCurves.of(best, curves, species, following, scorer.design.noise.cpu().numpy())
        self.models_[0], self.std_errors_ = refitted(best, trajectories, scorer.design, own_signs)
        self.best_terms_, self.coef_ = list(best.terms), self.models_[0].coefficients
        return self

    def conf_int(self, alpha: float = 0.05) -> np.ndarray:
        """Intervals for ``coef_``, as rows of (low, high). They take the best law's terms as given."""
        check_is_fitted(self)
        reach = stdtrit(len(self.models_[0].experiment_scores) - 1, require_number("alpha", alpha, below=1) / 2)
        return self.coef_[:, None] + np.outer(self.std_errors_, [reach, -reach])

    def _class(self, variables: Variables, rows: int, device: torch.device) -> tuple[Terms, Tensor | None, int]:
        """The terms, the models if the user listed them, and the most terms in a model."""
        if self.models is not None:
            models = [as_names(model) for model in self.models]
            if self.terms is not None or not all(models):
                raise ValueError("models must be lists of at least one term each, and cannot be combined with terms.")
            terms = Terms.given(variables, [term for model in models for term in model], "models", rows, device)
            listed = terms.number_models(models)
            size = listed.shape[1]
        else:
            listed, size = None, require_count("n_terms", self.n_terms)
            if self.terms is None:
                terms = Terms.mass_action(variables, require_count("degree", self.degree), rows, device)
            else:
                terms = Terms.given(variables, as_names(self.terms), "terms", rows, device)
        if size > min(len(terms), MAX_TERMS):
            raise ValueError(
                f"A model has {size} terms, but the class has {len(terms):,} and the limit is {MAX_TERMS}. Use fewer."
            )
        return terms, listed, size

    def _search(self, scorer: Scorer, listed: Tensor | None, size: int) -> tuple[LawSearch, Tensor]:
        complete = listed is None and affordable(scorer, size, self.max_exhaustive)
        kept = KEPT_MODELS if listed is None else len(listed)
        if self.ranking == "hypergeometric":
            if not complete:
                raise ValueError(
                    'ranking="hypergeometric" needs the scores of all models of n_terms terms. '
                    "Use the weighted ranking, or a class (not a list of models) within max_exhaustive."
                )
            kept = max(kept, scorer.design.n_terms)
        search = LawSearch(scorer, Shortlist(kept), self.progress)
        return search, search.run(size, listed, None if complete else self.budget)

    def _rank(self, scorer: Scorer, terms: Terms, models: Tensor, losses: Tensor, seed: int) -> None:
        uses, species = terms.species_in(models), terms.variables.species
        if self.ranking == "weighted":
            importance, ties = rankings.weighted(uses), np.array(species)
        else:
            importance, ties = rankings.hypergeometric(uses, terms, models.shape[1]), np.arange(len(species))
        ranking = rankings.Ranking.of(losses, uses, scorer.criterion, importance, ties, seed)
        names = self.variable_ranking_ = [species[number] for number in ranking.order]
        self.variable_scores_ = dict(zip(names, ranking.importance.tolist(), strict=True))
        self.variable_support_ = dict(zip(names, ranking.support.tolist(), strict=True))
        self.variable_rank_intervals_ = dict(zip(names, map(tuple, ranking.intervals.tolist()), strict=True))

    def predict(self, data: Any, *, initial: Any = None, model: KineticModel | None = None) -> Any:
        """The target in each row of a long table, by integrating the best law or another of ``models_``.

        Each run starts from ``initial``, a number or a dict as for ``smoothing``, or else from the target in its
        first row. No other value of the target is read, and factors that follow it are computed from the state.
        """
        check_is_fitted(self)
        return answer_like(self.predictor_.predict(model or self.models_[0], data, initial), data)

    def summary(self) -> Summary:
        """The best laws and species, as text and (in a notebook) as tables."""
        check_is_fitted(self)
        return describe(self)

    def plot(
        self,
        ax: Axes | None = None,
        *,
        data: Any = None,
        experiment: Hashable = None,
        model: KineticModel | None = None,
    ) -> Axes:
        """The measured target and its trajectories under the best law or another, in all experiments or in one.

        For the training data, a held-out trajectory has coefficients fitted without its experiment.
        For new ``data``, the trajectories are those of :meth:`predict`.
        """
        check_is_fitted(self)
        model = model or self.models_[0]
        curves = self.predictor_.trajectories(model, data, experiment)
        return plot_trajectories(curves, self.predictor_.keys.time, model.target, ax)
