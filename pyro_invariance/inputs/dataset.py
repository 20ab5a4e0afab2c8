"""Checks across the arguments of a call, and the data of a fit."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from pyro_invariance.inputs.containers import common_index, read_table, require_equal_lengths
from pyro_invariance.inputs.settings import Device, require_choice
from pyro_invariance.inputs.table import Schema, Table, listed

MIN_ROWS = 6
MAX_COPIED_CELLS = 2**20


def read_rows(
    arguments: Mapping[str, Any],
    *,
    missing: str | None = None,
    device: Device = None,
    like: Mapping[str, Schema] | None = None,
    min_rows: int = MIN_ROWS,
) -> tuple[dict[str, Table], int]:
    """Read arguments that describe the same rows onto one device; also count the rows dropped.

    Arguments that are None are left out. ``missing`` is None where the caller offers no such setting.
    """
    if missing is not None:
        require_choice("missing", missing, ("raise", "drop"))
    names = [name for name, data in arguments.items() if data is not None]
    tables = [read_table(arguments[name], name, (like or {}).get(name)) for name in names]
    require_equal_lengths(tables, names)
    common_index(tables, names)
    if device is None:
        device = next((table.values.device for table in tables if not table.values.is_cpu), "cpu")
    tables = [table.to(torch.device(device)) for table in tables]
    given = len(tables[0])
    # A sum is finite only if all its terms are, and needs no mask the size of the data.
    if flawed := [table for table in tables if not math.isfinite(table.values.detach().sum())]:
        if missing != "drop":
            raise ValueError(_describe_gaps(flawed[0], can_drop=missing is not None))
        complete = torch.stack([table.values.isfinite().all(1) for table in flawed]).all(0)
        tables = [table.take(complete) for table in tables]
    kept = len(tables[0])
    if kept < min_rows:
        raise ValueError(
            f"Too few rows: {' and '.join(names)} have {kept} complete rows, but at least {min_rows} are needed."
        )
    return dict(zip(names, tables, strict=True)), given - kept


def _describe_gaps(table: Table, can_drop: bool) -> str:
    gaps = ~table.values.isfinite()
    columns = [name for name, flawed in zip(table.schema.names, gaps.any(0).tolist(), strict=True) if flawed]
    rows = gaps.any(1).nonzero()[:, 0].tolist()
    remedy = ', or pass missing="drop"' if can_drop else ""
    return (
        f"{table.argument} has missing (NaN) or infinite values in column {listed(columns)} "
        f"(rows {listed(rows, 3)}). Remove or fill these rows{remedy}."
    )


def constant_columns(values: Tensor) -> Tensor:
    """Which columns vary by no more than rounding."""
    low, high = values.amin(0), values.amax(0)
    return high - low <= 1e-14 * torch.maximum(low.abs(), high.abs())


def _is_constant(values: Tensor) -> bool:
    first, last = float(values[0, 0]), float(values[-1, 0])  # these two nearly always settle it
    return math.isclose(first, last) and all(bool(constant_columns(rows).all()) for rows in (values[:64], values))


def require_varying_instruments(instruments: Table) -> None:
    if _is_constant(instruments.values):
        raise ValueError(
            f"instruments are constant (column {listed(instruments.schema.names)}), so every model would "
            "count as invariant. Pass at least one instrument that varies."
        )


def read_fit_rows(
    required: Mapping[str, Any], optional: Mapping[str, Any], missing: str, device: Device
) -> tuple[dict[str, Table], int]:
    """As :func:`read_rows`, for a fit: no gradient flows back to the data."""
    for name, data in required.items():
        if data is None:
            raise ValueError(f"{name} is None. Pass one row per observation.")
    tables, dropped = read_rows({**required, **optional}, missing=missing, device=device)
    return {name: Table(name, table.values.detach(), table.schema) for name, table in tables.items()}, dropped


def response_column(table: Table) -> Tensor:
    if table.schema.levels != (None,):
        raise ValueError(
            f"{table.argument} must be one numeric column, but it has the columns {listed(table.schema.names)} "
            "or holds labels. Pass a single response, coded as numbers."
        )
    if _is_constant(table.values):
        raise ValueError(f"{table.argument} is constant, so there is nothing to predict. Pass a response that varies.")
    return table.values[:, 0]


@dataclass(frozen=True)
class Dataset:
    """The checked data of one fit."""

    predictors: Table
    response: Tensor
    instruments: Table
    controls: Table | None
    dropped: int
    extras: Mapping[str, Table] = field(default_factory=dict)
    """Further arguments with one entry per row, such as weights."""

    @classmethod
    def read(
        cls, X: Any, y: Any, instruments: Any, controls: Any, *, missing: str, device: Device, **extras: Any
    ) -> Dataset:
        required = {"X": X, "y": y, "instruments": instruments}
        tables, dropped = read_fit_rows(required, {"controls": controls, **extras}, missing, device)
        response = response_column(tables["y"])
        require_varying_instruments(tables["instruments"])
        return cls(
            tables["X"],
            response,
            tables["instruments"],
            tables.get("controls"),
            dropped,
            {name: tables[name] for name in extras if name in tables},
        )

    def weights(self) -> Tensor | None:
        """The ``sample_weight`` of each row, scaled so that the positive ones average one."""
        if (table := self.extras.get("sample_weight")) is None:
            return None
        weights = table.values[:, 0]
        if table.schema.levels != (None,) or weights.min() < 0 or weights.max() == 0:
            raise ValueError("sample_weight must be one column of numbers, none negative and some positive.")
        return weights * (weights.count_nonzero() / weights.sum())

    def flattened(self) -> Dataset:
        """With each row of the predictors taken as a plain vector."""
        return replace(
            self, predictors=replace(self.predictors, schema=replace(self.predictors.schema, row_shape=None))
        )

    def detached(self) -> Dataset:
        """A copy that later changes to the user's arrays cannot reach, unless it would be large."""
        tables = {"predictors": self.predictors, "instruments": self.instruments, "controls": self.controls}
        if sum(table.values.numel() for table in tables.values() if table) > MAX_COPIED_CELLS:
            return self
        copies: Any = {role: t and Table(t.argument, t.values.clone(), t.schema) for role, t in tables.items()}
        return replace(self, response=self.response.clone(), **copies)

    @property
    def schemas(self) -> dict[str, Schema]:
        """How to read the arguments of ``predict``."""
        return {table.argument: table.schema for table in (self.predictors, self.controls) if table is not None}

    def design(self) -> Tensor:
        """The inputs of the function: the predictors, then the controls."""
        return _side_by_side([table for table in (self.predictors, self.controls) if table is not None])

    @property
    def design_names(self) -> list[str]:
        return [name for schema in self.schemas.values() for name in schema.design_names]


