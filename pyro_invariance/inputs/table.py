"""The form that every data argument takes once it has been read."""

from __future__ import annotations

import numbers
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

MAX_DUMMY_CELLS = 2**29

Levels = tuple[Hashable, ...]


def listed(items: Sequence[Any], limit: int = 8) -> str:
    """Items as they are quoted in an error message."""
    shown = ", ".join(repr(item) for item in items[:limit])
    return shown + (f" and {len(items) - limit} more" if len(items) > limit else "")


def label_order(label: Any) -> tuple[bool, Any]:
    return (False, label) if isinstance(label, numbers.Real) else (True, str(label))


@dataclass(frozen=True)
class Schema:
    """What is remembered of an argument: enough to read new rows in the same way."""

    names: tuple[str, ...]
    levels: tuple[Levels | None, ...]
    """The categories of each label column; None for a numeric one."""
    named: bool = False
    row_shape: tuple[int, ...] | None = None
    """The shape of one row where that is not a vector (an image)."""
    within: Schema | None = None
    """For controls that were named among X's columns: the schema of that X."""
    complete: str | None = None
    """The label column that has a dummy for its first category too, in place of an intercept."""

    def first_dummy(self, name: str) -> int:
        return int(name != self.complete)

    @property
    def given_names(self) -> tuple[str, ...]:
        """The names that the user gave. Made-up ones must never be matched with other columns."""
        return self.names if self.named else ()

    @property
    def design_names(self) -> list[str]:
        """Column names once each label column has become dummies for all but its first category."""
        names: list[str] = []
        for name, levels in zip(self.names, self.levels, strict=True):
            names += [name] if levels is None else [f"{name}[{level}]" for level in levels[self.first_dummy(name) :]]
        return names

    def design(self, values: Tensor, argument: str) -> Tensor:
        """Rows of this schema in the columns ``design_names``."""
        if all(levels is None for levels in self.levels):
            return values
        blocks = []
        for name, levels, column in zip(self.names, self.levels, values.T, strict=True):
            if levels is None:
                blocks.append(column[:, None])
                continue
            if len(levels) * len(values) > MAX_DUMMY_CELLS:
                raise ValueError(
                    f"{argument}: column {name!r} has {len(levels):,} categories in {len(values):,} rows, "
                    f"past the limit of {MAX_DUMMY_CELLS:,} dummy cells. Merge categories or drop the column."
                )
            categories = torch.arange(self.first_dummy(name), len(levels), device=column.device)
            blocks.append((column[:, None] == categories).double())
        return torch.cat(blocks, 1)


