"""Kinds of intervention, and a simulation that carries them out through ``pyro.poutine.do``."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np
import pyro
import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_invariance.inputs.seeding import derive_seed, numpy_and_python_seeded, seeded
from pyro_invariance.inputs.settings import as_names
from pyro_invariance.scm.handlers import SiteHandler, draw_natural_value
from pyro_invariance.scm.program import Program
from pyro_invariance.scm.pyro_internals import intervening_do, is_reparameterised

Interventions = Mapping[str, Sequence[Any]]
"""For each site, the interventions made on it, oldest first."""


class Mechanism:
    """A new structural equation for a site, such as a policy.

    ``fn`` gets the values of ``parents``, in that order and each of shape ``(n, *event)``, and returns the
    site's values or a distribution to draw them from. Parents must come before the site in the model.
    """

    def __init__(self, fn: Callable[..., Any], parents: str | Sequence[str] = ()) -> None:
        if not callable(fn):
            raise ValueError(f"Mechanism needs a function of the parents, but got {fn!r}.")
        self.fn = fn
        self.parents = tuple(as_names(parents))

    def __repr__(self) -> str:
        return f"Mechanism({self.fn!r}, parents={list(self.parents)})"


def is_shift(intervention: Any) -> bool:
    return callable(intervention) and not isinstance(intervention, Distribution)


def _is_function(intervention: Any) -> bool:
    return is_shift(intervention) or isinstance(intervention, Mechanism)


def as_numbers(name: str, value: Any, device: torch.device) -> Tensor:
    if not isinstance(value, Tensor):
        array = np.array(value)
        if array.dtype.kind not in "biuf":
            raise ValueError(
                f"do({name!r}) got {value!r}. Pass a number, a tensor, a distribution, a function of the "
                "natural value or a Mechanism."
            )
        value = torch.from_numpy(array)
    if not value.isfinite().all():
        raise ValueError(f"do({name!r}) gives missing or infinite values. Set the site to finite ones.")
    return value.detach().to(device)


class Simulation(SiteHandler):
    """One seeded draw of n rows. ``value(name)`` is what the site's children saw."""

    def __init__(self, program: Program, interventions: Interventions, n: int, seed: int) -> None:
        super().__init__()
        self.program, self.interventions, self.n, self.seed = program, interventions, n, seed
        # Filled as the sites are reached: only then are the natural values known.
        self.imposed: dict[str, Any] = {}
        self.do = pyro.poutine.do(data=self.imposed)

    def run(self) -> dict[str, Tensor]:
        with torch.no_grad():
            self.program.run(self.n, self.do, self, seed=derive_seed(self.seed))
        if changed := self.messages.keys() ^ self.program.sites.keys():
            raise ValueError(f"Site {changed.pop()!r} exists only in some runs. Keep the sites fixed.")
        return {name: self.value(name) for name in self.messages}

    def value(self, name: str) -> Tensor:
        # Read late, since a handler inside the model may change the value after this one has seen it.
        value = self.imposed[name] if name in self.imposed else self.messages[name]["value"]
        return self.program.sites[name].from_model(value, self.n)

    def _pyro_sample(self, msg: Any) -> None:
        if intervening_do(msg) is not self.do:
            super()._pyro_sample(msg)

    def draw(self, msg: Any) -> None:
        draw_natural_value(msg, self.seed)

    def visit(self, msg: Any) -> None:
        name, own_do = msg["name"], intervening_do(msg)
        self.draw(msg)
        steps = [*([own_do.data[name]] if own_do else []), *self.interventions.get(name, ())]
        if not steps or name not in self.program.sites:
            return
        site, value = self.program.sites[name], self.value(name)
        seed, runs_users_code = derive_seed(self.seed, name, "do"), any(map(_is_function, steps))
        with seeded(seed), numpy_and_python_seeded(seed) if runs_users_code else nullcontext():
            for intervention in steps:
                value = apply_intervention(name, intervention, value, self.value)
        if own_do or is_reparameterised(msg):
            # Two poutine.do on one site recurse forever, and one would have the site reparameterised twice.
            self.force(msg, site.to_model(value))
        else:
            self.imposed[name] = site.to_model(value)


def apply_intervention(name: str, intervention: Any, natural: Tensor, read: Callable[[str], Tensor]) -> Tensor:
    """The site's new value, in the shape and type of its natural one. ``read`` gives a parent's value."""
    if isinstance(intervention, Mechanism):
        intervention = intervention.fn(*(read(parent).clone() for parent in intervention.parents))
    elif is_shift(intervention):
        intervention = intervention(natural.clone())
    if isinstance(intervention, Distribution):
        intervention = expanded(intervention, natural.shape).sample()
    value = as_numbers(name, intervention, natural.device)
    try:
        value = value.expand(natural.shape)
    except RuntimeError as error:
        raise ValueError(
            f"do({name!r}) has shape {tuple(value.shape)}, which does not broadcast to the site's shape "
            f"{tuple(natural.shape)}. Pass one value, or one per row; drop a last dimension of length one with "
            ".squeeze(-1)."
        ) from error
    cast = value.to(natural.dtype, copy=True, memory_format=torch.contiguous_format)
    if not natural.is_floating_point() and not (cast == value).all():
        raise ValueError(f"do({name!r}) gives values that a site of type {natural.dtype} cannot hold.")
    return cast


def expanded(distribution: Distribution, shape: Sequence[int]) -> Distribution:
    """For one independent draw per entry of the site. A draw of the wrong shape is refused by the caller."""
    with suppress(RuntimeError, ValueError):
        return distribution.expand(torch.Size(shape[: max(0, len(shape) - len(distribution.event_shape))]))
    return distribution
