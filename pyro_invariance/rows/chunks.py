"""How many rows to work on at once."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

_CELLS = 2**17  # 1 MB of float64, which stays in a processor's cache


def chunk_rows(width: int, device: torch.device) -> int:
    """A CPU wants the rows of this width in its cache; a GPU wants many."""
    return max(64, _CELLS * (1 if device.type == "cpu" else 128) // max(width, 1))


def in_steps(function: Callable[..., Tensor], step: int) -> Callable[..., Any]:
    """A function that sums over the rows of its operands, made to take them a few at a time."""
    return lambda *operands: sum(map(function, *(operand.split(step) for operand in operands)))


def uninitialised(*shape: int, like: Tensor) -> Tensor:
    """As ``like.new_empty``. NumPy asks for huge pages, so a long vector of its making fills five times faster."""
    if not like.is_cpu or not math.prod(shape):
        return like.new_empty(shape)
    return torch.from_numpy(np.empty(shape, f"i{like.itemsize}")).view(like.dtype)
