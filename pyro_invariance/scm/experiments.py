"""Simulated experiments that check what a graph claims, and find what it cannot show."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from pyro_invariance.inputs.containers import read_table
from pyro_invariance.inputs.dataset import constant_columns
from pyro_invariance.inputs.settings import require_known
from pyro_invariance.penalties.hsic import HSICPenalty
from pyro_invariance.scm.model import SCM

_ROWS = 20_000
_CLEAR = 1e-6
"""The p-value below which a dependence counts as found."""
_ROUNDING = 1e-4  # relative: above what float32 gathers through a program


class Roles(NamedTuple):
    response: str
    predictors: list[str]
    instruments: list[str]
    controls: list[str]

    def require_in(self, scm: SCM) -> None:
        named = [[self.response], *self[1:]]
        for argument, names in zip(self._fields, named, strict=True):
            require_known(argument, names, scm.observed, "observed site")
            if not names and argument != "controls":
                raise ValueError(f"{argument} is empty. Name at least one site.")
        everything = [name for names in named for name in names]
        if repeated := [name for name in everything if everything.count(name) > 1]:
            raise ValueError(f"Site {repeated[0]!r} is named twice. Give each site one role.")


class Experiments:
    """All runs share their noise, so an intervention that changes nothing leaves every row exactly as it was."""

    def __init__(self, scm: SCM, roles: Roles, n: int, seed: int) -> None:
        self.scm, self.roles, self.seed = scm, roles, seed
        self.data = scm.sample(n, seed)
        self.n = min(n, _ROWS)

    def columns(self, names: Sequence[str], data: Mapping[str, Tensor] | None = None) -> dict[str, Tensor] | None:
        return {name: (data or self.data)[name] for name in names} or None

    def with_dummies(self, names: Sequence[str]) -> dict[str, Tensor] | None:
        """The simulated columns, where the numbers of a categorical site stand for its categories."""
        columns = self.columns(names)
        for name, value in (columns or {}).items():
            if columns and value.ndim == 1 and value.dtype == torch.int64 and len(levels := value.unique()) <= 100:
                columns[name] = value[:, None] == levels[1:] if len(levels) > 1 else value
        return columns

    def _matrix(self, names: Sequence[str], data: Mapping[str, Tensor]) -> Tensor:
        return read_table(self.columns(names, data), "X").values

    def _run(self, interventions: Mapping[str, Any], n: int | None = None) -> dict[str, Tensor]:
        return self.scm.do(interventions).sample(n or self.n, self.seed)

    def _row(self, names: Sequence[str], row: int) -> dict[str, Any]:
        """An intervention that sets these sites to their values in one simulated row."""
        values = {name: self.data[name][row] for name in names}
        return {name: value if value.ndim else value.item() for name, value in values.items()}

    def _contrast(self, name: str) -> list[dict[str, Any]]:
        """Interventions that set a site to its least, a middling and its greatest value."""
        order = self.data[name].reshape(len(self.data[name]), -1)[:, 0].argsort()
        return [self._row([name], int(order[position])) for position in (0, len(order) // 2, -1)]

    def refusal(self) -> str | None:
        """Why the model cannot take these interventions, if it cannot."""
        try:
            self._run(self._row([name for names in self.roles[1:] for name in names], 0), 16)
        except (ValueError, KeyError, NotImplementedError) as error:
            return str(error)
        return None

    def fault(self, instrument: str, graph_was_given: bool) -> str | None:
        """How the instrument is tied to the response while the predictors are held fixed, if it is."""
        response, predictors, _, controls = self.roles
        for row in (0, 1):
            held = self._row(predictors + controls, row)
            first, *others = (self._run(held | value)[response].double() for value in self._contrast(instrument))
            if any(
                (other - first).abs().max() > _ROUNDING * first.std() + 1e-6 * first.abs().max() for other in others
            ):
                return f"intervening on it changes {response} while the predictors are held fixed"
        # The conditional test is approximate, so it does not overrule a graph that was read off the model itself.
        if graph_was_given or not controls:
            data = self._run(self._row(predictors, 0))
            if not constant_columns(self._matrix([instrument], data)).all():
                test = HSICPenalty().test(data[response], data[instrument], self.columns(controls, data))
                if test.p_value < _CLEAR:
                    return f"it depends on {response} while the predictors are held fixed"
        return None

    def effect_is_linear(self) -> bool:
        """Whether setting the predictors moves every row's response by the same linear function of them."""
        response, predictors, _, _ = self.roles
        X = self._matrix(predictors, self.data)
        rows = [*range(2 * X.shape[1] + 6), *X.argmin(0).tolist(), *X.argmax(0).tolist()]
        responses = torch.stack([self._run(self._row(predictors, row), 64)[response].flatten() for row in rows])
        effects, points = (responses - responses[0]).double().cpu().numpy(), (X[rows] - X[0]).cpu().numpy()
        points = points / X.std(0).cpu().numpy()
        fitted = points @ np.linalg.lstsq(points, effects.mean(1), rcond=None)[0]
        tolerance = _ROUNDING * abs(effects).max() + 1e-5 * float(responses.abs().max())
        return bool(abs(effects - fitted[:, None]).max() <= tolerance)

    def independence_identifies(self, directions: np.ndarray) -> bool | None:
        """Whether every step along the open directions makes the true residual depend on the instruments."""
        response, predictors, instruments, controls = self.roles
        data = self._run({})
        bound = HSICPenalty().bind(self.columns(instruments, data), self.columns(controls, data))
        X = self._matrix(predictors, data)
        scale = X.std(0)
        X = (X - X.mean(0)) / scale
        residual = self._run(self._row(predictors, 0))[response].flatten().double()
        residual = (residual - residual.mean()) / residual.std().clamp(min=1e-300)

        # A combination that no intervention on the instruments moves is a function of the noise alone.
        worlds = (self._run(value) for name in instruments for value in self._contrast(name))
        moves = (
            torch.cat([self._matrix(predictors, world) - self._matrix(predictors, data) for world in worlds]) / scale
        )
        _, sizes, combinations = torch.linalg.svd(moves / len(moves) ** 0.5, full_matrices=False)
        for unmoved in combinations[sizes < _ROUNDING]:
            if min(bound.test(X @ unmoved + share * residual).p_value for share in (0, 1)) > 1e-4:
                return False

        free = torch.linalg.qr(X @ (X.new_tensor(directions) * scale).T).Q * self.n**0.5

        def candidate(point: Tensor) -> Tensor:
            # Close to the true residual no test has power, so the step is at least as large as the residual.
            return free @ point[1:] / point[1:].norm() + point[0].tanh() * residual

        def dependence(point: np.ndarray) -> tuple[float, np.ndarray]:
            with torch.enable_grad():
                tracked = X.new_tensor(point).requires_grad_()
                value = bound(candidate(tracked)).log()
                return value.item(), torch.autograd.grad(value, tracked)[0].cpu().numpy()

        for start in np.random.default_rng(self.seed).normal(size=(3 + 2 * len(directions), 1 + len(directions))):
            found = minimize(dependence, start, jac=True, options={"gtol": 1e-2, "maxiter": 40})
            if bound.test(candidate(X.new_tensor(found.x))).p_value > _CLEAR:
                return None
        return True
