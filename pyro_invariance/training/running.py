"""One problem from its start to its outcome: the search, and the further searches that some problems need."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

from pyro_invariance.inputs.seeding import seeded
from pyro_invariance.report.progress import progress_line
from pyro_invariance.training.checkpoint import Checkpoint
from pyro_invariance.training.losses.base import Loss
from pyro_invariance.training.monitor import Monitor, Watched
from pyro_invariance.training.plan import Plan
from pyro_invariance.training.problem import Problem
from pyro_invariance.training.recurrences import differentiable_recurrences
from pyro_invariance.training.search import Outcome, Search, priced
from pyro_invariance.training.separation import by_class_if_separated
from pyro_invariance.training.streaming import streamed
from pyro_invariance.training.validation import environments_of, validated

if TYPE_CHECKING:
    from pyro_invariance.training.trainer import Trainer

Blocks = tuple[Callable[[Loss], Iterable[Problem]], int]
"""What gives a loader's rows as problems, and the number of those rows."""


def run(settings: Trainer, problem: Problem, goal: str, seed: int, blocks: Blocks | None = None) -> Outcome:
    """Leave the chosen parameters in place. A failure leaves those that were there."""
    if settings.weight == "cv" and goal == "causal":
        raise ValueError('weight="cv" is for prediction. Pass goal="prediction", or leave the weight "auto".')
    given = problem.parameters.read()
    with ExitStack() as stack:
        has_own_parts = callable(settings.loss) or settings.residual or (settings.penalty and settings.penalty.may_draw)
        if has_own_parts or settings.optimizer or settings.lr or settings.batch_size:
            stack.enter_context(seeded(seed))
        stack.enter_context(differentiable_recurrences(problem.modules))
        checkpoint = None
        if settings.checkpoint is not None:
            checkpoint = Checkpoint(settings.checkpoint, problem, _described(settings, problem, goal, seed))
            stack.callback(checkpoint.write)
        bar = stack.enter_context(progress_line("Training", settings.progress, unit=" epochs"))
        try:
            return _Run(settings, problem, goal, seed, Monitor(bar, settings.callbacks, checkpoint)).outcome(blocks)
        except BaseException:
            problem.parameters.write(given)
            raise


def _described(settings: Trainer, problem: Problem, goal: str, seed: int) -> str:
    """What must be the same for a checkpoint to be resumed."""
    names = "alpha", "weight", "allowance", "lr", "epochs", "batch_size", "weight_decay", "standardize"
    parts = type(settings.penalty).__name__, problem.loss.name, problem.loss.residual_name, goal, seed
    return repr((*parts, *(getattr(settings, name) for name in names)))


class _Run:
    def __init__(self, settings: Trainer, problem: Problem, goal: str, seed: int, monitor: Monitor) -> None:
        self.settings, self.problem, self.goal, self.seed, self.monitor = settings, problem, goal, seed, monitor
        self.initial = problem.parameters.read()
        # An interrupt reaches each process at another step, so a group could not agree on a best model.
        self.survives = settings.survives_interrupt and settings.process_group is None

    def _search(self, problem: Problem, stage: str | None = None) -> Outcome:
        problem.parameters.write(self.initial)
        plan = Plan.of(self.settings, problem, self.goal)
        self.solver = plan.solver
        watched = Watched(plan.solver, self.monitor, plan.most, stage)
        return Search(problem, replace(plan, solver=watched), self.seed).run(self.survives and stage is None)

    def outcome(self, blocks: Blocks | None) -> Outcome:
        is_cv = self.settings.weight == "cv"
        environments = environments_of(self.problem, is_cv) if self.goal == "prediction" else None
        outcome = self._search(self.problem)
        try:
            may_strengthen = outcome.status != "interrupted" and self.settings.weight != 0
            if may_strengthen and (stronger := by_class_if_separated(self.problem)):
                outcome = self._search(stronger)
            is_open = is_cv or (outcome.status != "fixed" and outcome.chosen.weight > 0)
            if environments and is_open and outcome.status != "interrupted":
                remaining = iter(range(len(environments.folds()) - 1, -1, -1))

                def in_fold(rows: Problem) -> Outcome:
                    self.monitor.enter("held-out environments", f"then {next(remaining)} more folds")
                    return self._search(replace(rows, loss=outcome.path.problem.loss), self.monitor.stage)

                outcome = validated(outcome, environments, in_fold, is_cv, self.seed)
            if blocks and outcome.status != "interrupted":
                outcome = streamed(
                    outcome, blocks[0](outcome.path.problem.loss), blocks[1], self.solver, self.monitor, self.survives
                )
            return priced(outcome)
        except KeyboardInterrupt:
            if not self.survives:
                raise
            return priced(replace(outcome, status="interrupted"))
