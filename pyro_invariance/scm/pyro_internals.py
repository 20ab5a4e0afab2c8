"""Every private Pyro name that the library relies on, so that an upgrade can break only this file."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from pyro.nn import PyroModule
from pyro.ops.provenance import ProvenanceTensor
from pyro.poutine.do_messenger import DoMessenger
from pyro.poutine.messenger import _bound_partial
from pyro.poutine.runtime import _DIM_ALLOCATOR, _PYRO_STACK
from pyro.poutine.util import site_is_factor, site_is_subsample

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


def without_handlers(model: Callable[..., Any]) -> Callable[..., Any]:
    """The callable inside any poutines. Pyro's own ``unwrap`` would also take apart a user's partial."""
    while isinstance(model, _bound_partial):
        model = model.func.args[1]  # type: ignore[attr-defined]
    return model


def is_variable(site: Any) -> bool:
    """False for the sites that plates and factors make."""
    return not (site_is_subsample(site) or site_is_factor(site))


def is_deterministic(site: Any) -> bool:
    return bool(site["infer"].get("_deterministic"))


def active_dos() -> list[DoMessenger]:
    return [handler for handler in _PYRO_STACK if isinstance(handler, DoMessenger)]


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
