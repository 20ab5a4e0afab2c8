"""Figures. Each takes an optional matplotlib Axes and returns the one it drew on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pyro_invariance.inputs.settings import as_list

if TYPE_CHECKING:
    from matplotlib.axes import Axes


_WIDE_RANGE = 30


def given_or_new(ax: Axes | None, inches: tuple[float, float] = (6.4, 4)) -> Axes:
    if ax is not None:
        return ax
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError("Figures need matplotlib: pip install matplotlib") from error
    return plt.subplots(figsize=inches, layout="constrained")[1]


def require_named(argument: str, entries: Any, example: str) -> None:
    if not isinstance(entries, Mapping) or not entries:
        raise ValueError(
            f"{argument} must be a dict with a label for each entry, such as {example}, but got {entries!r}."
        )


def cut_p_values(p_values: Any, alpha: float) -> tuple[np.ndarray, str]:
    """The p-values as a logarithmic axis can show them, and that axis's label."""
    floor = alpha * 1e-6
    return np.maximum(p_values, floor), "p-value of invariance" + f" (cut at {floor:g})" * bool(
        np.min(p_values) < floor
    )


def plot_risk(
    strengths: Sequence[float],
    risks: Mapping[str, Any],
    *,
    xlabel: str = "intervention strength",
    ax: Axes | None = None,
) -> Axes:
    """Risk against the strength of an intervention, for several named results of :meth:`SCM.risk`.

    Each result has one intervention for each strength. The axis is logarithmic if the risks differ over 30-fold.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from pyro_invariance import SCM, zoo
    >>> scm, levels = SCM(zoo.underidentified_linear, hidden=["H"]), [0, 2, 4]
    >>> risk = scm.risk(lambda X: 1.5 * X[:, 0], "Y", ["X1"], [{"A": level} for level in levels])
    >>> plot_risk(levels, {"causal function": risk}, ax=Figure().subplots()).lines[0].get_ydata().round()
    array([3., 3., 3.])
    """
    require_named("risks", risks, '{"my model": scm.risk(...)}')
    for name, risk in risks.items():
        if len(risk.values) != len(strengths):
            raise ValueError(
                f"strengths has {len(strengths)} values, but risks[{name!r}] has {len(risk.values)} interventions. "
                "Pass one strength for each."
            )
    ax, strengths = given_or_new(ax), as_list(strengths)
    lines = [ax.plot(strengths, risk.values, marker="o", markersize=4)[0] for risk in risks.values()]
    legend = ax.legend(lines, [f"{name} (worst {risk.worst:.3g})" for name, risk in risks.items()])
    for text in legend.get_texts():
        text.set_parse_math(False)
    ax.set_xlabel(xlabel, parse_math=False)
    ax.set_ylabel("risk")
    values = np.concatenate([risk.values for risk in risks.values()])
    if values.max() > _WIDE_RANGE * values.min() > 0:
        ax.set_yscale("log")  # or one model that fails would hide the differences between the others
    else:
        ax.set_ylim(bottom=min(0, ax.get_ylim()[0]))
    return ax


def plot_trade_off(
    losses: Sequence[float],
    p_values: Sequence[float],
    chosen: tuple[float, float],
    alpha: float,
    ax: Axes | None,
) -> Axes:
    """Prediction against invariance along a path from the ordinary fit; ``chosen`` is a loss and a p-value."""
    ax = given_or_new(ax)
    shown, label = cut_p_values([*p_values, chosen[1]], alpha)
    ax.axhspan(alpha, 1, color="tab:green", alpha=0.12, label=f"accepted at level {alpha:g}")
    # Dotted, since nothing is known between two fits.
    ax.plot(losses, shown[:-1], "o:", markersize=4, label="fits, by growing weight")
    ax.plot(losses[0], shown[0], "s", color="0.2", markersize=11, fillstyle="none", label="ordinary fit")
    ax.plot(chosen[0], shown[-1], "*", color="tab:red", markersize=14, label="returned")
    ax.set(xlabel="prediction loss", ylabel=label, yscale="log")
    ax.set_ylim(bottom=min(alpha / 3, ax.get_ylim()[0]))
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


def plot_quantiles(curves: Mapping[str, np.ndarray], ax: Axes | None) -> Axes:
    """For each name, standardised quantiles of observed rows and then of simulated ones."""
    ax = given_or_new(ax)
    ax.axline((0, 0), slope=1, color="0.6", linewidth=1)
    lines = [ax.plot(simulated, observed, marker="o", markersize=4)[0] for observed, simulated in curves.values()]
    for text in ax.legend(lines, list(curves)).get_texts():
        text.set_parse_math(False)
    ax.set(xlabel="simulated quantile (standardised)", ylabel="observed quantile (standardised)")
    return ax
