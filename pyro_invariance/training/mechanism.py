"""Whether a site's equation can be trained with the roles that the user gave."""

from __future__ import annotations

from typing import Any

import torch

from pyro_invariance.inputs.settings import (
    Device,
    require_choice,
    require_known,
)
from pyro_invariance.scm.model import SCM
from pyro_invariance.scm.structural import StructuralFunction


def require_roles(scm: SCM, wanted: Device, response: Any, instruments: Any, controls: Any, rest: Any) -> None:
    """That the arguments of ``fit_scm`` go together, and with the device ``wanted``."""
    device = scm.program.device
    if wanted is not None and torch.empty(0, device=wanted).device != device:
        raise ValueError(f"The SCM runs on {device}, not on {wanted}. Build it with SCM(..., device=...).")
    require_choice("rest", rest, (None, "likelihood"))
    if response is None and not (instruments is None and controls is None):
        raise ValueError(
            "instruments and controls go with a response. Name one, or leave them out to learn the whole model, "
            "whose graph gives each site its role."
        )
    if response is not None and instruments is None:
        raise ValueError(f"Name the instruments for {response!r}, or leave out the response to learn the whole model.")


def mechanism_of(
    scm: SCM, available: list[str], response: str, instruments: list[str], controls: list[str]
) -> StructuralFunction:
    """The function to train, given the columns ``available``."""
    require_known("response", [response], scm.observed, "observed site")
    require_known("data", [response, *instruments, *controls], available, "column")
    function = StructuralFunction(scm, response, available, controls)
    _require_exclusion(function, instruments, controls)
    return function


def _require_exclusion(function: StructuralFunction, instruments: list[str], controls: list[str]) -> None:
    response = function.response
    if direct := [name for name in instruments if name in (response, *function.predictors, *controls)]:
        raise ValueError(
            f"The instrument {direct[0]!r} enters the equation of {response!r}, but an instrument may act on it "
            "only through its parents. Name it under controls=, or remove it from the equation."
        )
    if idle := [name for name in controls if name not in function.controls]:
        raise ValueError(f"The control {idle[0]!r} is no parent of {response!r}. Add it to that site's mean.")
    if not function.predictors:
        raise ValueError(f"{response!r} has no observed parent in the data besides the controls: nothing to learn.")
