"""HSIC-X as Saengkyongam et al. (2022) train it, in bare PyTorch, with their settings for each design.

One shortcut is in its favour: the median rule reads at most 1,000 rows.
"""

import torch
from scipy.stats import gamma
from torch import nn

# Epochs, step size, runs, weight of the squared error; then a network's epochs and step size on the squared error.
SETTINGS = {
    "linear-gaussian-0": (200, 0.01, 4, 0.0, None),
    "linear-binary-0.4": (200, 0.01, 4, 0.0, None),
    "basis-gaussian-0.5": (600, 0.01, 4, 0.0, None),
    "neural-gaussian-0.5": (700, 0.01, 4, 0.0, (300, 0.05)),
    "neural-binary-1": (700, 0.01, 4, 0.0, (300, 0.05)),
    "shift-linear": (400, 0.005, 1, 1e-4, None),
    "shift-neural": (400, 0.005, 1, 1e-5, (400, 0.01)),
}


def fit(name, phi, X, y, a):
    epochs, step, runs, mse_weight, warm_up = SETTINGS[name]
    expand = phi if callable(phi) else lambda rows: rows
    inputs = expand(X)
    L = (a == a.T).float() if len(a.unique()) == 2 else _kernel(a[:, 0], _median_rule(a[:, 0]))
    tried = []
    for run in range(runs):
        model = nn.Linear(inputs.shape[1], 1)
        if warm_up:
            model = nn.Sequential(nn.Linear(inputs.shape[1], 64), nn.Sigmoid(), nn.Linear(64, 1))
        if run == 0 and warm_up:
            _train(model, inputs, y, None, *warm_up, 1.0)
        elif run == 0:
            centred = inputs - inputs.mean(0)
            gram = centred.T @ centred + 0.2 * callable(phi) * torch.eye(inputs.shape[1])
            model.weight.data = torch.linalg.solve(gram, centred.T @ y)[None]
            model.bias.data = (y - inputs @ model.weight.data[0]).mean()[None]
        _train(model, inputs, y, L, epochs, step, mse_weight)
        residual = (y - model(inputs)[:, 0]).detach()
        tried.append((_p_value(_kernel(residual, _median_rule(residual)), L), model, residual.mean()))
        if tried[-1][0] >= 0.05:
            break
    _, model, intercept = max(tried, key=lambda entry: entry[0])
    return lambda rows: model(expand(rows.float()))[:, 0].detach() + intercept


def _train(model, inputs, y, L, epochs, step, mse_weight):
    optimizer = torch.optim.Adam(model.parameters(), step)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 100, 0.8)
    for _ in range(epochs):
        bandwidth = None if L is None else _median_rule((y - model(inputs)[:, 0]).detach())
        for rows in torch.randperm(len(y)).split(256):
            residual = y[rows] - model(inputs[rows])[:, 0]
            loss = mse_weight * residual.square().mean()
            if L is not None:
                loss = loss + (_kernel(residual, bandwidth) * _centred(L[rows][:, rows])).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        schedule.step()


def _median_rule(values):
    return torch.pdist(values[:1000, None]).median() / 2**0.5


def _kernel(values, bandwidth):
    return torch.exp(-(values[:, None] - values).square() / (2 * bandwidth**2))


def _centred(K):
    return K - K.mean(0) - K.mean(1, keepdim=True) + K.mean()


def _p_value(K, L):
    K, L, n = _centred(K), _centred(L), len(K)
    mean, variance = float(K.trace() * L.trace()) / n**2, 2 * float(K.square().mean() * L.square().mean())
    return gamma.sf(n * float((K * L).mean()), mean**2 / variance, scale=variance / mean)
