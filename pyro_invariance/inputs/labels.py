"""Arguments that name a group for each row: environments and actions. Any hashable value is a label."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import narwhals as nw
import numpy as np
import torch
from torch import Tensor

from pyro_invariance.inputs.containers import read_table
from pyro_invariance.inputs.dataset import Dataset, given_tensors, read_fit_rows, require_no_identifier, response_column
from pyro_invariance.inputs.settings import Device
from pyro_invariance.inputs.table import Levels, Schema, Table, listed
from pyro_invariance.rows.shards import ALONE, Shards

MIN_ENVIRONMENT_ROWS = 5
MOST_CLASSES = 100


@dataclass(frozen=True)
class Labels:
    """The distinct labels in sorted order, and for each row the position of its own."""

    names: Levels
    codes: Tensor

    @classmethod
    def of(cls, table: Table) -> Labels:
        """With several columns, a label is the tuple of their values."""
        codes = table.groups()
        examples = table.values.new_empty(int(codes.max()) + 1, table.values.shape[1]).index_put_(
            (codes,), table.values
        )
        rows = [tuple(map(_label, row, table.schema.levels)) for row in examples.tolist()]
        return cls(tuple(row if len(row) > 1 else row[0] for row in rows), codes)

    def __len__(self) -> int:
        return len(self.names)

    def rows(self) -> tuple[Tensor, ...]:
        """The row numbers of each label."""
        return self.codes.argsort(stable=True).split(self.codes.bincount().tolist())

    def indicators(self) -> Tensor:
        return torch.nn.functional.one_hot(self.codes, len(self)).double()

    def array(self) -> np.ndarray:
        return label_array(self.names)


def _label(value: float, levels: Levels | None) -> Hashable:
    return value if levels is None else levels[int(value)]


def read_labels(data: Any, argument: str) -> Table | None:
    """As :func:`read_table`, but integers, booleans, dates and tuples stay what they are."""
    if data is None:
        return None
    column = data.detach().cpu().numpy() if isinstance(data, Tensor) else data
    column = nw.from_native(column, allow_series=True, pass_through=True)
    if isinstance(column, nw.DataFrame) and len(column.columns) == 1:
        column = column[:, 0]
    index = nw.maybe_get_index(column) if isinstance(column, nw.Series) else None
    if isinstance(column, nw.Series) and (column.dtype.is_integer() or column.dtype == nw.Boolean):
        column = column if column.null_count() else column.to_numpy()
    elif isinstance(column, list | tuple | range):
        kinds = set(map(type, column))
        if any(issubclass(kind, tuple) for kind in kinds):
            return read_table(np.fromiter(column, dtype=object), argument)
        if all(issubclass(kind, int | np.integer | np.bool_) for kind in kinds):
            column = np.array(column, dtype=object if max(map(abs, column), default=0) >= 2**63 else None)
            data = column
    if type(column) is not np.ndarray or column.dtype.kind not in "biuMm" or column.shape[1:] not in ((), (1,)):
        return read_table(data, argument)
    names, codes = np.unique(column.ravel(), return_inverse=True)
    values = torch.from_numpy(np.where(column.ravel() == column.ravel(), codes, np.nan))[:, None]
    levels = tuple(names if names.dtype.kind in "Mm" else names.tolist())
    return Table(argument, values, Schema((argument,), (levels,)), index)


def read_label_column(data: Any, argument: str) -> Table | None:
    """One column of labels, whatever their type."""
    if (table := read_labels(data, argument)) is None:
        return None
    if len(table.schema.names) > 1:
        raise ValueError(f"{argument} has the columns {listed(table.schema.names)}. Pass one label per row.")
    if table.schema.levels == (None,):
        values = table.values[:, 0]
        levels = tuple(values[values.isfinite()].unique().tolist())
        table = replace(table, cells=table.values.where(table.values.isfinite(), torch.nan))
        return table.conform(replace(table.schema, levels=(levels,)))
    return table


def read_clusters(data: Any) -> Table | None:
    """Rows that share a label may depend on each other."""
    return read_label_column(data, "clusters")


def class_numbers(table: Table, shards: Shards = ALONE) -> Tensor:
    """Of a response that was read as labels."""
    count = len(table.schema.levels[0] or ())
    if count < 2:
        raise ValueError("y has a single class, so there is nothing to predict. Pass rows of at least two.")
    if count > min(MOST_CLASSES, shards.n_rows(table) // 2):
        raise ValueError(
            f"y has {count:,} classes in {shards.n_rows(table):,} rows; the limit is {MOST_CLASSES}, and half the "
            "rows. If it is a measurement, fit a regression."
        )
    return table.values[:, 0]


def label_array(names: Levels) -> np.ndarray:
    """With NumPy's own type if the labels are all numbers or all booleans."""
    plain = {type(name) for name in names} in ({bool}, {int}, {float}, {int, float})
    return np.array(names) if plain else np.fromiter(names, dtype=object)


def cluster_codes(data: Dataset) -> Tensor | None:
    return data.extras["clusters"].groups() if "clusters" in data.extras else None


def read_environments(
    X: Any, response: tuple[str, Any], environments: Any, missing: str, device: Device, **extras: Any
) -> tuple[Dataset, Labels]:
    """The data of a fit across environments, which stand in for its instruments. ``response`` is name and data."""
    required = {"X": X, response[0]: response[1], "environments": read_labels(environments, "environments")}
    extras["clusters"] = read_clusters(extras.get("clusters"))
    tables, dropped = read_fit_rows(required, extras, missing, device)
    require_no_identifier(tables["X"])
    labels = Labels.of(tables["environments"])
    if len(labels) < 2:
        raise ValueError(
            f"environments is constant ({labels.names[0]!r}), so every model would count as invariant. "
            "Pass rows from at least two environments."
        )
    sizes = zip(labels.names, labels.codes.bincount().tolist(), strict=True)
    if small := [name for name, size in sizes if size < MIN_ENVIRONMENT_ROWS]:
        raise ValueError(
            f"Too few rows: environments {listed(small)} have fewer than {MIN_ENVIRONMENT_ROWS} each. Merge or drop "
            "them; if environments is a measurement, cut it into a few ranges."
        )
    others = {name: tables[name] for name in extras if name in tables}
    data = Dataset(tables["X"], response_column(tables[response[0]]), tables["environments"], None, dropped, others)
    if (clusters := cluster_codes(data)) is not None:
        counts = zip(labels.names, (len(clusters[rows].unique()) for rows in labels.rows()), strict=True)
        if small := [name for name, count in counts if count < MIN_ENVIRONMENT_ROWS]:
            raise ValueError(
                f"Too few clusters: environments {listed(small)} have fewer than {MIN_ENVIRONMENT_ROWS} each, so a "
                "change there cannot be told from a cluster's own noise. Merge environments, or use finer clusters."
            )
    return data, labels


def answer_labels(names: np.ndarray, codes: Tensor, X: Any) -> Any:
    """The labels with these positions: a tensor if X is one and they are numbers, else a NumPy array."""
    labels, tensors = names[codes.cpu().numpy()], given_tensors(X)
    return torch.from_numpy(labels).to(tensors[0].device) if tensors and labels.dtype != object else labels
