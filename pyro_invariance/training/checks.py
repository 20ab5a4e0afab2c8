"""What is asked of a fit once the search has made it. A check fits nothing."""

from __future__ import annotations

from typing import NamedTuple

from scipy.special import chdtrc

from pyro_invariance.training.constants import INFLATION
from pyro_invariance.training.moved import Moved
from pyro_invariance.training.path import Candidate, Path

IDENTIFICATION, HELD_OUT, ENVIRONMENTS = "identification", "held-out rows", "held-out environments"
_NAMES = {"independence": "independence", "mean": "conditional mean", None: "invariance"}


class Check(NamedTuple):
    """One question asked of a fit. ``explanation`` says what a failure means, and is empty for a pass."""

    name: str
    passed: bool
    p_value: float | None
    explanation: str

    @classmethod
    def of(cls, name: str, passed: bool, p_value: float | None, if_failed: str) -> Check:
        return cls(name, passed, p_value, "" if passed else if_failed)


def invariance(path: Path, fit: Candidate, alpha: float) -> Check:
    name = _NAMES[path.penalty.invariance]
    return Check.of(name, fit.p_value >= alpha, fit.p_value, f"The test of {name} rejects (p = {fit.p_value:.2g}).")


def inflation(path: Path, fit: Candidate, alpha: float) -> Check:
    """Noise that is unrelated to the instruments can hide a dependence without removing it.

    A real correction has to cancel what the instruments explain, so a large one depends on them itself.
    """
    p_value = None
    if tighter := [other for other in path.candidates if other.loss * INFLATION <= fit.loss and other.p_value < alpha]:
        nearest = max(tighter, key=lambda other: other.loss)
        p_value = path.p_value(lambda rows: rows.at(fit.point)[1] - rows.at(nearest.point)[1])
    explanation = "The loss rose only by variation that is unrelated to the instruments, which hides any dependence."
    return Check.of("inflation", p_value is None or p_value < alpha, p_value, explanation)


def agreement(mean_path: Path, mean_fit: Candidate, fit: Candidate, moved: Moved, alpha: float) -> Check:
    """If independence holds, its fit meets the conditional mean about as well as the fit that aims at that.

    With few parameters, the excess of its statistic is a sharper test, with a degree of freedom per moved predictor.
    """
    problem = mean_path.problem
    judged = mean_path.candidate(fit.weight, fit.point, fit.converged)
    p_value = judged.p_value
    if not problem.is_flexible:
        excess = len(problem) * (judged.penalty - mean_fit.penalty)
        p_value = min(1.0, 2 * min(p_value, float(chdtrc(len(moved.columns), max(excess, 0.0)))))
    explanation = f"The fit under independence contradicts the conditional mean (p = {p_value:.2g})."
    return Check.of("agreement", p_value >= alpha, p_value, explanation)


def identification(path: Path, moved: Moved | None) -> Check:
    problem, equations = path.problem, path.bound.n_moments
    if equations is None:
        explanation = "The instruments visibly move no predictor, so the fit may be as confounded as least squares."
        return Check.of(IDENTIFICATION, moved is None or len(moved.columns) > 0, None, explanation)
    unknowns = min(len(problem.rows.predictors.sample.schema.design_names), len(problem.parameters))
    explanation = (
        f"{equations} linear moment(s) cannot identify this function: the fit is the most predictive "
        "one that meets them, not the causal one. Use HSICPenalty or more instruments."
    )
    return Check.of(IDENTIFICATION, equations >= unknowns and not problem.is_network, None, explanation)
