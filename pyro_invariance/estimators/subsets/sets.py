"""Invariant causal prediction and stabilized regression."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from itertools import compress
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils.validation import check_is_fitted

from pyro_invariance.estimators.subsets.base import MAX_TRAINED_SETS, PLOTTED_SETS, SubsetSearch, describe
from pyro_invariance.estimators.subsets.candidates import Groups, NamedSet
from pyro_invariance.estimators.subsets.conditional import LEAST_OVERLAP
from pyro_invariance.estimators.subsets.linear import LinearSets
from pyro_invariance.estimators.subsets.regressors import CrossFitting, RegressorSets, require_regressor
from pyro_invariance.estimators.subsets.search import near_best
from pyro_invariance.inputs.dataset import answer_like
from pyro_invariance.inputs.labels import read_environments
from pyro_invariance.inputs.seeding import resolve_seed
from pyro_invariance.inputs.settings import Device, require_choice
from pyro_invariance.report.summary import Cells, Summary
from pyro_invariance.stats.outcomes import LowPowerWarning

MAX_LINEAR_SETS = 2**18
_ROBUST_TESTS = ("robust", "mean")
_NO_OVERLAP = (
    "In every set that could be chosen, the environments overlap too little for the test to have power. "
    "Use environments that share values of X, or least squares, which can compare them across a gap."
)


class InvariantSets(RegressorMixin, SubsetSearch):
    """Predict from the most predictive set of covariates S for which y given X^S is the same in all environments.

    If environments do not act on y directly and no hidden cause links y to X, the causes of y are such a set. The
    intersection of the accepted sets then holds only causes, with probability 1 - alpha. After Peters, Bühlmann and
    Meinshausen, "Causal inference by using invariant prediction" (2016), and Pfister, Williams, Peters, Aebersold
    and Bühlmann, "Stabilizing variable selection and regression" (2021).

    Parameters
    ----------
    regressor : scikit-learn regressor, optional
        Fitted to each set, and tested as in :func:`causal_gof`. The default is least squares.
    test : "robust", "mean", "residual" or "chow"
        "robust" tests intercepts and slopes with a sandwich variance, and the spread at like values of the set;
        "mean" leaves the spread out. For 0/1 responses and counts, both accept a logistic or log-linear mean.
        For least squares and Gaussian noise there are also the t- and F-tests of
        causalicp ("residual") and Chow's exact test.
    prediction : "best" or "average"
        Use the best accepted set, or average those that predict about as well (stabilized regression).
    alpha : float
        A set is accepted if its p-value is larger.
    max_size, candidates, screen : optional
        Test only sets of up to so many covariates, these lists of names, or subsets of so many screened covariates.
    groups : {name: columns}, optional
        Columns that enter and leave together, as a factor's dummies always do.
    fallback : int, optional
        If no set is accepted, choose among so many with the largest p-values.
    missing, device, random_state
        As in :class:`HSICX`. Only a regressor and its folds are random.

    Attributes
    ----------
    status_ : "invariant", "unconstrained" (all covariates together pass) or "rejected"
    best_set_, p_value_ : a tuple of names and its p-value; None if there is no estimate
    accepted_sets_, averaged_sets_ : lists of tuples; the second holds the sets that ``predict`` uses
    causal_predictors_ : the intersection of the accepted sets; None if there are none
    variable_p_values_ : {name: the p-value of "this is no cause"}
    coef_, coef_names_, intercept_ : of the prediction, for least squares
    regressors_ : the fitted copies of a regressor, one for each averaged set

    Examples
    --------
    >>> import pyro_invariance as inv
    >>> data = inv.SCM(inv.zoo.stable_blanket()).sample(600, seed=0)
    >>> y, environments = data.pop("Y"), data.pop("E")
    >>> model = InvariantSets().fit(data, y, environments)
    >>> model.best_set_, model.causal_predictors_
    (('X1', 'X2', 'X4'), ('X1', 'X2'))
    """

    _why_rejected = (
        "The environments may act on y directly, a cause of y may be hidden, or the relation may need a more "
        "flexible regressor. To predict all the same, use ShiftRobustRegressor."
    )

    def __init__(
        self,
        regressor: Any = None,
        *,
        test: str = "robust",
        prediction: str = "best",
        alpha: float = 0.05,
        max_size: int | None = None,
        candidates: Iterable[Iterable[str]] | None = None,
        screen: int | None = None,
        groups: Groups | None = None,
        fallback: int | None = None,
        missing: str = "raise",
        device: Device = None,
        random_state: int | None = 0,
    ) -> None:
        self.regressor = regressor
        self.test = test
        self.prediction = prediction
        self.alpha = alpha
        self.max_size = max_size
        self.candidates = candidates
        self.screen = screen
        self.groups = groups
        self.fallback = fallback
        self.missing = missing
        self.device = device
        self.random_state = random_state

    def fit(self, X: Any, y: Any, environments: Any, *, clusters: Any = None) -> Self:
        """Fit to X (n, d), y (n,) and one label for each row: tensors, arrays or tables.

        Rows with the same label in ``clusters`` (n,), such as repeated measurements, may depend on each other.
        """
        self._forget()
        linear = self.regressor is None
        if not linear or clusters is not None:
            require_choice("test, with a regressor or clusters,", self.test, _ROBUST_TESTS)
        require_choice("test", self.test, (*_ROBUST_TESTS, "residual", "chow"))
        require_choice("prediction", self.prediction, ("best", "average"))
        seed = resolve_seed(self.random_state, "random_state")
        data, labels = read_environments(X, ("y", y), environments, self.missing, self.device, clusters=clusters)
        targets = (data.response - data.response.mean())[:, None]
        members, design = self._propose(data, labels, targets, MAX_LINEAR_SETS if linear else MAX_TRAINED_SETS)
        self._intervals: np.ndarray | None = None
        self._notes: list[str] = []
        self.averaged_sets_: list[NamedSet] = []
        if linear:
            names = list(compress(data.design_names, self._kept))
            settled = 0 if self.fallback else 1e-6 * self.alpha  # a ranking needs even the tiny p-values
            sets = LinearSets(design, data, names, labels, len(members), self.alpha, settled)
            if len(eligible := self._search(data, members, self._owners, getattr(sets, self.test))):
                self._keep_linear(sets, eligible, data.design_names)
            self._keep_errors(sets.mean_squares)
        else:
            require_regressor(self.regressor)
            fits = RegressorSets(CrossFitting(self.regressor, design, data, labels, seed), self.test != "mean")
            if len(eligible := self._search(data, members, self._owners, fits.test)):
                self._keep_regressors(fits, eligible)
            self._keep_errors(lambda sets: [float(fits.losses[tuple(np.flatnonzero(own))].mean()) for own in sets])
        tested, covariates = self._tested, self._covariates
        common = members[tested.accepted].all(0, keepdims=True)
        self.causal_predictors_ = covariates.named(common)[0] if self.accepted_sets_ else None
        self.variable_p_values_ = dict(zip(covariates.names, tested.covariate_p_values().tolist(), strict=True))
        return self

    def _keep_errors(self, errors_of: Callable[[np.ndarray], Iterable[float]]) -> None:
        """Those of the sets that ``plot`` shows: in training for least squares, and cross-validated for a regressor."""
        shown = self._top(PLOTTED_SETS)[0]
        members = np.array([[name in own for name in self._covariates.names] for own in shown])
        self._errors = dict(zip(shown, errors_of(members[:, self._owners]), strict=True))

    def _keep_linear(self, sets: LinearSets, eligible: np.ndarray, names: list[str]) -> None:
        members = self._tested.members[eligible]
        columns = members[:, self._owners]
        errors = sets.mean_squares(columns)
        best = sets.best(columns, errors)
        used = np.arange(len(eligible)) == best
        if self.prediction == "average":
            used |= errors <= sets.cutoff(columns[errors.argmin()])
        self._choose(eligible[best])
        self.averaged_sets_ = self._covariates.named(members[used])
        self.coef_, self.coef_names_ = np.zeros(len(names)), np.array(names, dtype=object)
        self.coef_[self._kept], self.intercept_ = sets.average(columns[used])
        if self.accepted_sets_:
            self._intervals = np.zeros((len(names), 2))
            self._intervals[self._kept] = sets.intervals(columns, self.alpha, self.test in _ROBUST_TESTS)

    def _keep_regressors(self, fits: RegressorSets, eligible: np.ndarray) -> None:
        members = self._tested.members[eligible]
        columns = [tuple(flags.nonzero()[0].tolist()) for flags in members[:, self._owners]]
        # A set that gives the environment away passes whether or not it is invariant, so it is a last resort.
        vetted = np.array([fits.overlaps[own] >= LEAST_OVERLAP for own in columns])
        if not vetted.any():
            self._notes.append(_NO_OVERLAP)
            warnings.warn(_NO_OVERLAP, LowPowerWarning, stacklevel=3)
        elif not vetted.all():
            self._notes.append(f"{(~vetted).sum()} sets were not used to predict: their environments hardly overlap.")
            eligible, members, columns = eligible[vetted], members[vetted], list(compress(columns, vetted))
        good = list(near_best(members.sum(1), lambda position: fits.losses[columns[position]]))
        used = good if self.prediction == "average" else good[:1]
        self._choose(eligible[good[0]])
        self.averaged_sets_ = self._covariates.named(members[used])
        self.regressors_ = [fits.crossing.fit(list(columns[position])) for position in used]
        self._columns = members[used][:, self._covariates.owners]

    def predict(self, X: Any) -> Any:
        """Predictions of shape (n,): a tensor for tensors, else a NumPy array. Named columns go by name."""
        design = self._read_new(X)
        if hasattr(self, "coef_"):
            return answer_like(design @ design.new_tensor(self.coef_) + self.intercept_, X)
        rows, models = design.detach().cpu().numpy(), zip(self.regressors_, self._columns, strict=True)
        predictions = [np.ravel(model.predict(rows[:, columns])) for model, columns in models]
        return answer_like(design.new_tensor(np.mean(predictions, axis=0)), X)

    @property
    def defining_sets_(self) -> list[NamedSet]:
        """The minimal sets that meet every accepted set. Each holds a cause, even if the intersection is empty."""
        check_is_fitted(self)
        return self._covariates.named(self._tested.defining_sets())

    def conf_int(self) -> np.ndarray:
        """Intervals for the causal coefficients, as rows of (low, high) in the order of ``coef_names_``.

        Each is the hull, over the accepted sets, of the least-squares interval at level alpha / 2, or of the point 0
        for a set without the column. Its errors are robust unless the test is a Gaussian one.
        """
        check_is_fitted(self)
        if self._intervals is None:
            raise ValueError("Intervals need least squares (regressor=None) and at least one accepted set.")
        return self._intervals.copy()

    def summary(self) -> Summary:
        """The outcome, the evidence on each covariate and the leading sets, as text and (in a notebook) as tables."""
        check_is_fitted(self)
        facts = {"causal predictors": describe(self.causal_predictors_), "test": self.test}
        if self.prediction == "average":
            facts["sets averaged"] = str(len(self.averaged_sets_))
        tables: list[Cells] = [[("covariate", 'p-value of "no cause"'), *self.variable_p_values_.items()]]
        if hasattr(self, "coef_"):
            header = ["term", "predictive coefficient"]
            columns = [[*self.coef_names_, "intercept"], [*self.coef_, self.intercept_]]
            if self._intervals is not None:
                header.append("causal interval")
                columns.append([*(f"[{low:.4g}, {high:.4g}]" for low, high in self._intervals), ""])
            tables.append([header, *zip(*columns, strict=True)])
        return self._summarise("Invariant sets", facts, tables, self._notes)
