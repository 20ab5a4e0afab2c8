"""How a search can end, and the warnings that go with it."""

from __future__ import annotations

from typing import Literal

Status = Literal["invariant", "unconstrained", "rejected", "fixed", "not_converged", "interrupted"]


class NotInvariantWarning(UserWarning):
    """No model passed the invariance test; a fallback was kept."""


class NotConvergedWarning(UserWarning):
    """The search ran out of epochs or was interrupted; the best model so far was kept."""


class NotIdentifiedWarning(UserWarning):
    """The structural function was asked for, but the instruments cannot determine it."""
