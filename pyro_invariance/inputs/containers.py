"""Reading tensors, arrays, lists, dicts and data frames into a :class:`Table`."""

from __future__ import annotations

import numbers
import unicodedata
import warnings
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from decimal import Decimal
from typing import Any

import narwhals as nw
import numpy as np
import torch
from torch import Tensor

from pyro_invariance.inputs.false_labels import refuse_false_labels, refuse_respellings
from pyro_invariance.inputs.table import Levels, Schema, Table, label_order, listed

_GROUPINGS = ("actions", "clusters", "environments", "series")  # always labels, so "007" is no number
_SHARED = tuple(map(np.dtype, ["?", "u1", "i1", "i2", "i4", "i8", "f2", "f4", "f8"]))  # what PyTorch can compute with
_PREFIXES = {"instruments": "a", "controls": "w"}


def read_table(data: Any, argument: str, like: Schema | None = None) -> Table:
    """Read one argument, as the schema ``like`` if given. Gaps are kept; tensors keep device and graph."""
    if isinstance(data, Table):
        return data
    if isinstance(data, Tensor | np.ndarray):
        table = _read_array(data, argument)
    elif argument in _GROUPINGS:  # column by column, since one piece would make floats of long integers
        table = _read_container(data, argument, like)
    else:
        table = _read_plain_numbers(data, argument) or _read_container(data, argument, like)
    return table if like is None else table.conform(like)


def _read_container(data: Any, argument: str, like: Schema | None) -> Table:
    wrapped = _wrap(data)
    if isinstance(wrapped, nw.LazyFrame):
        raise ValueError(f"{argument} is a lazy table. Collect it first.")
    if isinstance(wrapped, nw.DataFrame):
        return _read_columns({column.name: column for column in wrapped.iter_columns()}, argument, like)
    if isinstance(wrapped, nw.Series):
        named = isinstance(wrapped.name, str) and wrapped.name != ""
        return _read_columns({wrapped.name if named else 0: wrapped}, argument, like)
    return _read_columns(data, argument, like) if isinstance(data, Mapping) else _read_array(data, argument)


def column_names(data: Any, argument: str) -> list[str]:
    """The names under which ``data[name]`` gives a column."""
    if nw.dependencies.is_pandas_dataframe(data):
        _require_distinct(data.columns, argument)
    frame = nw.from_native(data, eager_only=True, pass_through=True)
    if not isinstance(frame, nw.DataFrame | Mapping):
        raise ValueError(f"{argument} must be a dict or table of named columns, but got {type(data).__name__}.")
    return [str(name) for name in (frame.columns if isinstance(frame, nw.DataFrame) else frame)]


def has_columns(data: Any, names: Iterable[str]) -> bool:
    return isinstance(_wrap(data), nw.DataFrame | Mapping) and set(names) <= set(column_names(data, "X"))


def common_index(tables: list[Table], names: list[str]) -> Any:
    """The pandas index that the tables share; rows are paired by position, so differing ones are an error."""
    return require_one_index(dict(zip(names, (table.index for table in tables), strict=True)))


def index_of(data: Any) -> Any:
    """The pandas index of a frame, a series or a dict of series, and else None."""
    if isinstance(data, Mapping):
        return require_one_index({f"column {name!r}": index_of(column) for name, column in data.items()})
    is_pandas = nw.dependencies.is_pandas_dataframe(data) or nw.dependencies.is_pandas_series(data)
    return data.index if is_pandas or isinstance(data, Table) else None


def require_one_index(indexes: Mapping[str, Any]) -> Any:
    indexed = [(name, index) for name, index in indexes.items() if index is not None]
    for name, index in indexed[1:]:
        if not index.equals(indexed[0][1]):
            raise ValueError(
                f"The pandas indexes of {indexed[0][0]} and {name} disagree, so their rows may not belong "
                "together. Align them with .loc or .reindex, or pass .to_numpy() to pair rows by position."
            )
    return indexed[0][1] if indexed else None


def require_equal_lengths(tables: list[Table], names: list[str]) -> None:
    for name, table in zip(names, tables, strict=True):
        if len(table) != len(tables[0]):
            raise ValueError(
                f"{names[0]} has {len(tables[0])} rows but {name} has {len(table)}. "
                "Their lengths must be equal: pass one row per observation."
            )


def _unnamed(argument: str, position: int) -> str:
    return f"{_PREFIXES.get(argument, 'x')}{position}"


def _wrap(data: Any) -> Any:
    """The narwhals form of a frame or series, and anything else as it is."""
    if isinstance(data, Tensor | np.ndarray):
        return data
    return nw.from_native(data, allow_series=True, pass_through=True)


