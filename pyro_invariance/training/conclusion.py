"""From the end of a search to the Fit that users get, with its warnings."""

from __future__ import annotations

import warnings
from collections.abc import Mapping

from torch import Tensor, nn

from pyro_invariance.inputs.dataset import Dataset
from pyro_invariance.stats.outcomes import NotConvergedWarning, NotIdentifiedWarning, NotInvariantWarning
from pyro_invariance.training.fit import Fit, PathPoint
from pyro_invariance.training.search import Outcome, Search

_WARNINGS = {
    "rejected": NotInvariantWarning,
    "not_converged": NotConvergedWarning,
    "interrupted": NotConvergedWarning,
}


def conclude(model: nn.Module, params: Mapping[str, Tensor], search: Search, outcome: Outcome, data: Dataset) -> Fit:
    path, chosen, problem = search.path, outcome.chosen, search.problem
    notes = [outcome.reason] if outcome.reason else []
    notes += ["The nearest fit was kept."] * (outcome.status == "rejected")
    unknowns = min(len(data.predictors.schema.design_names), len(problem.parameters))
    equations = problem.bound.n_moments
    if search.goal == "causal" and equations is not None and (equations < unknowns or problem.is_network):
        notes.append(
            f"But {equations} linear moment(s) cannot identify this function: the fit is the most predictive "
            "one that meets them, not the causal one. Use HSICPenalty or more instruments."
        )
        warnings.warn(notes[-1].removeprefix("But "), NotIdentifiedWarning, stacklevel=3)
    points = [PathPoint(path.user_weight(c.strength), c.loss, c.penalty, c.p_value) for c in path.candidates]
    fit = Fit(
        model=model,
        status=outcome.status,
        p_value=chosen.p_value,
        weight=path.user_weight(chosen.strength) if outcome.status != "fixed" else float(search.weight or 0.0),
        loss=chosen.loss,
        penalty=chosen.penalty,
        path=tuple(sorted(points)),
        params=params,
        goal=search.goal,
        alpha=search.alpha,
        weight_decay=path.decay,
        holdout_p_value=search.holdout_p_value,
        n_rows=len(problem),
        n_dropped=data.dropped,
        penalty_name=type(problem.penalty).__name__,
        schemas=data.schemas,
        notes=tuple(notes),
    )
    if fit.status in _WARNINGS:
        warnings.warn(fit.conclusion, _WARNINGS[fit.status], stacklevel=3)
    return fit
