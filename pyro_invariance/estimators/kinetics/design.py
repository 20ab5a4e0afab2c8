"""The linear algebra that all models share: each term's part in the residual of each curve."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_invariance.estimators.kinetics.runs import Run
from pyro_invariance.estimators.kinetics.smoothing import CurveSmoother
from pyro_invariance.estimators.kinetics.terms import Terms
from pyro_invariance.inputs.settings import require_number
from pyro_invariance.rows.chunks import chunk_rows

MIN_TIMES, MAX_TIMES = 4, 1000
_CLOSE, _MOST_POOLED = 0.25, 8
"""Up to so many samples are pooled if they span under this share of the steps on either side."""
RESOLUTION = 1e-4
"""Misfits below this share of the target's largest range count as alike."""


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
    floors: Tensor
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
        pools = [_pooling(run.times) for run in firsts]
        targets = [torch.stack([run.values[:, column] for run in runs]).mean(0) for runs in curves]
        targets = [pool(y) for pool, y in zip(pools, targets, strict=True)]
        floor = float(RESOLUTION * max(_range(y) for y in targets)) ** 2
        if floor == 0:
            raise ValueError(f"The target {terms.variables.target!r} never changes in time, so it has no law to find.")
        lengths, like = [len(y) for y in targets], targets[0]
        misfit = like.new_zeros(len(terms) + 2, sum(lengths))
        fitting = torch.zeros_like(misfit) if differences else misfit
        smoother_on = cache(lambda *times: CurveSmoother(like.new_tensor(times)))
        grids = [pool(run.times - run.times[0]) for pool, run in zip(pools, firsts, strict=True)]
        (noise, floors), free_misfit = _noise_and_floors(grids, targets, floor), like.new_empty(len(curves))
        blocks = zip(curves, targets, misfit.split(lengths, 1), fitting.split(lengths, 1), strict=True)
        for number, (runs, y, block, steps) in enumerate(blocks):
            times = grids[number]
            smoother = smoother_on(*times.tolist())
            if smoothing == "auto":
                weight = smoother.choose_smoothing(y)
            else:
                weight = y.new_tensor(require_number(f"The smoothing of {runs[0]}", runs[0].look_up(smoothing)))
            free_misfit[number] = (y - smoother.fits(y, weight[None])[0]).square().sum()
            of_target, of_slopes = (matrix / noise[number] for matrix in smoother.constrained(weight))
            features = pools[number](_mean_features(terms, runs))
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
            floors,
        )

    @property
    def n_terms(self) -> int:
        return len(self.misfit) - 2


def _mean_features(terms: Terms, runs: Sequence[Run]) -> Tensor:
    """(terms, times). Products are formed within each run, so repetitions may differ in more than noise."""
    values = torch.stack([terms.variables.values(run.values) for run in runs], 1)
    size = chunk_rows(values[0].numel() * terms.numbers.shape[1], values.device)
    return torch.cat([values[numbers].prod(1).mean(1) for numbers in terms.numbers.split(size)])


def _pooling(times: Tensor) -> Callable[[Tensor], Tensor]:
    """The map that averages samples at nearly the same time, along the last dimension.

    A spline that must take two noisy slopes a moment apart swings widely, and goes on swinging along the whole curve.
    """
    points = times.cpu().numpy()
    gaps = np.concatenate([[np.inf], np.diff(points), [np.inf]])
    starts_anew = np.ones(len(points), dtype=bool)
    for size in range(2, min(len(points), _MOST_POOLED + 1)):
        spans, before, after = points[size - 1 :] - points[: 1 - size], gaps[:-size], gaps[size:]
        # A first or last step has one neighbour, and is often short by design.
        shares = np.where(np.isinf(before + after), _CLOSE / 5, _CLOSE)
        for first in np.flatnonzero(spans < shares * np.minimum(before, after)):
            starts_anew[first + 1 : first + size] = False
    if starts_anew.all() or starts_anew.sum() < MIN_TIMES:
        return lambda values: values
    members = times.new_tensor(np.eye(starts_anew.sum())[starts_anew.cumsum() - 1])
    return lambda values: values @ (members / members.sum(0))


def _range(y: Tensor) -> Tensor:
    return y.max() - y.min()


def _scatter(times: Tensor, y: Tensor) -> Tensor:
    """The squares of each inner point's distance from the line through its neighbours, as estimates of a variance."""
    share = times.diff()[1:] / (times[2:] - times[:-2])
    return (y[1:-1] - y[2:].lerp(y[:-2], share)).square() / (1 + share**2 + (1 - share) ** 2)


def _noise_and_floors(grids: Sequence[Tensor], targets: Sequence[Tensor], floor: float) -> tuple[Tensor, Tensor]:
    """For each curve: the spread that even a true law leaves over, and the variance below which misfits are alike.

    A curve that is flat but for its noise has no scale of its own. A law that happens to vanish there would beat the
    true one, which passes on the noise of its predictors. So such a curve takes the scale of the others.
    """
    scatters = list(map(_scatter, grids, targets))
    pairs = list(zip(scatters, targets, strict=True))
    variances = torch.stack([scatter.median() + (0.02 * _range(y)) ** 2 + floor for scatter, y in pairs])
    is_flat = torch.stack([y.var() <= 2 * scatter.mean() + floor for scatter, y in pairs])
    floors = torch.full_like(variances, floor)
    if not is_flat.all():
        floors[is_flat] = variances[~is_flat].quantile(0.5)
    return variances.maximum(floors).sqrt(), floors
