"""Which lags play which part in the equation of y(t)."""

from __future__ import annotations

import math
from dataclasses import dataclass

from pyro_invariance.inputs.timeline import Timeline
from pyro_invariance.stats.linear.anderson_rubin import MAX_ROBUST_MOMENTS

Terms = dict[str, range]
"""The lags of "X", "y" and "instruments"."""

_ROWS_PER_MOMENT = 100
_MOMENTS_PER_REGRESSOR = 4


@dataclass(frozen=True)
class Lags:
    conditioning: Terms
    instruments: Terms
    regressors: Terms

    @classmethod
    def nuisance(cls, order: int, effect: int, first: int, count: int) -> Lags:
        """``effect`` is the lag of X's effect, and ``first`` the lag of the newest of ``count`` instruments."""
        return cls({}, {"instruments": _run(first, count)}, {"X": _run(effect, order), "y": _run(1, order)})

    @classmethod
    def conditional(cls, order: int, effect: int, first: int, past: int) -> Lags:
        """Given the instruments' own past, the newest is independent of all that came before it."""
        given = {"instruments": _run(first + 1, order), "X": _run(effect + 1, past), "y": _run(1, past)}
        return cls(given, {"instruments": _run(first, 1)}, {"X": _run(effect, 1)})

    @classmethod
    def history(cls, effect: int, count: int) -> Lags:
        """X at the effect's lag, beside the past that an intervention on it leaves unchanged."""
        return cls({"X": _run(effect + 1, count), "y": _run(1, count)}, {}, {"X": _run(effect, 1)})

    @property
    def depth(self) -> int:
        parts = self.conditioning, self.instruments, self.regressors
        return max(lags[-1] for terms in parts for lags in terms.values() if lags)


def _run(first: int, count: int) -> range:
    return range(first, first + count)


def default_instrument_lags(regressors: int, instruments: int, first: int, timeline: Timeline) -> int:
    """One more than the regressors, which in a VAR(1) identifies whatever any number does; fewer if moments abound.

    Further lags add little precision, while each moment biases the estimate and shortens its interval unduly. The
    least number that could work is kept clear of, since an exactly identified estimate has heavy tails.
    """
    least = math.ceil(regressors / instruments)
    count = max(min(regressors + 1, _MOMENTS_PER_REGRESSOR * regressors // instruments), least + 1)
    count = max(min(count, MAX_ROBUST_MOMENTS // (instruments * (regressors + 1))), least)
    while count > least + 1 and timeline.has_past(first + count - 1).sum() < _ROWS_PER_MOMENT * count * instruments:
        count -= 1
    return count


def lag_name(name: str, lag: int) -> str:
    return f"{name}(t-{lag})" if lag else f"{name}(t)"
