"""Newey and West's variance of a sum whose terms are autocorrelated, and how many lags it needs."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np
import torch
from scipy.fft import irfft, next_fast_len, rfft
from torch import Tensor

AUTOCORRELATION_ROWS = 2**14
# Shares of the variance. A 95% interval that sees them covers 92.9% and 93.7%.
_TOLERATED, _WANTED = 0.85, 0.9
_WINDOWS_PER_MOMENT = 5  # with fewer, the moments' covariance is nearly singular
_LONGEST_WINDOW = 500


def long_run_scatter(stretches: Iterable[Tensor], lags: int) -> Tensor:
    """Of terms (..., moments, steps) that come in consecutive stretches.

    Bartlett's weights count the windows of ``lags + 1`` steps that hold both of two terms. The scatter is therefore
    that of the windows' sums, and its cost does not grow with the number of lags.
    """
    window, total = lags + 1, torch.zeros((), device="cpu")

    def add(recent: Tensor, terms: Tensor) -> Tensor:
        """Count the windows that end at these terms, and return the last window's."""
        nonlocal total
        running = torch.cat([recent, terms], -1)
        last = running[..., -window:].clone()
        if running.is_cpu or not torch.are_deterministic_algorithms_enabled():
            running.cumsum_(-1)
        else:  # CUDA has no deterministic running sum
            running = running.cpu().cumsum(-1).to(running.device)
        sums = running[..., window:] - running[..., :-window]
        total = total + sums @ sums.mT
        return last

    stretches = iter(stretches)
    first = next(stretches)
    recent = add(first.new_zeros(*first.shape[:-1], window), first)
    for terms in stretches:
        recent = add(recent, terms)
    add(recent, torch.zeros_like(recent))
    return total / window


def autocorrelations(values: np.ndarray, slots: np.ndarray, reach: int) -> np.ndarray:
    """Of series (m, steps) that were observed at the times ``slots``, at lags 0 to ``reach``."""
    series = np.zeros((len(values), next_fast_len(int(slots[-1]) + reach + 1, real=True)))
    series[:, slots] = values
    covariances = irfft(abs(rfft(series)) ** 2, series.shape[1])[:, : reach + 1]
    return covariances / covariances[:, :1].clip(min=1e-300)


def usual_hac_lags(n: int) -> int:
    """Newey and West's rule."""
    return int(4 * (n / 100) ** (2 / 9))


def default_hac_lags(n: int, moments: int, correlations_up_to: Callable[[int], np.ndarray]) -> int:
    """The usual number, or more where the moments are so persistent that it would miss part of their variance.

    The function gives the autocorrelations of some instruments, and last those of the residual. Valid instruments
    are independent of the residual, so a moment's autocorrelation is the product of theirs.
    """
    rule = usual_hac_lags(n)
    most = min(n // (_WINDOWS_PER_MOMENT * moments), _LONGEST_WINDOW)
    if most <= rule:
        return rule
    correlations = correlations_up_to(most)
    terms = correlations[:-1] * correlations[-1]
    # Column L is the long-run variance as Bartlett's weights with L lags see it.
    truncated = 2 * terms.cumsum(1) - 1
    seen = truncated.cumsum(1) / np.arange(1, most + 2)
    if (seen[:, rule] >= _TOLERATED * truncated[:, -1]).all():
        return rule
    enough = (seen[:, rule:] >= _WANTED * truncated[:, -1:]).all(0)
    return rule + int(enough.argmax()) if enough.any() else most
