"""Applying a law to a long table."""

from __future__ import annotations

import math
import numbers
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from pyro_invariance.estimators.kinetics.figures import Trajectories
from pyro_invariance.estimators.kinetics.law import Integrator, KineticModel
from pyro_invariance.estimators.kinetics.runs import Keys, Run, read_column, read_runs, replicates
from pyro_invariance.inputs.containers import column_names
from pyro_invariance.inputs.settings import require_choice
from pyro_invariance.rows.private import Private


@dataclass(frozen=True)
class Predictor:
    """What a fit keeps in order to predict and to plot."""

    keys: Keys
    species: Sequence[str]
    training: Private[list[Run]]
    integrator: Integrator

    def _read(self, data: Any, species: Sequence[str]) -> list[Run]:
        """A table of one experiment, or of one repetition of each, may leave out that column."""
        columns = column_names(data, "data")
        keys = Keys(self.keys.time, *(name if name in columns else None for name in self.keys[1:]))
        return read_runs(data, keys, species)[0]

    def predict(self, model: KineticModel, data: Any, initial: Any) -> Tensor:
        runs = self._read(data, self.integrator.predictors(model))
        measured = None
        if initial is None and model.target in column_names(data, "data"):
            measured = read_column(data, model.target)
        starts = []
        for run in runs:
            start = run.look_up(initial) if measured is None else float(measured[int(run.rows[0])])
            if not isinstance(start, numbers.Real) or not math.isfinite(start):
                raise ValueError(
                    f"The initial value of {model.target!r} in {run} is {start!r}. Give a number in the run's "
                    "first row, or pass initial= as a number or as {experiment: number}."
                )
            starts.append(float(start))
        result = runs[0].times.new_empty(sum(len(run.rows) for run in runs))
        for run, path in zip(runs, self.integrator.trajectories(model, model.coefficients, runs, starts), strict=True):
            result[run.rows] = result.new_tensor(path)
        return result

    def trajectories(self, model: KineticModel, data: Any, experiment: Hashable) -> list[Trajectories]:
        """Of new data, or else of the training runs."""
        names = [*self.integrator.predictors(model), model.target]
        if data is None:
            if self.training.rows is None:
                raise ValueError("A pickle leaves out the training rows. Pass the table to draw as data=.")
            columns = [self.species.index(name) for name in names]
            runs = [replace(run, values=run.values[:, columns]) for run in self.training.rows]
        else:
            runs = self._read(data, names)
        if experiment is not None:
            require_choice("experiment", experiment, list(dict.fromkeys(run.experiment for run in runs)))
            runs = [run for run in runs if run.experiment == experiment]
        curves = []
        for group in replicates(runs):
            label, fitted = group[0].experiment, model.coefficients
            kinds = {"predicted": fitted}
            if data is None:
                kinds = {"held out": model.held_out_coefficients[label], "fitted": fitted}
            curves.append(self._curve(model, group, kinds))
        return curves

    def _curve(self, model: KineticModel, runs: Sequence[Run], kinds: Mapping[str, np.ndarray]) -> Trajectories:
        measured = np.stack([run.values[:, -1].cpu().numpy() for run in runs])
        given, starts = [replace(run, values=run.values[:, :-1]) for run in runs], measured[:, 0].tolist()
        predictions = {
            kind: np.mean(self.integrator.trajectories(model, coefficients, given, starts), 0)
            for kind, coefficients in kinds.items()
        }
        return Trajectories(f"experiment {runs[0].experiment}", runs[0].times.cpu().numpy(), measured, predictions)
