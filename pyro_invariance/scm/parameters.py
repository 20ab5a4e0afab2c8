"""A model's learnable tensors: finding them, naming them, and trying other values in them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributions import transform_to
from torch.overrides import TorchFunctionMode

from pyro_invariance.inputs.seeding import GLOBAL_STATE, seeded
from pyro_invariance.scm.program import Program


def leaves_of(output: Tensor) -> list[Tensor]:
    """The parameters that an output depends on. Autograd knows them all, registered with Pyro or not."""
    leaves, seen, pending = [], set(), [output.grad_fn]
    while pending:
        node: Any = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if hasattr(node, "variable"):
                leaves.append(node.variable)
            pending += [following for following, _ in node.next_functions]
    return leaves


def named_tensors(program: Program) -> dict[str, Tensor]:
    """All parameters and buffers, under their Pyro names or else their names in the module that has them."""
    named = {id(value): (name.replace("$$$", "."), value) for name, value in program.store["params"].items()}
    for position, module in enumerate(program.modules):
        own = {
            name: value
            for name, value in module.state_dict(keep_vars=True).items()
            if isinstance(value, Tensor) and id(value) not in named
        }
        prefix = f"module{position}." if own.keys() & {name for name, _ in named.values()} else ""
        named |= {id(value): (prefix + name, value) for name, value in own.items()}
    return dict(named.values())


def named_values(program: Program, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    """Copies of these parameters by name, each within its constraint."""
    names = {id(value): name for name, value in named_tensors(program).items()}
    constraints = {id(value): program.store["constraints"][name] for name, value in program.store["params"].items()}
    values = {}
    for position, tensor in enumerate(tensors):
        value = transform_to(constraints[id(tensor)])(tensor) if id(tensor) in constraints else tensor
        values[names.get(id(tensor), f"parameter{position}")] = value.detach().clone()
    return dict(sorted(values.items()))


@contextmanager
def holding(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> Iterator[None]:
    """Put these values in the tensors for a while. Other threads cannot run a model meanwhile."""
    with GLOBAL_STATE:
        before = [tensor.data for tensor in tensors]
        try:
            for tensor, value in zip(tensors, values, strict=True):
                tensor.data = value
            yield
        finally:
            for tensor, own in zip(tensors, before, strict=True):
                tensor.data = own


@contextmanager
def restored_on_failure(program: Program) -> Iterator[None]:
    """An error or an interrupt leaves the model's parameters as they were."""
    tensors = program.tensors()
    before = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
    except BaseException:
        for tensor, value in zip(tensors, before, strict=True):
            tensor.data.copy_(value)
        raise


def jittered(tensors: Sequence[Tensor]) -> AbstractContextManager[None]:
    """Parameters that start at zero would hide parents, interactions and curves."""
    with seeded(0):
        return holding(tensors, [one.detach() + torch.empty_like(one).uniform_(0.1, 0.3) for one in tensors])


class Substitution(TorchFunctionMode):
    """Wherever PyTorch is handed one of the originals, it gets the replacement. The originals are never touched."""

    def __init__(self, originals: Sequence[Tensor], replacements: Sequence[Tensor]) -> None:
        super().__init__()
        self.replacements = dict(zip(map(id, originals), replacements, strict=True))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") == "__hash__":
            return function(*args)
        return function(*self._replaced(args), **{name: self._replaced(one) for name, one in (kwargs or {}).items()})

    def _replaced(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._replaced, value))
        return self.replacements.get(id(value), value)
