"""Logarithms of p-values, which still rank sets after the p-values themselves have underflowed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import chdtrc, fdtrc, log_ndtr

_TINY = 1e-300  # near the least float64


def log_chi2_tail(statistic: Any, df: Any) -> np.ndarray:
    """Without degrees of freedom nothing was tested, and the p-value is one."""
    statistic, df = np.where(df > 0, np.maximum(statistic, 0), 0), np.maximum(df, 1)
    return _logarithm(chdtrc(df, statistic), statistic / df, df, np.inf)


def log_f_tail(above: Any, below: Any, df_above: Any, df_below: Any) -> np.ndarray:
    """Of the ratio of two mean squares."""
    ratio = np.clip(above, 0, None) / np.clip(below, 1e-100, None)
    return _logarithm(fdtrc(df_above, df_below, ratio), ratio, df_above, df_below)


def _logarithm(tail: np.ndarray, ratio: Any, df_above: Any, df_below: Any) -> np.ndarray:
    """Past underflow the result only ranks, by Wilson and Hilferty's normal law for the cube root of the ratio."""
    root, above, below = np.cbrt(ratio), 2 / (9 * df_above), 2 / (9 * df_below)
    far = log_ndtr((1 - above - (1 - below) * root) / np.sqrt(above + below * root**2))
    return np.where(tail > _TINY, np.log(np.maximum(tail, _TINY)), np.log(_TINY) + far)


def bonferroni(log_p_values: Sequence[Any] | np.ndarray, factor: int | None = None) -> np.ndarray:
    """Combine tests along the first axis. The factor is their number, unless given."""
    return np.minimum(np.min(log_p_values, axis=0) + np.log(factor or len(log_p_values)), 0)
