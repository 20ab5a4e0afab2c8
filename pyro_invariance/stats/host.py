"""Algebra on middle-sized arrays, done by PyTorch's threads.

NumPy's own threads keep spinning after a call. Between two passes over the rows they take the cores from PyTorch's,
which can make a small fit ten times slower.
"""

from functools import reduce

import numpy as np
import torch


def product(*matrices: np.ndarray) -> np.ndarray:
    return reduce(torch.matmul, map(torch.from_numpy, matrices)).numpy()


def eigh(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    values, vectors = torch.linalg.eigh(torch.from_numpy(matrix))
    return values.numpy(), vectors.numpy()
