"""A search's solved problems, kept in a file. Given those, the search repeats its own steps and goes on."""

from __future__ import annotations

import math
import os
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pyro_invariance.storage.files import read_file, write_file
from pyro_invariance.training.objective import Objective
from pyro_invariance.training.problem import Problem
from pyro_invariance.training.solvers import Solution

_SECONDS_BETWEEN_WRITES = 10.0


class Checkpoint:
    def __init__(self, path: str | os.PathLike[str], problem: Problem, settings: str) -> None:
        """It puts the parameters that the first run started from in place."""
        self.path, self.device, self.position = Path(path), problem.response.device, 0
        self.written, self.writes = -math.inf, problem.shards.rank == 0
        own: dict[str, Any] = {
            "settings": f"{settings}, {len(problem)} rows, {problem.parameters.sizes}",
            "sums": _sums(problem.held),
        }
        self.state: dict[str, Any] = own | {"initial": problem.parameters.read(), "solved": [], "latest": None}
        if stored := problem.shards.first(self.path.exists() and read_file(self.path, "checkpoint")):
            if stored["settings"] != own["settings"] or not torch.allclose(stored["sums"], own["sums"], rtol=1e-4):
                raise ValueError(
                    f"The checkpoint {self.path} is of other data, another network or other settings. Pass the same "
                    "ones to resume, or delete it."
                )
            self.state = stored
            problem.parameters.write(stored["initial"].to(self.device))

    def recall(self, objective: Objective) -> Solution | None:
        """The next solution, if the file has it."""
        if self.position == len(self.state["solved"]):
            return None
        point, converged, reference, prior, allowance = self.state["solved"][self.position]
        self.position += 1
        prior = type(objective.prior)(*(part.to(self.device) for part in prior))
        objective = replace(objective, reference=reference, prior=prior)
        if objective.allowance:
            tuned = replace(objective.allowance, variances=allowance[0].to(self.device), noise=allowance[1])
            objective = replace(objective, allowance=tuned)
        return Solution(point.to(self.device), converged, objective)

    def start(self, given: Tensor) -> Tensor:
        return given if self.state["latest"] is None else self.state["latest"].to(self.device)

    def note(self, point: Tensor) -> None:
        self.state["latest"] = point
        if time.monotonic() - self.written > _SECONDS_BETWEEN_WRITES:
            self.write()

    def record(self, solution: Solution) -> None:
        point, converged, objective = solution
        prior, allowance = objective.prior, objective.allowance
        groups = prior.owner, prior.variances, prior.is_learnt, prior.is_input, prior.is_off
        tuned = allowance and (allowance.variances, allowance.noise)
        self.state["solved"].append((point, converged, objective.reference, groups, tuned))
        self.state["latest"], self.position = None, self.position + 1

    def write(self) -> None:
        if self.writes:
            write_file(self.path, self.state, "checkpoint")
        self.written = time.monotonic()


def _sums(problem: Problem) -> Tensor:
    """They change with the rows, and do not give any away."""
    weights = 1 + problem.response.reshape(len(problem), -1).square().sum(1)
    columns = problem.inputs, problem.rows.instruments.sample.values
    return torch.stack([weights @ values.double().square().sum(1) for values in columns]).cpu()
