"""The published simulation designs for nonlinear instrumental regression."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

import pyro_invariance as inv
from pyro_invariance import zoo

# Error above the floor, from the code of Saengkyongam et al. (2022) with its settings for each design.
AUTHORS = {
    "linear-gaussian-0": 0.98,
    "linear-binary-0.4": 0.33,
    "basis-gaussian-0.5": 0.62,
    "neural-gaussian-0.5": 0.63,
    "neural-binary-1": 1.28,
    "shift-linear": 2.10 - 1.52,
    "shift-neural": 1.93 - 1.52,
}
MMR_IV = {"deepgmm-abs": 0.011, "deepgmm-line": 0.001, "deepgmm-sin": 0.006, "deepgmm-step": 0.020}
_DEEPGMM = {"abs": torch.abs, "line": lambda x: x, "sin": torch.sin, "step": lambda x: 1 + 1.5 * (x >= 0)}


@dataclass
class Draw:
    rows: tuple  # X, y, instruments
    phi: object
    goal: str
    f: Callable
    score: Callable  # of a function of X


def basis(X):
    return torch.cat([X, X**2, torch.exp(-((X - torch.linspace(-7, 7, 10)) ** 2))], 1)


def draw(name, seed, n=None):
    family, *options = name.split("-")
    generator = torch.Generator().manual_seed(seed)
    if family == "shift":
        return _shift(options[0], generator, seed, n or 3000)
    if family == "deepgmm":
        f = _DEEPGMM[options[0]]
        scm = inv.SCM(zoo.additive_instrument(f))
        data, new = scm.sample(n or 2000, seed), scm.sample(10_000, seed + 10**6)
        rows = data["X"][:, None], data["Y"], torch.stack([data["A1"], data["A2"]], 1)
        return Draw(rows, "mlp", "causal", f, lambda predict: _distance(predict, f, new["X"]) / float(new["Y"].var()))
    weights = torch.cat([torch.tensor([1.5, -0.2]), 2 * torch.randn(10, generator=generator)])

    def f(x):
        return -2 * x if family == "linear" else (basis(x.reshape(-1, 1)) @ weights).reshape(x.shape)

    scm = inv.SCM(zoo.spread(f, float(options[1]), options[0] == "binary"))
    data, new = scm.sample(n or 1000, seed), scm.sample(10_000, seed + 10**6)
    phi = {"linear": "linear", "basis": basis, "neural": "mlp"}[family]
    rows = data["X"][:, None], data["Y"], data["A"][:, None]
    return Draw(rows, phi, "causal", f, lambda predict: _distance(predict, f, new["X"]))


def _distance(predict, f, x):
    return float((predict(x[:, None]) - f(x)).square().mean())


def _shift(kind, generator, seed, n):
    centres, weights = 10 * torch.rand(10, 2, generator=generator) - 5, 4 * torch.randn(10, generator=generator)

    def f(x1, x2):
        if kind == "linear":
            return x1 + x2
        return torch.exp(-(torch.stack([x1, x2], -1)[..., None, :] - centres).square().sum(-1) / 9) @ weights

    def score(predict):
        shifted = (inv.SCM(zoo.shift(f, level)) for level in (0.5, 1, 1.5, 2, 2.5, 3, 3.5, 3.99))
        risks = (
            scm.risk(predict, "Y", ["X1", "X2"], n=20_000, seed=10**6 + 8 * seed + k) for k, scm in enumerate(shifted)
        )
        return max(risk.worst for risk in risks) - 1.52

    data = inv.SCM(zoo.shift(f)).sample(n, seed)
    rows = torch.stack([data["X1"], data["X2"]], 1), data["Y"], data["A"][:, None]
    return Draw(rows, "linear" if kind == "linear" else "mlp", "prediction", f, score)
