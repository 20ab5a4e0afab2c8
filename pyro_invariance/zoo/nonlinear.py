"""Nonlinear designs. Sites whose names start with H are hidden."""

from __future__ import annotations

from collections.abc import Callable

import pyro
import torch
from pyro.distributions import Bernoulli, Laplace, Normal, Uniform
from torch import Tensor


def underidentified_nonlinear() -> None:
    """The demo's model. A moves X1 but not X2, so nothing identifies the effect of X2.

    The causal function ``x1 + 2 sin(x1) + x2`` has risk 3.5 under every do(A). Adding 0.8 x2 keeps it
    invariant and lowers that to 2.7. Least squares also leans on X1, which fails once A is large.
    """
    a = pyro.sample("A", Laplace(0.0, 0.7))
    h1 = pyro.sample("H1", Normal(0.0, 1.0))
    h2 = pyro.sample("H2", Normal(0.0, 1.0))
    x1 = pyro.sample("X1", Normal(a + h1, 0.3))
    x2 = pyro.sample("X2", Normal(h2, 0.5))
    pyro.sample("Y", Normal(x1 + 2 * torch.sin(x1) + x2 + 1.5 * h1 + h2, 0.5))


def spread(f: Callable[[Tensor], Tensor], mean_shift: float = 0.0, binary: bool = False) -> Callable[[], None]:
    """A model in which A scales the noise of X and moves its mean by ``mean_shift * A``; ``Y = f(X) - 4 H + noise``.

    A is standard normal, or -2 with probability 1/3 and else 1. From Saengkyongam et al. (2022).
    """

    def model() -> None:
        if binary:
            a = pyro.deterministic("A", 1 - 3 * pyro.sample("coin", Bernoulli(1 / 3)))
        else:
            a = pyro.sample("A", Normal(0.0, 1.0))
        h = pyro.sample("H", Normal(0.0, 1.0))
        x = pyro.sample("X", Normal(h + mean_shift * a, a.abs() + 1e-9))
        pyro.sample("Y", Normal(f(x) - 4 * h, 1.0))

    return model


def shift(f: Callable[[Tensor, Tensor], Tensor], level: float = 0.5) -> Callable[[], None]:
    """A model in which A is uniform on (level, 4) with probability level / 4, and else on (0, level).

    Above 3.5, A cuts X1 off from its confounder. The causal function ``f(x1, x2)`` has risk 2 at every level,
    and the most predictive invariant one, ``f + x2 / 2``, has 1.5. From Saengkyongam et al. (2022).
    """

    def model() -> None:
        high = pyro.sample("coin", Bernoulli(level / 4))
        a = pyro.sample("A", Uniform(level * high, level + (4 - level) * high))
        h1 = pyro.sample("H1", Normal(0.0, 1.0))
        h2 = pyro.sample("H2", Normal(0.0, 1.0))
        x1 = pyro.sample("X1", Normal(0.1 * a + h1 * (a <= 3.5), 2 * a.abs() + 1e-9))
        x2 = pyro.sample("X2", Normal(h2, 1.0))
        pyro.deterministic("Y", f(x1, x2) + h1 + h2)

    return model


def additive_instrument(f: Callable[[Tensor], Tensor]) -> Callable[[], None]:
    """``X = A1 + H + noise`` and ``Y = f(X) + 2 H + noise``, with little noise and a useless second instrument A2.

    The benchmark of Bennett, Kallus and Schnabel (DeepGMM, 2019).
    """

    def model() -> None:
        a = pyro.sample("A1", Uniform(-3.0, 3.0))
        pyro.sample("A2", Uniform(-3.0, 3.0))
        h = pyro.sample("H", Normal(0.0, 1.0))
        x = pyro.sample("X", Normal(a + h, 0.1))
        pyro.sample("Y", Normal(f(x) + 2 * h, 0.1))

    return model
