"""Simulation designs, as ordinary Pyro programs."""

from pyro_invariance.zoo.bandit import confounded_bandit
from pyro_invariance.zoo.environments import changing_slope, nonlinear_environments, stable_blanket
from pyro_invariance.zoo.kinetics import (
    KineticStudy,
    hidden_pathway,
    hidden_pathway_study,
    large_study,
    maillard,
    maillard_study,
)
from pyro_invariance.zoo.linear import LinearSCM, underidentified_linear
from pyro_invariance.zoo.nonlinear import additive_instrument, shift, spread, underidentified_nonlinear
from pyro_invariance.zoo.reactions import ReactionNetwork
from pyro_invariance.zoo.var import VARModel

__all__ = [
    "KineticStudy",
    "LinearSCM",
    "ReactionNetwork",
    "VARModel",
    "additive_instrument",
    "changing_slope",
    "confounded_bandit",
    "hidden_pathway",
    "hidden_pathway_study",
    "large_study",
    "maillard",
    "maillard_study",
    "nonlinear_environments",
    "shift",
    "spread",
    "stable_blanket",
    "underidentified_linear",
    "underidentified_nonlinear",
]
