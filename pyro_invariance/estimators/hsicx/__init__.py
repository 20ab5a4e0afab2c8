"""HSIC-X: regression whose residual is independent of the instruments."""

from pyro_invariance.estimators.hsicx.effects import Effect
from pyro_invariance.estimators.hsicx.estimator import HSICX

__all__ = ["HSICX", "Effect"]
