"""Checks across the arguments of a call, and the data of a fit."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from pyro_invariance.inputs.agreement import agree
from pyro_invariance.inputs.containers import common_index, has_columns, read_table, require_equal_lengths
from pyro_invariance.inputs.settings import Device, require_choice, require_known
from pyro_invariance.inputs.table import Levels, Schema, Table, listed
from pyro_invariance.rows.shards import ALONE, Shards

MIN_ROWS = 6
MAX_PREDICTOR_LEVELS = 5000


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
        device = next((table.cells.device for table in tables if not table.cells.is_cpu), "cpu")
    tables = [table.to(torch.device(device)) for table in tables]
    given = len(tables[0])
    if flawed := [table for table in tables if _has_gaps(table.cells.detach())]:
        if missing != "drop":
            raise ValueError(_describe_gaps(flawed[0], can_drop=missing is not None))
        complete = torch.stack([table.cells.isfinite().all(1) for table in flawed]).all(0)
        tables = [table.take(complete) for table in tables]
    kept = len(tables[0])
    if kept < min_rows:
        raise ValueError(
            f"Too few rows: {' and '.join(names)} have {kept} complete rows, but at least {min_rows} are needed."
        )
    return dict(zip(names, tables, strict=True)), given - kept


def _has_gaps(cells: Tensor) -> bool:
    # A sum needs no mask the size of the data. It is finite if all terms are, unless it overflows.
    return cells.is_floating_point() and not math.isfinite(cells.sum()) and not cells.isfinite().all()


def _describe_gaps(table: Table, can_drop: bool) -> str:
    gaps = ~table.cells.isfinite()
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


def _is_constant(table: Table, shards: Shards) -> bool:
    if shards.group is None and not math.isclose(table.cells[0, 0], table.cells[-1, 0]):
        return False  # these two nearly always settle it
    return all(
        bool(constant_columns(torch.stack(shards.bounds(rows))).all()) for rows in (table.cells[:64], table.cells)
    )


def require_varying_instruments(instruments: Table, shards: Shards = ALONE) -> None:
    if _is_constant(instruments, shards):
        raise ValueError(
            f"instruments are constant (column {listed(instruments.schema.names)}), so every model would "
            "count as invariant. Pass at least one instrument that varies."
        )


def require_no_identifier(predictors: Table, shards: Shards = ALONE) -> None:
    n = shards.n_rows(predictors)
    for name, levels in zip(predictors.schema.names, predictors.schema.levels, strict=True):
        if levels is not None and len(levels) > max(100, min(n // 2, MAX_PREDICTOR_LEVELS)):
            raise ValueError(
                f"Too few rows for column {name!r} of {predictors.argument}: it has {len(levels):,} categories in "
                f"{n:,} rows, and each would become a predictor. Drop it if it is an identifier, or merge categories."
            )


def read_fit_rows(
    required: Mapping[str, Any],
    optional: Mapping[str, Any],
    missing: str | None,
    device: Device,
    min_rows: int = MIN_ROWS,
) -> tuple[dict[str, Table], int]:
    """As :func:`read_rows`, for a fit: no gradient flows back to the data."""
    for name, data in required.items():
        if data is None:
            raise ValueError(f"{name} is None. Pass one row per observation.")
    tables, dropped = read_rows({**required, **optional}, missing=missing, device=device, min_rows=min_rows)
    return {
        name: Table(name, table.cells.detach(), table.schema, table.index) for name, table in tables.items()
    }, dropped


def response_column(table: Table, shards: Shards = ALONE) -> Tensor:
    if table.schema.levels != (None,):
        raise ValueError(
            f"{table.argument} must be one numeric column, but it has the columns {listed(table.schema.names)} "
            "or holds labels. Pass a single response, coded as numbers."
        )
    if _is_constant(table, shards):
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
    shards: Shards = ALONE
    classes: Levels | None = None
    """Of a response that holds labels, which ``response`` numbers."""

    @classmethod
    def read(
        cls,
        X: Any,
        y: Any,
        instruments: Any,
        controls: Any,
        *,
        missing: str,
        device: Device,
        group: Any = None,
        read_response: Callable[[Table, Shards], Tensor] = response_column,
        **extras: Any,
    ) -> Dataset:
        """With a process ``group``, each process passes its own rows, and all get the same columns."""
        required = {"X": X, "y": y, "instruments": instruments}
        names = _column_names(controls, y)
        optional = {"controls": None if names else controls, **extras}
        tables, dropped = read_fit_rows(required, optional, missing, device, MIN_ROWS if group is None else 1)
        shards, tables = agree(Shards(group), tables)
        if names:
            require_known("controls", names, tables["X"].schema.names, "column of X")
            if set(names) == set(tables["X"].schema.names):
                raise ValueError("controls names every column of X. Leave at least one as a predictor.")
            tables["X"], tables["controls"] = tables["X"].split(names)
        require_no_identifier(tables["X"], shards)
        response, classes = read_response(tables["y"], shards), tables["y"].schema.levels[0]
        require_varying_instruments(tables["instruments"], shards)
        extras = {name: tables[name] for name in extras if name in tables}
        dropped = sum(shards.gather(dropped))
        return cls(
            tables["X"], response, tables["instruments"], tables.get("controls"), dropped, extras, shards, classes
        )

    @property
    def n(self) -> int:
        """The rows of all processes."""
        return self.shards.n_rows(self.response)

    @property
    def tables(self) -> list[Table]:
        return [table for table in (self.predictors, self.instruments, self.controls) if table is not None]

    def sample(self, count: int) -> Dataset:
        """A copy of at most ``count`` rows, the same in every process. Categories keep their numbers."""

        def sampled(table: Table) -> Table:
            return Table(table.argument, self.shards.sample(table.cells, count), table.schema)

        X, a, *w = map(sampled, self.tables)
        extras = {name: sampled(table) for name, table in self.extras.items()}
        response = self.shards.sample(self.response, count)
        return Dataset(X, response, a, w[0] if w else None, self.dropped, extras, classes=self.classes)

    def weights(self) -> Tensor | None:
        """The ``sample_weight`` of each row, scaled so that the positive ones average one."""
        if (table := self.extras.get("sample_weight")) is None:
            return None
        weights = table.values[:, 0]
        least, most = self.shards.bounds(weights)
        if table.schema.levels != (None,) or least < 0 or most == 0:
            raise ValueError("sample_weight must be one column of numbers, none negative and some positive.")
        return weights * (self.shards.sum(weights.count_nonzero()) / self.shards.sum(weights.sum()))

    def flattened(self) -> Dataset:
        """With each row of the predictors taken as a plain vector."""
        return replace(
            self, predictors=replace(self.predictors, schema=replace(self.predictors.schema, row_shape=None))
        )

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


def _column_names(controls: Any, y: Any) -> list[str]:
    """The names that ``controls`` lists, unless it is data. A list with a label for each row is data."""
    if isinstance(controls, str):
        return [controls]
    is_text = isinstance(controls, list | tuple) and all(isinstance(name, str) for name in controls)
    return list(controls) if is_text and len(set(controls)) == len(controls) < len(read_table(y, "y")) else []


def read_design(X: Any, controls: Any, schemas: Mapping[str, Schema]) -> Tensor:
    """New rows, in the columns of :meth:`Dataset.design`."""
    return _side_by_side(read_new_rows(X, controls, schemas))


def require_fitted_controls(controls: Any, schemas: Mapping[str, Schema]) -> None:
    if (controls is None) == ("controls" in schemas):
        fitted = f"the controls {listed(schemas['controls'].names)}" if controls is None else "no controls"
        raise ValueError(
            f"The model was fitted with {fitted}. {'Pass' if controls is None else 'Omit'} controls= here."
        )


def read_new_rows(X: Any, controls: Any, schemas: Mapping[str, Schema]) -> list[Table]:
    """X and any controls, as they were fitted."""
    if controls is None and (own := schemas.get("controls")):
        if own.within:
            X, controls = read_rows({"X": X}, like={"X": own.within}, min_rows=1)[0]["X"].split(own.names)
        elif own.named and schemas["X"].named and has_columns(X, own.names):
            controls = X
    require_fitted_controls(controls, schemas)
    tables, _ = read_rows({"X": X, "controls": controls}, like=schemas, min_rows=1)
    return list(tables.values())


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
