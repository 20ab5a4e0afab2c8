"""The linear algebra that all models share: each term's part in the residual of each curve."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from pyro_invariance.estimators.kinetics.runs import Run
from pyro_invariance.estimators.kinetics.smoothing import CurveSmoother
from pyro_invariance.estimators.kinetics.terms import Terms
from pyro_invariance.inputs.settings import require_number
from pyro_invariance.rows.chunks import chunk_rows

MIN_TIMES, MAX_TIMES = 4, 1000
RESOLUTION = 1e-4
"""Misfits below this share of the target's largest range count as alike, so a flat curve cannot decide alone."""


@dataclass(frozen=True)
class Design:
    """A curve is a run, or the average of runs. Matrices have a row per term, one of zeros, and the target's last.

    With the coefficients b, the constrained smoothers' residuals are ``misfit[-1] - b @ misfit[terms]``, in
    units of their curve's ``noise``. Coefficients are fitted by least squares on ``fitting`` in the same way.
    """

    misfit: Tensor
    fitting: Tensor
    curve: Tensor
    """The curve of each column."""
    experiment: Tensor
    """The experiment of each curve; this and what follows have an entry per curve."""
    repetitions: Tensor
    noise: Tensor
    free_misfit: Tensor
    """The residual sum of squares of the smoother that no model constrains."""
    floor: float
    """The least variance that counts."""

    @classmethod
    def build(cls, curves: Sequence[Sequence[Run]], terms: Terms, smoothing: Any, differences: bool) -> Design:
        """``differences`` fits coefficients to the target's steps, as published, and not to the misfit itself."""
        firsts = [runs[0] for runs in curves]
        for run in firsts:
            if not MIN_TIMES <= len(run.times) <= MAX_TIMES:
                raise ValueError(
                    f"data has {len(run.times):,} times in {run}, but a run needs {MIN_TIMES} to {MAX_TIMES:,}. "
                    "Drop a shorter run, and thin out a longer one."
                )
        column = terms.variables.species.index(terms.variables.target)
        targets = [torch.stack([run.values[:, column] for run in runs]).mean(0) for runs in curves]
        floor = float(RESOLUTION * max(_range(y) for y in targets)) ** 2
        if floor == 0:
            raise ValueError(f"The target {terms.variables.target!r} never changes in time, so it has no law to find.")
        lengths, like = [len(y) for y in targets], targets[0]
        misfit = like.new_zeros(len(terms) + 2, sum(lengths))
        fitting = torch.zeros_like(misfit) if differences else misfit
        smoother_on = cache(lambda *times: CurveSmoother(like.new_tensor(times)))
        noise, free_misfit = like.new_empty(2, len(curves))
        blocks = zip(curves, targets, misfit.split(lengths, 1), fitting.split(lengths, 1), strict=True)
        for number, (runs, y, block, steps) in enumerate(blocks):
            times = runs[0].times - runs[0].times[0]
            smoother = smoother_on(*times.tolist())
            if smoothing == "auto":
                weight = smoother.choose_smoothing(y)
            else:
                weight = y.new_tensor(require_number(f"The smoothing of {runs[0]}", runs[0].look_up(smoothing)))
            free_misfit[number] = (y - smoother.fits(y, weight[None])[0]).square().sum()
            noise[number] = (_noise_variance(times, y) + floor).sqrt()
            of_target, of_slopes = (matrix / noise[number] for matrix in smoother.constrained(weight))
            features = _mean_features(terms, runs)
            block[:-2], block[-1] = features @ of_slopes.T, of_target @ y
            if differences:
                steps[:-2, 1:], steps[-1, 1:] = times.diff() * (features[:, 1:] + features[:, :-1]) / 2, y.diff()
        labels = list(dict.fromkeys(run.experiment for run in firsts))
        return cls(
            misfit,
            fitting,
            torch.repeat_interleave(torch.tensor(lengths, device=like.device)),
            torch.tensor([labels.index(run.experiment) for run in firsts], device=like.device),
            like.new_tensor([len(runs) for runs in curves]),
            noise,
            free_misfit.clamp_min(floor * 1e-8),
            floor,
        )

    @property
    def n_terms(self) -> int:
        return len(self.misfit) - 2


def _mean_features(terms: Terms, runs: Sequence[Run]) -> Tensor:
    """(terms, times). Products are formed within each run, so repetitions may differ in more than noise."""
    values = torch.stack([terms.variables.values(run.values) for run in runs], 1)
    size = chunk_rows(values[0].numel() * terms.numbers.shape[1], values.device)
    return torch.cat([values[numbers].prod(1).mean(1) for numbers in terms.numbers.split(size)])


def _range(y: Tensor) -> Tensor:
    return y.max() - y.min()


def _noise_variance(times: Tensor, y: Tensor) -> Tensor:
    """What even a true law leaves over: the scatter about each point's neighbours, and a share of the range."""
    share = times.diff()[1:] / (times[2:] - times[:-2])
    scatter = (y[1:-1] - y[2:].lerp(y[:-2], share)).square() / (1 + share**2 + (1 - share) ** 2)
    return scatter.median() + (0.02 * _range(y)) ** 2
