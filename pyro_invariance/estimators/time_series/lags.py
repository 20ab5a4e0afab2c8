"""Which lags play which part in the equation of y(t)."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pyro_invariance.inputs.settings import require_count
from pyro_invariance.inputs.timeline import Timeline
from pyro_invariance.stats.linear.robust import MAX_ROBUST_MOMENTS

Terms = dict[str, tuple[int, ...]]
"""The lags of "X", "y" and "instruments", each in increasing order."""

_ROWS_PER_MOMENT = 100  # with more moments, GMM leans towards least squares
_MOMENTS_PER_REGRESSOR = 4


@dataclass(frozen=True)
class Order:
    """The lags from 1 to ``recent``, and further ones."""

    recent: int
    seasonal: tuple[int, ...] = ()

    @classmethod
    def read(cls, name: str, setting: Any, least: int = 1) -> Order:
        """From a count, or a list of lags."""
        if not np.iterable(setting) or isinstance(setting, str):
            return cls(require_count(name, setting, least))
        lags = merged(require_count(f"Each lag in {name}", lag) for lag in setting)
        require_count(f"The length of {name}", len(lags), least)
        recent = sum(lag == position + 1 for position, lag in enumerate(lags))
        return cls(recent, lags[recent:])

    @property
    def lags(self) -> tuple[int, ...]:
        return merged(run(1, self.recent), self.seasonal)

    def after(self, lag: int) -> tuple[int, ...]:
        return tuple(lag + own for own in self.lags)


@dataclass(frozen=True)
class Lags:
    conditioning: Terms
    instruments: Terms
    regressors: Terms

    @classmethod
    def nuisance(cls, order: Order, effect: int, instruments: Iterable[int]) -> Lags:
        """``effect`` is the lag of X's effect."""
        of_x = merged(run(effect, max(1, order.recent)), [lag for lag in order.seasonal if lag > effect])
        return cls({}, {"instruments": merged(instruments)}, {"X": of_x, "y": order.lags})

    @classmethod
    def conditional(cls, order: Order, effect: int, first: int, past: Order) -> Lags:
        """Given the instruments' own past, the newest (at lag ``first``) is independent of all that came before it."""
        given = {"instruments": order.after(first), "X": past.after(effect), "y": past.lags}
        return cls(given, {"instruments": (first,)}, {"X": (effect,)})

    @classmethod
    def history(cls, effect: int, past: Order) -> Lags:
        """X at the effect's lag, beside the past that an intervention on it leaves unchanged."""
        return cls({"X": past.after(effect), "y": past.lags}, {}, {"X": (effect,)})

    @property
    def needed(self) -> tuple[int, ...]:
        parts = self.conditioning, self.instruments, self.regressors
        return merged(*(lags for terms in parts for lags in terms.values()))

    @property
    def depth(self) -> int:
        return self.needed[-1]


def run(first: int, count: int) -> range:
    return range(first, first + count)


def merged(*lags: Iterable[int]) -> tuple[int, ...]:
    return tuple(sorted(set().union(*lags)))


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
