"""The same fits on the CPU and on a GPU of one machine. Data start on the host, so the times include their transfer."""

import warnings
from functools import partial

import numpy as np
import torch
import whole_models
from designs import draw
from timing import duration, header, options, row, seconds
from torch import nn

import pyro_invariance as inv


def confounded(n, columns=1):
    rng = np.random.default_rng(0)
    a, h = rng.normal(size=(n, columns)), rng.normal(size=n)
    x = a + h[:, None] + rng.normal(size=(n, columns))
    return x, x.sum(1) + h + rng.normal(size=n), a


def estimator(model, rows):
    return lambda device: partial(model.set_params(device=device).fit, *rows())


def exact_hsic(device):
    x, y, _ = confounded(30_000, 3)
    return lambda: inv.hsic(torch.as_tensor(x, device=device), y)


def penalty(device):
    _, y, a = (torch.tensor(part, device=device) for part in confounded(10**6))
    bound = inv.HSICPenalty().bind(a)
    return lambda: torch.autograd.grad(bound(y.requires_grad_()), y)


def images(device):
    x, y, a = confounded(4000)
    torch.manual_seed(0)
    pixels = torch.tensor(x).float()[..., None, None] * torch.rand(16, 16) + torch.randn(len(x), 1, 16, 16) / 4
    layers = nn.Conv2d(1, 8, 3, 2), nn.Tanh(), nn.Conv2d(8, 8, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(72, 1)
    trainer = inv.Trainer(goal="causal", device=device, progress=False)
    return partial(trainer.fit, nn.Sequential(*layers), pixels, y, a)


def whole_model(device):
    data = inv.SCM(partial(whole_models.probit, whole_models.true), ["H"]).sample(400_000, 0)
    model = partial(whole_models.probit, whole_models.learnt)
    return lambda: inv.Trainer(progress=False).fit_scm(inv.SCM(model, ["H"], device=device), data)


def environments():
    x, y, _ = confounded(3000, 16)
    return x, y, np.arange(3000) % 3


def network(n):
    return estimator(inv.HSICX(goal="causal", progress=False), lambda: draw("deepgmm-sin", 7000, n).rows)


JOBS = {
    "`HSICPenalty` and its gradient, 1,000,000 rows": penalty,
    "`hsic`, 3 columns, 30,000 rows": exact_hsic,
    "`HSICX`, a network, 1,000 rows": network(1000),
    "`HSICX`, a network, 1,000,000 rows": network(10**6),
    '`HSICX("linear")`, 10,000,000 rows': estimator(inv.HSICX("linear", progress=False), partial(confounded, 10**7)),
    "`Trainer`, a convolutional network, 4,000 images": images,
    "a whole probit model, 400,000 rows": whole_model,
    "`KClass`, 5 predictors, 1,000,000 rows": estimator(inv.KClass(), partial(confounded, 10**6, 5)),
    "`NILE`, 1,000,000 rows": estimator(inv.NILE(), partial(confounded, 10**6)),
    "`InvariantSets`, 16 predictors, 3,000 rows": estimator(inv.InvariantSets(), environments),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    device = options(__doc__).device
    network(1000)(device)()  # loads the device's libraries
    header("job", "CPU", device, "ratio")
    for name, make in JOBS.items():
        on_cpu, on_device = (seconds(make(where), 0.5, patience=4) for where in ("cpu", device))
        row(name, duration(on_cpu), duration(on_device), f"{on_cpu / on_device:.1f}x")
