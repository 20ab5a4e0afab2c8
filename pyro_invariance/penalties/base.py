"""The interface of a penalty, and what a user's own penalty gets for free."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from pyro_invariance.inputs.containers import common_index, index_of, read_table, require_one_index
from pyro_invariance.inputs.dataset import given_tensors, read_fit_rows, read_rows, require_varying_instruments
from pyro_invariance.inputs.labels import read_clusters
from pyro_invariance.inputs.seeding import permutations
from pyro_invariance.inputs.streams import Stream
from pyro_invariance.rows.lazy import LazyRows, collect, minibatch, n_rows, shards_of, total
from pyro_invariance.stats.controls import ControlSpace
from pyro_invariance.stats.null_law import InvarianceTest, permutation_test

_PERMUTATIONS = 199  # so that p-values are multiples of 0.005, and the usual levels exact


class Penalty(nn.Module):
    """A loss that is small when a residual does not depend on the instruments.

    To write your own, implement ``forward(residual, instruments)``. It gets a residual of shape (n,) and
    the instruments as an (n, k) tensor, with labels as dummies and any controls regressed out, and returns
    a non-negative scalar. :meth:`test` then uses 199 permutations unless you override it. To let a Trainer work in
    chunks and across processes, implement :meth:`sums` and :meth:`from_sums` in its place.

    A Trainer knows a penalty only by these methods and the two attributes below, whether it is built in or yours.

    Attributes
    ----------
    invariance : "independence", "mean" or None
        Set it if the penalty has so many moments that it asks for independence, or for a conditional mean of zero.
        Its test is then lenient in any one direction. So a Trainer does not stop at the edge of acceptance, starts
        from the conditional-mean fit, and allows for confounding.
    is_chi_square : bool
        Whether n times the penalty is on the scale of a chi-square statistic. If not, shuffled residuals set the scale.

    Examples
    --------
    >>> class Covariance(Penalty):
    ...     def forward(self, residual, instruments):
    ...         return ((residual - residual.mean()) @ instruments / len(residual)).square().sum()
    >>> a = torch.linspace(-1, 1, 50)
    >>> Covariance().test(2 * a, a).p_value
    0.005
    """

    invariance: Literal["independence", "mean"] | None = None
    is_chi_square = False

    def forward(self, residual: Tensor, instruments: Any) -> Tensor:
        return self.from_sums(self.sums(residual, instruments), len(residual))

    def sums(self, residual: Tensor, instruments: Tensor) -> Tensor:
        """A tensor of sums over these rows, which added up over any split of the rows gives that of all."""
        raise NotImplementedError(f"{type(self).__name__} must implement forward(residual, instruments).")

    def from_sums(self, sums: Tensor, n: int) -> Tensor:
        """The penalty of n rows with these :meth:`sums`."""
        raise NotImplementedError(f"{type(self).__name__} must implement from_sums(sums, n) beside sums.")

    @property
    def has_sums(self) -> bool:
        return type(self).sums is not Penalty.sums

    @property
    def may_draw(self) -> bool:
        """Whether a Trainer must seed it."""
        return True

    def bind(self, instruments: Any, controls: Any = None, *, clusters: Any = None) -> BoundPenalty:
        """Prepare the instruments once, for many residuals of the same rows."""
        if clusters is not None:
            raise ValueError(
                f"The test of {type(self).__name__} takes rows as independent. Leave out clusters=, use a built-in "
                "penalty, or override bind(instruments, controls, clusters=)."
            )
        return BoundForward(self, *read_instruments(instruments, controls)[:2])

    def test(self, residual: Any, instruments: Any) -> InvarianceTest:
        """Test that the residual does not depend on the instruments."""
        with torch.no_grad():
            bound = BoundForward(self, *read_instruments(instruments, None)[:2])
            return permutation_test(bound, bound.read_residual(residual), _PERMUTATIONS)


def require_fixed(instruments: Any) -> None:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in given_tensors(instruments)):
        raise ValueError(
            "instruments require gradients, but none flow back to them: an encoder would learn to hide the "
            "dependence that the penalty looks for. Train the encoder first, and pass its output with .detach()."
        )


def read_instruments(instruments: Any, controls: Any, clusters: Any = None) -> tuple[Stream, Any, Any]:
    """Streams of the instruments, and of the controls and the clusters where given."""
    if isinstance(instruments, Stream):
        return instruments, controls, clusters
    require_fixed(instruments)
    optional = {"controls": controls, "clusters": read_clusters(clusters)}
    tables, _ = read_fit_rows({"instruments": instruments}, optional, None, None)
    require_varying_instruments(tables["instruments"])
    tables["instruments"] = replace(tables["instruments"], index=common_index(list(tables.values()), list(tables)))
    streams = {name: Stream.whole(table) for name, table in tables.items()}
    return streams["instruments"], streams.get("controls"), streams.get("clusters")


class BoundPenalty(nn.Module):
    """A penalty together with its instruments: the result of :meth:`Penalty.bind`."""

    n_moments: int | None = None
    """How many equations the penalty imposes, if that is a finite number."""

    index: Any = None
    """The pandas index of the instruments, which a residual's must match."""

    def __init__(self, n: int) -> None:
        super().__init__()
        self.n = n

    def forward(self, residual: Tensor, rows: Any = None) -> Tensor:
        """The penalty of a residual of shape (n,), or of the minibatch that ``rows`` indexes.

        Leading dimensions, such as ELBO particles, are kept.
        """
        index = None
        if not isinstance(residual, Tensor) or not residual.is_floating_point():
            index, residual = index_of(residual), read_table(residual, "residual").values
        self._follow(residual)
        if rows is not None:
            rows = self._row_numbers(rows, residual.device)
        if index is not None and self.index is not None:
            own = self.index if rows is None else self.index[rows.cpu().numpy()]
            require_one_index({"instruments": own, "residual": index})
        residual = _rows_last(residual, self.n if rows is None else len(rows))
        if residual.ndim == 1:
            return self.value(residual, rows).to(residual.dtype)
        values = [self.value(one, rows) for one in residual.flatten(end_dim=-2)]
        return torch.stack(values).reshape(residual.shape[:-1]).to(residual.dtype)

    def test(self, residual: Any) -> InvarianceTest:
        """Test that the residual of all n rows does not depend on the instruments."""
        with torch.no_grad():
            self._follow(values := self.read_residual(residual))
            return self.test_vector(values)

    def _follow(self, residual: Tensor) -> None:
        """Move to the residual's device."""
        if any(buffer.device != residual.device for buffer in self.buffers()):
            self.to(residual.device)

    def read_residual(self, residual: Any) -> Tensor:
        table = read_rows({"residual": residual})[0]["residual"]
        if table.schema.levels != (None,) or len(table) != self.n:
            raise ValueError(
                f"residual must be one numeric column of {self.n} rows, like the instruments, "
                f"but has shape {tuple(table.values.shape)}."
            )
        require_one_index({"instruments": self.index, "residual": table.index})
        floating = isinstance(residual, Tensor) and residual.is_floating_point()
        return table.values.detach()[:, 0].to(residual.dtype if floating else torch.float64)

    def value(self, residual: Tensor, rows: Tensor | None) -> Tensor:
        """The penalty of one checked vector."""
        raise NotImplementedError

    def test_vector(self, residual: Tensor) -> InvarianceTest:
        """The test of one checked vector."""
        raise NotImplementedError

    def moves(self, columns: Tensor, level: float = 0.01) -> Tensor:
        """Which columns visibly depend on the instruments."""
        with torch.no_grad():
            return columns.new_tensor([self.test_vector(column.contiguous()).p_value for column in columns.T]) < level

    def for_minibatches(self) -> BoundPenalty:
        """The form of this penalty whose mean over minibatches is its value on all rows, if it has one."""
        return self

    def unit(self, residual: Tensor) -> float:
        """The change in the penalty that is about one unit of a chi-square statistic."""
        orders = permutations(len(residual), 16, 0, residual.device)
        under_null = torch.stack([self.value(residual[order], None) for order in orders])
        return float(under_null.abs().mean()) / 3 or 1 / self.n

    def _row_numbers(self, rows: Any, device: torch.device) -> Tensor:
        if isinstance(rows, slice):
            return torch.arange(*rows.indices(self.n), device=device)
        rows = torch.as_tensor(rows, device=device)
        return rows.nonzero()[:, 0] if rows.dtype == torch.bool else rows


