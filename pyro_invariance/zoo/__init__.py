"""Simulation designs, as ordinary Pyro programs."""

from pyro_invariance.zoo.bandit import confounded_bandit
from pyro_invariance.zoo.environments import changing_slope, nonlinear_environments, stable_blanket
from pyro_invariance.zoo.linear import LinearSCM, underidentified_linear
from pyro_invariance.zoo.nonlinear import additive_instrument, shift, spread, underidentified_nonlinear
from pyro_invariance.zoo.var import VARModel

__all__ = [
    "LinearSCM",
    "VARModel",
    "additive_instrument",
    "changing_slope",
    "confounded_bandit",
    "nonlinear_environments",
    "shift",
    "spread",
    "stable_blanket",
    "underidentified_linear",
    "underidentified_nonlinear",
]
