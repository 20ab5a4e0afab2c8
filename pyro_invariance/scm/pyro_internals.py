"""Every private Pyro name that the library relies on, so that an upgrade can break only this file."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import pyro
import torch
from pyro.distributions import Delta, MaskedDistribution
from pyro.nn import PyroModule
from pyro.nn.module import _Context
from pyro.ops.provenance import ProvenanceTensor
from pyro.poutine.do_messenger import DoMessenger
from pyro.poutine.messenger import _bound_partial
from pyro.poutine.runtime import _DIM_ALLOCATOR, _PYRO_STACK
from pyro.poutine.util import site_is_factor, site_is_subsample
from torch import nn

from pyro_invariance.inputs.seeding import GLOBAL_STATE

PARTICLE_PLATES = ("num_particles_vectorized", "_num_predictive_samples")


@contextmanager
def empty_handler_stack() -> Iterator[None]:
    """Hide the caller's handlers and plates; ``poutine.block`` would leave the plates' dimensions taken."""
    with GLOBAL_STATE:
        handlers, dimensions = _PYRO_STACK[:], _DIM_ALLOCATOR._stack
        _PYRO_STACK.clear()
        _DIM_ALLOCATOR._stack = []
        try:
            yield
        finally:
            _PYRO_STACK[:] = handlers
            _DIM_ALLOCATOR._stack = dimensions


@contextmanager
def own_parameter_store(state: Any) -> Iterator[Any]:
    """Pyro's store holds ``state`` for a while; yields the caller's. Its ``scope`` would break a running SVI step."""
    store = pyro.get_param_store()
    with GLOBAL_STATE:
        before = store._params, store._constraints, store._param_to_name
        store._params, store._constraints = state["params"], state["constraints"]
        store._param_to_name = {value: name for name, value in state["params"].items()}
        try:
            yield {"params": before[0], "constraints": before[1]}
        finally:
            state.update(store.get_state())
            store._params, store._constraints, store._param_to_name = before


def without_handlers(model: Callable[..., Any]) -> Callable[..., Any]:
    """The callable inside any poutines. Pyro's own ``unwrap`` would also take apart a user's partial."""
    while isinstance(model, _bound_partial):
        model = model.func.args[1]  # type: ignore[attr-defined]
    return model


def is_variable(site: Any) -> bool:
    """False for the sites that plates and factors make."""
    return not (site_is_subsample(site) or site_is_factor(site))


def is_reparameterised(site: Any) -> bool:
    """Whether ``poutine.reparam`` has made the site a function of its noise."""
    law = site["fn"]
    is_masked_delta = isinstance(law, MaskedDistribution) and isinstance(law.base_dist, Delta)
    return is_masked_delta and site["is_observed"] and not site["infer"].get("_deterministic")


def is_deterministic(site: Any) -> bool:
    return bool(site["infer"].get("_deterministic")) or is_reparameterised(site)


def active_dos() -> list[DoMessenger]:
    return [handler for handler in _PYRO_STACK if isinstance(handler, DoMessenger)]


def _is_chirho_do(handler: Any) -> bool:
    return type(handler).__module__.startswith("chirho.") and hasattr(handler, "actions")


def active_chirho_dos() -> list[Any]:
    return list(filter(_is_chirho_do, _PYRO_STACK))


def enclosing_interventions(own_kind: type) -> list[Mapping[str, Any]]:
    """Of the ``do`` handlers around the caller, the innermost last. None inside a handler of ``own_kind``."""
    with GLOBAL_STATE:
        if any(isinstance(handler, own_kind) for handler in _PYRO_STACK):
            return []
        dos: list[Any] = [h for h in _PYRO_STACK if isinstance(h, DoMessenger) or _is_chirho_do(h)]
        return [do.data if isinstance(do, DoMessenger) else do.actions for do in dos]


def without_chirho_dos(model: Callable[..., Any]) -> tuple[Callable[..., Any], list[Mapping[str, Any]]]:
    """The model inside any of ChiRho's ``do``, and their actions in the order in which ChiRho applies them."""
    actions = []
    while isinstance(model, _bound_partial) and _is_chirho_do(model.func.args[0]):  # type: ignore[attr-defined]
        handler, model = model.func.args  # type: ignore[attr-defined]
        actions.append(handler.actions)
    return model, actions


@contextmanager
def without_validation() -> Iterator[None]:
    """Pyro's own context would afterwards set PyTorch's flag to Pyro's, which the user may have set apart."""
    with GLOBAL_STATE:
        before = torch.distributions.Distribution._validate_args
        try:
            with pyro.validation_enabled(False):
                yield
        finally:
            torch.distributions.Distribution.set_default_validate_args(before)


class _NeverActive(_Context):
    """A PyroModule goes to the global store only while its context is active."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: Any) -> None:
        pass


def independent_copy(network: nn.Module) -> nn.Module:
    """A copy whose parameters are its own, also if it is a PyroModule."""
    network = copy.deepcopy(network)
    for module in network.modules():
        if isinstance(module, PyroModule):
            if module._pyro_samples:
                raise ValueError(
                    f"The network draws {next(iter(module._pyro_samples))!r} from a prior, so it is no fixed function. "
                    "Make it a PyroParam, or infer it by SVI with invariance_factor."
                )
            module._pyro_context = _NeverActive()
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()  # copying scatters the weights, which cuDNN wants in one block
    return network


def intervening_do(site: Any) -> DoMessenger | None:
    """The ``poutine.do`` that sent this natural value. It reads what to impose once the site has returned."""
    sender = site.get("_intervener_id")
    return None if sender is None else next(do for do in active_dos() if do._intervener_id == sender)


def module_context(model: Callable[..., Any]) -> AbstractContextManager[Any]:
    """A method of a PyroModule traces its PyroSamples only inside the module's context."""
    owner = getattr(without_handlers(model), "__self__", None)
    return owner._pyro_context if isinstance(owner, PyroModule) else nullcontext()


def mark_in_place(value: Any, mark: object) -> None:
    """Add to the provenance of a tensor that the model already holds."""
    if isinstance(value, ProvenanceTensor):
        value._provenance |= {mark}
