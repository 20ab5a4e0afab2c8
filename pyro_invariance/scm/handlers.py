"""The effect handlers under which a model runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import pyro
import torch
from pyro.poutine.do_messenger import DoMessenger
from pyro.poutine.messenger import Messenger
from torch import Tensor

from pyro_invariance.inputs.seeding import derive_seed, seeded
from pyro_invariance.scm.noise import draw_by_inversion
from pyro_invariance.scm.pyro_internals import (
    active_chirho_dos,
    active_dos,
    intervening_do,
    is_deterministic,
    is_variable,
)


class SiteHandler(Messenger):
    """Visits each variable once, and can decide what its children see, even past the model's own ``do``."""

    def __init__(self) -> None:
        super().__init__()
        self.messages: dict[str, Any] = {}
        self._own_data: dict[DoMessenger, Any] = {}

    def __exit__(self, *exception: Any) -> None:
        for do, data in self._own_data.items():
            do.data = data
        self._own_data = {}
        super().__exit__(*exception)

    def _pyro_sample(self, msg: Any) -> None:
        if not is_variable(msg):
            return
        if msg["name"] in self.messages:
            raise ValueError(
                f"Site {msg['name']!r} occurs twice. Give each site its own name, such as f'X_{{t}}' in a loop."
            )
        self.messages[msg["name"]] = msg
        self.visit(msg)

    def visit(self, msg: Any) -> None:
        raise NotImplementedError

    def force(self, msg: Any, value: Tensor) -> None:
        """Give the site this value without drawing one."""
        msg.update(value=value, done=True, continuation=lambda site: site.update(value=value))
        if do := intervening_do(msg):
            # The user's dict is never written to.
            self._own_data.setdefault(do, do.data)
            do.data = {**do.data, msg["name"]: value}


def draw_natural_value(msg: Any, seed: int) -> None:
    """Draw from the site's own equation, ignoring any observation.

    Each site has its own random stream, so an intervention leaves the noise of all other sites as it was.
    """
    if is_deterministic(msg) or (msg["done"] and not msg["cond_indep_stack"] and msg["value"] is not None):
        return
    if msg["done"]:
        raise ValueError(
            f"Site {msg['name']!r} is replayed from an earlier trace, so it could not react to an "
            "intervention. Replay only sites outside the row plate, and share noise through seed=."
        )
    with seeded(derive_seed(seed, msg["name"])):
        natural = None if msg["args"] or msg["kwargs"] else draw_by_inversion(msg["fn"])
        if natural is None:
            natural = msg["fn"](*msg["args"], **msg["kwargs"])
    msg.update(value=natural, done=True, is_observed=False)
    if any(msg["name"] in do.actions for do in active_chirho_dos()):  # it leaves a constant without rows
        msg["continuation"] = lambda site: site.update(
            value=torch.as_tensor(site["value"]).to(natural).expand_as(natural)
        )


class Probe(SiteHandler):
    """Records a run without the model's own interventions, whose values may be meant for another n."""

    def __init__(self) -> None:
        super().__init__()
        self.do_targets: dict[str, Any] = {}
        self.chirho_actions: dict[str, Any] = {}

    def visit(self, msg: Any) -> None:
        for do in active_dos():
            self.do_targets.update(self._own_data.get(do, do.data))
        for do in active_chirho_dos():
            self.chirho_actions.update(do.actions)
        draw_natural_value(msg, 0)
        if intervening_do(msg):
            self.force(msg, msg["value"])


class Clamp(SiteHandler):
    """Sets each site to what ``choose(msg)`` returns, or leaves it alone for None."""

    def __init__(self, choose: Callable[[Any], Tensor | None]) -> None:
        super().__init__()
        self.choose = choose

    def visit(self, msg: Any) -> None:
        if (value := self.choose(msg)) is not None:
            self.force(msg, value)


class OwnParameters(Messenger):
    """Keeps a model's ``pyro.param`` statements from sharing memory with anything outside its SCM."""

    def __init__(self, callers: Mapping[str, Any]) -> None:
        super().__init__()
        self.callers = callers

    def _pyro_param(self, msg: Any) -> None:
        name, store = msg["name"], pyro.get_param_store()
        # A module with local parameters sends messages that bypass the store.
        if name in store or msg["fn"] != store.get_param:
            return
        initial = msg["args"][1] if len(msg["args"]) > 1 else None
        if initial is None and name in self.callers["params"]:
            # With no initial value, the statement can only mean the caller's parameter.
            store.set_state(copy_parameters(self.callers, [name], torch.get_default_device()))
        elif initial is not None and not isinstance(initial, torch.nn.Parameter):
            msg["args"] = (name, (initial() if callable(initial) else initial).detach().clone())


def copy_parameters(state: Mapping[str, Any], names: list[str], device: torch.device) -> Any:
    """Part of a parameter store's state. A module's parameters stay its own; the others are copied."""
    params = {name: state["params"][name] for name in names}
    return {
        "params": {
            name: value
            if isinstance(value, torch.nn.Parameter)
            else value.detach().to(device, copy=True).requires_grad_()
            for name, value in params.items()
        },
        "constraints": {name: state["constraints"][name] for name in names},
    }
