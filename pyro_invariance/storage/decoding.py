"""From plain data back to a fit. Each tag of :mod:`encoding` has a method here."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pyro_invariance.inputs.table import listed
from pyro_invariance.rows.private import Private
from pyro_invariance.scm.model import SCM
from pyro_invariance.scm.parameters import named_tensors
from pyro_invariance.scm.pyro_internals import independent_copy
from pyro_invariance.storage.classes import CONTAINERS, STORED_NAMES, TEXT_TYPES, TREE_FIELDS, known_classes

_ATTRIBUTES = {stored: name for name, stored in STORED_NAMES.items()}


class Decoder:
    def __init__(self, tensors: dict[str, Tensor], given: Any) -> None:
        """``given`` is the user's network, function or SCM."""
        self.tensors, self.given = tensors, given
        self.seen: dict[int, Any] = {}
        self.learnt: list[tuple[Tensor, Tensor]] = []

    def decode_all(self, node: Any) -> Any:
        """The user's SCM changes only once all else has been read."""
        value = self.decode(node)
        for own, stored in self.learnt:
            own.data.copy_(stored)
        return value

    def decode(self, node: Any) -> Any:
        if not isinstance(node, list):
            return node
        tag, *arguments = node
        if tag in CONTAINERS:
            return CONTAINERS[tag](self._all(*arguments))
        return getattr(self, f"read_{tag}")(*arguments)

    def _all(self, nodes: list[Any]) -> list[Any]:
        return [self.decode(node) for node in nodes]

    def _named(self, nodes: dict[str, Any]) -> dict[str, Any]:
        return {name: self.decode(node) for name, node in nodes.items()}

    def read_first(self, number: int, node: Any) -> Any:
        self.seen[number] = self.decode(node)
        return self.seen[number]

    def read_again(self, number: int) -> Any:
        return self.seen[number]

    def read_tensor(self, name: str, is_parameter: bool, is_trained: bool) -> Tensor:
        tensor = self.tensors[name]
        return nn.Parameter(tensor, is_trained) if is_parameter else tensor.requires_grad_(is_trained)

    def read_array(self, dtype: str, shape: list[int], name: str) -> np.ndarray:
        return np.frombuffer(self.tensors[name].numpy().tobytes(), dtype).reshape(shape).copy()

    def read_objects(self, kind: str, shape: list[int], nodes: list[Any]) -> np.ndarray:
        array = np.fromiter(self._all(nodes), dtype=object, count=len(nodes)).reshape(shape)
        return array.astype(str) if kind == "U" else array

    def read_scalar(self, node: Any) -> Any:
        return self.decode(node)[()]

    def read_dict(self, keys: list[Any], values: list[Any]) -> dict[Any, Any]:
        return dict(zip(self._all(keys), self._all(values), strict=True))

    def read_slice(self, nodes: list[Any]) -> slice:
        return slice(*self._all(nodes))

    def read_device(self) -> torch.device:
        return torch.device("cpu")

    def read_dtype(self, name: str) -> torch.dtype:
        return {key: value for key, value in vars(torch).items() if isinstance(value, torch.dtype)}[name]

    def read_private(self) -> Private[Any]:
        return Private(None)

    def read_text(self, name: str, text: str) -> Any:
        return TEXT_TYPES[name][1](text)  # type: ignore[operator]

    def read_record(self, name: str, fields: dict[str, Any]) -> Any:
        kind, values = _known(name), self._named(fields)
        return tuple.__new__(kind, [values[field] for field in kind._fields])

    def read_object(self, name: str, state: dict[str, Any]) -> Any:
        value = object.__new__(_known(name))
        state = {_ATTRIBUTES.get(key, key): node for key, node in state.items()}
        if isinstance(value, nn.Module):
            nn.Module.__init__(value)
            nn.Module.__setstate__(value, self._named(state))
        else:
            vars(value).update(self._named(state))
        return value

    def read_tree(self, n_features: int, fields: list[Any]) -> Any:
        """scikit-learn follows a tree's links unchecked, so they are checked here."""
        from sklearn.tree._tree import NODE_DTYPE, Tree  # slow to import

        left, right, feature, _ = columns = self._all(fields)
        splits, nodes = np.flatnonzero(left != -1), np.zeros(len(left), NODE_DTYPE)
        links, tested = np.stack([left[splits], right[splits]]), feature[splits]
        if not (len(left) and ((splits < links) & (links < len(left)) & (tested >= 0) & (tested < n_features)).all()):
            raise ValueError("The file is damaged: it holds a tree whose links lead nowhere.")
        for field, column in zip(TREE_FIELDS, columns, strict=True):
            nodes[field] = column
        tree = Tree(n_features, np.ones(1, np.intp), 1)
        tree.__setstate__(
            {"max_depth": len(left), "node_count": len(left), "nodes": nodes, "values": np.zeros((len(left), 1, 1))}
        )
        return tree

    def read_function(self, name: str) -> Any:
        if not callable(self.given):
            raise ValueError(f"This fit uses your function {name}, which a file cannot hold. Pass it as network=.")
        return self.given

    def read_network(self, name: str, state: Any, trained: list[str]) -> nn.Module:
        if not isinstance(self.given, nn.Module):
            raise ValueError(
                f"This fit has a network of your own, whose code a file cannot hold. Pass network={name}(...)."
            )
        network, state = independent_copy(self.given).cpu().eval(), self.decode(state)
        try:
            network.load_state_dict(state, assign=True)
        except RuntimeError as error:
            raise ValueError(f"network does not match the {name} that was saved: {error}") from error
        for own, parameter in network.named_parameters():
            parameter.requires_grad_(own in trained)
        return network

    def read_program(self, sites: list[str], names: dict[str, str]) -> Any:
        if not isinstance(self.given, SCM):
            raise ValueError("This file holds a Pyro model's parameters. Pass an SCM of that model as network=.")
        own = named_tensors(self.given.program)
        stored = {name: self.tensors[key] for name, key in names.items()}
        differing = [
            name for name in own | stored if name not in own.keys() & stored or own[name].shape != stored[name].shape
        ]
        if differing := differing or sorted(set(sites) ^ set(self.given.sites)):
            raise ValueError(
                f"This SCM differs from the saved one in {listed(differing)}. Pass an SCM of the same model."
            )
        self.learnt += [(own[name], stored[name]) for name in own]
        return self.given.program

    def read_scm(self, program: Any) -> SCM:
        self.decode(program)
        return self.given

    def read_parameter(self, name: str) -> Tensor:
        return named_tensors(self.given.program)[name]


def _known(name: str) -> Any:
    if name not in known_classes():
        raise ValueError(f"The file names {name!r}, which this release does not have. Upgrade pyro_invariance.")
    return known_classes()[name]
