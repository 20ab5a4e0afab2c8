"""Figures of the search over subsets. Each takes an optional matplotlib Axes and returns the one it drew on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from pyro_invariance.report.figures import cut_p_values, given_or_new

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_sets(
    names: Sequence[str],
    p_values: np.ndarray,
    errors: Sequence[float | None],
    chosen: Sequence[bool],
    alpha: float,
    ax: Axes | None,
) -> Axes:
    """The p-values of some sets, the first at the top, with the returned ones marked and known errors beside them."""
    ax = given_or_new(ax)
    shown, label = cut_p_values(p_values, alpha)
    rows, marked = np.arange(len(names)), np.array(chosen)
    ax.axvspan(alpha, 1, color="tab:green", alpha=0.12, label=f"accepted at level {alpha:g}")
    ax.plot(shown, rows, "o", markersize=5)
    if marked.any():
        ax.plot(shown[marked], rows[marked], "*", color="tab:red", markersize=14, label="returned")
    ax.set_yticks(rows, names, parse_math=False)
    ax.set(xlabel=label, xscale="log", ylim=(len(names) - 0.5, -0.5))
    if known := {row: f"{error:.4g}" for row, error in enumerate(errors) if error is not None}:
        side = ax.secondary_yaxis("right")
        side.set_ticks(list(known), list(known.values()))
        side.set_ylabel("mean squared error")
    ax.grid(axis="y", alpha=0.3)
    ax.legend()
    return ax


def plot_importance(importance: Mapping[str, float], title: str, ax: Axes | None) -> Axes:
    ax = given_or_new(ax)
    names = sorted(importance, key=importance.__getitem__)
    ax.barh(range(len(names)), [importance[name] for name in names])
    ax.set_yticks(range(len(names)), names, parse_math=False)
    ax.set(xlabel="variance of the fit under intervention, as a share of y's", title=title)
    return ax
