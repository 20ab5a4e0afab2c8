"""A fitted kinetic law, and the trajectories that it predicts."""

from __future__ import annotations

import math
import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.integrate import solve_ivp
from scipy.interpolate import PchipInterpolator
from torch import Tensor

from pyro_invariance.estimators.kinetics.runs import Run
from pyro_invariance.estimators.kinetics.scoring import Scorer
from pyro_invariance.estimators.kinetics.terms import Function, Term, Terms, evaluate

_DIVERGED = 1e9


@dataclass(frozen=True, eq=False)
class KineticModel:
    """One candidate law, which prints as its equation. Its terms are tuples of the names that are multiplied."""

    target: str
    terms: tuple[Term, ...]
    coefficients: np.ndarray
    """Fitted to all experiments."""
    score: float
    experiment_scores: dict[Hashable, float]
    """The misfit of each experiment when it is held out."""
    held_out_coefficients: dict[Hashable, np.ndarray]
    """Fitted without each experiment."""

    def __repr__(self) -> str:
        parts = [
            f"{'-' if value < 0 else '+'} " + " * ".join([f"{abs(value):.4g}", *term])
            for value, term in zip(self.coefficients, self.terms, strict=True)
        ]
        return f"d{self.target}/dt = " + " ".join(parts).removeprefix("+ ")


def fit_models(
    scorer: Scorer, models: Tensor, terms: Terms, experiments: Sequence[Hashable]
) -> tuple[list[KineticModel], Tensor, Tensor]:
    """The models from best to worst, with their term numbers and losses in that order."""
    losses, offset = scorer.losses(models), scorer.criterion.offset
    scores, order = scorer.criterion.scores(losses).sort(stable=True)
    models, losses = models[order], losses[order]
    used = models[models < len(terms)].unique()
    names = dict(zip(used.tolist(), terms.named(used), strict=True))
    columns = models.tolist(), scorer.coefficients(models).cpu().numpy(), scores.tolist(), (losses - offset).tolist()
    fitted = []
    for numbers, coefficients, score, misfits in zip(*columns, strict=True):
        own = tuple(names[number] for number in numbers if number in names)
        *held_out, overall = coefficients[:, : len(own)]
        by_experiment = dict(zip(experiments, misfits, strict=True)), dict(zip(experiments, held_out, strict=True))
        fitted.append(KineticModel(terms.variables.target, own, overall, score - offset, *by_experiment))
    return fitted, models, losses


@dataclass(frozen=True)
class Integrator:
    """Solves a law's scalar equation along measured predictors. It never sees a measurement of the target."""

    following: Mapping[str, Function]
    """The variables that are computed from the state."""
    scale: float
    """The size of the target in training."""

    def predictors(self, model: KineticModel) -> list[str]:
        return sorted({name for term in model.terms for name in term} - set(self.following))

    def trajectory(self, model: KineticModel, coefficients: np.ndarray, run: Run, start: float) -> np.ndarray:
        """The target at the times of a run whose columns are ``predictors(model)``; NaN once it has diverged."""
        if len(run.times) == 1:
            return np.array([start])
        names, times = self.predictors(model), (run.times - run.times[0]).cpu().numpy()
        used = {name: function for name, function in self.following.items() if any(name in t for t in model.terms)}
        measured = PchipInterpolator(times, run.values.cpu().numpy())  # never overshoots, so amounts stay positive
        scale = max(self.scale, abs(start))

        def slope(time: float, state: np.ndarray) -> list[float]:
            values = dict(zip(names, measured(time), strict=True))
            values |= {name: float(evaluate(function, torch.from_numpy(state))) for name, function in used.items()}
            return [coefficients @ [math.prod(values[name] for name in term) for term in model.terms]]

        def headroom(_: float, state: np.ndarray) -> float:
            return _DIVERGED * scale - abs(state[0])

        headroom.terminal = True  # type: ignore[attr-defined]
        path = np.append(start, np.full(len(times) - 1, np.nan))
        # One interval at a time, so that no step can jump over a pulse in a predictor.
        for step in range(1, len(times)):
            span = times[step - 1 : step + 1]
            solved = solve_ivp(
                slope, span, path[step - 1 : step], "LSODA", events=headroom, rtol=1e-7, atol=1e-9 * scale
            )
            if solved.status != 0 or not np.isfinite(solved.y[0, -1]):
                message = f"The law diverges in {run}, which is NaN from time {float(run.times[step]):g} on."
                warnings.warn(message, RuntimeWarning, stacklevel=3)
                break
            path[step] = solved.y[0, -1]
        return path
