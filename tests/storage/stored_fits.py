"""Fits whose files are kept beside this one. Run it to write those of a new format; never change old ones."""

import sys
from pathlib import Path

import numpy as np
import pyro
import torch
from pyro.distributions import Normal, constraints
from sklearn.base import clone
from torch import nn

import pyro_invariance as inv
from pyro_invariance.storage.files import VERSION

sys.path.insert(0, str(Path(__file__).parents[1]))
from contract_cases import CASES, X, survey

TABLE = survey()


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.Linear(2, 3).requires_grad_(False), nn.Linear(3, 1)

    def forward(self, rows):
        return self.head(self.encoder(rows).tanh())


def new_scm():
    layer = nn.Linear(1, 1)

    def model():
        a, h = pyro.sample("A", Normal(0.0, 1.0)), pyro.sample("H", Normal(0.0, 1.0))
        x = pyro.sample("X", Normal(pyro.param("a", torch.tensor(1.0)) * a + h, 0.5))
        scale = pyro.param("scale", torch.tensor(1.0), constraint=constraints.positive)
        pyro.sample("Y", Normal(layer(x[..., None])[..., 0] + h, scale))

    return inv.SCM(model, ["H"])


def _trained(network, y, **settings):
    return inv.Trainer(weight=1, progress=False, **settings).fit(network, TABLE[X], y, TABLE["site"])


def _in_model(*roles):
    scm = new_scm()
    return inv.Trainer(progress=False).fit_scm(scm, new_scm().sample(300, seed=0), *roles)


def _estimator(case):
    return lambda: case.fit(clone(case.model), case.arguments()), None, lambda one: case.predict(one, case.arguments())


def _predicted(fit):
    return fit.predict(TABLE[X])


# By name: how to fit, what to pass to load, and what to ask of the result.
FITS = {name: _estimator(case) for name, case in CASES.items()} | {
    "layers": (
        lambda: _trained(nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, 1)), TABLE["w"]),
        None,
        _predicted,
    ),
    "own network": (lambda: _trained(Own(), TABLE["confounded"]), Own, _predicted),
    "classifier": (
        lambda: _trained(nn.Linear(2, 3), TABLE["site"], loss="multinomial"),
        None,
        lambda fit: fit.predict_proba(TABLE[X]),
    ),
    "equation": (lambda: _in_model("Y", "A"), new_scm, lambda fit: fit.predict([0.0, 1.0])),
    "whole model": (_in_model, new_scm, lambda fit: np.array([one.item() for one in fit.params.values()])),
}

if __name__ == "__main__":
    folder, answers = Path(__file__).parent / f"version{VERSION}", {}
    folder.mkdir()
    for name, (make, _, ask) in FITS.items():
        torch.manual_seed(0)
        inv.save(fit := make(), folder / f"{name.replace(', ', '_').replace(' ', '_')}.inv")
        answers[name] = np.asarray(ask(fit), dtype=float)[-20:]
    np.savez(folder / "answers.npz", **answers)
