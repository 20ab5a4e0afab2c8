"""An SCM as an ordinary Pyro program, which other people's handlers can see into."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.runtime import get_plates
from torch import Tensor
from torch.distributions import Distribution

from pyro_invariance.inputs.settings import as_default
from pyro_invariance.scm.handlers import SiteHandler
from pyro_invariance.scm.interventions import Interventions, Mechanism, as_numbers, expanded, is_shift
from pyro_invariance.scm.program import Program, evaluation_mode
from pyro_invariance.scm.pyro_internals import intervening_do, is_deterministic, module_context, own_parameter_store


def plain_program(program: Program, interventions: Interventions) -> Callable[..., Any]:
    def model(n: int | None = None) -> Any:
        """``n`` is the number of rows. A model of one row may leave it out."""
        has_plate = program.one_row and n is not None
        with (
            own_parameter_store(program.store),
            evaluation_mode(program.modules),
            as_default(program.device),
            pyro.plate("rows", n, dim=program.row_dim) if has_plate else nullcontext(),
            _Intervened(interventions, program),
            module_context(program.model),
        ):
            return program.model() if program.one_row or n is None else program.model(n)

    return model


class _Intervened(SiteHandler):
    """Rewrites each site before outer handlers see it, so that a trace holds what the children saw."""

    def __init__(self, interventions: Interventions, program: Program) -> None:
        super().__init__()
        self.interventions, self.program = interventions, program

    def _pyro_param(self, msg: Any) -> None:
        """What was learnt is a constant to the caller."""
        msg.update(value=msg["fn"](*msg["args"], **msg["kwargs"]).detach(), done=True, stop=True)

    def visit(self, msg: Any) -> None:
        name = msg["name"]
        if name not in self.program.sites:
            return
        if not is_deterministic(msg):
            msg.update(value=None, is_observed=False)
        own_do = intervening_do(msg)
        steps = [*([own_do.data[name]] if own_do else []), *self.interventions.get(name, ())]
        if not steps:
            return
        site, current = self.program.sites[name], msg["value"] if is_deterministic(msg) else msg["fn"]
        # A deterministic site's distribution takes the rows for part of one value.
        event_dim = len(site.event_shape) if is_deterministic(msg) else current.event_dim
        shape = _within_plates(current.shape if is_deterministic(msg) else current.shape(), event_dim)
        step: Any
        for number, step in enumerate(steps):
            if isinstance(step, Mechanism):
                current = step.fn(*(self.messages[parent]["value"] for parent in step.parents))
            elif is_shift(step):
                current = step(self._drawn(f"{name}_natural{number or ''}", current))
            else:
                current = step
            if isinstance(current, Distribution):
                current = expanded(current, shape)
                if (missing := event_dim - len(current.event_shape)) > 0:
                    current = dist.Independent(current, missing)
        if isinstance(current, Distribution) and not own_do:
            msg.update(fn=current, value=None, is_observed=False, infer={})
            return
        value = self._drawn(f"{name}_imposed", current)
        value = value if isinstance(value, Tensor) else as_numbers(name, value, self.program.device)
        value = value.to(site.dtype).expand(torch.broadcast_shapes(value.shape, shape))
        fixed = dist.Delta(value, event_dim=event_dim).mask(False)
        msg.update(fn=fixed, is_observed=True, infer={"_deterministic": True}, value=value)
        if own_do:
            self.force(msg, value)

    def _drawn(self, name: str, source: Any) -> Any:
        is_law: bool = isinstance(source, Distribution)
        return pyro.sample(name, source) if is_law else source


def _within_plates(shape: tuple[int, ...], event_dim: int) -> tuple[int, ...]:
    """The shape of a draw within all open plates. Those of the caller have not yet expanded the site."""
    plates = [(frame.size, *[1] * (event_dim - frame.dim - 1)) for frame in get_plates() if frame.dim is not None]
    return torch.broadcast_shapes(shape, *plates)
