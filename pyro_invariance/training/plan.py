"""Every "auto" of a Trainer, resolved in one place, with its reason."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import torch

from pyro_invariance.inputs.table import listed
from pyro_invariance.penalties.base import Penalty
from pyro_invariance.penalties.kernel_moment import KernelMomentPenalty
from pyro_invariance.report.summary import Report, Summary, summarise
from pyro_invariance.training.constants import (
    CLASSIFIER_ROWS,
    FEW_PARAMETERS,
    MOST_ENVIRONMENTS,
    MOST_PARAMETERS,
    MOST_TIES,
)
from pyro_invariance.training.moved import Moved
from pyro_invariance.training.problem import CONDITIONAL_MEAN, INDEPENDENCE, Problem
from pyro_invariance.training.solvers import FullBatch, Solver, Stepwise

if TYPE_CHECKING:
    from pyro_invariance.training.trainer import Trainer

EVIDENCE, HELD_OUT_LOSS = "evidence", "held-out loss"
_IN_EVERY_ENVIRONMENT = KernelMomentPenalty(kernel="discrete")


class Choice(NamedTuple):
    choice: str
    reason: str


class PlanTable(Report, Mapping[str, Choice]):
    """For each part of a fit, what was chosen and why. It prints as a table."""

    def __init__(self, choices: Mapping[str, Choice]) -> None:
        self._choices = dict(choices)

    def __getitem__(self, part: str) -> Choice:
        return self._choices[part]

    def __iter__(self) -> Iterator[str]:
        return iter(self._choices)

    def __len__(self) -> int:
        return len(self._choices)

    def noting(self, part: str, choice: str, reason: str) -> PlanTable:
        return PlanTable({**self, part: Choice(choice, reason)})

    def summary(self) -> Summary:
        return summarise("Plan", {part: f"{choice}: {reason}" for part, (choice, reason) in self.items()})


@dataclass(frozen=True)
class Plan:
    goal: str
    alpha: float
    penalty: Penalty
    may_weaken: bool
    """Whether the conditional mean may take the place of independence."""
    moved: Moved | None
    """None where nothing depends on it."""
    has_allowance: bool
    decay: float | str
    """A number, or what chooses the prior."""
    solver: Solver
    weight: float | None
    """As given by the user."""
    least: float
    most: float
    """The weights that the test may choose between, on the scale of :class:`Objective`."""
    averages: bool
    table: PlanTable

    @classmethod
    def of(cls, settings: Trainer, problem: Problem, goal: str) -> Plan:
        n, choices = len(problem), {"loss": Choice(problem.loss.name, f"the residual is {problem.loss.residual_name}")}
        if problem.is_network and n < 28:
            raise ValueError(f"Too few rows: a network needs at least 28, but got {n}. Use a linear model.")
        penalty, choices["penalty"] = _penalty(settings, problem)
        problem.bind(penalty)  # bad instruments are refused before any training
        width = len(problem.rows.predictors.sample.schema.design_names)
        is_asked = penalty.invariance and settings.weight != 0 and width <= MOST_PARAMETERS
        is_asked = is_asked and (problem.loss.is_additive or goal == "causal")
        moved = Moved.of(problem.rows, problem.held.rows, goal == "causal") if is_asked else None
        choices["allowance"] = _allowance(settings, problem, penalty, moved)
        has_allowance = choices["allowance"].choice == "on"
        solver, choices["solver"] = _solver(settings, problem)
        decay, choices["prior"] = _decay(settings, problem, solver)
        least, most, choices["weight"] = _weights(problem, penalty, goal, has_allowance)
        weight = None if isinstance(settings.weight, str) else float(settings.weight)
        is_causal = goal == "causal" and problem.loss.is_additive
        averages = bool(is_causal and moved and problem.tangents and not (problem.is_flexible or problem.pilot))
        choices["estimate"] = (
            Choice("mean of the quasi-posterior", "few parameters can be weakly identified, with several minima")
            if averages
            else Choice("minimum", "only a causal fit of few parameters is averaged")
        )
        parts = moved, has_allowance, decay, solver, weight, least, most, averages
        return cls(goal, settings.alpha, penalty, settings.penalty is None, *parts, PlanTable(choices))

    @property
    def leans_to_ordinary(self) -> bool:
        """Whether an ordinary fit that passes is the answer. Without a moved predictor, any other only adds noise."""
        return self.goal == "prediction" or (self.moved is not None and not len(self.moved.columns))

    @property
    def has_mixes(self) -> bool:
        """Whether some mixes of the moved predictors may be unmoved, and so free to predict."""
        return bool(
            self.goal == "prediction" and self.moved and len(self.moved.columns) > 1 and not self.moved.reduction
        )

    def noting(self, part: str, choice: str, reason: str) -> Plan:
        return replace(self, table=self.table.noting(part, choice, reason))


def _penalty(settings: Trainer, problem: Problem) -> tuple[Penalty, Choice]:
    if settings.penalty is not None:
        return settings.penalty, Choice(type(settings.penalty).__name__, "given")
    instruments = problem.held.rows.instruments.sample.values
    if problem.loss.takes_labels and instruments.shape[1] == 1 and len(instruments.unique()) <= MOST_ENVIRONMENTS:
        return _IN_EVERY_ENVIRONMENT, Choice("KernelMomentPenalty", "each value of the instrument is an environment")
    if not problem.loss.is_additive:
        return CONDITIONAL_MEAN, Choice("KernelMomentPenalty", "the spread of this residual follows the prediction")
    n = len(problem.held)
    counts = [column.unique(return_counts=True)[1] for column in problem.held.response.reshape(n, -1).T]
    if (ties := max(float((count * (count - 1)).sum()) for count in counts) / (n * (n - 1))) > MOST_TIES:
        reason = f"{ties:.0%} of all pairs of rows tie in y, so its noise cannot be independent of the instruments"
        return CONDITIONAL_MEAN, Choice("KernelMomentPenalty", reason)
    return INDEPENDENCE, Choice("HSICPenalty", "independence, unless the checks speak against it")


def _allowance(settings: Trainer, problem: Problem, penalty: Penalty, moved: Moved | None) -> Choice:
    if settings.allowance is False or settings.weight == 0:
        return Choice("off", "given" if settings.allowance is False else "the weight is zero")
    obstacles = {
        "it needs the squared error": not problem.loss.is_squared,
        "it needs the full-batch solver": settings.optimizer or settings.lr or settings.batch_size,
        "it needs a penalty on independence or on the conditional mean": not penalty.invariance,
        f"it covers at most {MOST_PARAMETERS:,} columns": moved is None,
    }
    if obstacle := next((reason for reason, applies in obstacles.items() if applies), None):
        if settings.allowance is True:
            raise ValueError(f'allowance=True cannot be met: {obstacle}. Pass "auto" or False.')
        return Choice("off", obstacle)
    assert moved is not None
    if not len(moved.columns):
        return Choice("off", "the instruments visibly move no predictor")
    if settings.allowance == "auto" and not (problem.is_flexible or len(moved.unmoved) or moved.reduction):
        return Choice("off", "the penalty alone can fit so few parameters")
    names = problem.rows.predictors.sample.schema.design_names
    what = "many columns" if moved.reduction else listed([names[column] for column in moved.columns.tolist()])
    return Choice("on", f"the instruments move {what}")


def _weights(problem: Problem, penalty: Penalty, goal: str, has_allowance: bool) -> tuple[float, float, Choice]:
    """The loss always counts for a row or so, or a penalty that is free of scale would be beaten by noise."""
    rows = FEW_PARAMETERS if problem.is_network and not has_allowance else 1.0 if goal == "causal" else 0.1
    most = max(1.0, len(problem) / rows)
    if goal == "causal":
        return most, most, Choice("auto", "the loss only breaks ties")
    if penalty.invariance is None:
        return 0.0, most, Choice("auto", "the least that the test accepts")
    if problem.loss.takes_labels:
        reason = f"the least that the test accepts, if the loss counts for at most {CLASSIFIER_ROWS} rows"
        return min(most, len(problem) / CLASSIFIER_ROWS), most, Choice("auto", reason)
    # The edge of a lenient test is a poor estimate. At this weight both bias and noise vanish as n grows.
    reason = "the least that the test accepts, if the loss counts for at most sqrt(n) rows"
    return min(most, len(problem) ** 0.5), most, Choice("auto", reason)


def _solver(settings: Trainer, problem: Problem) -> tuple[Solver, Choice]:
    if settings.optimizer or settings.lr or settings.batch_size:
        name = getattr(settings.optimizer or torch.optim.Adam, "__name__", "your optimiser")
        return Stepwise(settings.optimizer, settings.lr, settings.epochs, settings.batch_size), Choice(name, "given")
    if problem.tangents is None:
        return FullBatch(settings.epochs), Choice("L-BFGS", "the function's Jacobian would cost too much")
    return FullBatch(settings.epochs), Choice("Gauss-Newton", f"{len(problem.parameters)} parameters are few enough")


def _decay(settings: Trainer, problem: Problem, solver: Solver) -> tuple[float | str, Choice]:
    if settings.weight_decay != "auto":
        return float(settings.weight_decay), Choice(f"weight decay {settings.weight_decay:.3g}", "given")
    if not problem.is_network:
        return 0.0, Choice("none", "the function has few parameters, or is linear in them")
    if solver.is_exact and problem.tangents and problem.loss.is_squared:
        return EVIDENCE, Choice("a variance for each input and layer", "by the marginal likelihood")
    return HELD_OUT_LOSS, Choice("weight decay", "by the loss on a held-out quarter of the rows")
