"""What data alone can say about instruments: their strength, their rank, and whether they agree."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import chdtrc

from pyro_invariance.inputs.dataset import Dataset
from pyro_invariance.inputs.settings import Device, require_number
from pyro_invariance.report.summary import Cells, Report, Summary, summarise
from pyro_invariance.stats.linear.anderson_rubin import RobustAndersonRubin
from pyro_invariance.stats.linear.factorisation import Factorisation
from pyro_invariance.stats.linear.folding import factorise

WEAK_F = 10.0
_ROWS_PER_MOMENT = 10
_MOST_MOMENTS = 500


class ChiSquareTest(NamedTuple):
    statistic: float
    df: int
    p_value: float

    @classmethod
    def of(cls, statistic: float, df: int) -> ChiSquareTest:
        return cls(float(statistic), df, float(chdtrc(df, statistic)))


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis(Report):
    """The result of :func:`diagnose`.

    Attributes
    ----------
    rank : int
        In how many directions the instruments demonstrably move the predictors, by sequential tests.
    unidentified_directions : shape (d - rank, d)
        Orthonormal changes of the coefficients that the moments cannot rule out.
    first_stage_f : shape (d,)
    rank_test : ChiSquareTest or None
        Cragg and Donald's test that the rank is below d; None with fewer instruments than predictors.
    sargan, liml_overidentification : ChiSquareTest or None
        Tests that the instruments agree; None unless they outnumber the predictors.
    """

    names: tuple[str, ...]
    n_instruments: int
    rank: int
    unidentified_directions: np.ndarray
    first_stage_f: np.ndarray
    rank_test: ChiSquareTest | None
    sargan: ChiSquareTest | None
    liml_overidentification: ChiSquareTest | None
    alpha: float

    @classmethod
    def of(cls, data: Factorisation, robust: RobustAndersonRubin | None, alpha: float) -> Diagnosis:
        path, k, d, residual_df = data.path, data.k, data.d, data.residual_df
        rank = demonstrable_rank(data, robust, alpha)
        X = data.values(data.predictors)
        shares = np.square(data.Z.T @ X).sum(0) / np.square(X).sum(0)
        sargan = liml = None
        if k > d:
            explained, total = data.sums_of_squares(path.coef(0.0))
            sargan = ChiSquareTest.of(data.n * explained / total, k - d)
            liml = ChiSquareTest.of(-residual_df * path.liml_slack, k - d)
        return cls(
            names=data.layout.names[data.layout.predictors],
            n_instruments=k,
            rank=rank,
            unidentified_directions=orthonormal_rows(path.directions[:, rank:]),
            first_stage_f=residual_df / k * _odds(shares),
            rank_test=rank_at_most(d - 1, data, None) if k >= d else None,
            sargan=sargan,
            liml_overidentification=liml,
            alpha=alpha,
        )

    @property
    def identified(self) -> bool:
        return self.rank == len(self.names)

    @property
    def weak(self) -> bool:
        """Whether the least determined direction has an F below 10; each predictor's own F may still be large."""
        return self.rank_test is None or self.rank_test.statistic / self.n_instruments < WEAK_F

    def tables(self) -> list[Cells]:
        tests = {
            "rank below full (Cragg-Donald)": self.rank_test,
            "instruments agree (Sargan)": self.sargan,
            "instruments agree (LIML)": self.liml_overidentification,
        }
        made = [(name, *test) for name, test in tests.items() if test]
        first_stage = [("predictor", "first-stage F"), *zip(self.names, self.first_stage_f, strict=True)]
        return [first_stage, [("null hypothesis", "chi-square", "df", "p-value"), *made]] if made else [first_stage]

    def findings(self) -> list[str]:
        d = len(self.names)
        if not self.identified:
            strength = (
                f"The instruments demonstrably move the predictors in {self.rank} of {d} directions, so linear "
                "moments do not identify the causal effect. PULSE and AnchorRegression(gamma=inf) still predict "
                "well under interventions on the instruments, and HSICX may identify more."
            )
        elif self.weak:
            strength = "The instruments are weak: use conf_set(), since standard errors can mislead."
        else:
            strength = "The instruments are strong enough to identify every coefficient."
        if self.liml_overidentification is None:
            validity = "Their validity cannot be tested without more instruments than predictors."
        elif self.liml_overidentification.p_value < self.alpha:
            validity = "They contradict each other: one is invalid, or the effect is not linear."
        else:
            validity = "They agree with each other, which does not prove them valid."
        return [f"{strength} {validity}"]

    def summary(self) -> Summary:
        facts = {"predictors": len(self.names), "instruments": self.n_instruments, "rank": self.rank}
        tables = self.tables() + directions_table(self.names, self.unidentified_directions)
        return summarise("Instrument diagnostics", facts, tables, self.findings())


