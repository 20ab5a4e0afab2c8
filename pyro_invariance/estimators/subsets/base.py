"""What the estimators that search over subsets share: the candidates, the outcome, and its report."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from pyro_invariance.estimators.base import Estimator
from pyro_invariance.estimators.subsets import candidates as candidate_sets
from pyro_invariance.estimators.subsets.candidates import Covariates, Groups, NamedSet
from pyro_invariance.estimators.subsets.figures import plot_sets
from pyro_invariance.estimators.subsets.search import SetTest, search
from pyro_invariance.inputs.dataset import Dataset, read_design
from pyro_invariance.inputs.labels import Labels
from pyro_invariance.inputs.settings import require_count, require_number
from pyro_invariance.report.summary import Cells, Summary, describe_rows, summarise
from pyro_invariance.stats.outcomes import NotInvariantWarning, Status

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_COLUMNS = 1000
PLOTTED_SETS = 16
MAX_TRAINED_SETS = 2**10
"""The limit where each set needs a regressor or network of its own."""


class SubsetSearch(Estimator):
    alpha: float
    max_size: int | None
    candidates: Iterable[Iterable[str]] | None
    screen: int | None
    groups: Groups | None
    fallback: int | None
    _why_rejected: str

    def _propose(self, data: Dataset, environments: Labels, targets: Tensor, limit: int) -> tuple[np.ndarray, Tensor]:
        """The sets to test, and the columns of the design that remain after any screening for the targets."""
        require_number("alpha", self.alpha, below=1)
        if self.fallback is not None:
            require_count("fallback", self.fallback)
        self._covariates = covariates = Covariates.of(data.predictors.schema, self.groups)
        among = np.ones(len(covariates.names), dtype=bool)
        if self.candidates is not None:
            if self.max_size is not None or self.screen is not None:
                raise ValueError("candidates lists the sets to test, so max_size and screen must be None.")
            members = candidate_sets.given_sets(covariates, self.candidates, limit)
        else:
            count = len(among) if self.screen is None else min(len(among), require_count("screen", self.screen))
            largest = candidate_sets.require_few_sets(count, self.max_size, limit)
            if count < len(among):
                among = candidate_sets.screen(covariates, data.design(), targets, count)
            members = candidate_sets.all_sets(among, min(largest, among.sum()))
        self._kept = among[covariates.owners]
        if self._kept.sum() > MAX_COLUMNS:
            raise ValueError(
                f"X has {self._kept.sum():,} columns once labels are dummies, past the limit of {MAX_COLUMNS:,} for "
                "a search over subsets. Merge categories, drop columns or pass screen=."
            )
        self._owners = covariates.owners[self._kept]
        self._schemas, self._sizes = data.schemas, (len(data.response), len(environments))
        return members, data.design() if self._kept.all() else data.design()[:, self._kept]

    def _search(self, data: Dataset, members: np.ndarray, owners: np.ndarray, test: SetTest) -> np.ndarray:
        """Test the sets, and give the positions of those that may be chosen from."""
        self._tested = tested = search(members, owners, test, self.alpha, data.response.device)
        self._remember_columns(data)
        accepted = tested.accepted
        self.accepted_sets_ = self._covariates.named(members[accepted])
        self._errors: dict[NamedSet, float] = {}
        self.best_set_: NamedSet | None = None
        self.p_value_: float | None = None
        self.status_: Status = "rejected"
        if len(accepted):
            self.status_ = "unconstrained" if members[accepted[-1]].all() else "invariant"
            return accepted
        warnings.warn(self._rejection(), NotInvariantWarning, stacklevel=3)
        return np.sort(tested.top(self.fallback or 0))

    def _choose(self, position: int) -> None:
        (self.best_set_,) = self._covariates.named(self._tested.members[[position]])
        self.p_value_ = float(self._tested.p_values[position])

    def _rejection(self) -> str:
        outcome = (
            f"The fit was chosen among the {self.fallback} with the largest p-values, without guarantee."
            if self.fallback
            else "There is no estimate; fallback=1 would use the set with the largest p-value, without guarantee."
        )
        return (
            f"No invariant set was found: the largest p-value is {self._tested.p_values.max():.2g}. "
            f"{self._why_rejected} An invariant set also fails {100 * self.alpha:g}% of the time. {outcome}"
        )

    def _read_new(self, X: Any) -> Tensor:
        """The whole design of new rows, if there is a set to apply to them."""
        check_is_fitted(self)
        if self.best_set_ is None:
            raise ValueError(self._rejection())
        return read_design(X, None, self._schemas)

    @property
    def set_p_values_(self) -> dict[NamedSet, float]:
        """The p-value of every set tested, the smallest sets first."""
        check_is_fitted(self)
        return dict(zip(self._covariates.named(self._tested.members), self._tested.p_values.tolist(), strict=True))

    def _top(self, count: int) -> tuple[list[NamedSet], np.ndarray]:
        """The sets with the largest p-values, and the best one in any case."""
        top = self._tested.top(count)
        sets, p_values = self._covariates.named(self._tested.members[top]), self._tested.p_values[top]
        if self.best_set_ is not None and self.best_set_ not in sets:
            sets[-1], p_values[-1] = self.best_set_, self.p_value_
        return sets, p_values

    def plot(self, ax: Axes | None = None) -> Axes:
        """The sets with the largest p-values, with the best one marked."""
        check_is_fitted(self)
        sets, p_values = self._top(PLOTTED_SETS)
        errors, chosen = list(map(self._errors.get, sets)), [own == self.best_set_ for own in sets]
        return plot_sets(list(map(describe, sets)), p_values, errors, chosen, self.alpha, ax)

    def _summarise(self, title: str, facts: Mapping[str, Any], tables: Sequence[Cells], notes: list[str]) -> Summary:
        (n, environments), members = self._sizes, self._tested.members
        facts = {
            "status": self.status_,
            "best set": describe(self.best_set_),
            **facts,
            "sets accepted": f"{len(self.accepted_sets_):,} of {len(members):,} at level {self.alpha:g}",
            "rows": describe_rows(n, self.n_dropped_),
            "environments": environments,
        }
        sets, p_values = self._top(8)
        ranking = [("set", "p-value"), *zip(map(describe, sets), p_values, strict=True)]
        return summarise(title, facts, [*tables, ranking], [self._conclusion(), *self._caveats(), *notes])

    def _conclusion(self) -> str:
        if self.status_ == "rejected":
            return self._rejection()
        if self.status_ == "unconstrained":
            return "The set of all covariates passes the test, which may only mean that it has little power."
        return "The test accepts the best set. That keeps it as a candidate, and is no proof that it is invariant."

    def _caveats(self) -> list[str]:
        notes = []
        if () in self.accepted_sets_:
            notes.append("The empty set is accepted: the environments are too small or too alike to single out causes.")
        if not self._kept.all():
            notes.append("Covariates were screened. If that dropped a cause of the response, no guarantee holds.")
        elif len(self._tested.members) < 2 ** len(self._covariates.names):
            notes.append("Not all sets were tested. The guarantees assume that the set of causes was among them.")
        return notes


def describe(names: NamedSet | None) -> str:
    return "none" if names is None else "{" + ", ".join(map(str, names)) + "}"
