"""The figure of a residual against an instrument."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from pyro_invariance.inputs.dataset import read_fit_rows
from pyro_invariance.inputs.settings import require_known
from pyro_invariance.report.figures import given_or_new

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_BINS = 12
MAX_CATEGORIES = 60
MAX_POINTS = 2000
_ROWS_PER_BIN = 30
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def plot_residuals(
    residual: Any, instruments: Any, *, instrument: str | None = None, missing: str = "raise", ax: Axes | None = None
) -> Axes:
    """Does the residual depend on an instrument? Draw its mean and its spread at each value, or in bins of values.

    Under invariance both are level. A trend in the mean is what :class:`MomentPenalty` sees; :class:`HSICPenalty`
    also sees curves and changes of spread. Controls are not adjusted for. The summaries use all rows, but at most
    2,000 are drawn as points, and outliers are left off the axis.

    Parameters
    ----------
    residual : shape (n,)
    instruments : shape (n,) or (n, k)
        Numbers, or up to 60 labels.
    instrument : str, optional
        The column to draw; by default the first.
    missing : "raise" or "drop"

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> a, e = np.random.default_rng(0).normal(size=(2, 1000))
    >>> plot_residuals(a * e, {"dose": a}, ax=Figure().subplots()).get_xlabel()
    'dose'
    """
    tables, _ = read_fit_rows({"residual": residual, "instruments": instruments}, {}, missing, "cpu")
    if tables["residual"].schema.levels != (None,):
        raise ValueError("residual must be one numeric column. Pass the response minus the prediction, of shape (n,).")
    schema = tables["instruments"].schema
    name = schema.names[0] if instrument is None else instrument
    require_known("instrument", [name], schema.names, "column")
    column = schema.names.index(name)
    labels = schema.levels[column]
    if labels is not None and len(labels) > MAX_CATEGORIES:
        raise ValueError(
            f"instruments: column {name!r} has {len(labels):,} categories, but at most {MAX_CATEGORIES} can be drawn. "
            "Merge categories, or pass the rows of some."
        )
    y = tables["residual"].values.numpy()[:, 0]
    x = tables["instruments"].values.numpy()[:, column]

    ax = given_or_new(ax)
    distinct = np.unique(x)
    discrete = labels is not None or len(distinct) <= MAX_BINS
    groups = np.searchsorted(distinct, x) if discrete else _bins(x)
    shown = np.random.default_rng(0).permutation(len(x))[:MAX_POINTS]
    gap = np.diff(distinct).min() if discrete and len(distinct) > 1 else 0
    jitter = gap * 0.5 * (np.arange(len(shown)) * _GOLDEN_RATIO % 1 - 0.5)
    ax.plot(x[shown] + jitter, y[shown], ".", color="0.5", alpha=0.3, markersize=4, markeredgewidth=0)
    _draw_summaries(ax, x, y, [groups == group for group in np.unique(groups)], joined=labels is None)
    if labels is not None:
        texts = [str(labels[int(code)]) for code in distinct]
        crowded = len(texts) * max(map(len, texts)) > 60
        ax.set_xticks(distinct, texts, parse_math=False, rotation=90 * crowded)
    elif discrete:
        ax.set_xticks(distinct)
    ax.set_xlabel(name, parse_math=False)
    ax.set_ylabel("residual")
    return ax


def _bins(x: np.ndarray) -> np.ndarray:
    """Bins of about equal counts. A value that fills one alone, as zero often does, is not mixed with others."""
    count = np.clip(len(x) // _ROWS_PER_BIN, 2, MAX_BINS)
    edges, repeats = np.unique(np.quantile(x, np.arange(1, count) / count), return_counts=True)
    return np.searchsorted(edges, x, side="right") + np.searchsorted(edges[repeats > 1], x, side="left")


def _draw_summaries(ax: Axes, x: np.ndarray, y: np.ndarray, groups: list[np.ndarray], joined: bool) -> None:
    centres = [np.median(x[rows]) for rows in groups]
    means = np.array([y[rows].mean() for rows in groups])
    margins = [2 * y[rows].std(ddof=1) / rows.sum() ** 0.5 if rows.sum() > 1 else np.nan for rows in groups]
    deciles = np.array([np.quantile(y[rows], [0.1, 0.9]) for rows in groups])
    style = "-" if joined else "none"
    ax.axhline(y.mean(), color="0.2", linewidth=0.8)
    spread = ax.plot(centres, deciles, color="tab:orange", linestyle=style, marker="_", markersize=12, mew=2)
    mean = ax.errorbar(centres, means, margins, color="tab:blue", linestyle=style, marker="o", markersize=4, capsize=3)
    low, high = min(deciles.min(), means.min()), max(deciles.max(), means.max())
    if high > low:
        ax.set_ylim(np.clip(ax.get_ylim(), 1.6 * low - 0.6 * high, 1.6 * high - 0.6 * low).tolist())
    labels = ["mean ± 2 standard errors", "10% and 90% quantiles"]
    ax.legend([mean, spread[0]], labels, loc="upper center", fontsize="small")
