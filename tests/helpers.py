"""Definitions written out directly, and small designs, for the tests to compare with."""

import numpy as np
import pyro
import torch
from pyro.distributions import Normal
from scipy import optimize, stats
from torch import nn

import pyro_invariance as inv


def dense_hsic(x, y, sx, sy):
    def kernel(values, bandwidth):
        values = values.reshape(len(values), -1) / bandwidth
        return torch.exp(-(values[:, None] - values).square().sum(-1) / 2)

    K, L = kernel(x, sx), kernel(y, sy)
    return (K * (L - L.mean(0) - L.mean(1, keepdim=True) + L.mean())).mean()


def partial_out(columns, controls):
    design = np.column_stack([np.ones(len(columns)), *([] if controls is None else [controls])])
    return columns - design @ np.linalg.lstsq(design, columns)[0]


def k_class(X, y, Z, penalty, controls=None):
    """The minimiser of |r|^2 + penalty |P r|^2."""
    X, y, Z = (partial_out(np.asarray(part, float).reshape(len(y), -1), controls) for part in (X, y, Z))
    fitted = Z @ np.linalg.lstsq(Z, X)[0]
    return np.linalg.solve(X.T @ X + penalty * fitted.T @ X, (X + penalty * fitted).T @ y)[:, 0]


def pulse(X, y, Z, controls=None, alpha=0.05):
    n = len(y)
    X, Z = np.reshape(X, (n, -1)), partial_out(np.reshape(Z, (n, -1)), controls)
    df = n - Z.shape[1] - 1 - (0 if controls is None else controls.shape[1])

    def excess(log_penalty):
        r = partial_out(y - X @ k_class(X, y, Z, np.exp(log_penalty), controls), controls)
        return df * (r @ Z @ np.linalg.lstsq(Z, r)[0]) / (r @ r) - stats.chi2.isf(alpha, Z.shape[1])

    return k_class(X, y, Z, np.exp(optimize.brentq(excess, -15, 15, xtol=1e-12)), controls)


def slopes(fit, d, controls=0):
    points = np.vstack([np.zeros(d), np.eye(d)])
    values = fit.predict(points, np.zeros((d + 1, controls)) if controls else None)
    return values[1:] - values[0]


def confounded_rows(n=1000, seed=0):
    """x, y and the instrument. The effect is 2; least squares tends to 3."""
    a, h, e, f = np.random.default_rng(seed).normal(size=(4, n))
    x = a + h + e
    return x, 2 * x + 3 * h + f, a


def curved_rows(n, seed):
    """The effect is sin(2 x)."""
    a, h, e, f = np.random.default_rng(seed).normal(size=(4, n))
    x = a + h + 0.3 * e
    return x, np.sin(2 * x) + 2 * np.tanh(h) + 0.5 * f, a


def confounded(effect=lambda x: 2 * x):
    def model():
        a = pyro.sample("A", Normal(0.0, 1.0))
        h = pyro.sample("H", Normal(0.0, 1.0))
        x = pyro.sample("X", Normal(a + h, 1.0))
        pyro.sample("Y", Normal(effect(x) + 3 * h, 1.0))

    return model


def mlp(d=1, width=16):
    return nn.Sequential(nn.Linear(d, width), nn.Tanh(), nn.Linear(width, 1))


class Covariance(inv.Penalty):
    def forward(self, residual, instruments):
        return ((residual - residual.mean()) @ instruments / len(residual)).square().sum()


class SummedCovariance(inv.Penalty):
    def sums(self, residual, instruments):
        columns = torch.column_stack([torch.ones_like(residual), residual, instruments])
        return columns.T @ columns

    def from_sums(self, sums, n):
        covariance = sums / n - sums[0].outer(sums[0]) / n**2
        return covariance[1, 2:].square().sum() / covariance[1, 1]
