"""The test error of classifiers in a new environment. The seeds were not used in tuning."""

import warnings

import numpy as np
import torch
from classification_designs import child_of_the_label, coloured_digits, shortcuts
from timing import header, row
from torch import nn

import pyro_invariance as inv

SEEDS = range(100, 105)


def trained(network, **settings):
    def fit(X, y, environments):
        return inv.Trainer(loss="logistic", progress=False, **settings).fit(network(X.shape[1]), X, y, environments)

    return fit


def linear(width):
    return nn.Linear(width, 1)


def mlp(width):
    return nn.Sequential(nn.Linear(width, 32), nn.ReLU(), nn.Linear(32, 1))


METHODS = {
    "ordinary, linear": trained(linear, weight=0),
    "`Trainer`, linear": trained(linear),
    "`Trainer`, network": trained(mlp),
    "`ShiftRobustClassifier`": lambda *rows: inv.ShiftRobustClassifier().fit(*rows),
}
DESIGNS = {
    "a child of the label (oracle 0.21)": child_of_the_label,
    "shortcuts in six environments (oracle 0.013)": lambda rng: shortcuts(rng, 2000),
    "coloured digits (colour-blind 0.27)": coloured_digits,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    header("design", *METHODS)
    for name, design in DESIGNS.items():
        errors = []
        for seed in SEEDS:
            torch.manual_seed(seed)
            training, (X, y) = design(np.random.default_rng(seed))
            errors.append([np.mean(fit(*training).predict(X) != y) for fit in METHODS.values()])
        row(name, *(f"{mean:.3f}" for mean in np.mean(errors, 0)))