@dataclass(frozen=True)
class Table:
    """An argument as a matrix. Label columns hold category numbers, and NaN marks a gap."""

    argument: str
    cells: Tensor
    """In the user's own type and, where possible, memory."""
    schema: Schema
    index: Any = None
    """The pandas index, if there was one."""

    def __len__(self) -> int:
        return self.cells.shape[0]

    @cached_property
    def values(self) -> Tensor:
        """All cells as float64. Code that works in chunks converts those instead."""
        return self.cells.double()

    def to(self, device: torch.device) -> Table:
        return self if self.cells.device == device else replace(self, cells=self.cells.to(device))

    def take(self, rows: Tensor) -> Table:
        """The given rows, without the categories that no longer occur."""
        values = self.cells[rows.to(self.cells.device)].double()
        kept = list(self.schema.levels)
        for column, levels in enumerate(kept):
            if levels is not None:
                present, codes = values[:, column].unique(return_inverse=True)
                values[:, column] = codes
                kept[column] = tuple(levels[int(code)] for code in present.tolist())
        return Table(self.argument, values, replace(self.schema, levels=tuple(kept)))

    def columns(self, positions: Sequence[int]) -> Table:
        own = self.schema
        if list(positions) == list(range(len(own.names))):
            return self
        names, levels = tuple(own.names[i] for i in positions), tuple(own.levels[i] for i in positions)
        schema = Schema(names, levels, own.named, complete=own.complete)
        return Table(self.argument, self.cells[:, list(positions)], schema, self.index)

    def without(self, positions: Sequence[int]) -> Table:
        return self.columns([position for position in range(len(self.schema.names)) if position not in positions])

    def split(self, names: Sequence[str]) -> tuple[Table, Table]:
        """The other columns, and the named ones as controls."""
        chosen = [self.schema.names.index(name) for name in names]
        controls = self.columns(chosen)
        within = replace(controls.schema, within=self.schema)
        return self.without(chosen), replace(controls, argument="controls", schema=within)

    def codes(self, position: int) -> Tensor:
        """The category numbers of a label column."""
        return self.cells[:, position].long()

    def groups(self) -> Tensor:
        """For each row, the number of its combination of values."""
        groups = _ranks(self.values[:, 0])
        for column in self.values.T[1:]:
            ranks = _ranks(column)
            groups = _ranks(groups * (int(ranks.max()) + 1) + ranks)
        return groups

    def design(self) -> Tensor:
        """The numeric matrix whose columns are ``schema.design_names``."""
        return self.schema.design(self.values, self.argument)

    def times(self, slopes: Tensor) -> Tensor:
        """``design() @ slopes``, without forming dummies."""
        if not any(self.schema.levels):
            return self.values @ slopes
        terms, start = [], 0
        for column, name, levels in zip(self.values.T, self.schema.names, self.schema.levels, strict=True):
            skipped = self.schema.first_dummy(name)
            part = slopes[start : (start := start + (1 if levels is None else len(levels) - skipped))]
            terms.append(column * part if levels is None else torch.cat([part.new_zeros(skipped), part])[column.long()])
        return sum(terms[1:], terms[0])

    def conform(self, schema: Schema) -> Table:
        """These rows in the column order and category numbering of the table that was fitted."""
        own = self.schema
        if own.named and schema.named:
            if absent := [name for name in schema.names if name not in own.names]:
                raise ValueError(
                    f"{self.argument} lacks the columns {listed(absent)} that were fitted; "
                    f"it has {listed(own.names)}. Add or rename them."
                )
            order = [own.names.index(name) for name in schema.names]
        elif len(own.names) == len(schema.names):
            order = list(range(len(own.names)))
        else:
            raise ValueError(
                f"{self.argument} has {len(own.names)} columns, but {len(schema.names)} were fitted "
                f"({listed(schema.names)}). Pass one row per observation with those columns."
            )
        if order == list(range(len(own.names))) and own.levels == schema.levels:
            return replace(self, schema=schema)
        columns = [self._renumber(position, levels) for position, levels in zip(order, schema.levels, strict=True)]
        return replace(self, cells=torch.stack(columns, 1), schema=schema)

    def _renumber(self, position: int, fitted: Levels | None) -> Tensor:
        column = self.values[:, position]
        name, levels = self.schema.names[position], self.schema.levels[position]
        if fitted is None:
            if levels is not None:
                raise ValueError(
                    f"{self.argument}: column {name!r} holds labels but was numeric when fitted. Convert it to numbers."
                )
            return column
        known = ~column.isnan()
        present, codes = column[known].unique(return_inverse=True)
        labels = [value if levels is None else levels[int(value)] for value in present.tolist()]
        numbers = {label: number for number, label in enumerate(fitted)}
        if unseen := [label for label in labels if label not in numbers]:
            raise ValueError(
                f"{self.argument}: column {name!r} has the unseen categories {listed(unseen)}; "
                f"those fitted are {listed(fitted)}. Drop these rows or refit with them."
            )
        return column.masked_scatter(known, column.new_tensor([numbers[label] for label in labels])[codes])


def _ranks(column: Tensor) -> Tensor:
    """Each value's position among the distinct ones. Small whole numbers, as most labels are, need no sorting."""
    offsets = (column - column.min()).long()
    if int(offsets.min()) >= 0 and int(offsets.max()) < 4 * len(column) and (offsets + column.min() == column).all():
        return (offsets.bincount().clamp(max=1).cumsum(0) - 1)[offsets]
    return column.unique(return_inverse=True)[1]
