"""Watching a search: its progress line, the user's callbacks, and its checkpoint."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from pyro_invariance.training.checkpoint import Checkpoint
from pyro_invariance.training.constants import WEIGHT_FACTOR
from pyro_invariance.training.objective import Objective
from pyro_invariance.training.solvers import Report, Solution, Solver


class TrainingStep(NamedTuple):
    """What a callback gets after each epoch. It may raise ``KeyboardInterrupt`` to stop the search.

    ``epoch`` counts from one across all stages. ``loss()`` computes the present loss on the stage's rows; it is None
    while a whole model is learnt.
    """

    stage: str
    epoch: int
    loss: Callable[[], float] | None


class Monitor:
    def __init__(
        self, bar: Any, callbacks: Sequence[Callable[[TrainingStep], object]], checkpoint: Checkpoint | None = None
    ) -> None:
        self.bar, self.callbacks, self.checkpoint = bar, callbacks, checkpoint
        self.stage, self.epoch = "", 0

    def enter(self, stage: str, remaining: str) -> None:
        self.stage = stage
        self.bar.set_description(f"{stage} ({remaining})", refresh=False)

    def tick(self, loss: Callable[[], float] | None = None) -> None:
        self.epoch += 1
        self.bar.update()
        for callback in self.callbacks:
            callback(TrainingStep(self.stage, self.epoch, loss))


@dataclass(frozen=True)
class Watched:
    """A solver that reports to a monitor. What a checkpoint holds is not solved again."""

    solver: Solver
    monitor: Monitor
    most: float
    """The greatest weight that the search may reach."""
    stage: str | None = None

    @property
    def epochs(self) -> int | None:
        return self.solver.epochs

    @property
    def is_exact(self) -> bool:
        return self.solver.is_exact

    def minimise(self, objective: Objective, start: Tensor, report: Report, tune: bool = False) -> Solution:
        monitor, checkpoint = self.monitor, self.monitor.checkpoint
        if checkpoint and (known := checkpoint.recall(objective)):
            return known
        steps = math.ceil(math.log(max(self.most / max(objective.weight, 1 / WEIGHT_FACTOR), 1), WEIGHT_FACTOR))
        if self.stage is None:
            monitor.enter("invariant fit" if objective.weight else "ordinary fit", f"then up to {steps} larger weights")

        def watch(point: Tensor) -> None:
            report(point)
            if checkpoint:
                checkpoint.note(point)
            monitor.tick(lambda: _loss_at(objective, point))

        solution = self.solver.minimise(objective, checkpoint.start(start) if checkpoint else start, watch, tune)
        if checkpoint:
            checkpoint.record(solution)
        return solution


def _loss_at(objective: Objective, point: Tensor) -> float:
    problem, present = objective.problem.held, objective.problem.parameters.read()
    try:
        return problem.at(point)[0]
    finally:
        problem.parameters.write(present)
