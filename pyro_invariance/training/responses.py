"""Reading y for a loss, and turning a network's output into an answer."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_invariance.inputs.dataset import Dataset, response_column
from pyro_invariance.inputs.labels import answer_labels
from pyro_invariance.inputs.table import Levels, Table, listed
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


def with_classes(data: Dataset, classes: Levels | None) -> Dataset:
    """With the response numbered as these classes, of which the rows may have only some."""
    if classes is None or data.classes is None:
        return data
    if unseen := [label for label in data.classes if label not in classes]:
        raise ValueError(
            f"The classes {listed(unseen)} are too rare to occur in the loader's sample. Merge or drop them."
        )
    numbers = data.response.new_tensor([classes.index(label) for label in data.classes])
    return replace(data, response=numbers[data.response.long()], classes=classes)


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
