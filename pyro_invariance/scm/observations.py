"""A table read as values of a model's sites."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyro_invariance.inputs.containers import column_names
from pyro_invariance.inputs.dataset import read_fit_rows
from pyro_invariance.inputs.labels import read_clusters
from pyro_invariance.inputs.seeding import derive_seed, permutations
from pyro_invariance.inputs.table import Table, listed
from pyro_invariance.scm.program import Program
from pyro_invariance.scm.sites import Site

Values = dict[str, Tensor]
"""For each site, a tensor of shape (n, *event)."""


class Observations(NamedTuple):
    values: Values
    clusters: Tensor | None
    dropped: int


def read_observations(
    program: Program, data: Any, names: Sequence[str], missing: str | None = None, clusters: Any = None
) -> Observations:
    """The columns with these names. In a dict, a number stands for a single row."""
    if absent := [name for name in names if name not in column_names(data, "data")]:
        raise ValueError(
            f"data lacks the site {listed(absent)}. Add a column of that name, or declare it with SCM(hidden=...)."
        )
    columns = {f"site {name!r}": {name: _as_rows(data[name])} for name in names}
    tables, dropped = read_fit_rows(columns, {"clusters": read_clusters(clusters)}, missing, program.device, 1)
    values = {name: _site_values(program.sites[name], tables[f"site {name!r}"]) for name in names}
    return Observations(values, tables["clusters"].groups() if "clusters" in tables else None, dropped)


def _as_rows(column: Any) -> Any:
    if isinstance(column, Tensor):
        return torch.atleast_1d(column)
    return [column] if isinstance(column, numbers.Real) else column


def _site_values(site: Site, table: Table) -> Tensor:
    values, (levels, *_) = table.values, table.schema.levels
    if values.shape[1] != math.prod(site.event_shape):
        raise ValueError(
            f"Site {site.name!r} has the shape {site.event_shape} in each row, but data has {values.shape[1]} "
            "column(s) for it. Pass a dict in which that entry has one row per observation."
        )
    if levels is not None:
        if not all(isinstance(level, numbers.Real) for level in levels):
            raise ValueError(
                f"Site {site.name!r} holds the labels {listed(levels)}, but the model draws numbers. "
                "Code the labels as the model numbers its categories, from 0."
            )
        values = values.new_tensor(levels)[values.long()]
    if not site.dtype.is_floating_point and (values != values.round()).any():
        raise ValueError(f"Site {site.name!r} takes whole numbers, but data has fractions. Change its distribution.")
    return values.reshape(site.user_shape(len(values))).to(site.dtype)


def count_rows(values: Mapping[str, Tensor]) -> int:
    return len(next(iter(values.values())))


def take(values: Mapping[str, Tensor], rows: Tensor | slice) -> Values:
    return {name: value[rows] for name, value in values.items()}


def repeat(values: Mapping[str, Tensor], copies: int) -> Values:
    """Each row so many times in succession."""
    return {
        name: value[:, None].expand(-1, copies, *value.shape[1:]).flatten(end_dim=1) for name, value in values.items()
    }


def resampled(values: Mapping[str, Tensor], n: int, seed: int) -> Values:
    """n of the rows in random order, each about equally often."""
    size, device = count_rows(values), next(iter(values.values())).device
    (order,) = permutations(size * math.ceil(n / size), 1, derive_seed(seed, "rows"), device)
    return take(values, order[:n] % size)
