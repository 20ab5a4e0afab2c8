"""The rates of one law, fitted to the trajectories.

The search puts the measured target into the terms, where its noise draws the rates towards zero. Here the target comes
from integrating the law, and each curve's starting value is estimated too.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.interpolate import PchipInterpolator
from scipy.special import exprel

from pyro_invariance.estimators.kinetics.design import Design
from pyro_invariance.estimators.kinetics.law import KineticModel
from pyro_invariance.estimators.kinetics.runs import Run
from pyro_invariance.estimators.kinetics.terms import Function, evaluate

_STEPS = 64
"""The integration takes about this many along a curve, and at least one between two times."""
_MOST_ROUNDS = 30
_NUDGE = 1e-6  # of difference quotients: far above rounding, far below any curvature


@dataclass(frozen=True)
class PaddedCurves:
    """All curves side by side. A short one is padded with steps of length zero and points of weight zero."""

    terms: Sequence[Sequence[Function]]
    """For each term, its factors that are computed from the target."""
    measured: np.ndarray
    """(steps, terms, curves): the product of each term's other factors, in the middle of each step."""
    lengths: np.ndarray
    """(steps, curves)"""
    target: np.ndarray
    weights: np.ndarray
    """(times, curves), as is the target."""

    @classmethod
    def of(
        cls,
        model: KineticModel,
        groups: Sequence[Sequence[Run]],
        species: Sequence[str],
        following: Mapping[str, Function],
        noise: np.ndarray,
    ) -> PaddedCurves:
        count = max(len(runs[0].times) for runs in groups)
        parts = -(-_STEPS // (count - 1))
        measured = np.zeros(((count - 1) * parts, len(model.terms), len(groups)))
        lengths, (target, weights) = np.zeros_like(measured[:, 0]), np.zeros((2, count, len(groups)))
        used = sorted({model.target, *(name for term in model.terms for name in term if name not in following)})
        for curve, runs in enumerate(groups):
            times = (runs[0].times - runs[0].times[0]).cpu().numpy()
            values = (
                torch.stack([run.values[:, [species.index(name) for name in used]] for run in runs], 1).cpu().numpy()
            )
            steps = np.repeat(np.diff(times) / parts, parts)
            between = PchipInterpolator(times, values)(steps.cumsum() - steps / 2)
            for position, term in enumerate(model.terms):
                columns = [used.index(name) for name in term if name not in following]
                measured[: len(steps), position, curve] = between[:, :, columns].prod(2).mean(1)
            lengths[: len(steps), curve] = steps
            target[: len(times), curve] = values[:, :, used.index(model.target)].mean(1)
            weights[: len(times), curve] = 1 / noise[curve]
        terms = [[following[name] for name in term if name in following] for term in model.terms]
        return cls(terms, measured, lengths, target, weights)

    def _slope(self, drives: np.ndarray, state: np.ndarray) -> np.ndarray:
        slope, tensor = np.zeros_like(state), torch.from_numpy(state)
        for drive, factors in zip(drives, self.terms, strict=True):
            for function in factors:
                drive = drive * evaluate(function, tensor).numpy()
            slope += drive
        return slope

    def residuals(self, rates: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """(trials, times, curves) from rates (trials, terms) and starts (trials, curves).

        Each step solves the law's linearisation exactly, so a fast reaction needs no short steps.
        """
        size = abs(self.target).max()
        state, path, nudges = starts, [starts], np.array([0, _NUDGE * size])[:, None, None]
        for measured, length in zip(self.measured, self.lengths, strict=True):
            slope, nudged = self._slope(rates.T[:, :, None] * measured[:, None], state + nudges)
            growth = (length * (nudged - slope) / (_NUDGE * size)).clip(max=20)
            state = (state + length * slope * exprel(growth)).clip(-100 * size, 100 * size)
            path.append(state)
        at_times = np.stack(path[:: len(self.lengths) // (len(self.target) - 1)], 1)
        return (self.target - at_times) * self.weights


class Linearised:
    """The residuals near a point, with each curve's start solved for."""

    def __init__(self, curves: PaddedCurves, rates: np.ndarray, starts: np.ndarray, scales: np.ndarray) -> None:
        changes = np.vstack([np.zeros((2, len(rates))), _NUDGE * np.diag(scales)])
        shifts = np.zeros((len(changes), 1))
        shifts[1] = _NUDGE * abs(curves.target).max()
        self.residuals, moved, *others = curves.residuals(rates + changes, starts + shifts)
        self.misfit = float(np.square(self.residuals).sum())
        by_start, by_rate = (self.residuals - moved) / shifts[1], (self.residuals - np.array(others)) / _NUDGE
        columns = np.concatenate([by_rate, self.residuals[None]])
        self.on_start = (columns * by_start).sum(1) / np.square(by_start).sum(0)
        columns -= self.on_start[:, None] * by_start
        self.sums = np.einsum("itc,jtc->cij", columns, columns)
        """For each curve, the products of the slopes in the rates, over their scales, and last of the residuals."""

    def step(self, among: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Of Gauss and Newton, on these curves."""
        sums = self.sums[among].sum(0)
        return np.linalg.lstsq(sums[:-1, :-1], sums[:-1, -1], rcond=1e-12)[0]


def refitted(
    model: KineticModel, curves: PaddedCurves, design: Design, signs: np.ndarray
) -> tuple[KineticModel, np.ndarray]:
    """The model with new coefficients, and their standard errors. Those with a sign keep it."""
    rates, starts = model.coefficients, curves.target[0]
    scales = abs(rates) * ((rates != 0) | (signs == 0))  # a rate that its sign holds at zero stays there
    with np.errstate(all="ignore"):
        best, share = Linearised(curves, rates, starts, scales), 1.0
        if not np.isfinite(best.sums).all():
            return model, np.full(len(rates), np.inf)
        for _ in range(_MOST_ROUNDS):
            step = best.step()
            new_rates = rates + share * step * scales
            new_rates[new_rates * signs < 0] = 0
            new_starts = starts + share * (best.on_start[-1] - step @ best.on_start[:-1])
            trial = Linearised(curves, new_rates, new_starts, scales)
            gain = best.misfit - trial.misfit if np.isfinite(trial.sums).all() else -np.inf
            if gain > 0:
                best, rates, starts = trial, new_rates, new_starts
            share = min(1.0, 2 * share) if gain > 0 else share / 4
            if abs(gain) < 1e-6 * best.misfit:
                break
    experiment = design.experiment.cpu().numpy()
    changes = np.array([best.step(experiment != number) for number in range(len(model.held_out_coefficients))]) * scales
    held_out = dict(zip(model.held_out_coefficients, rates + changes, strict=True))
    # The jackknife over experiments sees the noise of the predictors too, and any misfit of the law.
    errors = np.sqrt((len(changes) - 1) * np.square(changes).mean(0))
    return replace(model, coefficients=rates, held_out_coefficients=held_out), errors
