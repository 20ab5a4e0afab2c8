"""Whether a site's equation can be trained with the roles that the user gave."""

from __future__ import annotations

import torch

from pyro_invariance.inputs.settings import (
    Device,
    require_known,
)
from pyro_invariance.scm.model import SCM
from pyro_invariance.scm.structural import StructuralFunction


def mechanism_of(
    scm: SCM, wanted: Device, available: list[str], response: str, instruments: list[str], controls: list[str]
) -> StructuralFunction:
    """The function to train, given the device ``wanted`` and the columns ``available``."""
    device = scm.program.device
    if wanted is not None and torch.empty(0, device=wanted).device != device:
        raise ValueError(f"The SCM runs on {device}, not on {wanted}. Build it with SCM(..., device=...).")
    require_known("response", [response], scm.observed, "observed site")
    require_known("data", [response, *instruments, *controls], available, "column")
    function = StructuralFunction(scm, response, available, controls)
    _require_roles(function, instruments, controls)
    return function


def _require_roles(function: StructuralFunction, instruments: list[str], controls: list[str]) -> None:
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
