"""The figure of a directed graph, which may have cycles."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from pyro_invariance.report.figures import given_or_new

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SWEEPS = 4
_INK = "0.2"
_BOXES: dict[str, dict[str, Any]] = {
    "observed": {"facecolor": "#d6e6f4", "edgecolor": _INK},
    "hidden": {"facecolor": "white", "edgecolor": _INK, "linestyle": "--"},
    "intervened": {"facecolor": "#ffd9a8", "edgecolor": "#b35900", "linewidth": 2},
}

Edge = tuple[str, str]


def plot_nodes_and_edges(
    parents: Mapping[str, Sequence[str]], hidden: Collection[str], intervened: Collection[str], ax: Axes | None
) -> Axes:
    """Causes to the left of their effects, except where an edge closes a cycle."""
    columns = _columns(parents)
    routes = {(parent, child): _route(parent, child, columns) for child in parents for parent in parents[child]}
    places = _places(columns, routes)
    width, height = max(columns.values()) + 1, 2 * max(y for _, y in places.values()) + 1
    column_inches = 0.9 + 0.09 * max(map(len, parents))
    ax = given_or_new(ax, (max(4, width * column_inches), 1 + 0.6 * height))
    ax.set(xlim=(-0.5, width - 0.5), ylim=(height / 2 + 0.6, -height / 2))
    ax.set_axis_off()
    inches = np.array(ax.bbox.size) / ax.figure.dpi
    size = 11 * min(1, 1.3 * inches[0] / (width * column_inches), inches[1] / (0.35 * height))

    boxes = {}
    for name in parents:
        style = _BOXES["hidden" if name in hidden else "observed"] | (
            _BOXES["intervened"] if name in intervened else {}
        )
        box = {"boxstyle": "round,pad=0.45", **style}
        text = ax.text(*places[name], name, ha="center", va="center", size=size, bbox=box, parse_math=False, zorder=4)
        boxes[name] = text
    for (parent, child), route in routes.items():
        line = {"color": "0.55", "linestyle": "--"} if parent in hidden else {"color": _INK}
        # Opposite edges bend apart, or they would read as one with two heads.
        bend = 0.2 * (len(route) == 2 and child in parents[parent])
        _draw_edge(ax, np.array([places[stop] for stop in route]), boxes[child], bend, line)

    shown = {"observed": set(parents) - {*hidden, *intervened}, "hidden": hidden, "intervened": intervened}
    keys = [ax.fill([], [], label=kind, **_BOXES[kind])[0] for kind, names in shown.items() if names]
    ax.legend(handles=keys, loc="lower center", ncols=3, frameon=False, fontsize="small", borderaxespad=0)
    return ax


def _draw_edge(ax: Axes, points: np.ndarray, target: Any, bend: float, line: dict[str, Any]) -> None:
    from matplotlib.patches import PathPatch
    from matplotlib.path import Path

    if len(points) == 1:
        ax.annotate("\u21ba", points[0], xytext=(0, 11), textcoords="offset points", ha="center", size=14, color=_INK)
        return
    start = points[0]
    if len(points) > 2:
        # Round each corner from the middle of one leg to the middle of the next.
        middles = (points[:-1] + points[1:]) / 2
        corners = np.stack([points[1:-1], middles[1:]], 1).reshape(-1, 2)
        path = Path(np.vstack([start, middles[0], corners]), [Path.MOVETO, Path.LINETO, *[Path.CURVE3] * len(corners)])
        ax.add_patch(PathPatch(path, fill=False, **line))
        start = middles[-1]
    arrow = {"arrowstyle": "-|>", "connectionstyle": f"arc3,rad={bend}", "patchB": target, "shrinkA": 0, "shrinkB": 7}
    ax.annotate("", points[-1], start, arrowprops=arrow | line, size=13)


def _columns(parents: Mapping[str, Sequence[str]]) -> dict[str, int]:
    """Each node's longest chain of causes. A cycle is opened at its first node."""
    columns: dict[str, int] = {}
    while waiting := [name for name in parents if name not in columns]:
        ready = [name for name in waiting if all(parent in columns or parent == name for parent in parents[name])]
        for name in ready or waiting[:1]:
            columns[name] = 1 + max((columns[parent] for parent in parents[name] if parent in columns), default=-1)
    for name in (name for name in parents if not parents[name]):
        # A node without causes moves up to its first effect.
        columns[name] = max(0, min((columns[child] for child in parents if name in parents[child]), default=0) - 1)
    return columns


def _route(parent: str, child: str, columns: Mapping[str, int]) -> list[Hashable]:
    """An edge's stops. It gets a place of its own in each column that it crosses, and so runs through no node."""
    step = 1 if columns[parent] < columns[child] else -1
    crossed = [(parent, child, column) for column in range(columns[parent] + step, columns[child], step)]
    return [parent] if parent == child else [parent, *crossed, child]


def _places(columns: Mapping[str, int], routes: Mapping[Edge, list[Any]]) -> dict[Hashable, tuple[float, float]]:
    """Order each column by the mean height of the neighbours on one side, in turns, which removes most crossings."""
    column_of = {**columns, **{stop: stop[2] for route in routes.values() for stop in route[1:-1]}}
    neighbours: dict[Hashable, list[Any]] = {stop: [] for stop in column_of}
    for first, second in (leg for route in routes.values() for leg in pairwise(route)):
        neighbours[first].append(second)
        neighbours[second].append(first)
    stacks = [[stop for stop in column_of if column_of[stop] == column] for column in sorted(set(column_of.values()))]
    heights: dict[Hashable, float] = dict.fromkeys(column_of, 0.0)
    for side in (-1, 1) * _SWEEPS + (-1,):
        for stack in stacks[::-side]:
            wanted = {}
            for stop in stack:
                beside = [heights[other] for other in neighbours[stop] if column_of[other] == column_of[stop] + side]
                wanted[stop] = sum(beside) / len(beside) if beside else heights[stop]
            stack.sort(key=wanted.__getitem__)
            heights |= {stop: position - (len(stack) - 1) / 2 for position, stop in enumerate(stack)}
    return {stop: (column_of[stop], heights[stop]) for stop in column_of}
