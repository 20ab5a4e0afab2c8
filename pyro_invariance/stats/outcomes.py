"""How a search can end, and the warnings that go with it."""

from __future__ import annotations

from typing import Literal

Status = Literal[
    "invariant", "mean_invariant", "unconstrained", "rejected", "validated", "fixed", "not_converged", "interrupted"
]

MEANINGS = {
    "invariant": "The test accepts this model. The search aimed at that, so the p-value is its stopping rule and no "
    "evidence that the instruments are valid.",
    "mean_invariant": "The test accepts that the residual's mean does not depend on the instruments. That is enough "
    "for effects, but the residual's spread, and so the risk, can change with the instruments.",
    "unconstrained": "The ordinary fit already passes the test. There may be no confounding, or the instruments may "
    "be too weak to show it.",
    "rejected": "No invariant model was found, so nothing is promised under interventions. The instruments may act on "
    "the response directly, or the function class may be too small.",
    "validated": "The weight was chosen by the error in held-out environments, so the fit need not be invariant.",
    "fixed": "The weight was given, so the test did not steer the search.",
    "not_converged": "Training stopped before it converged, and the best model so far was kept. Allow more epochs.",
    "interrupted": "Training was interrupted, and the best model so far was kept.",
}
PREDICTION_ONLY = (
    "It may lean towards the ordinary fit as far as the test allows: use it to predict under interventions on the "
    "instruments like those in the data, not to read off causal effects."
)


class NotInvariantWarning(UserWarning):
    """No model passed the invariance test; a fallback was kept."""


class NotConvergedWarning(UserWarning):
    """The search ran out of epochs or was interrupted; the best model so far was kept."""


class NotIdentifiedWarning(UserWarning):
    """The structural function was asked for, but the instruments cannot determine it."""


class WorseThanConstantWarning(UserWarning):
    """Invariance cost so much that a constant predicts the training rows better."""


class LowPowerWarning(UserWarning):
    """The test did not reject, but on these environments it hardly could have."""
