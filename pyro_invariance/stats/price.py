"""What invariance costs on data like the training rows, and from which shift on it pays."""

from __future__ import annotations

import math
import warnings
from typing import NamedTuple

from pyro_invariance.stats.outcomes import WorseThanConstantWarning


class Price(NamedTuple):
    """Training losses of a fit, of the ordinary fit and of a constant.

    ``break_even`` is the size of shift, in multiples of the instruments' spread in training, from which the fit beats
    the ordinary one. It is infinite if that never happens, and exact for a linear model whose means are shifted.
    """

    loss: float
    ordinary_loss: float
    constant_loss: float
    break_even: float

    @classmethod
    def of(cls, losses: tuple[float, float, float], exposure: float, ordinary_exposure: float) -> Price:
        """An exposure is the part of a loss that the instruments explain. It grows with the square of a shift."""
        cost, saving = losses[0] - losses[1], ordinary_exposure - exposure
        if cost <= 1e-12 * losses[2]:
            return cls(*losses, 1.0)
        return cls(*losses, math.sqrt(1 + cost / saving) if saving > 0 else math.inf)

    def facts(self) -> dict[str, str]:
        facts = {"loss": f"{self.loss:.4g} (ordinary fit {self.ordinary_loss:.4g}, constant {self.constant_loss:.4g})"}
        if self.break_even > 1:
            shifts = f"under shifts over {self.break_even:.3g} times those in the data"
            facts["beats the ordinary fit"] = shifts if self.break_even < math.inf else "under no shift of the mean"
        return facts

    def notes(self) -> list[str]:
        if self.loss <= max(self.constant_loss, self.ordinary_loss) * (1 + 1e-9):
            return []
        return [
            f"On the training rows this fit predicts worse than a constant (loss {self.loss:.4g} against "
            f"{self.constant_loss:.4g}). Unless the instruments are valid and you expect far larger shifts, "
            "use ShiftRobustRegressor."
        ]

    def warn(self, stacklevel: int) -> None:
        for note in self.notes():
            warnings.warn(note, WorseThanConstantWarning, stacklevel=stacklevel + 1)


def could_not_fail(moments: int, coefficients: int) -> list[str]:
    """A note, if some coefficients meet all moments whatever the data."""
    note = (
        f"The test could not have failed: {coefficients} coefficient(s) can always meet {moments} moment(s). "
        "Check the fit on held-out environments, with compare."
    )
    return [note] * (moments <= coefficients)
