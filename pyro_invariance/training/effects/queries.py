"""Effects of setting the predictors, for every fit that gives them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from pyro_invariance.inputs.containers import index_of, read_table, require_one_index
from pyro_invariance.inputs.dataset import Dataset, answer_like, read_design, read_rows
from pyro_invariance.inputs.settings import require_number
from pyro_invariance.inputs.table import Schema, Table
from pyro_invariance.stats.intervals import Effect
from pyro_invariance.stats.projection import column_medians

KEPT_ROWS = 100_000


def typical_controls(data: Dataset) -> Table | None:
    """One row of their medians."""
    if data.controls is None:
        return None
    return Table(
        "controls", column_medians(data.shards.sample(data.controls.cells, KEPT_ROWS))[None], data.controls.schema
    )


class EffectQueries:
    def _settings(self) -> tuple[Mapping[str, Schema], Table | None]:
        """How to read X and the controls, and the :func:`typical_controls`."""
        raise NotImplementedError

    def effect(self, X0: Any, X1: Any, controls: Any = None, *, alpha: float = 0.05) -> Effect:
        """The change in the mean response from do(X = X0) to do(X = X1), row by row, with an interval.

        Either may be a single row, or a number for a lone predictor. Controls default to their medians.
        The interval widens as the instruments weaken; for a flexible function it rests on that and the confounding
        being smooth. If the causal fit is rejected, there is no answer.
        """
        return self._effect(X0, X1, controls, alpha, average=False)

    def average_effect(self, X0: Any, X1: Any, controls: Any = None, *, alpha: float = 0.05) -> Effect:
        """The mean of :meth:`effect` over the rows given, with its interval."""
        return self._effect(X0, X1, controls, alpha, average=True)

    def _effect(self, X0: Any, X1: Any, controls: Any, alpha: float, average: bool) -> Effect:
        require_number("alpha", alpha, below=1)
        indexes = {name: index_of(data) for name, data in {"X0": X0, "X1": X1, "controls": controls}.items()}
        require_one_index({name: index for name, index in indexes.items() if index is not None and len(index) > 1})
        before, after = (self._read_setting(X, controls) for X in (X0, X1))
        if len(before) != len(after) and 1 not in (len(before), len(after)):
            raise ValueError(f"X0 has {len(before)} rows but X1 has {len(after)}. Pass as many, or a single row.")
        return Effect(*(answer_like(part, X0, X1) for part in self._differences(before, after, alpha, average)))

    def _differences(self, before: Tensor, after: Tensor, alpha: float, average: bool) -> Effect:
        """Between rows of the design."""
        raise NotImplementedError

    def _read_setting(self, X: Any, controls: Any) -> Tensor:
        schemas, typical = self._settings()
        lone = [X] if np.isscalar(X) else X[None] if getattr(X, "ndim", None) == 0 else X
        rows = read_rows({"X": lone}, like=schemas, min_rows=1)[0]["X"]
        held = typical if controls is None else read_table(controls, "controls", schemas.get("controls"))
        if held is not None and 1 in (len(rows), len(held)):
            count = max(len(rows), len(held))
            rows, held = (Table(t.argument, t.values.expand(count, -1), t.schema) for t in (rows, held))
        return read_design(rows, held, schemas).detach()
