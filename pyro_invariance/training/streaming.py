"""Carrying a fit to a sample over to all the rows of a loader, one block at a time."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from pyro_invariance.training.monitor import Monitor
from pyro_invariance.training.moved import invariant_mixes
from pyro_invariance.training.problem import Problem
from pyro_invariance.training.search import Outcome, rechecked

_STEPS = 4
"""Of the full-batch solver on one block. It starts next to the block's minimum."""


def streamed(
    outcome: Outcome, blocks: Iterable[Problem], total: int, solver: Any, monitor: Monitor, survives: bool
) -> Outcome:
    """Each block gets the sample's objective, and pulls the parameters towards its own minimum.

    The share of the pull falls as in a running mean, so the error of estimation falls with all the rows.
    """
    path, chosen, sample = outcome.path, outcome.chosen, outcome.path.problem
    objective, point, seen, status = replace(path.objective, weight=chosen.weight), chosen.point, 0, outcome.status
    solver = replace(solver, epochs=_STEPS if solver.is_exact else 1)
    try:
        for block in blocks:
            monitor.enter("all rows", f"{max(0, total - seen):,} to go")
            allowance = objective.allowance and objective.allowance.on_all_rows(block)
            if allowance and outcome.plan.has_mixes:
                allowance = allowance.without(invariant_mixes(block, path.ordinary.point)[1])
            own = replace(objective, problem=block, allowance=allowance)
            found = solver.minimise(own, point, lambda _: monitor.tick()).point
            seen += len(block)
            # A network's few steps fall short of the minimum, so it keeps a larger share.
            share = len(block) / (seen + len(sample))
            point = torch.lerp(point, found, share if block.tangents and solver.is_exact else share**0.5)
    except KeyboardInterrupt:
        if not survives:
            raise
        status = "interrupted"
    plan = outcome.plan.noting("rows", f"a sample of {len(sample):,}, then all", "the loader has too many to hold")
    return rechecked(
        replace(outcome, plan=plan, chosen=path.add(chosen.weight, point, chosen.converged), status=status)
    )
