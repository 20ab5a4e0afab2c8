"""Which fits to make, and which of them to return."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyro_invariance.stats.outcomes import Status
from pyro_invariance.stats.weight_search import edge_of_acceptance
from pyro_invariance.training.guided import NEAR_MISS, guided_fit
from pyro_invariance.training.holdout import Holdout
from pyro_invariance.training.path import Candidate, Path
from pyro_invariance.training.posterior import Posterior
from pyro_invariance.training.problem import Objective, Problem
from pyro_invariance.training.solvers import Solver

_RESTARTS = 4
_DROWNING = 1.1
_NETWORK_SAY = 10.0
_FALLBACK_SAY = 30.0  # chi-square units that a doubled loss must buy


@dataclass(frozen=True)
class Outcome:
    chosen: Candidate
    status: Status
    reason: str = ""


class Search:
    """One run of a Trainer on one problem. ``weight`` and ``decay`` are None where they are to be chosen."""

    def __init__(
        self,
        problem: Problem,
        solver: Solver,
        tick: Callable[[], object],
        *,
        goal: str,
        alpha: float,
        weight: float | None,
        decay: float | None,
    ) -> None:
        self.problem, self.solver, self.tick = problem, solver, tick
        self.goal, self.alpha, self.weight, self.decay = goal, alpha, weight, decay
        self.latest = problem.parameters.read()
        self.path = Path(problem, solver, self._report, decay or 0.0, problem.loss_of_constant)
        self.holdout: Holdout | None = None
        self.holdout_p_value: float | None = None
        self.guided: Candidate | None = None

    def run(self) -> Outcome:
        """Search, and leave the chosen parameters in place. A failure leaves those it started from."""
        start = self.latest
        try:
            outcome = self._search()
        except KeyboardInterrupt:
            if not self.path.candidates:
                self.path.add(0.0, self.latest, converged=False)
            outcome = Outcome(self._choose().chosen, "interrupted")
        except Exception:
            self.problem.parameters.write(start)
            raise
        self.problem.parameters.write(outcome.chosen.parameters)
        return outcome

    def _report(self, parameters: Tensor) -> None:
        self.latest = parameters
        self.tick()

    @property
    def _top(self) -> float:
        """The greatest strength. The loss keeps some say, or a scale-free penalty is beaten by noise.

        Its pull towards least squares is of order 1 / n, far below the sampling error.
        """
        say = _NETWORK_SAY if self.problem.is_network else 1.0 if self.goal == "causal" else 0.1
        return max(1.0, len(self.problem) / say)

    @property
    def _least(self) -> float:
        """The least strength of a constrained prediction.

        An omnibus test accepts a large bias in any one direction, so its edge is a poor estimate of the most
        predictive invariant function. At this strength both that bias and the penalty's noise vanish as n grows.
        """
        return len(self.problem) ** 0.5 if self.problem.bound.is_omnibus else 0.0

    def _search(self) -> Outcome:
        path = self.path
        ordinary = self._ordinary_fit()
        if self.weight is not None:
            last = path.climb(ordinary, self.weight / path.user_weight(1.0), 8)
            # A given number of epochs is what was asked for, converged or not.
            return Outcome(last, "fixed" if last.converged or self.solver.epochs else "not_converged")
        passes = ordinary.p_value >= self.alpha
        if self.goal == "causal" or not passes:
            self.guided = guided_fit(path, ordinary, self.alpha, math.inf if self.goal == "causal" else self._least)
        if self.guided and self.guided.p_value >= self.alpha:
            outcome = Outcome(self.guided, "unconstrained" if passes else "invariant")
        else:
            outcome = self._search_plain_path(ordinary)
        # Held to the ordinary fit in its fine detail, a guided fit can memorise no more than that does.
        trusted = outcome.chosen is self.guided or (outcome.chosen is ordinary and self.problem.bound.is_omnibus)
        if outcome.status != "rejected" and self.holdout and (self.holdout.overfits or not trusted):
            outcome = self._check_on_holdout(self.holdout, outcome)
        if not outcome.chosen.converged and (outcome.status != "invariant" or self.goal == "causal"):
            return replace(outcome, status="not_converged")
        return outcome

    def _search_plain_path(self, ordinary: Candidate) -> Outcome:
        path = self.path
        self._climb(ordinary)
        if not self._accepted() and self.holdout and self.holdout.relax():
            path.decay = self.holdout.decay
            ordinary = path.start(self.holdout.parameters)
            self._climb(ordinary)
        if not self._accepted():
            self._restart(ordinary)
        strengths = [candidate.strength for candidate in self._accepted()]
        if self.goal == "prediction" and strengths and min(strengths) > self._least:
            self._narrow()
        outcome = self._choose()
        return self._averaged(outcome) if self.goal == "causal" else outcome

    def _climb(self, ordinary: Candidate) -> None:
        if self.goal == "causal":
            self.path.climb(ordinary, self._top, 8 if self.problem.is_flexible else 32)
        elif ordinary.p_value < self.alpha:
            self.path.climb(self.path.climb(ordinary, min(self._least, self._top), 8), self._top, 4, self.alpha)

    def _averaged(self, outcome: Outcome) -> Outcome:
        """The mean of the quasi-posterior in place of its mode, where a few parameters are weakly identified."""
        problem, mode = self.problem, outcome.chosen
        smooth = problem.bound.is_omnibus and problem.loss is None and mode.p_value < 1
        if not smooth or problem.is_flexible or problem.pilot or outcome.status == "rejected":
            return outcome
        mean = Posterior.around(problem, mode.parameters, self.path.decay).mean
        if mean is mode.parameters:
            return outcome
        averaged = self.path.add(mode.strength, mean, mode.converged)
        return replace(outcome, chosen=averaged) if averaged.p_value >= self.alpha else outcome

    def _ordinary_fit(self) -> Candidate:
        path, problem, start = self.path, self.problem, self.latest
        problem.bound  # noqa: B018  (bad instruments are refused before any training)
        if problem.is_network:
            self.holdout = Holdout(problem.pilot or problem, self.solver, self._report, self.decay)
            self.holdout.agree(problem.shards)
            if self.goal == "causal":
                self.holdout.relax()  # shrinking helps a prediction, but biases an effect
            start, path.decay, path.reference = self.holdout.parameters, self.holdout.decay, self.holdout.loss
        else:
            rough = Objective(problem, problem.loss_of_constant, 0.0, path.decay / len(problem), 1.0)
            start, _ = self.solver.minimise(rough, start, self._report)
            with torch.no_grad():
                loss = float(problem.mean_loss(problem.residual_at(start)))
            path.reference = max(loss, 1e-10 * problem.loss_of_constant)
        return path.start(start, may_be_rough=problem.pilot is not None and self.weight != 0)

    def _accepted(self) -> list[Candidate]:
        return [candidate for candidate in self.path.candidates if candidate.p_value >= self.alpha]

    def _restart(self, ordinary: Candidate) -> None:
        """Independence is not a convex condition: the path from the ordinary fit can miss its solution."""
        if self.problem.is_network or self.problem.bound.n_moments is not None:
            return
        reach = self.problem.step_sizes * self.problem.shards.std(self.path.residual(ordinary)) / self.problem.spread
        for _ in range(_RESTARTS // 2):
            step = reach * torch.randn(len(reach), dtype=reach.dtype, device="cpu").to(reach.device).sign()
            for start in (ordinary.parameters + step, ordinary.parameters - step):
                defined = self.problem.shards.sum(self.problem.residual_at(start).sum()).isfinite()
                if defined and self.path.fit(len(self.problem) / 3, start).p_value >= self.alpha:
                    return

    def _narrow(self) -> None:
        """Move from the first accepted fit back to the edge of acceptance."""
        path = self.path

        def p_value(slack: float) -> float:
            return path.fit(1 / slack - 1, min(self._accepted(), key=lambda other: other.strength).parameters).p_value

        above = min(self._accepted(), key=lambda other: other.strength)
        restarted = any(other.strength >= above.strength for other in path.candidates if other is not above)
        lower = [other for other in path.candidates if other.strength < above.strength]
        below = lower[0] if restarted else lower[-1]
        tolerance, steps = (1e-4, 20) if self.solver.is_precise(path.objective(0.0)) else (1.0, 4)
        edge_of_acceptance(
            p_value,
            (1 / (1 + below.strength), below.p_value),
            (1 / (1 + above.strength), above.p_value),
            alpha=self.alpha,
            tolerance=tolerance,
            steps=steps,
        )

    def _choose(self) -> Outcome:
        least = min(self._least, self._top)
        preferred = sorted(
            self._accepted(),
            key=lambda fit: -fit.strength if self.goal == "causal" else (fit.strength < least, fit.loss),
        )
        ordinary = self.path.candidates[0]
        if self.goal == "prediction" and ordinary in preferred:
            return Outcome(ordinary, "unconstrained")
        ceiling = self._loss_ceiling()
        for candidate in preferred:
            if candidate.loss < ceiling and not self.path.is_inflated(candidate):
                early = self.goal == "causal" and candidate.strength < self._top / 3
                reason = "Greater weights only added noise or failed the test, so it leans towards the ordinary fit."
                return Outcome(candidate, "unconstrained" if ordinary in preferred else "invariant", reason * early)
        reason = "The only fits that pass do so by adding variation that is unrelated to the instruments."
        return Outcome(self._fallback(), "rejected", reason if preferred else "")

    def _loss_ceiling(self) -> float:
        """Dependence that clearly outlasts an allowance for confounding can only be drowned, which costs accuracy."""
        if self.guided is None or self.guided.p_value >= NEAR_MISS * self.alpha:
            return math.inf
        return _DROWNING * min(fit.loss for fit in self.path.candidates if fit.penalty <= 1.5 * self.guided.penalty)

    def _fallback(self) -> Candidate:
        """The least dependent fit that makes no false claim to be invariant.

        The loss keeps a say, above all for prediction, since the last bit of invariance can cost all accuracy.
        """
        if self.guided and NEAR_MISS * self.alpha <= self.guided.p_value < self.alpha:
            return self.guided
        path = self.path
        say = _FALLBACK_SAY / len(self.problem) / (1 if self.goal == "prediction" else 10)
        rejected = sorted(
            (fit for fit in path.candidates if fit.p_value < self.alpha),
            key=lambda fit: path.weight_per_strength * fit.penalty + say * fit.loss / path.reference,
        )
        return next((fit for fit in rejected if not path.is_inflated(fit)), path.candidates[0])

    def _check_on_holdout(self, holdout: Holdout, outcome: Outcome) -> Outcome:
        self.holdout_p_value, passed = self.problem.shards.first(holdout.check(_NETWORK_SAY, 8, self.alpha))
        if passed:
            return outcome
        reason = f"The network passes on the rows it trains on, but not on others (p = {self.holdout_p_value:.2g})."
        # The fits that fail on the training rows are those that lean towards the ordinary one.
        return Outcome(outcome.chosen if self.goal == "causal" else self._fallback(), "rejected", reason)
