"""Figures of estimates, their intervals and their confidence sets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pyro_invariance.inputs.settings import require_known
from pyro_invariance.report.figures import given_or_new, require_named

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_coefficients(
    names: Sequence[str],
    coef: np.ndarray,
    margins: np.ndarray | None,
    ordinary: np.ndarray,
    label: str,
    ax: Axes | None,
) -> Axes:
    """One line per term: its estimate, any margin on both sides, and the value that least squares gives."""
    ax = given_or_new(ax)
    lines = np.arange(len(names))
    ax.errorbar(coef, lines, xerr=margins, fmt="o", capsize=4, label=label)
    ax.plot(ordinary, lines, "x", color="tab:red", label="least squares")
    ax.set_yticks(lines, names, parse_math=False)
    ax.set(xlabel="coefficient", ylim=(len(names) - 0.5, -1))
    ax.legend(loc="upper center", ncols=2)
    return ax


def plot_conf_sets(
    sets: Mapping[str, Any],
    *,
    estimates: Mapping[str, Any] | None = None,
    xlabel: str = "coefficient",
    ax: Axes | None = None,
) -> Axes:
    """Compare confidence sets for one quantity. An arrow marks an unbounded end, and an empty set is called so.

    Parameters
    ----------
    sets : {label: intervals}
        Each is a list of (low, high), as from ``conf_set``, or one such pair, as in a row of ``conf_int``.
    estimates : {label: number}, optional
        Points to mark on some of the sets.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> sets = {"strong": [(0.8, 1.2)], "weak": [(-np.inf, -3.0), (0.5, np.inf)], "invalid": []}
    >>> [text.get_text() for text in plot_conf_sets(sets, ax=Figure().subplots()).texts]
    ['empty: every value is rejected']
    """
    require_named("sets", sets, '{"LIML": model.conf_set()}')
    intervals = [_read_intervals(label, given) for label, given in sets.items()]
    points = {label: np.asarray(value, dtype=float).item() for label, value in (estimates or {}).items()}
    require_known("estimates", map(str, points), list(map(str, sets)), "set")
    left, right = _limits(np.concatenate([*map(np.ravel, intervals), list(points.values())]))

    ax = given_or_new(ax, (6.4, 1.2 + 0.45 * len(sets)))
    for line, (label, own) in enumerate(zip(sets, intervals, strict=True)):
        for ends in own:
            drawn = ends.clip(left, right)
            ax.plot(drawn, [line, line], color="tab:blue", linewidth=2.5)
            for end, place, arrow in zip(ends, drawn, "<>", strict=True):
                ax.plot(place, line, arrow if np.isinf(end) else "|", color="tab:blue", markersize=9, markeredgewidth=2)
        if not len(own):
            ax.text(
                (left + right) / 2, line, "empty: every value is rejected", ha="center", va="center", style="italic"
            )
        if label in points:
            ax.plot(points[label], line, "o", color="0.1", markersize=5)
    if left < 0 < right:
        ax.axvline(0, color="0.6", linewidth=0.8, zorder=1)
    ax.set_yticks(range(len(sets)), list(map(str, sets)), parse_math=False)
    ax.set(xlim=(left - (right - left) / 30, right + (right - left) / 30), ylim=(len(sets) - 0.5, -0.5))
    ax.set_xlabel(xlabel, parse_math=False)
    return ax


def _read_intervals(label: str, given: Any) -> np.ndarray:
    problem = f"sets[{label!r}] must be a list of (low, high) with low <= high, but got {given!r}."
    try:
        ends = np.asarray(given, dtype=float)
    except (TypeError, ValueError) as error:
        raise ValueError(problem) from error
    if ends.size and not (ends.shape[-1:] == (2,) and (ends[..., 0] <= ends[..., 1]).all()):
        raise ValueError(problem)
    return ends.reshape(-1, 2)


def _limits(values: np.ndarray) -> tuple[float, float]:
    """Where unbounded ends are drawn: a little beyond every finite value."""
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if len(finite) else (-1, 1)
    margin = 0.15 * (high - low or abs(low) or 1)
    return low - margin, high + margin