def _read_plain_numbers(data: Any, argument: str) -> Table | None:
    """A pandas or polars frame or series of plain numbers, in one piece and often without a copy; else None."""
    if (is_frame := nw.dependencies.is_pandas_dataframe(data)) or nw.dependencies.is_pandas_series(data):
        names, types = (data.columns.tolist(), data.dtypes.tolist()) if is_frame else ([data.name], [data.dtype])
        _require_distinct(names, argument)
        if not all(isinstance(kind, np.dtype) and kind.kind in "biuf" for kind in types):
            return None
        array, index = data.to_numpy(types[0] if len(set(types)) == 1 else np.float64), data.index
    elif nw.dependencies.is_polars_dataframe(data) or nw.dependencies.is_polars_series(data):
        frame = data.to_frame() if nw.dependencies.is_polars_series(data) else data
        names, types = frame.columns, frame.dtypes
        if len(set(types)) != 1 or str(types[0]) not in ("Float32", "Float64", "Int32", "Int64"):
            return None
        array, index = data.to_numpy(), None
    else:
        return None
    table = _read_array(array, argument)
    named = any(isinstance(name, str) and name for name in names)
    schema = Schema(tuple(map(str, names)), table.schema.levels, named=True) if named else table.schema
    return Table(argument, table.cells, schema, index)


def _require_distinct(names: Iterable[Hashable], argument: str) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{argument} has several columns named {listed(repeated)}. Rename or drop all but one.")


def _read_columns(columns: Mapping[Any, Any], argument: str, like: Schema | None) -> Table:
    if not columns:
        raise ValueError(f"{argument} has no columns. Pass at least one.")
    named = any(isinstance(key, str) for key in columns)
    if named and like is not None and like.named:
        # Columns that were not fitted are never read, so they cannot cause an error.
        wanted = {*like.names, *(name.rpartition("[")[0] for name in like.names)}
        columns = {key: column for key, column in columns.items() if str(key) in wanted} or columns
    keys = [str(key) if named else _unnamed(argument, position) for position, key in enumerate(columns)]
    parts = [_read_column(column, argument, key) for key, column in zip(keys, columns.values(), strict=True)]
    described = [f"{argument} column {key!r}" for key in keys]
    require_equal_lengths(parts, described)
    device = next((part.values.device for part in parts if not part.values.is_cpu), torch.device("cpu"))
    schema = Schema(
        tuple(name for part in parts for name in part.schema.names),
        tuple(levels for part in parts for levels in part.schema.levels),
        named,
    )
    values = torch.cat([part.values.to(device) for part in parts], 1)
    return Table(argument, values, schema, common_index(parts, described))


def _read_column(column: Any, argument: str, name: str) -> Table:
    """One entry of a frame or dict. In a dict it may be a matrix, as a vector-valued site is."""
    series = _wrap(column)
    if not isinstance(series, nw.Series):
        return _read_array(column, argument, name)
    is_exact = series.dtype.is_integer() or series.dtype == nw.Decimal
    is_long = argument in _GROUPINGS and is_exact and _has_long_values(series.drop_nulls().cast(nw.Float64).to_numpy())
    if (series.dtype.is_numeric() or series.dtype == nw.Boolean) and not is_long:
        table = _read_array(
            (series if series.dtype == nw.Float32 else series.cast(nw.Float64)).to_numpy(), argument, name
        )
    elif series.implementation.is_pandas() and series.dtype in (
        nw.Categorical,
        nw.Enum,
        nw.String,
    ):
        table = _read_pandas_labels(series.to_native(), argument, name, series.dtype != nw.String)
    else:
        labels = np.fromiter(series.to_list(), dtype=object, count=len(series))
        labels[series.is_null().to_numpy()] = None
        table = _read_objects(labels, argument, name, series.dtype in (nw.Categorical, nw.Enum))
    return replace(table, index=nw.maybe_get_index(series))


def _read_pandas_labels(series: Any, argument: str, name: str, categorical: bool) -> Table:
    """Each distinct label is read once, and whole numbers need no reading at all."""
    codes, distinct = series.factorize(use_na_sentinel=False)
    if categorical and not distinct.hasnans and (values := np.asarray(distinct)).dtype.kind in "iu":
        levels, ranks = np.unique(values, return_inverse=True)
        table = Table(argument, torch.from_numpy(ranks).double()[:, None], Schema((name,), (tuple(levels.tolist()),)))
    else:
        table = _read_objects(np.asarray(distinct, dtype=object), argument, name, categorical)
    return replace(table, cells=table.cells.index_select(0, torch.from_numpy(codes)))


