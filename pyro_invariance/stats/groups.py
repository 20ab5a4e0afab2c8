"""Sums by category or by cluster."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from pyro_invariance.inputs.streams import Stream
from pyro_invariance.inputs.table import Table
from pyro_invariance.rows.lazy import Matrix, n_rows, total


def count_categories(table: Table) -> int:
    """Of a table that is one label column; else zero."""
    levels, *others = table.schema.levels
    return len(levels) if levels and not others else 0


def group_sums(values: Tensor, codes: Tensor, count: int) -> Tensor:
    """Shape (count, ...), for values (n, ...) and category numbers (n,) or (n, 1)."""
    return values.new_zeros(count, *values.shape[1:]).index_add_(0, codes.flatten().long(), values.contiguous())


def group_shares(codes: Matrix, count: int) -> Tensor:
    return total(lambda some: group_sums(torch.ones_like(some), some, count), codes)[:, 0] / n_rows(codes)


def cluster_sums(function: Callable[..., Tensor], clusters: Stream, *operands: Matrix) -> Tensor:
    """The sum within each cluster of a function that gives a vector for each row."""
    count = count_categories(clusters.sample)
    return total(lambda codes, *rows: group_sums(function(*rows), codes, count), clusters.values, *operands)
