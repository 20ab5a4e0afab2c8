"""Reading y for a loss, and turning a network's output into an answer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_invariance.inputs.dataset import response_column
from pyro_invariance.inputs.labels import answer_labels
from pyro_invariance.inputs.table import Table
from pyro_invariance.rows.shards import Shards


def numeric_response(table: Table, shards: Shards) -> Tensor:
    """Shape (n,), or (n, k) for several columns."""
    if any(table.schema.levels):
        raise ValueError(
            "y must be one numeric column or several, but it holds labels. "
            'For classes, use Trainer(loss="logistic") or "multinomial".'
        )
    if len(table.schema.names) == 1:
        return response_column(table, shards)
    return torch.stack([response_column(table.columns([j]), shards) for j in range(len(table.schema.names))], 1)


@dataclass(frozen=True)
class Link:
    """What a fit must know of its loss to answer."""

    name: str = "squared"
    classes: np.ndarray | None = None

    def probabilities(self, output: Tensor) -> Tensor:
        if self.classes is None:
            raise ValueError('Only a classifier has probabilities. Fit with loss="logistic" or "multinomial".')
        return torch.stack([-output, output], 1).sigmoid() if output.ndim == 1 else output.softmax(1)

    def labels(self, output: Tensor, X: Any) -> Any:
        assert self.classes is not None
        return answer_labels(self.classes, self.probabilities(output).argmax(1), X)

    def mean(self, output: Tensor) -> Tensor:
        return output.exp() if self.name == "poisson" else output