def _read_array(data: Any, argument: str, name: str | None = None) -> Table:
    where = argument if name is None else f"{argument} column {name!r}"
    if str(getattr(data, "dtype", "")) == "category":  # pandas' bare categories would pass for numbers
        return _read_objects(np.asarray(data, dtype=object), argument, name or _unnamed(argument, 0), categorical=True)
    array = data if isinstance(data, Tensor) else _as_array(data, where)
    if array.ndim == 0 or 0 in array.shape:
        raise ValueError(
            f"{where} must hold one row per observation, but got {type(data).__name__} of shape "
            f"{tuple(array.shape)}. Pass a dense array, tensor, list or table with rows and columns."
        )
    matrix = array.reshape(len(array), -1)
    width = matrix.shape[1]
    if name is None:
        names = [_unnamed(argument, position) for position in range(width)]
    else:
        names = [name] if width == 1 else [f"{name}[{position}]" for position in range(width)]
    if argument in _GROUPINGS:
        matrix = _without_rounding(matrix, where)
    if isinstance(matrix, np.ndarray) and matrix.dtype == object:
        parts = [_read_objects(column, argument, key) for key, column in zip(names, matrix.T, strict=True)]
        levels = tuple(part.schema.levels[0] for part in parts)
        return Table(argument, torch.cat([part.values for part in parts], 1), Schema(tuple(names), levels))
    if matrix.is_complex() if isinstance(matrix, Tensor) else matrix.dtype.kind not in "biuf":
        raise ValueError(f"{where} has the type {matrix.dtype}. Convert it to real numbers or labels.")
    if isinstance(matrix, np.ndarray):
        matrix = _share(matrix)
    row_shape = tuple(array.shape[1:]) if array.ndim > 2 else None
    return Table(argument, matrix, Schema(tuple(names), (None,) * width, row_shape=row_shape))


def _has_long_values(values: np.ndarray) -> bool:
    """Whether some are too large for their floating-point type, or for float64, to tell neighbouring integers apart."""
    sizes = abs(values.astype(float))
    return bool((sizes[np.isfinite(sizes)] >= 2.0 ** (24 if values.dtype == np.float32 else 53)).any())


def _without_rounding(labels: Any, where: str) -> Any:
    """Numbers that name groups. Long integers become Python's, which are exact."""
    values = labels.detach().cpu().numpy() if isinstance(labels, Tensor) else labels
    if values.dtype.kind not in "iuf" or not _has_long_values(values):
        return labels
    if values.dtype.kind == "f":
        raise ValueError(
            f"{where} holds long labels as {values.dtype}, which may have rounded different ones to the same number. "
            'Read them as text or as integers (pandas\' "Int64" allows gaps).'
        )
    return values.astype(object)


def _share(matrix: np.ndarray) -> Tensor:
    """A tensor on the array's own memory if its layout allows: inputs can be huge, and are never written to."""
    matrix = np.require(matrix, matrix.dtype if matrix.dtype in _SHARED else np.float64, ["ALIGNED", "ENSUREARRAY"])
    if any(stride < 0 or stride % matrix.itemsize for stride in matrix.strides):
        matrix = matrix.copy()
    if matrix.flags.writeable:
        return torch.from_numpy(matrix)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return torch.from_numpy(matrix)


def _as_array(data: Any, where: str) -> np.ndarray:
    if isinstance(data, np.ma.MaskedArray):
        return np.ma.filled(data.astype(float), np.nan)
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ValueError(f"{where} has rows of unequal lengths. Give every row the same columns.") from error
    # NumPy would turn the numbers of a mixed list into text.
    return np.asarray(data, dtype=object) if array.dtype.kind in "UST" else array


def _read_objects(cells: np.ndarray, argument: str, name: str, categorical: bool = False) -> Table:
    """A column of Python objects: numbers if all are numbers, else labels."""
    where = f"{argument}: column {name!r}"
    try:
        cleaned = {cell: _clean(cell) for cell in dict.fromkeys(cells)}
    except TypeError as error:
        raise ValueError(f"{where} holds nested values. Give each number or label its own column.") from error
    distinct: set[Any] = set(cleaned.values()) - {None}
    levels: Levels | None = None
    is_numeric = all(issubclass(kind, numbers.Real | Decimal | np.bool_) for kind in set(map(type, distinct)))
    if categorical or not is_numeric or (argument in _GROUPINGS and _has_long_values(np.array(list(distinct)))):
        levels = tuple(sorted(distinct, key=None if is_numeric else label_order))
        if not categorical and argument not in _GROUPINGS:
            refuse_false_labels(levels, where)
        if not categorical and argument != "clusters":  # those are often case-sensitive codes
            refuse_respellings(levels, where)
    codes: dict[Any, Any] = {label: label if levels is None else i for i, label in enumerate(levels or distinct)}
    by_cell = {cell: float(codes.get(label, np.nan)) for cell, label in cleaned.items()}
    values = np.fromiter(map(by_cell.__getitem__, cells), dtype=np.float64, count=len(cells))
    return Table(argument, torch.from_numpy(values)[:, None], Schema((name,), (levels,)))


def _clean(cell: Hashable) -> Hashable:
    """The label that a cell stands for, or None for a gap."""
    if isinstance(cell, str):
        return unicodedata.normalize("NFKC", cell).strip() or None
    return None if type(cell).__name__ == "NAType" or cell != cell else cell
