"""Simulation designs, as ordinary Pyro programs."""

from pyro_invariance.zoo.linear import LinearSCM, underidentified_linear
from pyro_invariance.zoo.nonlinear import additive_instrument, shift, spread, underidentified_nonlinear
from pyro_invariance.zoo.var import VARModel

__all__ = [
    "LinearSCM",
    "VARModel",
    "additive_instrument",
    "shift",
    "spread",
    "underidentified_linear",
    "underidentified_nonlinear",
]
