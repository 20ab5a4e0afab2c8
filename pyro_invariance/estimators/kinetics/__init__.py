"""CausalKinetiX: kinetic laws that are stable across experiments."""

from pyro_invariance.estimators.kinetics.estimator import CausalKinetiX
from pyro_invariance.estimators.kinetics.law import KineticModel

__all__ = ["CausalKinetiX", "KineticModel"]
