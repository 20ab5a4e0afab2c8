"""What data alone can say about instruments: their strength, their rank, and whether they agree."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from pyro_invariance.inputs.dataset import Dataset
from pyro_invariance.inputs.settings import Device, require_number
from pyro_invariance.inputs.table import listed
from pyro_invariance.report.summary import Cells, Report, Summary, summarise
from pyro_invariance.stats.linear.anderson_rubin import AndersonRubin, ChiSquareTest
from pyro_invariance.stats.linear.design import factorise, tidy_labels
from pyro_invariance.stats.linear.first_stage import FirstStageRegression
from pyro_invariance.stats.linear.inference import Inference
from pyro_invariance.stats.linear.jackknife import JackknifeAndersonRubin
from pyro_invariance.stats.linear.noise import covariance_kind, may_fold, noise_of

WEAK_F = 10.0  # Staiger and Stock's rule of thumb


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis(Report):
    """The result of :func:`diagnose`. All but the last three tests use the fit's own covariance.

    Attributes
    ----------
    rank : int
        In how many directions the instruments demonstrably move the predictors, by sequential tests.
    unidentified_directions : shape (d - rank, d)
        Orthonormal changes of the coefficients that the moments cannot rule out.
    exogenous : shape (d,)
        Which predictors are also instruments. The tests treat them as controls.
    first_stage : FirstStageRegression or None
    first_stage_f, effective_f, conditional_f : shape (d,)
        As in :class:`FirstStageRegression`, and infinite for an exogenous predictor.
    underidentification : ChiSquareTest or None
        The test that the rank is below d; None with fewer instruments than predictors.
    hansen_j : ChiSquareTest or None
        The test that the instruments agree; None unless they outnumber the predictors. It has two steps after
        two-stage least squares, and is otherwise minimised over the coefficients, which suits many instruments.
    endogeneity : ChiSquareTest or None
        Durbin, Wu and Hausman's test that least squares is consistent, in its regression form.
    rank_test, sargan, liml_overidentification : ChiSquareTest or None
        Cragg and Donald's test of the rank, and two tests of agreement, all for noise of constant variance.
    """

    names: tuple[str, ...]
    n_instruments: int
    rank: int
    unidentified_directions: np.ndarray
    exogenous: np.ndarray
    first_stage: FirstStageRegression | None
    underidentification: ChiSquareTest | None
    hansen_j: ChiSquareTest | None
    endogeneity: ChiSquareTest | None
    rank_test: ChiSquareTest | None
    sargan: ChiSquareTest | None
    liml_overidentification: ChiSquareTest | None
    covariance: str
    refusal: str
    alpha: float

    @classmethod
    def of(cls, inference: Inference, alpha: float, two_step: bool = False) -> Diagnosis:
        factors, test = inference.factors, inference.test
        data, classical = test.data, AndersonRubin(test.data)
        rank = factors.d - data.d + test.demonstrable_rank(alpha) if inference.endogenous else factors.d
        enough, spare = data.k >= data.d and inference.endogenous is not None, data.k > data.d
        two_step = two_step and not isinstance(test, JackknifeAndersonRubin)
        return cls(
            names=factors.names,
            n_instruments=factors.k,
            rank=rank,
            unidentified_directions=orthonormal_rows(factors.path.directions[:, rank:]),
            exogenous=factors.exogenous,
            first_stage=inference.first_stage,
            underidentification=test.rank_at_most(data.d - 1) if enough else None,
            hansen_j=(test.two_step_j() if two_step else test.agreement()) if spare else None,
            endogeneity=inference.endogeneity,
            rank_test=classical.rank_at_most(data.d - 1) if enough else None,
            sargan=classical.two_step_j() if spare else None,
            liml_overidentification=classical.agreement() if spare else None,
            covariance="classical" if inference.refusal else inference.description,
            refusal=inference.refusal,
            alpha=alpha,
        )

    def _of_each_predictor(self, statistic: str) -> np.ndarray:
        values = np.full(len(self.names), np.inf)
        if stage := self.first_stage:
            values[~self.exogenous if len(stage.predictors) < len(values) else ...] = getattr(stage, statistic)
        return values

    @property
    def first_stage_f(self) -> np.ndarray:
        return self._of_each_predictor("f")

    @property
    def effective_f(self) -> np.ndarray:
        return self._of_each_predictor("effective_f")

    @property
    def conditional_f(self) -> np.ndarray:
        return self._of_each_predictor("conditional_f")

    @property
    def identified(self) -> bool:
        return self.rank == len(self.names)

    @property
    def weak(self) -> bool:
        """Whether some effective or conditional F is below 10, or could not be measured."""
        return not (np.fmin(self.effective_f, self.conditional_f) >= WEAK_F).all()

    def tables(self) -> list[Cells]:
        if self.refusal:
            return []
        tests = {
            "rank below full": self.underidentification,
            "instruments agree (Hansen's J)": self.hansen_j,
            "least squares is consistent": self.endogeneity,
        }
        made = [(name, *test) for name, test in tests.items() if test]
        tables = [self.first_stage.strength()] if self.first_stage else []
        return [*tables, [("null hypothesis", "chi-square", "df", "p-value"), *made]] if made else tables

    def findings(self) -> list[str]:
        if self.refusal:
            return [f"The instruments were not judged. {self.refusal}"]
        if self.exogenous.all():
            return [
                "Every predictor is also an instrument, so this fit is least squares and corrects no confounding. "
                "Leave a confounded predictor out of the instruments."
            ]
        notes = [f"{self._strength()} {self._validity()}"]
        if exogenous := [name for name, flag in zip(self.names, self.exogenous, strict=True) if flag]:
            notes.append(f"Taken as exogenous, since the instruments include them: {listed(exogenous)}.")
        return notes

    def _strength(self) -> str:
        if not self.identified:
            return (
                f"The instruments demonstrably move the predictors in {self.rank} of {len(self.names)} directions, so "
                "linear moments do not identify the causal effect. PULSE and AnchorRegression still predict "
                "well under interventions on the instruments, and HSICX may identify more."
            )
        if self.weak:
            return "The instruments are weak: use conf_set(), since standard errors can mislead."
        return "The instruments are strong enough to identify every coefficient."

    def _validity(self) -> str:
        if self.hansen_j is None:
            return "Their validity cannot be tested without more instruments than predictors."
        if self.hansen_j.p_value == 1:
            return "Their validity cannot be tested without more clusters than instruments."
        if self.hansen_j.p_value < self.alpha:
            return "They contradict each other: one is invalid, or the effect is not linear."
        return "They agree with each other, which does not prove them valid."

    def summary(self) -> Summary:
        facts = {
            "predictors": len(self.names),
            "instruments": self.n_instruments,
            "rank": self.rank,
            "covariance": self.covariance,
        }
        tables = self.tables() + directions_table(self.names, self.unidentified_directions)
        return summarise("Instrument diagnostics", facts, tables, self.findings())


def directions_table(names: tuple[str, ...], directions: np.ndarray) -> list[Cells]:
    rows = [(number, *(float(f"{entry:.3g}") for entry in row)) for number, row in enumerate(directions, 1)]
    return [[("open direction", *names), *rows]] if rows else []


def orthonormal_rows(columns: np.ndarray) -> np.ndarray:
    """A basis of the columns' span, each row with its largest entry positive."""
    rows = np.linalg.qr(columns)[0].T
    return rows * np.sign(np.take_along_axis(rows, abs(rows).argmax(1)[:, None], 1))


