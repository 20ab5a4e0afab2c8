"""The default network of HSICX, which starts near the data."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from pyro_invariance.inputs.seeding import seeded
from pyro_invariance.stats.projection import standard_columns

_SCALES = ((0.6, 4), (1.5, 8), (4.0, 14))
"""The slope of a step along one standardised column, and how many such steps cover it."""
_MOST_UNITS, _FEWEST_UNITS = 26, 6
_WEIGHTS = 512
"""Of each kind of unit. Wide rows get fewer units, which keeps Gauss-Newton steps cheap."""
_CANDIDATE_COLUMNS = 32
_CLEAR_GAIN = 10.0  # chi-square units: more than the best of a column's steps gains by chance


class Network(nn.Module):
    """A line plus one layer of tanh units, on standardised columns. The units are of two kinds.

    Steps start along single columns, at several scales, and their prior is centred on that start. So they stay a
    basis that can show any curve, and each scale has output weights of its own, whose variance sets the smoothness.
    Free units start across the columns and have the usual prior around zero. They find interactions.
    """

    step_weights: Tensor
    step_biases: Tensor
    starts_fitted = True
    """So the evidence may set its prior from the first round on."""

    def __init__(self, design: Tensor, response: Tensor, seed: int) -> None:
        super().__init__()
        X, y = standard_columns(design), standard_columns(response)
        width, count = X.shape[1], min(_MOST_UNITS, max(_FEWEST_UNITS, _WEIGHTS // X.shape[1]))
        # In the order of their link with y, so that the order of X's columns does not matter.
        links = (y @ X).square() + (y @ standard_columns(X.square())).square()
        columns = links.argsort(descending=True, stable=True)[:_CANDIDATE_COLUMNS]
        weights, biases, sizes = _steps(X[:, columns], y, count)
        directions = _directions(weights.any(0), count, seed).to(X)
        self.register_buffer("step_weights", X.new_zeros(len(weights), width).index_copy_(1, columns, weights))
        self.register_buffer("step_biases", biases)
        self.step_changes = _layer(torch.zeros_like(self.step_weights), torch.zeros_like(biases))
        self.free = None
        if len(directions):
            free_weights = X.new_zeros(count, width).index_copy_(1, columns, directions)
            self.free = _layer(free_weights, -_places(X @ free_weights.T, count).diagonal())
        self.sizes = [*sizes, count] if self.free else sizes

        with torch.no_grad():  # the last layer, by ridge regression
            features = torch.cat([X[:, columns], self._units(X)], 1)
            features -= features.mean(0)
            gram = features.T @ features
            gram.diagonal().add_(1.0)
            line, *outputs = torch.linalg.solve(gram, y @ features)[None].split([len(columns), *self.sizes], 1)
        self.outputs = nn.ModuleList(map(_layer, outputs))
        self.line = _layer(X.new_zeros(1, width).index_copy_(1, columns, line))

    def _units(self, inputs: Tensor) -> Tensor:
        steps = self.step_changes(inputs) + torch.addmm(self.step_biases, inputs, self.step_weights.T)
        return (steps if self.free is None else torch.cat([steps, self.free(inputs)], 1)).tanh()

    def forward(self, inputs: Tensor) -> Tensor:
        parts = zip(self.outputs, self._units(inputs).split(self.sizes, 1), strict=True)
        return sum((layer(units) for layer, units in parts), self.line(inputs))


def _layer(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    layer: Any = nn.Linear(weight.shape[1], len(weight), bias=bias is not None, device="meta")
    layer.weight = nn.Parameter(weight.clone())
    layer.bias = None if bias is None else nn.Parameter(bias.clone())
    return layer


def _places(columns: Tensor, count: int) -> Tensor:
    """For each column, places halfway between its quantiles and even steps, so that long tails get some too."""
    levels = (torch.arange(count, dtype=columns.dtype, device=columns.device) + 0.5) / count
    rows = (torch.cat([levels, levels.new_tensor([0.002, 0.998])]) * len(columns)).long()
    *quantiles, low, high = columns.sort(0).values[rows]
    return (torch.stack(quantiles) + low + levels[:, None] * (high - low)) / 2


def _steps(X: Tensor, y: Tensor, count: int) -> tuple[Tensor, Tensor, list[int]]:
    """The weights and biases of up to ``count`` steps, and how many there are of each scale."""
    places = torch.cat([_places(X, number) for _, number in _SCALES])
    slopes = X.new_tensor([slope for slope, number in _SCALES for _ in range(number)])[:, None].expand_as(places)
    chosen = _pursue(X, ((X[:, None] - places) * slopes).tanh_().flatten(1), y, count).sort().values
    slopes, places = slopes.flatten()[chosen], places.flatten()[chosen]
    weights = nn.functional.one_hot(chosen % X.shape[1], X.shape[1]) * slopes[:, None]
    return weights, -slopes * places, slopes.unique(return_counts=True)[1].tolist()


def _pursue(X: Tensor, pool: Tensor, y: Tensor, count: int) -> Tensor:
    """Forward selection from a pool whose j-th feature is of column ``j % width``, after the lines.

    Once no feature clearly helps, the rest fill the largest gaps in the columns that were used, and in the first.
    """
    width = X.shape[1]
    features = torch.cat([X, pool - pool.mean(0)], 1)
    # What the chosen features leave unexplained of each one's squares, and of its product with y.
    squares, products, noise = features.square().sum(0) + 1, y @ features, 1.0
    factors, chosen = features.new_zeros(width + count, features.shape[1]), []
    is_open, used = torch.ones_like(squares, dtype=torch.bool), [0]
    column_of, is_filling = torch.arange(len(squares), device=X.device) % width, False
    for step in range(width + count):
        gains = products.square() / squares
        if step >= width and not is_filling and gains[is_open].max() < _CLEAR_GAIN * noise:
            is_filling = True
            is_open &= torch.isin(column_of, column_of.new_tensor(used))
        if not is_open.any():
            break
        best = step if step < width else int((squares if is_filling else gains).masked_fill(~is_open, -1).argmax())
        factors[step] = (features[:, best] @ features - factors[:, best] @ factors) / squares[best].sqrt()
        noise -= float(gains[best]) / len(y)
        squares, products = (
            squares - factors[step].square(),
            products - factors[step] * products[best] / squares[best].sqrt(),
        )
        is_open[best] = False
        chosen.append(best - width)
        used += [best % width] * (step >= width)
    return column_of.new_tensor(chosen[width:])


def _directions(is_used: Tensor, count: int, seed: int) -> Tensor:
    """Random unit vectors in the columns that have steps; none for a lone one. A seed means the same on any device."""
    if is_used.sum() < 2:
        return is_used.new_zeros(0, len(is_used))
    with seeded(seed):
        directions = torch.randn(count, len(is_used), dtype=torch.float64, device="cpu").to(is_used.device) * is_used
    return directions / directions.norm(dim=1, keepdim=True)
