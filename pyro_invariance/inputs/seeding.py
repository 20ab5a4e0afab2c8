"""Seeded randomness that neither reads nor moves the global generators, which all threads share."""

from __future__ import annotations

import hashlib
import pickle
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyro_invariance.inputs.settings import require_count

GLOBAL_STATE = threading.RLock()
"""Held while a global generator or Pyro's handler stack is borrowed."""

_TAKE_A_GENERATOR = {
    *("rand", "randn", "randint", "randperm", "normal", "bernoulli", "binomial", "multinomial", "poisson"),
    *("_standard_gamma", "_sample_dirichlet", "normal_", "uniform_", "bernoulli_", "cauchy_", "exponential_"),
    *("geometric_", "log_normal_", "random_", "kaiming_uniform_"),
}
_TAKE_NONE = {
    *("rand_like", "randn_like", "randint_like", "dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"),
    *("feature_alpha_dropout", "rrelu", "gumbel_softmax", "fractional_max_pool2d", "fractional_max_pool3d"),
    *("multi_head_attention_forward", "scaled_dot_product_attention", "lstm", "gru", "rnn_tanh", "rnn_relu"),
}


def resolve_seed(seed: int | None, name: str = "seed") -> int:
    """The seed itself. None draws one from PyTorch's generator, which ``pyro.set_rng_seed`` seeds."""
    return int(torch.randint(2**32, (), device="cpu")) if seed is None else require_count(name, seed, least=0)


def derive_seed(*parts: object) -> int:
    """A seed for one named stream, the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


class seeded(TorchFunctionMode):
    """Inside this context, what this thread draws from PyTorch comes from generators of its own.

    It slows every PyTorch call by some microseconds, so keep long computations outside.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.seed = seed
        self.generators: dict[torch.device, torch.Generator] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if (name not in _TAKE_A_GENERATOR and name not in _TAKE_NONE) or _has_generator(args, kwargs):
            return function(*args, **kwargs)
        like = next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)
        device = torch.empty(0, device=kwargs.get("device", None if like is None else like.device)).device
        source = device if device.type == "cuda" else torch.device("cpu")
        if source not in self.generators:
            self.generators[source] = torch.Generator(source).manual_seed(self.seed)
        if name in _TAKE_A_GENERATOR and source == device:
            return function(*args, **kwargs | {"generator": self.generators[source]})
        return _with_state_of(self.generators[source], lambda: function(*args, **kwargs))


def _has_generator(args: Any, kwargs: dict[str, Any]) -> bool:
    return any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values()))


def _with_state_of(own: torch.Generator, call: Callable[[], Any]) -> Any:
    """Lend a state to the global generator for the length of one operation."""
    shared = torch.default_generator if own.device.type == "cpu" else torch.cuda.default_generators[own.device.index]
    with GLOBAL_STATE:
        before = shared.get_state()
        shared.set_state(own.get_state())
        try:
            return call()
        finally:
            own.set_state(shared.get_state())
            shared.set_state(before)


def _global_states() -> tuple[Any, Any]:
    return np.random.get_state(), random.getstate()  # noqa: NPY002


def _restore(states: tuple[Any, Any]) -> None:
    np.random.set_state(states[0])  # noqa: NPY002
    random.setstate(states[1])


def always_draws_outside_pytorch(call: Callable[[], object]) -> bool:
    """Whether each of five calls moves the generator of NumPy or Python. Another thread may do so during some."""
    initial = _global_states()
    for _ in range(5):
        before = pickle.dumps(_global_states())
        call()
        if pickle.dumps(_global_states()) == before:
            return False
    _restore(initial)
    return True


@contextmanager
def numpy_and_python_seeded(seed: int) -> Iterator[None]:
    """For users' code that draws from these. They have no state per thread, so they are borrowed and restored."""
    with GLOBAL_STATE:
        states = _global_states()
        np.random.seed(seed % 2**32)  # noqa: NPY002
        random.seed(seed)
        try:
            yield
        finally:
            _restore(states)


def permutations(n: int, count: int, seed: int, device: torch.device) -> Iterator[Tensor]:
    """Random orders of n rows, the same on every device."""
    generator = torch.Generator().manual_seed(seed)
    for _ in range(count):
        yield torch.randperm(n, generator=generator, device="cpu").to(device)


def random_signs(like: Tensor, seed: int) -> Iterator[Tensor]:
    """Vectors of -1 and 1, without end and the same on every device."""
    generator = torch.Generator().manual_seed(seed)
    while True:
        yield torch.randn(len(like), generator=generator, device="cpu").sign().to(like)