def diagnose(
    X: Any,
    y: Any,
    instruments: Any,
    controls: Any = None,
    *,
    alpha: float = 0.05,
    covariance: str = "auto",
    hac_lags: int | None = None,
    fit_intercept: bool = True,
    sample_weight: Any = None,
    clusters: Any = None,
    missing: str = "raise",
    device: Device = None,
) -> Diagnosis:
    """Judge from data whether linear moments identify the effect of X on y, and how strongly.

    The tests that set ``rank`` have level ``alpha``. By default they allow for an instrument that changes the spread
    of X, which the classical test mistakes for strength. The other arguments are those of :class:`KClass`.

    Examples
    --------
    >>> a, e1, e2, e3 = np.random.default_rng(0).normal(size=(4, 1000))
    >>> report = diagnose({"moved": a + e1, "unmoved": e2}, e1 + e3, a)
    >>> report.rank, report.identified, abs(report.unidentified_directions).round()
    (1, False, array([[0., 1.]]))
    """
    extras = {"sample_weight": sample_weight, "clusters": clusters}
    data = Dataset.read(X, y, instruments, controls, missing=missing, device=device, **extras)
    data, kind = tidy_labels(data, fit_intercept), covariance_kind(covariance, data)
    rows, factors = factorise(data, fit_intercept, may_fold(kind))
    inference = Inference(factors, noise_of(kind, data, rows, factors, hac_lags))
    return Diagnosis.of(inference, require_number("alpha", alpha, below=1))
