"""A vector autoregression with instruments and hidden confounders."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
import pyro
import torch
from pyro.distributions import Normal
from scipy.linalg import block_diag, solve_discrete_lyapunov
from torch import Tensor
from torch.distributions import Distribution

from pyro_invariance.estimators.time_series.staircase import VARIdentification, companion, identify_var
from pyro_invariance.inputs.settings import Device, require_count, require_known, require_number
from pyro_invariance.scm.interventions import Mechanism, apply_intervention, as_numbers, is_shift
from pyro_invariance.scm.model import SCM
from pyro_invariance.zoo.linear import slope_and_shift
from pyro_invariance.zoo.recursion import run_recursion

_MAX_DRAWS = 20_000


class VARModel:
    """A stable VAR of s = (I, H, X, Y), as a Pyro program ``model(n)`` whose n rows are consecutive steps.

    ::

        s(t) := same_time s(t) + lags[0] s(t-1) + lags[1] s(t-2) + ... + noise

    The noises are independent normal, and the series starts from its stationary law. The sites are ``I1, I2, ...``,
    ``H1, ...``, ``X1, ...`` and ``Y``, each a whole path. This is the model of Thams et al. (2024).

    Parameters
    ----------
    lags : shape (size, size) or (order, size, size)
        A row holds the equation of one variable. Only instruments may drive the instruments.
    n_instruments, n_hidden : int
        The variables after them are X, and the last is Y.
    same_time : shape (size, size), optional
        Effects within a step, each on a later variable.
    noise_scale : float or shape (size,)

    Examples
    --------
    >>> model = VARModel([[0.7, 0, 0, 0], [0, 0.6, 0, 0], [0.8, 0.7, 0.3, 0], [0, 0.8, 0.5, 0.6]], n_instruments=1)
    >>> low, high = (model.intervene({"X1": x}, times=[2]).scm().sample(5, seed=0) for x in (0.0, 10.0))
    >>> (high["Y"] - low["Y"]).numpy().round(6)
    array([0. , 0. , 0. , 5. , 4.5])
    >>> louder = model.scm().do({"I1": lambda path: 10 * path})
    >>> model.identify().identified
    True
    """

    def __init__(
        self, lags: Any, n_instruments: int, n_hidden: int = 1, *, same_time: Any = None, noise_scale: Any = 1.0
    ) -> None:
        self.lags = np.array(lags, float, ndmin=3)
        k, h, size = (
            require_count("n_instruments", n_instruments),
            require_count("n_hidden", n_hidden, 0),
            self.lags.shape[-1],
        )
        if self.lags.shape[1:] != (size, size) or size < k + h + 2:
            raise ValueError(
                f"lags has shape {np.shape(lags)}. Pass square matrices with rows for {k} instrument(s), {h} hidden "
                "series, at least one X, and Y."
            )
        self.same_time = np.zeros((size, size)) if same_time is None else np.array(same_time, float)
        if self.same_time.shape != (size, size) or np.triu(self.same_time).any():
            raise ValueError(f"same_time must have shape {(size, size)}, with zeros on and above the diagonal.")
        if self.lags[:, :k, k:].any():
            raise ValueError("lags lets other variables drive the instruments. Set those coefficients to zero.")
        self.instruments, confounders, self.predictors = (
            [f"{letter}{i + 1}" for i in range(count)]
            for letter, count in (("I", k), ("H", h), ("X", size - k - h - 1))
        )
        self.hidden = ["start", "noise", *confounders]
        self.names = [*self.instruments, *confounders, *self.predictors, "Y"]
        self._observed = slice(k + h, size)
        self._scale = np.broadcast_to(noise_scale, size).astype(float)
        solved = np.linalg.inv(np.eye(size) - self.same_time)
        transition = companion(solved @ self.lags)
        if (radius := _radius(transition)) >= 1:
            raise ValueError(f"The VAR is not stable: its spectral radius is {radius:.3g}. Shrink the coefficients.")
        shocks = block_diag(solved * self._scale**2 @ solved.T, np.zeros((len(transition) - size,) * 2))
        variances, axes = np.linalg.eigh(solve_discrete_lyapunov(transition, shocks))
        self._start_root = axes * np.sqrt(variances.clip(min=0))
        self._steps: tuple[tuple[str, Any, np.ndarray | None], ...] = ()

    @classmethod
    def random(
        cls,
        d: int,
        k: int,
        *,
        order: int = 1,
        feedback: bool = False,
        confounding: float = 0.1,
        seed: int | None = None,
    ) -> VARModel:
        """The design of Thams et al. (2024) for d predictors, k instruments and one confounder.

        Coefficients have a random sign and a size in (0.1, 0.9), or in (confounding, 0.9) for the effects of H,
        divided by ``order``. They are drawn until the spectral radius is at most 0.9. ``feedback`` lets Y drive X.
        """
        size = require_count("k", k) + require_count("d", d) + 2
        edges, least = np.zeros((size, size)), np.full(size, 0.1)
        edges[:k, :k] = edges[k:, k] = edges[k + 1 : -1, :-1] = edges[-1, k:] = 1
        edges[k + 1 : -1, -1], least[k] = feedback, require_number("confounding", confounding, below=0.9)
        rng, shape = np.random.default_rng(seed), (require_count("order", order), size, size)
        for _ in range(_MAX_DRAWS):
            lags = edges * rng.uniform(least, 0.9, shape) * rng.choice([-1, 1], shape) / order
            if _radius(companion(lags)) <= 0.9:
                return cls(lags, k)
        raise ValueError(f"No stable VAR came up in {_MAX_DRAWS:,} draws. Use fewer predictors or instruments.")

    @property
    def effect(self) -> np.ndarray:
        """The coefficients of X(t-1) in the equation of Y(t)."""
        return self.lags[0, -1, self._observed][:-1]

    def identify(self) -> VARIdentification:
        """Whether nuisance IV identifies the equation of Y, by :func:`identify_var`."""
        if self.same_time.any():
            raise ValueError("The criterion covers lagged effects only. Fit TimeSeriesIV, and read identified_.")
        equations = self.lags[:, self._observed]
        return identify_var(equations[..., self._observed], equations[..., : len(self.instruments)])

    def scm(self, device: Device = None) -> SCM:
        return SCM(self, self.hidden, device=device)

    @property
    def graph(self) -> dict[str, list[str]]:
        """The other series that drive each series, at any lag."""
        edges = (self.lags.any(0) | (self.same_time != 0)) & ~np.eye(len(self.names), dtype=bool)
        return {name: np.array(self.names)[row].tolist() for name, row in zip(self.names, edges, strict=True)}

    def intervene(self, interventions: Mapping[str, Any], times: Any = None) -> VARModel:
        """The model under ``do``, at the steps numbered in ``times`` (from 0) or at all. Later steps react.

        Each value is a number, one number per time, a distribution, or an affine function of the natural value.
        Without ``times``, an array sets the first steps, and an instrument takes any function of its whole path.
        """
        require_known("do", interventions, self.names)
        if times is not None:
            times = np.atleast_1d(times)
            if times.ndim > 1 or times.dtype.kind not in "iu" or (times < 0).any():
                raise ValueError("times must be the numbers of steps, counted from 0.")
        model = copy.copy(self)
        for name, step in interventions.items():
            if isinstance(step, Mechanism):
                raise ValueError(f"do({name!r}): a Mechanism cannot read lags. Build a VARModel with the new equation.")
            chosen = times
            if not (is_shift(step) or isinstance(step, Distribution)):
                step = as_numbers(name, step, torch.device("cpu"))
                chosen = np.arange(len(step)) if times is None and step.ndim else times
                if step.ndim and step.shape != np.shape(chosen):
                    raise ValueError(f"do({name!r}) has shape {tuple(step.shape)}. Pass a number, or one per time.")
            model._steps += ((name, step, chosen),)
        return model

    def __call__(self, n: int) -> None:
        size, k = len(self.names), len(self.instruments)
        unit = torch.ones(len(self._start_root), dtype=torch.float64)
        start = pyro.sample("start", Normal(0.0, unit).to_event(1))
        start = (unit.new_tensor(self._start_root) @ start).view(-1, size)
        with pyro.plate("time", n):
            inputs = pyro.sample("noise", Normal(0.0, unit[:size]).to_event(1)) * unit.new_tensor(self._scale)
            gains = torch.ones_like(inputs)

            def run(count: int) -> Tensor:
                """The paths of the first variables."""
                lags, same_time = (unit.new_tensor(part[..., :count, :count]) for part in (self.lags, self.same_time))
                return run_recursion(lags, same_time, start[:, :count], gains[:, :count], inputs[:, :count])

            for name, step, times in self._steps:
                i = self.names.index(name)
                if i < k and times is None and is_shift(step):
                    inputs[:, i], gains[:, i] = apply_intervention(name, step, run(k)[:, i], _no_parents), 0
                else:
                    _change_equation(name, step, times, gains[:, i], inputs[:, i])
            # The rest reads what these sites return, so poutine.do on an instrument works too.
            for i, (name, path) in enumerate(zip(self.instruments, run(k).T, strict=True)):
                inputs[:, i], gains[:, i] = pyro.deterministic(name, path.contiguous(), event_dim=0), 0
            for name, path in zip(self.names[k:], run(size).T[k:], strict=True):
                pyro.deterministic(name, path.contiguous(), event_dim=0)


def _change_equation(name: str, step: Any, times: np.ndarray | None, gains: Tensor, inputs: Tensor) -> None:
    """Carry out an intervention on one variable's columns. Times past their end are never reached."""
    rows: Any = slice(None)
    if times is not None:
        reached = times < len(inputs)
        rows = times[reached]
        step = step[torch.from_numpy(reached)] if isinstance(step, Tensor) and step.ndim else step
    if is_shift(step):
        slope, shift = slope_and_shift(name, step)
        gains[rows], inputs[rows] = slope * gains[rows], slope * inputs[rows] + shift
    else:
        gains[rows], inputs[rows] = 0, apply_intervention(name, step, inputs[rows], _no_parents)


def _no_parents(name: str) -> NoReturn:
    raise KeyError(name)


def _radius(matrix: np.ndarray) -> float:
    return float(abs(np.linalg.eigvals(matrix)).max())