def directions_table(names: tuple[str, ...], directions: np.ndarray) -> list[Cells]:
    rows = [(number, *(float(f"{entry:.3g}") for entry in row)) for number, row in enumerate(directions, 1)]
    return [[("open direction", *names), *rows]] if rows else []


def orthonormal_rows(columns: np.ndarray) -> np.ndarray:
    """A basis of the columns' span, each row with its largest entry positive."""
    rows = np.linalg.qr(columns)[0].T
    return rows * np.sign(np.take_along_axis(rows, abs(rows).argmax(1)[:, None], 1))


def _odds(shares: np.ndarray) -> np.ndarray:
    """Infinite for a predictor that the instruments determine."""
    return np.divide(shares, 1 - shares, out=np.full_like(shares, np.inf), where=shares < 1 - 1e-14)


def demonstrable_rank(data: Factorisation, robust: RobustAndersonRubin | None, alpha: float) -> int:
    """The least rank of the instruments' covariance with X that is not rejected."""
    full = min(data.k, data.d)
    return next((rank for rank in range(full) if rank_at_most(rank, data, robust).p_value > alpha), full)


def rank_at_most(rank: int, data: Factorisation, robust: RobustAndersonRubin | None) -> ChiSquareTest:
    """Test that the canonical correlations after the first ``rank`` are zero."""
    path, df = data.path, (data.k - rank) * (data.d - rank)
    if robust is None:
        return ChiSquareTest.of(data.residual_df * _odds(path.correlations[rank:] ** 2).sum(), df)
    axes, rest = path.instrument_axes[:, rank:], slice(rank, data.d)
    moments = (axes.T @ robust.moments[:, rest]).ravel()
    scatter = axes.T @ np.tensordot(axes.T, robust.scatter[:, rest, :, rest], 1)
    return ChiSquareTest.of(moments @ np.linalg.lstsq(scatter.reshape(df, df), moments, rcond=1e-12)[0], df)


def diagnose(
    X: Any,
    y: Any,
    instruments: Any,
    controls: Any = None,
    *,
    alpha: float = 0.05,
    fit_intercept: bool = True,
    sample_weight: Any = None,
    missing: str = "raise",
    device: Device = None,
) -> Diagnosis:
    """Judge from data whether linear moments identify the effect of X on y, and how strongly.

    The tests that set ``rank`` have level ``alpha``. They allow for an instrument that changes the spread of X,
    which the classical test mistakes for strength, provided there are ten rows per moment.

    Examples
    --------
    >>> a, e1, e2, e3 = np.random.default_rng(0).normal(size=(4, 1000))
    >>> report = diagnose({"moved": a + e1, "unmoved": e2}, e1 + e3, a)
    >>> report.rank, report.identified, abs(report.unidentified_directions).round()
    (1, False, array([[0., 1.]]))
    """
    data = Dataset.read(X, y, instruments, controls, missing=missing, device=device, sample_weight=sample_weight)
    rows, factors = factorise(data, fit_intercept, _MOST_MOMENTS)
    affordable = factors.k * (factors.d + 1) <= min(_MOST_MOMENTS, rows.n / _ROWS_PER_MOMENT)
    robust = RobustAndersonRubin(factors, rows, None) if affordable else None
    return Diagnosis.of(factors, robust, require_number("alpha", alpha, below=1))
