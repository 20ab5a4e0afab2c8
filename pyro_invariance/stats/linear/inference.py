"""The tests of a linear fit. A robust kind sums what they need while the rows are at hand."""

from __future__ import annotations

from functools import cached_property

import numpy as np
from scipy.special import fdtrc

from pyro_invariance.stats.linear.anderson_rubin import AndersonRubin, ChiSquareTest
from pyro_invariance.stats.linear.factorisation import Factorisation
from pyro_invariance.stats.linear.first_stage import FirstStageRegression
from pyro_invariance.stats.linear.jackknife import CategoryNoise, JackknifeAndersonRubin
from pyro_invariance.stats.linear.noise import Noise, UnequalNoise
from pyro_invariance.stats.linear.robust import MAX_ROBUST_MOMENTS, RobustAndersonRubin


class Inference:
    """The tests of one factorisation under one kind of noise, by default the classical one.

    Attributes
    ----------
    description : of the covariance
    refusal : why the tests could not be made robust, or nothing. They are then classical, and give no verdict.
    """

    def __init__(self, factors: Factorisation, noise: Noise | None = None) -> None:
        self.factors, self.refusal = factors, ""
        self._noise = noise or Noise(factors)
        self._categories: CategoryNoise | None = None
        self.description = self._noise.description
        if not isinstance(noise, UnequalNoise):
            return
        if self._moments(self.endogenous or factors) > MAX_ROBUST_MOMENTS:
            self.refusal = self._too_many_moments()
        else:
            if factors.layout.fold:
                cells = noise.cells(noise.rows.folded.codes)
                self._categories = CategoryNoise(self.endogenous or factors, noise.rows, cells)
            for name in ("test", "first_stage", "endogeneity", "_joint_test"):
                getattr(self, name)
        self._noise, self._categories = Noise(factors), None  # the rows are not kept

    def _moments(self, data: Factorisation) -> int:
        return (data.d + 1) * (data.d + 1 if data.layout.fold else data.k)

    def _too_many_moments(self) -> str:
        return (
            f"Robust tests of {self.factors.k} instruments and {self.factors.d} predictors need "
            f"{self._moments(self.factors):,} moments, past the limit of {MAX_ROBUST_MOMENTS:,}. Use fewer "
            'instruments, pass exogenous predictors as controls, or choose covariance="classical".'
        )

    @cached_property
    def endogenous(self) -> Factorisation | None:
        """With the predictors that are also instruments among the controls; None if that leaves none."""
        return self.factors.without_exogenous()

    @cached_property
    def test(self) -> AndersonRubin:
        """Of the endogenous predictors, if there are any."""
        return self._anderson_rubin(self.endogenous or self.factors)

    @cached_property
    def _joint_test(self) -> AndersonRubin | None:
        if self.test.data is self.factors:
            return self.test
        too_many = isinstance(self._noise, UnequalNoise) and self._moments(self.factors) > MAX_ROBUST_MOMENTS
        return None if too_many else self._anderson_rubin(self.factors)

    def test_of(self, position: int | None) -> tuple[AndersonRubin, int]:
        """The test for one predictor, or for all, and that predictor's position in it."""
        if position is not None and self.endogenous and not self.factors.exogenous[position] and not self.refusal:
            return self.test, int(np.sum(~self.factors.exogenous[:position]))
        if self.refusal or self._joint_test is None:
            raise ValueError(self._too_many_moments())
        return self._joint_test, position or 0

    def p_value(self, coef: np.ndarray) -> float:
        """Of the hypothesis that this residual is uncorrelated with the instruments."""
        test = self._joint_test or self.test
        residual = test.residual(coef if test.data is self.factors else coef[~self.factors.exogenous])
        return float(test.p_values(residual[None, :, None] / np.linalg.norm(residual))[0])

    def _anderson_rubin(self, data: Factorisation) -> AndersonRubin:
        noise = self._noise
        if not isinstance(noise, UnequalNoise):
            return AndersonRubin(data)
        inflation, terms = noise.under_null(data.c)
        if self._categories:
            return JackknifeAndersonRubin(data, self._categories, inflation)
        test = RobustAndersonRubin(data, noise.joint_scatter, inflation, terms)
        test.allow_for_uneven_terms(noise.concentration)
        return test

    @cached_property
    def first_stage(self) -> FirstStageRegression | None:
        return FirstStageRegression.of(self.endogenous, self._noise, self._categories) if self.endogenous else None

    @cached_property
    def endogeneity(self) -> ChiSquareTest | None:
        """The Wald test that the first stage's residuals add nothing to least squares."""
        if (data := self.endogenous) is None:
            return None
        path, noise = data.path, self._noise
        correlations = path.correlations[: path.rank]
        moved = np.flatnonzero(correlations**2 < 1 - 1e-12)
        df, used = len(moved), data.c + data.d + len(moved)
        if not df or used >= data.n or noise.df(used) < df:
            return None
        # These are orthonormal, and at right angles to X.
        added = data.instruments @ path.instrument_axes[:, moved]
        added -= data.predictors @ path.directions[:, moved] * correlations[moved]
        added /= np.sqrt(1 - correlations[moved] ** 2)
        ordinary = data.residual(path.ordinary)
        slopes = data.values(added).T @ data.values(ordinary)
        scatter = noise.inflation(used) * noise.scatters(added, (ordinary - added @ slopes)[:, None], definite=True)[0]
        statistic = float(slopes @ np.linalg.lstsq(scatter, slopes)[0])
        return ChiSquareTest(statistic, df, float(fdtrc(df, noise.df(used), statistic / df)))
