"""The regressions of the predictors on the instruments, and how strong these show the instruments to be."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from pyro_invariance.report.summary import Cells, as_frame
from pyro_invariance.stats.linear.factorisation import Factorisation
from pyro_invariance.stats.linear.jackknife import CategoryNoise
from pyro_invariance.stats.linear.noise import Noise


@dataclass(frozen=True, eq=False)
class FirstStageRegression:
    """The regression of each endogenous predictor on the instruments and controls, with the fit's own covariance.

    Attributes
    ----------
    predictors, instruments : names
    coef, std_errors : shape (instruments, predictors)
        Empty if the instruments include a label of very many categories.
    partial_r_squared : the share of each predictor that the instruments explain beyond the controls
    f : the Wald statistic of the instruments over their number; NaN with fewer clusters than instruments
    effective_f : Montiel Olea and Pflueger's form, which governs the bias of two-stage least squares
    conditional_f : Sanderson and Windmeijer's form, for what the other predictors leave unexplained
    """

    predictors: tuple[str, ...]
    instruments: tuple[str, ...]
    coef: np.ndarray
    std_errors: np.ndarray
    partial_r_squared: np.ndarray
    f: np.ndarray
    effective_f: np.ndarray
    conditional_f: np.ndarray

    @classmethod
    def of(cls, data: Factorisation, noise: Noise, categories: CategoryNoise | None = None) -> FirstStageRegression:
        k, d, used = data.k, data.d, data.c + data.k
        variables = np.hstack([data.predictors, _given_the_others(data)]) if d > 1 else data.predictors
        moments = data.Z.T @ data.values(variables)
        explained, totals = np.square(moments).sum(0), np.square(data.values(variables)).sum(0)
        residuals = variables - data.instruments @ moments
        if categories is None:
            scatters = noise.inflation(used) * noise.scatters(data.instruments, residuals)
            if np.linalg.eigvalsh(scatters).min() < 0:
                scatters = noise.inflation(used) * noise.scatters(data.instruments, residuals, definite=True)
            by_chance = np.trace(scatters, axis1=1, axis2=2) * k / len(moments)
            wald = (moments.T[:, None] @ np.linalg.pinv(scatters, hermitian=True) @ moments.T[..., None]).ravel()
            wald = wald if noise.df(used) >= k or type(noise) is Noise else np.full_like(wald, np.nan)
        else:
            by_chance = np.array([categories.forms(one[:, None])[0].item() for one in residuals.T])
            by_chance *= noise.under_null(data.c)[0] / (1 - categories.leverage)
        # Clusters that the instruments tell apart leave no variation to measure chance by.
        measured = by_chance > 1e-12 * (totals - explained) / data.n
        effective = np.divide(explained, by_chance, out=np.full_like(totals, np.nan), where=measured)
        if categories is not None:
            wald = k * effective
        determined = explained >= (1 - 1e-12) * totals
        effective[determined] = wald[determined] = np.inf
        place = data.layout.instruments
        names, slopes = data.layout.names[place], data.instruments[place]
        if data.layout.fold:
            names, coef, errors = (), np.zeros((0, d)), np.zeros((0, d))
        else:
            listed = [position for position, name in enumerate(names) if name not in data.exogenous_names]
            names, slopes = tuple(names[position] for position in listed), slopes[listed]
            coef, errors = slopes @ moments[:, :d], np.sqrt((slopes @ scatters[:d] * slopes).sum(2).clip(min=0)).T
        conditional = wald[-d:] / (k - d + 1) if k >= d else np.zeros(d)
        return cls(data.names, names, coef, errors, (explained / totals)[:d], wald[:d] / k, effective[:d], conditional)

    def strength(self) -> Cells:
        columns = {"partial R2": self.partial_r_squared, "first-stage F": self.f, "effective F": self.effective_f}
        columns |= {"conditional F": self.conditional_f} if len(self.predictors) > 1 else {}
        return [("predictor", *columns), *zip(self.predictors, *columns.values(), strict=True)]

    def to_frame(self) -> Any:
        """A pandas table with one row for each predictor and instrument."""
        pairs = [(predictor, instrument) for predictor in self.predictors for instrument in self.instruments]
        numbers = zip(pairs, self.coef.T.ravel(), self.std_errors.T.ravel(), strict=True)
        header = "predictor", "instrument", "coefficient", "std. error"
        return as_frame([header, *((*pair, *values) for pair, *values in numbers)], index=2)


def _given_the_others(data: Factorisation) -> np.ndarray:
    """The weights of each predictor's residual from two-stage least squares on the others."""
    path = data.path
    # Column j of the inverse of X' P X is that residual, up to a factor that no F statistic sees.
    return data.predictors @ ((path.directions / path.curvature(0.0).clip(min=1e-16)) @ path.directions.T)
