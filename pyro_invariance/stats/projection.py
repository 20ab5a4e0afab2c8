"""Orthonormal bases of columns, with ranks that do not depend on units or offsets."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pyro_invariance.inputs.dataset import constant_columns
from pyro_invariance.inputs.table import listed

# Above the rounding of float32, in which a redundant column may have been computed.
RANK_TOLERANCE = 1e-6


def unit_columns(columns: Tensor) -> Tensor:
    """Columns centred and scaled to length one; constant ones become zero."""
    centred = columns - columns.mean(0)
    lengths = centred.square().sum(0).sqrt()
    return centred.mul_(torch.where(constant_columns(columns), 0.0, 1 / lengths))


def standard_columns(columns: Tensor) -> Tensor:
    """Columns with mean zero and variance one; constant ones become zero."""
    return unit_columns(columns).mul_(len(columns) ** 0.5)


def project_out(columns: Tensor, basis: Tensor | None) -> Tensor:
    """What is left of the columns (or one vector) after regression on an orthonormal basis."""
    return columns if basis is None else columns - basis @ (basis.T @ columns)


def orthonormal_basis(columns: Tensor, given: Tensor | None = None) -> Tensor:
    """A basis of what the columns add to the intercept and to the orthonormal columns ``given``."""
    # Scaling comes first, or the rounding noise of a redundant column would pass for a new direction.
    left, singular_values, _ = torch.linalg.svd(project_out(unit_columns(columns), given), full_matrices=False)
    return left[:, singular_values > RANK_TOLERANCE]


def require_full_rank(columns: Tensor, names: Sequence[str]) -> None:
    require_spare_rows(len(columns), columns.shape[1] + 2, "X and the controls")
    require_independent(torch.linalg.qr(unit_columns(columns), mode="r").R.cpu().numpy(), names)


def require_independent(columns: np.ndarray, names: Sequence[str]) -> None:
    """Refuse regressors, each of length one or zero, whose coefficients could not be told apart."""
    _, singular_values, directions = np.linalg.svd(columns, full_matrices=False)
    involved = (abs(directions[singular_values <= RANK_TOLERANCE]) > 1e-3).sum(0)
    if offenders := [name for name, flag in zip(names, involved, strict=True) if flag]:
        raise ValueError(
            f"X and controls are collinear: column {listed(offenders)} is constant or a linear combination "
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