def _rows_last(residual: Tensor, n: int) -> Tensor:
    if residual.shape[-2:] == (n, 1):
        return residual[..., 0]
    if residual.shape == (n, n):
        raise ValueError(
            f"residual has shape ({n}, {n}), as when a prediction of shape ({n}, 1) is subtracted from a "
            f"response of shape ({n},). Use prediction.squeeze(-1)."
        )
    if residual.shape[-1:] != (n,):
        raise ValueError(
            f"residual has shape {tuple(residual.shape)}, but the instruments have {n} rows. "
            "Pass one residual per row, and name the rows of a minibatch with rows=."
        )
    return residual


class BoundForward(BoundPenalty):
    """A user's penalty, which sees the instruments anew at each call."""

    instruments: Any

    def __init__(self, penalty: Penalty, instruments: Stream, controls: Stream | None) -> None:
        super().__init__(n_rows(instruments.values))
        device, self.index = instruments.sample.cells.device, instruments.sample.index
        is_elsewhere = any(tensor.device != device for tensor in penalty.state_dict().values())
        self.penalty = copy.deepcopy(penalty).to(device) if is_elsewhere else penalty
        adjusted = instruments.design() if controls is None else ControlSpace(controls).remove(instruments.design())
        if penalty.has_sums and isinstance(adjusted, LazyRows):
            self.instruments = adjusted
        else:
            self.register_buffer("instruments", collect(lambda rows: rows, adjusted), persistent=False)

    def value(self, residual: Tensor, rows: Tensor | None) -> Tensor:
        instruments = self.instruments if rows is None else minibatch(self.instruments, rows)
        if isinstance(instruments, Tensor):
            return self.penalty(residual, instruments.to(residual)).reshape(())
        return self.penalty.from_sums(total(self.penalty.sums, residual, instruments), self.n).reshape(())

    def unit(self, residual: Tensor) -> float:
        return 1 / self.n if self.penalty.is_chi_square else super().unit(residual)

    def test_vector(self, residual: Tensor) -> InvarianceTest:
        if type(self.penalty).test is Penalty.test:
            return permutation_test(lambda shuffled: self.value(shuffled, None), residual, _PERMUTATIONS)
        # A test of the user's own is written for whole columns.
        columns = residual, collect(lambda rows: rows, self.instruments).to(residual)
        return self.penalty.test(*(torch.cat(shards_of(self.instruments).gather(part)) for part in columns))
