"""Making a pickle that opens without the device that the fit was made on."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pyro_invariance.rows.private import Private
from pyro_invariance.scm.program import Program


def on_host(state: dict[str, Any]) -> dict[str, Any]:
    """The state itself if it is all on the CPU, and else a copy that is. A Pyro program stays where it runs."""
    parts = list(_parts(state, set()))
    if any(isinstance(part, Program) for part in parts):
        return state
    memo: dict[int, Any] = {}
    for part in parts:
        if isinstance(part, torch.device) and part.type != "cpu":
            memo[id(part)] = torch.device("cpu")
        elif isinstance(part, Tensor) and not part.is_cpu:
            moved = part.detach().cpu()
            memo[id(part)] = nn.Parameter(moved, part.requires_grad) if isinstance(part, nn.Parameter) else moved
    return copy.deepcopy(state, memo) if memo else state


def _parts(value: Any, seen: set[int]) -> Iterator[Any]:
    if id(value) in seen or isinstance(value, Private | str | int | float | type):
        return
    seen.add(id(value))
    if isinstance(value, Tensor | torch.device | Program):
        yield value
    elif isinstance(value, nn.Module) or (
        type(value).__module__.startswith("pyro_invariance") and hasattr(value, "__dict__")
    ):
        yield from _parts(vars(value), seen)
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _parts(part, seen)
