"""From a fit to plain data: a JSON tree of ``[tag, ...]`` nodes, and the tensors that it names."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pyro_invariance.rows.private import Private
from pyro_invariance.scm.model import SCM
from pyro_invariance.scm.parameters import named_tensors
from pyro_invariance.scm.program import Program
from pyro_invariance.storage.classes import CONTAINERS, STORED_NAMES, TEXT_TYPES, TREE_FIELDS, is_own, name_of

_BLANK_MODULE = vars(nn.Module())
_MODULE_CONTENTS = "training", "_parameters", "_buffers", "_modules", "_non_persistent_buffers_set"
_PLAIN = type(None), bool, int, float, str


class Encoder:
    """A value that occurs again is written as the number of its first occurrence, so that it stays shared."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.seen: dict[int, tuple[list[Any], Any]] = {}

    def encode(self, value: Any) -> Any:
        if type(value) in _PLAIN:
            return value
        if id(value) in self.seen:
            return self.seen[id(value)][0]
        node = self._node(value)
        if node[0] in ("tensor", "object", "network", "program"):
            self.seen[id(value)] = ["again", number := len(self.seen)], value
            return ["first", number, node]
        return node

    def _all(self, values: Any) -> list[Any]:
        return [self.encode(value) for value in values]

    def _named(self, values: dict[str, Any]) -> dict[str, Any]:
        return {name: self.encode(value) for name, value in values.items()}

    def _stored(self, tensor: Tensor) -> str:
        self.tensors[name := str(len(self.tensors))] = (
            tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        )
        return name

    def _node(self, value: Any) -> list[Any]:
        kind = type(value)
        if isinstance(value, Tensor):
            return [
                "tensor",
                self._stored(value),
                isinstance(value, nn.Parameter),
                value.requires_grad and value.is_leaf,
            ]
        if isinstance(value, np.ndarray | np.generic):
            return (
                self._array(np.asarray(value))
                if isinstance(value, np.ndarray)
                else ["scalar", self._array(np.asarray(value))]
            )
        if isinstance(value, dict):
            return ["dict", self._all(value), self._all(value.values())]
        if kind in CONTAINERS.values() or kind in (torch.Size, range):
            return [kind.__name__ if kind in CONTAINERS.values() else "tuple", self._all(value)]
        if kind is slice:
            return ["slice", self._all([value.start, value.stop, value.step])]
        if kind is torch.device:
            return ["device"]
        if kind is torch.dtype:
            return ["dtype", str(value).removeprefix("torch.")]
        if kind is Private:
            return ["private"]
        if kind is SCM:
            return ["scm", self.encode(value.program)]
        if kind is Program:
            return self._program(value)
        if kind.__name__ == "Tree" and kind.__module__.startswith("sklearn."):
            return ["tree", value.n_features, self._all(value.__getstate__()["nodes"][field] for field in TREE_FIELDS)]
        for name, (base, _) in TEXT_TYPES.items():
            if isinstance(value, base):
                return ["text", name, str(value)]
        if isinstance(value, nn.Module) and _is_users_code(value):
            trained = [name for name, tensor in value.named_parameters() if tensor.requires_grad]
            return ["network", kind.__name__, self.encode(dict(value.state_dict())), trained]
        if inspect.isfunction(value) or inspect.isbuiltin(value):
            return ["function", value.__name__]
        return self._object(value)

    def _array(self, array: np.ndarray) -> list[Any]:
        if array.dtype.kind in "OU":
            return ["objects", array.dtype.kind, list(array.shape), self._all(array.ravel().tolist())]
        content = torch.from_numpy(np.frombuffer(array.tobytes(), np.uint8).copy())
        return ["array", array.dtype.str, list(array.shape), self._stored(content)]

    def _program(self, program: Program) -> list[Any]:
        """Only its tensors, by name. Anything else in the fit that is one of them is then written as that name."""
        tensors = named_tensors(program)
        for name, tensor in tensors.items():
            self.seen[id(tensor)] = ["parameter", name], tensor
        return ["program", list(program.sites), {name: self._stored(tensor) for name, tensor in tensors.items()}]

    def _object(self, value: Any) -> list[Any]:
        if (name := name_of(type(value))) is None:
            raise ValueError(
                f"This fit holds a {type(value).__name__}, which cannot be stored without code. Use a built-in "
                "learner, or pickle the fit."
            )
        if isinstance(value, tuple):
            return ["record", name, self._named(value._asdict())]  # type: ignore[attr-defined]
        state = {key: part for key, part in (value.__getstate__() or {}).items() if key != "_sklearn_version"}
        if isinstance(value, nn.Module):
            state = {key: part for key, part in state.items() if key in _MODULE_CONTENTS or key not in _BLANK_MODULE}
        return ["object", name, self._named({STORED_NAMES.get(key, key): part for key, part in state.items()})]


def _is_users_code(module: nn.Module) -> bool:
    """Whether it is a user's network, some part of which is more than one of PyTorch's layers with plain settings."""
    parts = list(module.modules())
    return not any(is_own(type(part)) for part in parts) and not all(map(_is_plain_layer, parts))


def _is_plain_layer(layer: nn.Module) -> bool:
    settings = [value for name, value in vars(layer).items() if name not in _BLANK_MODULE]
    values = [one for value in settings for one in (value if isinstance(value, tuple | list) else [value])]
    has_hooks = layer._forward_hooks or layer._forward_pre_hooks
    return name_of(type(layer)) is not None and not has_hooks and all(type(value) in _PLAIN for value in values)
