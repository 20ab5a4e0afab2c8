"""Linear designs."""

from __future__ import annotations

import pyro
from pyro.distributions import Normal


def underidentified_linear() -> None:
    """One instrument A and two predictors: X1 causes Y, X2 is caused by it, and H is hidden.

    The causal coefficients are (1.5, 0). The most predictive invariant ones are (1.5 (1 - 1.5 b), b) with
    ``b = 1.5 v / (1 + 2.25 v)`` and ``v = 3.25``. The design is that of Jakobsen and Peters (2022).
    """
    a = pyro.sample("A", Normal(0.0, 1.0))
    h = pyro.sample("H", Normal(0.0, 1.0))
    x1 = pyro.sample("X1", Normal(0.8 * a + 1.5 * h, 1.0))
    y = pyro.sample("Y", Normal(1.5 * x1 + 1.5 * h, 1.0))
    pyro.sample("X2", Normal(1.5 * y, 1.0))
