"""Seeded randomness that leaves the global generators as they were."""

from __future__ import annotations

import hashlib
import random
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from pyro_invariance.inputs.settings import require_count

GLOBAL_STATE = threading.RLock()
"""Held while generators or Pyro's handler stack are borrowed, since all threads share them."""


def resolve_seed(seed: int | None, name: str = "seed") -> int:
    """The seed itself, or a fresh one for None."""
    return secrets.randbits(32) if seed is None else require_count(name, seed, least=0)


def derive_seed(*parts: object) -> int:
    """A seed for one named stream, the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def reseed_torch(seed: int) -> None:
    # torch.manual_seed would also queue seeds for accelerators not yet in use, which nothing could undo.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch, NumPy and ``random`` for users' code, and restore all three afterwards."""
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with GLOBAL_STATE, torch.random.fork_rng(devices):
        numpy_state, python_state = np.random.get_state(), random.getstate()  # noqa: NPY002
        reseed_torch(seed)
        np.random.seed(seed % 2**32)  # noqa: NPY002
        random.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(numpy_state)  # noqa: NPY002
            random.setstate(python_state)


def permutations(n: int, count: int, seed: int, device: torch.device) -> Iterator[torch.Tensor]:
    """Random orders of n rows, the same on every device."""
    generator = torch.Generator().manual_seed(seed)
    for _ in range(count):
        yield torch.randperm(n, generator=generator, device="cpu").to(device)
