"""Running a linear recursion for many steps without a Python loop over each."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def run_recursion(lags: Tensor, same_time: Tensor, start: Tensor, gains: Tensor, inputs: Tensor) -> Tensor:
    """Solve ``s(t) = gains(t) * (same_time s(t) + sum_l lags[l] s(t-1-l)) + inputs(t)`` for all rows t of the inputs.

    ``same_time`` is strictly lower triangular, and ``start`` (order, size) holds the past, newest first. The steps
    are cut into about sqrt(n) blocks that run side by side: once to learn how each block's end depends on its start,
    and again from the true starts.
    """
    n, size = inputs.shape
    length = math.isqrt(n - 1) + 1
    gains, inputs = (
        torch.nn.functional.pad(part, (0, 0, 0, -n % length)).reshape(-1, length, 1, size) for part in (gains, inputs)
    )
    transition = lags.mT.flatten(0, 1)
    width = len(transition)
    children = same_time.any(1).nonzero()[:, 0].tolist()

    def advance(state: Tensor, step: int) -> Tensor:
        """Of shape (blocks, paths, width). Only the first path gets the inputs."""
        gain = gains[:, step]
        value = state @ transition * gain
        value[:, :1] += inputs[:, step]
        for child in children:
            value[..., child] += value @ same_time[child] * gain[..., child]
        return torch.cat([value, state[..., : width - size]], -1)

    ends = torch.eye(width + 1, dtype=inputs.dtype, device=inputs.device)[:, 1:].expand(len(inputs), -1, -1)
    for step in range(length):
        ends = advance(ends, step)
    starts = [start.flatten()]
    for end in ends[:-1]:
        starts.append(end[0] + starts[-1] @ end[1:])
    state, path = torch.stack(starts)[:, None], torch.empty_like(inputs)
    for step in range(length):
        state = advance(state, step)
        path[:, step] = state[..., :size]
    return path.reshape(-1, size)[:n]
