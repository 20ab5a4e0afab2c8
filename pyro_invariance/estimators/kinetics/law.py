"""A fitted kinetic law, and the trajectories that it predicts."""

from __future__ import annotations

import math
import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.integrate import odeint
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

    def trajectories(
        self, model: KineticModel, coefficients: np.ndarray, runs: Sequence[Run], starts: Sequence[float]
    ) -> list[np.ndarray]:
        """The target at the times of runs whose columns are ``predictors(model)``; NaN once it has diverged.

        All runs are solved together, one interval at a time, so that no step can jump over a pulse in a predictor.
        """
        times = [(run.times - run.times[0]).cpu().numpy() for run in runs]
        # These cubics never overshoot, so amounts stay positive.
        cubics = [
            PchipInterpolator(t, run.values.cpu().numpy()).c if len(t) > 1 else None
            for t, run in zip(times, runs, strict=True)
        ]
        paths = [np.append(start, np.full(len(t) - 1, np.nan)) for start, t in zip(starts, times, strict=True)]
        scales, active = np.maximum(self.scale, np.abs(starts)), list(range(len(runs)))
        for step in range(1, max(map(len, times))):
            if not (active := [j for j in active if step < len(times[j]) and np.isfinite(paths[j][step - 1])]):
                break
            pieces = np.stack([cubics[j][:, step - 1] for j in active], -1)  # type: ignore[index]
            lengths, states = np.array([(times[j][step] - times[j][step - 1], paths[j][step - 1]) for j in active]).T
            ends = self._across(model, coefficients, pieces, lengths, states, scales[active])
            for j, end in zip(active, ends, strict=True):
                paths[j][step] = end
                if np.isnan(end):
                    message = (
                        f"The law diverges in {runs[j]}, which is NaN from time {float(runs[j].times[step]):g} on."
                    )
                    warnings.warn(message, RuntimeWarning, stacklevel=3)
        return paths

    def _across(
        self,
        model: KineticModel,
        coefficients: np.ndarray,
        pieces: np.ndarray,
        lengths: np.ndarray,
        states: np.ndarray,
        scales: np.ndarray,
    ) -> np.ndarray:
        """Each state at the end of its interval. ``pieces`` has shape (powers, predictors, runs)."""
        names, limits = self.predictors(model), _DIVERGED * scales
        used = {name: function for name, function in self.following.items() if any(name in t for t in model.terms)}
        is_undefined = np.zeros(len(states), bool)

        def slopes(state: np.ndarray, share: float) -> np.ndarray:
            time = share * lengths
            values = dict(
                zip(names, ((pieces[0] * time + pieces[1]) * time + pieces[2]) * time + pieces[3], strict=True)
            )
            # Held at twice its limit, a run that explodes cannot stall the others.
            held = torch.from_numpy(state.clip(-2 * limits, 2 * limits))
            values |= {name: evaluate(function, held).numpy() for name, function in used.items()}
            terms = zip(coefficients, model.terms, strict=True)
            total = lengths * sum(rate * math.prod(values[name] for name in term) for rate, term in terms)
            is_undefined[~np.isfinite(total)] = True
            return np.where(is_undefined, 0.0, total)

        with warnings.catch_warnings(action="ignore"):
            solved, report = odeint(
                slopes,
                states,
                [0, 1],
                ml=0,
                mu=0,
                tcrit=[1],
                rtol=1e-7,
                atol=1e-9 * scales,
                mxstep=20_000,
                full_output=True,
            )
        if report["message"] == "Integration successful.":
            return np.where(is_undefined | (abs(solved[1]) > limits), np.nan, solved[1])
        if len(states) == 1:
            return np.array([np.nan])
        alone = ((part[..., [j]] for part in (pieces, lengths, states, scales)) for j in range(len(states)))
        return np.concatenate([self._across(model, coefficients, *parts) for parts in alone])