def read_design(X: Any, controls: Any, schemas: Mapping[str, Schema]) -> Tensor:
    """New rows, in the columns of :meth:`Dataset.design`."""
    if (controls is None) == ("controls" in schemas):
        fitted = f"the controls {listed(schemas['controls'].names)}" if controls is None else "no controls"
        raise ValueError(f"The model was fitted with {fitted}. Call predict with the same.")
    tables, _ = read_rows({"X": X, "controls": controls}, like=schemas, min_rows=1)
    return _side_by_side(list(tables.values()))


def _side_by_side(tables: list[Table]) -> Tensor:
    return tables[0].design() if len(tables) == 1 else torch.cat([table.design() for table in tables], 1)


def given_tensors(*arguments: Any) -> list[Tensor]:
    """The tensors among the arguments, those in dicts included."""
    parts = [part for data in arguments for part in (data.values() if isinstance(data, Mapping) else [data])]
    return [part for part in parts if isinstance(part, Tensor)]


def answer_like(result: Tensor, *arguments: Any) -> Any:
    """Answer tensors with a tensor of their device and precision, and anything else with NumPy."""
    tensors = given_tensors(*arguments)
    if not tensors:
        return result.detach().cpu().numpy()
    dtype = widest_float(tensors, default=result.dtype) if result.is_floating_point() else result.dtype
    return result.to(tensors[0].device, dtype)


def widest_float(tensors: Iterable[Tensor], default: torch.dtype) -> torch.dtype:
    floating = [tensor.dtype for tensor in tensors if tensor.is_floating_point()]
    return max(floating, key=lambda dtype: dtype.itemsize, default=default)
