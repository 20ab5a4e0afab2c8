"""Simulation designs, as ordinary Pyro programs."""

from pyro_invariance.zoo.linear import LinearSCM, underidentified_linear
from pyro_invariance.zoo.nonlinear import shift, spread, underidentified_nonlinear

__all__ = ["LinearSCM", "shift", "spread", "underidentified_linear", "underidentified_nonlinear"]
