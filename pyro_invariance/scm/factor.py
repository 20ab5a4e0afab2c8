"""A penalty as a term in a Pyro model's log density."""

from __future__ import annotations

from typing import Any

import pyro
from pyro.poutine.runtime import get_plates
from torch import Tensor

from pyro_invariance.inputs.settings import as_default, require_number
from pyro_invariance.penalties.base import BoundPenalty, Penalty
from pyro_invariance.scm.pyro_internals import PARTICLE_PLATES


def invariance_factor(
    name: str,
    residual: Tensor,
    instruments: Any,
    penalty: Penalty | BoundPenalty,
    weight: float = 1.0,
    *,
    rows: Any = None,
) -> None:
    """Add ``-n * weight * penalty / 2`` to the log density, where n is the number of rows in the full data.

    Beside a Gaussian likelihood of variance v, SVI then minimises ``mse / v + weight * penalty``, so a
    weight means the same as in a plain loss. Call it outside the row plate.

    Parameters
    ----------
    residual : shape (n,), or (len(rows),); vectorised particles may lead
    instruments : the instruments of all n rows, or None if ``penalty`` is bound
    penalty : a penalty or, faster, one that is bound already
    rows : indices, optional
        The minibatch that the residual belongs to. The built-in penalties then take their unbiased form.

    Examples
    --------
    >>> import torch
    >>> from pyro_invariance import MomentPenalty
    >>> a = torch.arange(10.0)
    >>> trace = pyro.poutine.trace(invariance_factor).get_trace("invariance", 2 * a, a, MomentPenalty(), 3.0)
    >>> trace.log_prob_sum()
    tensor(-15.)
    """
    weight = require_number("weight", weight, zero=True)
    bound = penalty if isinstance(penalty, BoundPenalty) else penalty.bind(instruments)
    plates = get_plates()
    for plate in plates:
        if plate.name not in PARTICLE_PLATES and (plate.vectorized or plate.size == bound.n):
            raise ValueError(
                f"invariance_factor({name!r}) is inside the plate {plate.name!r}, where it would count once "
                "per row. Call it after the plate has closed."
            )
    if plates and residual.ndim == 2 and residual.shape[1] > 1:
        residual = residual[:, None]  # as many particles as rows are no broadcasting mistake
    value = bound(residual) if rows is None else bound.for_minibatches()(residual, rows=rows)
    if value.ndim:
        # One value per particle, in that plate's dimension.
        depth = max((-plate.dim for plate in plates if plate.dim), default=0)
        if not depth or value.numel() not in (1, *(plate.size for plate in plates)):
            raise ValueError(
                f"invariance_factor({name!r}) got a residual of shape {tuple(residual.shape)}. "
                "Pass one residual per row, with the rows last."
            )
        value = value.reshape(-1, *[1] * (depth - 1))
    with as_default(value.device):  # Pyro validates the factor's empty value on the default device
        pyro.factor(name, -bound.n * weight / 2 * value, has_rsample=True)
