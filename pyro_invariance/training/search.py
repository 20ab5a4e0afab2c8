"""Which fits to make, and which of them to return."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyro_invariance.penalties.base import Penalty
from pyro_invariance.stats.controls import exposure
from pyro_invariance.stats.first_stage import AdditiveCurves
from pyro_invariance.stats.outcomes import Status
from pyro_invariance.stats.price import Price
from pyro_invariance.stats.projection import Standardiser
from pyro_invariance.training import checks
from pyro_invariance.training.allowance import Allowance
from pyro_invariance.training.averaging import posterior_mean
from pyro_invariance.training.checks import Check
from pyro_invariance.training.constants import CLEAR_LEVEL, DECAYS, EXACT_FIT
from pyro_invariance.training.holdout import Holdout
from pyro_invariance.training.linearisation import Linearisation, settled
from pyro_invariance.training.moved import invariant_mixes
from pyro_invariance.training.objective import Objective
from pyro_invariance.training.path import Candidate, Path
from pyro_invariance.training.plan import EVIDENCE, Plan
from pyro_invariance.training.prior import Prior
from pyro_invariance.training.problem import CONDITIONAL_MEAN, Problem
from pyro_invariance.training.solvers import Solution


@dataclass(frozen=True)
class Outcome:
    plan: Plan
    path: Path
    chosen: Candidate
    status: Status
    checks: tuple[Check, ...] = ()
    price: Price | None = None


def priced(outcome: Outcome) -> Outcome:
    """With the price of a prediction, and the chosen parameters in place."""
    path, chosen = outcome.path, outcome.chosen
    held, price = path.problem.held, None
    if outcome.plan.goal == "prediction":
        exposures = [0.0, 0.0]
        if chosen.weight and held.loss.is_squared:
            residuals = torch.stack([held.at(fit.point)[1] for fit in (chosen, path.ordinary)], 1)
            exposures = exposure(residuals, held.rows.instruments)
        price = Price.of((chosen.loss, path.ordinary.loss, path.problem.loss_of_constant), *exposures)
    path.problem.parameters.write(chosen.point)
    return replace(outcome, price=price)


def rechecked(outcome: Outcome) -> Outcome:
    """For a fit that has moved on since the search, and was not aimed at the test of these rows."""
    if outcome.status.endswith("invariant") and outcome.chosen.p_value < min(outcome.plan.alpha, CLEAR_LEVEL):
        failed = checks.invariance(outcome.path, outcome.chosen, outcome.plan.alpha)
        return replace(outcome, status="rejected", checks=(*outcome.checks, failed))
    return outcome


class Search:
    """One run of a plan: the ordinary fit, then the conditional-mean fit, then the fit under independence."""

    def __init__(self, problem: Problem, plan: Plan, seed: int) -> None:
        self.problem, self.plan, self.seed = problem, plan, seed
        self.initial = self.latest = problem.parameters.read()
        self.holdout: Holdout | None = None
        self.path: Path | None = None

    def run(self, survive_interrupt: bool) -> Outcome:
        """Search, and leave the chosen parameters in place. A failure leaves those it started from."""
        try:
            outcome = self._search()
        except BaseException as error:
            if not (survive_interrupt and isinstance(error, KeyboardInterrupt)):
                self.problem.parameters.write(self.initial)
                raise
            objective = Objective(self.problem, self.problem.loss_of_constant, Prior.of(self.problem, 0.0))
            path = self.path or self._new_path(Solution(self.latest, False, objective), self.plan.penalty)
            outcome = Outcome(self.plan, path, max(path.candidates, key=lambda fit: fit.p_value), "interrupted")
        self.problem.parameters.write(outcome.chosen.point)
        return outcome

    def _report(self, point: Tensor) -> None:
        self.latest = point

    def _new_path(self, ordinary: Solution, penalty: Penalty) -> Path:
        self.path = Path(ordinary, penalty, self.plan.solver, self._report)
        return self.path

    def _search(self) -> Outcome:
        ordinary = self._ordinary_fit()
        plan, path = self.plan, self._new_path(ordinary, self.plan.penalty)
        if plan.weight is not None:
            # A given weight changes nothing else, so the penalty, the allowance and the prior are settled as ever.
            is_open = plan.weight and (plan.may_weaken or plan.has_allowance)
            outcome = (
                self._strongest_that_holds(path, ordinary) if is_open else Outcome(plan, path, path.ordinary, "fixed")
            )
            outcome = self._at_given_weight(outcome, plan.weight)
        elif self._ordinary_is_enough(path):
            outcome = self._checked(path, path.ordinary)
        elif plan.penalty.invariance:
            outcome = self._strongest_that_holds(path, ordinary)
        else:
            outcome = self._checked(path, self._accepted(path, path.climb(path.ordinary, plan.least)))
        return self._concluded(outcome)

    def _ordinary_fit(self) -> Solution:
        """The held rows settle the prior and the noise level."""
        plan, problem, held = self.plan, self.problem, self.problem.held
        if plan.decay == EVIDENCE:
            objective = Objective(held, held.loss_of_constant / 10, Prior.of(held, None))
            rough = plan.solver.minimise(objective, self.initial, self._report, tune=True)
            if held is problem:
                return rough
        elif problem.is_network:
            decays = DECAYS if isinstance(plan.decay, str) else [plan.decay]
            self.holdout = Holdout(held, plan.solver, self._report, self.initial, decays, self.seed)
            rough, reason = self.holdout.ordinary, plan.table["prior"].reason
            self.plan = plan.noting("prior", f"weight decay {problem.shards.first(self.holdout.decay):.3g}", reason)
        else:
            objective = Objective(held, held.loss_of_constant, Prior.of(held, float(plan.decay)))
            point = plan.solver.minimise(objective, self.initial, self._report).point
            reference = held.loss.reference(max(held.at(point)[0], EXACT_FIT**2 * held.loss_of_constant))
            rough = Solution(point, True, replace(objective, reference=reference))
        # Training amplifies differences in rounding, so all processes take the first one's results.
        point, reference, prior = problem.shards.first((rough.point, rough.objective.reference, rough.objective.prior))
        return plan.solver.minimise(Objective(problem, reference, prior), point, self._report)

    def _ordinary_is_enough(self, path: Path) -> bool:
        return self.plan.leans_to_ordinary and path.ordinary.p_value >= self.plan.alpha

    def _strongest_that_holds(self, path: Path, ordinary: Solution) -> Outcome:
        """Independence where it holds, and the conditional mean where it does not."""
        plan = self.plan
        if plan.penalty.invariance == "mean":
            return self._checked(path, self._accepted(path, self._mean_fit(path)))
        mean_path = self._new_path(ordinary, CONDITIONAL_MEAN)
        mean_fit = self._mean_fit(mean_path)
        # Independence is not a convex condition. Under strong confounding the ordinary fit is a local minimum,
        # and where the instruments move only the spread, the conditional-mean fit can be anywhere.
        path.objective = replace(mean_path.objective, penalty=path.penalty, unit=path.objective.unit)
        objective, self.path = replace(path.objective, weight=plan.least), path
        start = objective.better(mean_fit.point, ordinary.point)
        fit = self._accepted(path, path.fit(plan.least, start))
        independent = self._checked(path, fit)
        made = independent.checks
        in_mean = plan.moved is None or plan.moved.in_mean
        if plan.may_weaken and plan.moved and in_mean:
            made += (checks.agreement(mean_path, mean_fit, fit, plan.moved, plan.alpha),)
        if all(check.passed for check in made):
            return replace(independent, checks=made)

        if self._ordinary_is_enough(mean_path):
            kept = mean_path.ordinary
        elif not in_mean and fit.p_value >= CLEAR_LEVEL and made[-1].passed:
            # The mean says nothing here, so a doubt about independence weakens the claim and leaves the estimate.
            kept = mean_path.add(fit.weight, fit.point, fit.converged)
        else:
            kept = self._accepted(mean_path, mean_fit)
        weaker = self._checked(mean_path, kept)
        failed = " and ".join(check.name for check in made if not check.passed)
        plan = plan.noting(
            "penalty", type(CONDITIONAL_MEAN).__name__, f"HSICPenalty's fit failed the check of {failed}"
        )
        return Outcome(plan, mean_path, kept, weaker.status if plan.may_weaken else "rejected", made + weaker.checks)

    def _mean_fit(self, path: Path) -> Candidate:
        """The fit at the least weight. On the held rows, it also settles the allowance and the prior beside it."""
        plan, problem, held, point = self.plan, self.problem, self.problem.held, path.ordinary.point
        if plan.moved is None or not plan.has_allowance:
            is_convex = problem.loss.is_additive and not problem.is_network
            return path.fit(plan.least, point) if is_convex else path.climb(path.ordinary, plan.least)
        prior = path.objective.prior
        if prior.is_input.any() and prior.is_off[prior.is_input].all():
            # The confounding can hide a curve. A network that has become a line cannot grow one, so it starts anew.
            held.parameters.write(point := self.initial)
            prior = Prior.of(held, None)
        held_mixes, mixes = invariant_mixes(problem, path.ordinary.point) if plan.has_mixes else (None, None)
        allowance = Allowance.of(held, plan.moved, path.objective.reference / held.loss_of_constant).without(held_mixes)
        if held.tangents is None:
            allowance = _settled_without_tangents(allowance, held, point)
        weight = plan.least * len(held) / len(problem)
        objective = replace(path.objective, problem=held, prior=prior, allowance=allowance, weight=weight)
        point, converged, path.objective = plan.solver.minimise(objective, point, self._report, tune=True)
        if held is problem:
            return path.add(plan.least, point, converged)
        settled_allowance = path.objective.allowance or allowance
        tuned = point, path.objective.prior, settled_allowance.variances, settled_allowance.noise
        point, prior, variances, noise = problem.shards.first(tuned)
        prior = prior.widened()
        allowance = replace(allowance, variances=variances, noise=noise)
        whole = allowance.on_all_rows(problem).without(mixes)
        path.objective = replace(objective, problem=problem, prior=prior, allowance=whole, held_allowance=allowance)
        return path.fit(plan.least, point)

    def _accepted(self, path: Path, first: Candidate) -> Candidate:
        """From the first fit, raise the weight until the test accepts.

        If it never does, the fit keeps a moderate weight, since the last bit of invariance can cost all accuracy.
        """
        last = path.climb(first, self.plan.most, until=self.plan.alpha)
        if last is first:
            return self._averaged(path, first)
        if last.p_value >= self.plan.alpha:
            return path.narrow(path.candidates[-2], last, self.plan.alpha)
        return [fit for fit in path.candidates if fit.weight <= len(self.problem) ** 0.5][-1]

    def _averaged(self, path: Path, mode: Candidate) -> Candidate:
        """Unless the test accepts only the mode."""
        if not self.plan.averages or mode.p_value == 1:
            return mode
        point = posterior_mean(replace(path.objective, weight=mode.weight), mode.point)
        mean = mode if point is mode.point else path.add(mode.weight, point, mode.converged)
        return mode if mean.p_value < self.plan.alpha <= mode.p_value else mean

    def _at_given_weight(self, outcome: Outcome, given: float) -> Outcome:
        path, fit = outcome.path, outcome.chosen
        weight = given / path.user_weight(1.0)
        if not math.isclose(weight, fit.weight):
            fit = self._averaged(path, path.climb(fit, weight) if weight > fit.weight else path.fit(weight, fit.point))
        return Outcome(outcome.plan, path, fit, "fixed")

    def _checked(self, path: Path, fit: Candidate) -> Outcome:
        made = checks.invariance(path, fit, self.plan.alpha), checks.inflation(path, fit, self.plan.alpha)
        status: Status = "unconstrained" if path.ordinary.p_value >= self.plan.alpha else "invariant"
        status = "mean_invariant" if path.penalty.invariance == "mean" else status
        return Outcome(self.plan, path, fit, status if all(check.passed for check in made) else "rejected", made)

    def _concluded(self, outcome: Outcome) -> Outcome:
        """With the checks that any way of getting here needs."""
        plan, status, made, holdout = outcome.plan, outcome.status, outcome.checks, self.holdout
        if holdout and status not in ("rejected", "fixed"):
            # The allowance holds a network to the rows, so that it can memorise no more than the ordinary fit does.
            may_memorise = self.problem.shards.first(holdout.overfits) or not plan.has_allowance
            if may_memorise and (repeated := holdout.repeat(outcome.path.penalty, plan.most)):
                made += (self.problem.shards.first(holdout.check(repeated, plan.alpha)),)
                status = status if made[-1].passed else "rejected"
        if plan.goal == "causal" and plan.weight != 0:
            made += (checks.identification(outcome.path, plan.moved),)
        # A given number of epochs is what was asked for, and a prediction that passes has reached its aim.
        is_enough = plan.solver.epochs if status == "fixed" else plan.goal == "prediction" and "invariant" in status
        reason = "given" if status == "fixed" else plan.table["weight"].reason
        reason = "the ordinary fit passes" if status != "fixed" and not outcome.chosen.weight else reason
        plan = plan.noting("weight", f"{outcome.path.user_weight(outcome.chosen.weight):.4g}", reason)
        return replace(
            outcome, plan=plan, status=status if outcome.chosen.converged or is_enough else "not_converged", checks=made
        )


def _settled_without_tangents(allowance: Allowance, problem: Problem, point: Tensor) -> Allowance:
    """Curves in what the instruments move stand in for the function's own directions."""
    x = allowance.source.moved(problem.rows.predictors.sample.design())
    x = Standardiser(x)(x)
    slopes = torch.cat([x, *AdditiveCurves(x)(x)], 1).T
    zeros = torch.zeros_like(slopes[:, 0])
    linear = Linearisation(problem, allowance, problem.at(point)[1] / problem.spread, slopes, zeros.long(), zeros)
    return settled(allowance, linear, zeros + 1)
