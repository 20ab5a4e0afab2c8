"""Figures. Each takes an optional matplotlib Axes and returns the one it drew on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def given_or_new(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError("Figures need matplotlib: pip install matplotlib") from error
    return plt.subplots(figsize=(6.4, 4), layout="constrained")[1]


def plot_risk(
    strengths: Sequence[float],
    risks: Mapping[str, Any],
    *,
    xlabel: str = "intervention strength",
    ax: Axes | None = None,
) -> Axes:
    """Risk against the strength of an intervention, for several named results of :meth:`SCM.risk`."""
    ax = given_or_new(ax)
    lines = [ax.plot(strengths, risk.values, marker="o", markersize=4)[0] for risk in risks.values()]
    legend = ax.legend(lines, [f"{name} (worst {risk.worst:.3g})" for name, risk in risks.items()])
    for text in legend.get_texts():
        text.set_parse_math(False)
    ax.set_xlabel(xlabel, parse_math=False)
    ax.set_ylabel("risk")
    ax.set_ylim(bottom=min(0, ax.get_ylim()[0]))
    return ax


def plot_trade_off(
    losses: Sequence[float],
    p_values: Sequence[float],
    chosen: tuple[float, float],
    alpha: float,
    ax: Axes | None,
) -> Axes:
    """Prediction against invariance along a path of fits; ``chosen`` is a loss and a p-value."""
    ax = given_or_new(ax)
    floor = alpha * 1e-6
    ax.axhspan(alpha, 1, color="tab:green", alpha=0.12, label=f"accepted at level {alpha:g}")
    ax.plot(losses, np.maximum(p_values, floor), marker="o", markersize=4, label="fits, by growing weight")
    ax.plot(chosen[0], max(chosen[1], floor), "*", color="tab:red", markersize=14, label="returned")
    ax.set(xlabel="prediction loss", ylabel=f"p-value of invariance (cut at {floor:g})", yscale="log")
    ax.legend()
    return ax


def plot_curve(
    name: str,
    grid: np.ndarray,
    curves: Mapping[str, np.ndarray],
    support: tuple[float, float],
    band: tuple[str, np.ndarray, np.ndarray] | None,
    ax: Axes | None,
) -> Axes:
    """Named curves along one predictor, a labelled band from its lower to its upper edge, and where the data ends."""
    ax = given_or_new(ax)
    for position, (label, values) in enumerate(curves.items()):
        ax.plot(grid, values, linestyle="--" if position else "-", label=label)
    if band is not None:
        ax.fill_between(grid, band[1], band[2], color=ax.lines[-1].get_color(), alpha=0.2, linewidth=0, label=band[0])
    ax.axvspan(grid[0], support[0], color="0.5", alpha=0.15, linewidth=0, label="outside the training range")
    ax.axvspan(support[1], grid[-1], color="0.5", alpha=0.15, linewidth=0)
    ax.set(xlim=(grid[0], grid[-1]), ylabel="response")
    ax.set_xlabel(name, parse_math=False)
    ax.legend()
    return ax
