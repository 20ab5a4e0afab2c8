"""Linear designs."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyro
import torch
from pyro.distributions import Normal
from torch import Tensor
from torch.distributions import Distribution

from pyro_invariance.inputs.settings import Device, require_known
from pyro_invariance.scm.interventions import Mechanism, apply_intervention, is_shift
from pyro_invariance.scm.model import SCM
from pyro_invariance.stats.linear.factorisation import KClassPath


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


class LinearSCM:
    """The general linear model, as a Pyro program for one row. It may be cyclic.

    ::

        X := B X + gamma Y + C H + G A + noise
        Y := beta' X + F H + noise

    A, H and the noises are independent normal with mean zero. The sites are ``A1, A2, ...``, ``H1, ...``,
    ``X1, ...`` and ``Y``. An intervention cuts the site's equation, and the rest are solved again.

    Parameters
    ----------
    beta : shape (d,)
    G : shape (d, k)
    C, F : shapes (d, h) and (h,), optional
    B, gamma : shapes (d, d) and (d,), optional
    noise_scale : float or shape (d + 1,)
        The standard deviations of the noise of X and Y. Those of A and H are one.

    Examples
    --------
    >>> model = LinearSCM(beta=[2.0], G=[[1.0]], C=[[1.0]], F=[3.0], gamma=[0.25])
    >>> model.most_predictive_invariant().round(6), round(model.risk([2.0], {"A1": 5.0}), 6)
    (array([2.]), 10.0)
    >>> round(float(model.scm().do({"X1": 10.0}).sample(10_000, seed=0)["Y"].mean()))
    20
    """

    def __init__(
        self, beta: Any, G: Any, C: Any = None, F: Any = None, B: Any = None, gamma: Any = None, noise_scale: Any = 1.0
    ) -> None:
        d = np.size(beta)
        k, h = np.size(G) // d, (np.size(C) // d if C is not None else 0 if F is None else np.size(F))
        self.instruments, confounders, self.predictors = (
            [f"{letter}{i + 1}" for i in range(count)] for letter, count in (("A", k), ("H", h), ("X", d))
        )
        self.hidden = ["noise", *confounders]
        self.names = [*self.instruments, *confounders, *self.predictors, "Y"]
        self._x = slice(k + h, k + h + d)
        self.matrix = np.zeros((len(self.names), len(self.names)))
        """Row i holds the coefficients of the equation of ``names[i]``."""
        blocks: dict[str, tuple[Any, Any, Any]] = {
            "beta": (beta, -1, self._x),
            "G": (G, self._x, slice(k)),
            "C": (C, self._x, slice(k, k + h)),
            "F": (F, -1, slice(k, k + h)),
            "B": (B, self._x, self._x),
            "gamma": (gamma, self._x, -1),
        }
        for name, (value, *place) in blocks.items():
            block = self.matrix[tuple(place)]
            if value is not None:
                given = np.asarray(value, float)
                if given.squeeze().shape != block.squeeze().shape:
                    raise ValueError(f"{name} must have shape {block.shape}, but has {given.shape}.")
                block[...] = given.reshape(block.shape)
        self._scale = np.concatenate([np.ones(k + h), np.broadcast_to(noise_scale, d + 1)])
        self._steps: dict[str, tuple[Any, ...]] = {}
        self._solution = self._solve()

    @classmethod
    def random(cls, d: int, k: int, h: int = 1, *, cyclic: bool = False, seed: int | None = None) -> LinearSCM:
        """Random coefficients for d predictors, k instruments and h confounders. Y may cause some predictors."""
        rng = np.random.default_rng(seed)
        inner = rng.normal(size=(d + 1, d + 1)) * (1 - np.eye(d + 1))
        if cyclic:
            inner *= 0.7 / abs(np.linalg.eigvals(abs(inner))).max()  # stable, also with equations cut
        else:
            order = rng.permutation(d + 1)
            inner *= order[:, None] > order
        G, C, F = rng.normal(size=(d, k)), rng.normal(size=(d, h)), rng.normal(size=h)
        return cls(inner[d, :d], G, C, F, inner[:d, :d], inner[:d, d], rng.uniform(0.5, 1.5, d + 1))

    def _solve(self) -> np.ndarray:
        system = np.eye(len(self.names)) - self.matrix
        if abs(np.linalg.eigvals(system)).min() < 1e-10:
            raise ValueError("The equations have no unique solution, since a cycle has gain one. Change a coefficient.")
        return np.linalg.inv(system)

    def scm(self, device: Device = None) -> SCM:
        return SCM(self, self.hidden, device=device)

    @property
    def graph(self) -> dict[str, list[str]]:
        return {
            name: [self.names[i] for i in row.nonzero()[0]] for name, row in zip(self.names, self.matrix, strict=True)
        }

    def __call__(self) -> None:
        noise = pyro.sample("noise", Normal(0.0, torch.ones(len(self.names), dtype=torch.float64)).to_event(1))
        inputs: dict[str, Tensor] = {}

        def read(parent: str) -> Tensor:
            if parent not in inputs or self.graph[parent]:
                raise ValueError(f"A Mechanism here may read only earlier sites without parents, not {parent!r}.")
            return inputs[parent]

        for name, scale, value in zip(self.names, self._scale, noise.unbind(-1), strict=True):
            value = scale * value
            for step in self._steps.get(name, ()):
                value = apply_intervention(name, step, value, read)
            inputs[name] = pyro.deterministic(name, value, event_dim=0) if self._is_exogenous(name) else value
        solved = torch.stack(torch.broadcast_tensors(*inputs.values()), -1) @ noise.new_tensor(self._solution).T
        for name, value in zip(self.names, solved.unbind(-1), strict=True):
            if not self._is_exogenous(name):
                pyro.deterministic(name, value, event_dim=0)

    def _is_exogenous(self, name: str) -> bool:
        return self.names.index(name) < self._x.start

    def intervene(self, interventions: Mapping[str, Any]) -> LinearSCM:
        """The model under ``do``. A function of a site that has parents must be affine, as a shift is."""
        require_known("do", interventions, self.names)
        model = copy.copy(self)
        model.matrix, model._steps = self.matrix.copy(), dict(self._steps)
        for name, step in interventions.items():
            row = model.matrix[self.names.index(name)]
            if row.any():
                row *= slope_and_shift(name, step)[0] if is_shift(step) else 0.0
            model._steps[name] = (*self._steps.get(name, ()), step)
        model._solution = model._solve()
        return model

    def moments(self, interventions: Mapping[str, Any] | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The exact mean and covariance of ``names``, under numbers, distributions or affine functions."""
        model = self.intervene(interventions or {})
        mean, variance = np.zeros(len(self.names)), self._scale**2
        for name, steps in model._steps.items():
            i = self.names.index(name)
            for step in steps:
                if isinstance(step, Distribution):
                    mean[i], variance[i] = float(step.mean), float(step.variance)
                elif isinstance(step, Mechanism):
                    raise ValueError(f"The Mechanism of {name!r} has no exact moments. Simulate with scm().risk.")
                else:
                    slope, shift = slope_and_shift(name, step) if is_shift(step) else (0.0, float(step))
                    mean[i], variance[i] = slope * mean[i] + shift, slope**2 * variance[i]
        return model._solution @ mean, model._solution * variance @ model._solution.T

    def risk(self, coef: Any, interventions: Mapping[str, Any] | None = None, intercept: float = 0.0) -> float:
        """The exact mean squared error of ``intercept + coef' X``."""
        mean, covariance = self.moments(interventions)
        weights = np.concatenate([np.zeros(self._x.start), -np.asarray(coef, float), [1.0]])
        return float(weights @ covariance @ weights + (weights @ mean - intercept) ** 2)

    def anchor_coef(self, gamma: float) -> np.ndarray:
        """The population coefficients of anchor regression; gamma=1 is least squares."""
        root = np.linalg.cholesky(self.moments()[1]).T  # its columns have the variables' covariance
        anchors = np.linalg.qr(root[:, : len(self.instruments)])[0]
        return KClassPath(root[:, self._x], root[:, -1], anchors).coef(1 / gamma if gamma else np.inf)

    def most_predictive_invariant(self) -> np.ndarray:
        """The population coefficients with the least risk among those whose residual is uncorrelated with A."""
        return self.anchor_coef(np.inf)


def slope_and_shift(name: str, function: Callable[[Tensor], Tensor]) -> tuple[float, float]:
    """The slope and the shift."""
    points = torch.tensor([0.0, 1.0, -7.3, 19.1], dtype=torch.float64, device="cpu")
    values = apply_intervention(name, function, points, lambda parent: points)
    if not torch.allclose(values, values[0] + (values[1] - values[0]) * points):
        raise ValueError(f"do({name!r}) is not an affine function, so the model would no longer be linear.")
    return float(values[1] - values[0]), float(values[0])
