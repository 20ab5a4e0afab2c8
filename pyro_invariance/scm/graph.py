"""Questions about a directed graph, which may have cycles."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from pyro_invariance.inputs.settings import as_names, require_known

Graph = Mapping[str, Sequence[str]]
"""The parents of each node."""


def read_graph(graph: Graph, sites: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Parents that a user states, once every name is known to be a site."""
    stated = {child: tuple(as_names(parents)) for child, parents in graph.items()}
    for child, parents in stated.items():
        require_known("graph", (child, *parents), sites)
    return stated


def ancestors(graph: Graph, *names: str) -> set[str]:
    found: set[str] = set()
    pending = [parent for name in names for parent in graph[name]]
    while pending:
        if (parent := pending.pop()) not in found:
            found.add(parent)
            pending += graph[parent]
    return found


def open_path(graph: Graph, start: str, end: str, given: Collection[str]) -> str | None:
    """A shortest path that ``given`` does not block, as text, or None if the two nodes are d-separated."""
    opened = {*given, *ancestors(graph, *given)}
    # A walk's state is its node and whether it came in along an arrow.
    walks, seen = [(start, False, start)], {(start, False)}
    for node, entered_by_head, text in walks:
        if node == end:
            return text
        steps = []
        if node not in given:
            steps += [(child, True) for child, parents in graph.items() if node in parents]
        if node in opened if entered_by_head else node not in given:
            steps += [(parent, False) for parent in graph[node]]
        for step in steps:
            if step not in seen:
                seen.add(step)
                walks.append((*step, f"{text} {'->' if step[1] else '<-'} {step[0]}"))
    return None
