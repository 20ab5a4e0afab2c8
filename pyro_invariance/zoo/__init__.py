"""Simulation designs, as ordinary Pyro programs."""

from pyro_invariance.zoo.linear import underidentified_linear
from pyro_invariance.zoo.nonlinear import shift, spread, underidentified_nonlinear

__all__ = ["shift", "spread", "underidentified_linear", "underidentified_nonlinear"]
