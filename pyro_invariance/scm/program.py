"""Running a user's model for n rows, apart from all global state."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from itertools import chain
from typing import Any

import pyro
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn

from pyro_invariance.inputs.seeding import always_draws_outside_pytorch, numpy_and_python_seeded, seeded
from pyro_invariance.inputs.settings import Device, as_default, require_known
from pyro_invariance.scm.handlers import OwnParameters, Probe
from pyro_invariance.scm.pyro_internals import (
    empty_handler_stack,
    module_context,
    own_parameter_store,
    without_handlers,
    without_validation,
)
from pyro_invariance.scm.sites import Site

# Unusual lengths, so that no dimension of the model is mistaken for the rows.
PROBE_SIZES = (13, 17)


class StopRun(Exception):
    """Raised by a handler that has seen all it needs."""


class Program:
    """A model, with its own parameter store and what two small trial runs show of its sites."""

    def __init__(self, model: Callable[..., Any], device: Device, store: Any) -> None:
        if not callable(model):
            raise ValueError(f"model must be a function or module with Pyro statements, but got {model!r}.")
        self.model = model
        self.device = resolve_device(device)
        self.one_row = not _takes_row_count(model)
        self.row_dim: int | None = None
        self.modules: list[nn.Module] = []
        self.store = store
        self.draws_outside_pytorch = False
        with _collecting_modules(self.modules):
            self.draws_outside_pytorch = always_draws_outside_pytorch(self._first_run)
            first, second = (self._probe(n) for n in PROBE_SIZES)
        if not first.messages or list(first.messages) != list(second.messages):
            raise ValueError(
                "The model must have at least one pyro.sample site, and the same sites for every n. "
                "Draw all rows at once inside pyro.plate('rows', n), or write the model for one row."
            )
        self.sites = {
            name: Site.from_probes(message, second.messages[name], PROBE_SIZES)
            for name, message in first.messages.items()
        }
        self.own_targets, self.chirho_actions = first.do_targets, first.chirho_actions
        require_known("ChiRho's do", self.chirho_actions, list(self.sites))
        require_known("poutine.do", self.own_targets, list(self.sites))
        if empty := [name for name, value in self.own_targets.items() if value is None]:
            raise ValueError(f"poutine.do sets {empty[0]!r} to None, which does nothing. Give a value.")
        if all(site.row_axis is None for site in self.sites.values()):
            raise ValueError("No site of the model has n rows. Put the sites inside pyro.plate('rows', n).")

    def tensors(self) -> list[Tensor]:
        """All that the model has of parameters and buffers, trained or not."""
        of_modules = (module.state_dict(keep_vars=True).values() for module in self.modules)
        found = chain(self.store["params"].values(), *of_modules)
        return list({id(value): value for value in found if isinstance(value, Tensor)}.values())

    def run(self, n: int, *handlers: Messenger, seed: int | None = None, validate: bool = True) -> None:
        """Run the model under the handlers, the last innermost. Without a seed, it must draw nothing."""
        with ExitStack() as stack:
            stack.enter_context(empty_handler_stack())
            if seed is not None:
                stack.enter_context(seeded(seed))
                stack.enter_context(numpy_and_python_seeded(seed) if self.draws_outside_pytorch else nullcontext())
            stack.enter_context(nullcontext() if validate else without_validation())
            own_parameters = OwnParameters(stack.enter_context(own_parameter_store(self.store)))
            stack.enter_context(evaluation_mode(self.modules))
            stack.enter_context(as_default(self.device))
            for handler in (own_parameters, *handlers):
                stack.enter_context(handler)
            if self.row_dim is not None:
                stack.enter_context(pyro.plate("_rows", n, dim=self.row_dim))
            with suppress(StopRun), module_context(self.model):
                self.model() if self.one_row else self.model(n)

    def _first_run(self) -> None:
        if self.one_row:
            self.row_dim = None
            self.row_dim = -1 - self._plate_nesting()
        else:
            self._probe(PROBE_SIZES[0])

    def _plate_nesting(self) -> int:
        """How many dimensions a one-row model's own plates take; the rows go to their left."""
        probe = Probe()
        # A model written for a batch may fail on a lone row; a real fault recurs in the next run.
        with suppress(Exception), torch.no_grad():
            self.run(1, probe, seed=0)
        plates = [{f for f in site["cond_indep_stack"] if f.vectorized} for site in probe.messages.values()]
        if len(plates) > 1 and (shared := set.intersection(*plates)):
            raise ValueError(
                f"The model takes no argument, yet all its sites lie in the plate {shared.pop().name!r}. "
                "Write it as model(n) with that plate of size n, or for one row without the plate."
            )
        return max((-frame.dim for frames in plates for frame in frames if frame.dim), default=0)

    def _probe(self, n: int) -> Probe:
        probe = Probe()
        try:
            with torch.no_grad():
                self.run(n, probe, seed=0)
        except (RuntimeError, ValueError, IndexError, TypeError, AttributeError) as error:
            if not self.one_row and isinstance(error, TypeError | AttributeError):
                name = _first_argument(self.model).name
                raise ValueError(
                    f"The model failed when given the number of rows, {n}, as its argument {name!r}: {error}\nAn SCM "
                    f"simulates every variable, so it takes no data. Draw {name!r} with pyro.sample, and bind any "
                    "settings with functools.partial."
                ) from error
            raise ValueError(
                f"The model failed when run for {n} rows at once: {error}\nEach site holds all rows, so index "
                "from the right (x[..., 0]), branch with torch.where, give a network's (n, 1) output "
                ".squeeze(-1), and declare a vector site with .to_event(1)."
            ) from error
        return probe


def resolve_device(device: Device) -> torch.device:
    resolved = torch.empty(0, device=device).device
    return torch.device("cpu") if resolved.type == "meta" else resolved  # "meta" holds no values to sample


def _first_argument(model: Callable[..., Any]) -> Any:
    inner = without_handlers(model)
    return next(
        iter(inspect.signature(inner.forward if isinstance(inner, nn.Module) else inner).parameters.values()), None
    )


def _takes_row_count(model: Callable[..., Any]) -> bool:
    """Whether the first argument is required, or by its name a number of rows."""
    first = _first_argument(model)
    if first is None or first.kind not in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD):
        return False
    noun = first.name.lower().removeprefix("num_").removeprefix("n_")
    counts = ("n", "size", "rows", "samples", "obs", "data", "points", "sample_size", "batch_size")
    return first.default is first.empty or (noun in counts and (noun == "n" or type(first.default) is int))


@contextmanager
def _collecting_modules(modules: list[nn.Module]) -> Iterator[None]:
    """Find the networks that a model calls, registered with Pyro or not, and switch off their dropout."""
    with ExitStack() as stack:

        def collect(module: nn.Module, _: Any) -> None:
            if all(module is not other for other in modules):
                modules.append(module)
                stack.enter_context(evaluation_mode([module]))

        stack.enter_context(nn.modules.module.register_module_forward_pre_hook(collect))
        yield


@contextmanager
def evaluation_mode(modules: Iterable[nn.Module]) -> Iterator[None]:
    """In training mode, dropout would add noise and batch norm would mix rows and undo interventions."""
    training = [module for module in modules if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
