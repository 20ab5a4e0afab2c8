"""The figure of measured and predicted trajectories."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pyro_invariance.report.figures import given_or_new

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_LEGEND_ENTRIES = 12


class Trajectories(NamedTuple):
    """Repetitions of an experiment, of shape (repetitions, times), and named predictions of their mean."""

    experiment: str
    times: np.ndarray
    measured: np.ndarray
    predictions: Mapping[str, np.ndarray]


def plot_trajectories(curves: Sequence[Trajectories], xlabel: str, ylabel: str, ax: Axes | None) -> Axes:
    """A colour for each experiment, and a line style for each kind of prediction."""
    ax = given_or_new(ax)
    colours = {name: f"C{n}" for n, name in enumerate(dict.fromkeys(curve.experiment for curve in curves))}
    styles = dict(zip(curves[0].predictions, ("-", "--"), strict=False))
    for curve in curves:
        ax.plot(curve.times, curve.measured.T, "o", color=colours[curve.experiment], markersize=3, alpha=0.5)
    low, high = ax.get_ylim()
    for curve in curves:
        for kind, values in curve.predictions.items():
            ax.plot(curve.times, values, styles[kind], color=colours[curve.experiment])
    # A law that runs away must not flatten the measurements.
    ax.set_ylim(np.clip(ax.get_ylim(), 1.5 * low - 0.5 * high, 1.5 * high - 0.5 * low).tolist())
    entries = {kind: (style, "0.3") for kind, style in ({"measured": "o"} | styles).items()}
    named = list(entries.items())
    if len(colours) <= MAX_LEGEND_ENTRIES:
        named += [(name, ("s", colour)) for name, colour in colours.items()]
    handles = [ax.plot([], [], style, color=colour, markersize=5)[0] for _, (style, colour) in named]
    legend = ax.legend(handles, [name for name, _ in named], loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    ax.set_xlabel(xlabel, parse_math=False)
    ax.set_ylabel(ylabel, parse_math=False)
    return ax
