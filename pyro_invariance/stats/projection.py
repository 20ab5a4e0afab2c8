"""Orthonormal bases of columns, with ranks that do not depend on units or offsets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from pyro_invariance.inputs.dataset import constant_columns
from pyro_invariance.inputs.table import listed
from pyro_invariance.rows.lazy import LazyRows, Matrix, collect, fold, n_rows, rowwise, total

# Above the rounding of float32, in which a redundant column may have been computed.
RANK_TOLERANCE = 1e-6


class CollinearError(ValueError):
    """Some regressors are a linear combination of others."""


class Span(Protocol):
    """Columns that can be regressed out without an orthonormal basis."""

    def remove(self, columns: Matrix) -> Any: ...


def centred(columns: Matrix) -> Any:
    mean = total(lambda rows: rows.sum(0), columns) / n_rows(columns)
    return rowwise(lambda rows: rows - mean, columns)


def unit_columns(columns: Matrix) -> Any:
    """Columns centred and scaled to length one; constant ones become zero."""
    deviations = centred(columns)
    lengths = total(lambda rows: rows.square().sum(0), deviations).sqrt()
    constant = constant_columns(fold(lambda rows: torch.stack([rows.amin(0), rows.amax(0)]), columns))
    factors = torch.where(constant, 0.0, 1 / lengths)
    return rowwise(lambda rows: rows * factors, deviations)


def standard_columns(columns: Tensor) -> Tensor:
    """Columns with mean zero and variance one; constant ones become zero."""
    return unit_columns(columns).mul_(len(columns) ** 0.5)


class Standardiser:
    """The map that gives these rows mean zero and variance one. Constant columns become zero."""

    def __init__(self, columns: Tensor) -> None:
        self.centre = columns.mean(0)
        self.factors = (columns - self.centre).square().mean(0).rsqrt().masked_fill(constant_columns(columns), 0)

    def __call__(self, rows: Tensor) -> Tensor:
        return (rows - self.centre) * self.factors

    @property
    def spreads(self) -> Tensor:
        return torch.where(self.factors > 0, 1 / self.factors, 0)


def cross(left: Matrix, right: Matrix) -> Tensor:
    return total(lambda some, other: some.T @ other, left, right)


def project_out(columns: Matrix, basis: Matrix | Span | None) -> Any:
    """What is left of the columns (or one vector) after regression on an orthonormal basis."""
    if basis is None:
        return columns
    if not isinstance(basis, Tensor | LazyRows):
        return basis.remove(columns)
    slopes = cross(basis, columns)
    if isinstance(columns, Tensor):
        return columns - collect(lambda rows: rows @ slopes, basis, [slopes])
    return rowwise(lambda rows, given: rows - given @ slopes, columns, basis)


def triangle(columns: Matrix) -> Tensor:
    """A few rows with the same cross-products."""
    return fold(lambda rows: torch.linalg.qr(rows, mode="r").R, columns)


def orthonormal_basis(columns: Matrix, given: Matrix | Span | None = None) -> Any:
    """A basis of what the columns add to the intercept and to the orthonormal columns ``given``."""
    # Scaling comes first, or the rounding noise of a redundant column would pass for a new direction.
    rest = project_out(unit_columns(columns), given)
    _, singular_values, directions = torch.linalg.svd(triangle(rest), full_matrices=False)
    mixing = (directions.T / singular_values)[:, singular_values > RANK_TOLERANCE]
    return rowwise(lambda rows: rows @ mixing, rest)


def require_full_rank(columns: Matrix, names: Sequence[str]) -> None:
    require_spare_rows(n_rows(columns), columns.shape[1] + 2, "X and the controls")
    require_independent(triangle(unit_columns(columns)).cpu().numpy(), names)


def require_independent(columns: np.ndarray, names: Sequence[str], absorbed: Sequence[str] = ()) -> None:
    """Refuse regressors, each of length one or zero, whose coefficients could not be told apart."""
    _, singular_values, directions = np.linalg.svd(columns, full_matrices=False)
    involved = (abs(directions[singular_values <= RANK_TOLERANCE]) > 1e-3).sum(0)
    if offenders := list(dict.fromkeys(name for name, flag in zip(names, involved, strict=True) if flag)):
        within = f" within the categories of {listed(absorbed)}," if absorbed else ""
        raise CollinearError(
            f"X and controls are collinear: column {listed(offenders)} is constant{within} or a linear combination "
            "of the others. Drop a redundant column; the intercept is added for you."
        )


def require_spare_rows(n: int, used: int, what: str) -> None:
    if n <= used:
        raise ValueError(f"Too few rows: {what} leave none of the {n} rows to spare. Add rows, or use fewer columns.")


def require_free_instruments(names: Sequence[str], rank: int) -> None:
    if rank == 0:
        raise ValueError(
            f"instruments (column {listed(names)}) are constant given the controls, so every model would count as "
            "invariant. Remove from the controls what determines them."
        )


def column_medians(values: Tensor) -> Tensor:
    """The lower ones. On CUDA, ``median`` along a dimension has no deterministic form."""
    return values.median(0).values if values.is_cpu else values.sort(0).values[(len(values) - 1) // 2]
