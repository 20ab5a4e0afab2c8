"""Designs with a few environments, whose number is the site E."""

from __future__ import annotations

from collections.abc import Callable

import pyro
import torch
from pyro.distributions import Categorical, Normal, StudentT


def stable_blanket(heavy_tails: bool = False) -> Callable[[], None]:
    """A linear model in which three environments shift X1, X2 and X3.

    Y has the parents X1 and X2 (risk 1) and the children X3 and X4; X5 is noise. No environment acts on X4, so
    {X1, X2, X4} is the most predictive invariant set (risk 1 / 1.64). With ``heavy_tails``, Y's noise is t(3).
    """

    def model() -> None:
        e = pyro.sample("E", Categorical(torch.ones(3)))
        second, third = 1.0 * (e == 1), 1.0 * (e == 2)
        x1 = pyro.sample("X1", Normal(1.5 * second, 1 + 0.5 * third))
        x2 = pyro.sample("X2", Normal(0.5 * x1 - 1.5 * third, 1.0))
        mean = x1 - 0.7 * x2
        y = pyro.sample("Y", StudentT(3.0, mean, 3**-0.5) if heavy_tails else Normal(mean, 1.0))
        pyro.sample("X3", Normal(y + second - third, 1 - 0.5 * second))
        pyro.sample("X4", Normal(0.8 * y, 1.0))
        pyro.sample("X5", Normal(0.0, 1.0))

    return model


def changing_slope() -> None:
    """X1 causes Y, whose effect on X2 changes sign between two environments; X3 is noise.

    Pooled residuals have the same mean and variance in both, so only a test of the slopes rejects {X1, X2}.
    """
    e = pyro.sample("E", Categorical(torch.ones(2)))
    x1 = pyro.sample("X1", Normal(0.0, 1.0))
    y = pyro.sample("Y", Normal(x1, 1.0))
    pyro.sample("X2", Normal((1 - 2 * e) * y, 1.0))
    pyro.sample("X3", Normal(0.0, 1.0))


def nonlinear_environments() -> None:
    """Y is a nonlinear function of X1 and X2, and X3 is its child. Three environments shift all three."""
    e = pyro.sample("E", Categorical(torch.ones(3)))
    second, third = 1.0 * (e == 1), 1.0 * (e == 2)
    x1 = pyro.sample("X1", Normal(second, 1 + 0.5 * third))
    x2 = pyro.sample("X2", Normal(0.5 * x1 - third, 1.0))
    y = pyro.sample("Y", Normal(2 * torch.sin(1.5 * x1) + 0.5 * x2**2, 0.5))
    pyro.sample("X3", Normal(y + second - third, 0.5))
