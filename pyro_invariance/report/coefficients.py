"""A figure of estimates and their intervals."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from pyro_invariance.report.figures import given_or_new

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
