"""The demo: from a Pyro model to the predictor with the least worst-case risk."""

from __future__ import annotations

import argparse
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn

from pyro_invariance import SCM, HSICPenalty, Risk, Trainer, plot_risk, zoo
from pyro_invariance.inputs.seeding import seeded
from pyro_invariance.report.summary import text_table

ROWS = 10_000
LEVELS = (0.0, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0)


def causal_function(X: Tensor) -> Tensor:
    return X[:, 0] + 2 * torch.sin(X[:, 0]) + X[:, 1]


def compare(seed: int) -> dict[str, Risk]:
    scm = SCM(zoo.underidentified_nonlinear, hidden=["H1", "H2"])
    data = scm.sample(ROWS, seed=seed)
    print("The model (H1 and H2 are hidden; one instrument, two predictors):")
    for site, parents in scm.graph.items():
        if parents:
            print(f"  {site} <- {', '.join(parents)}")
    print(f"Training on {ROWS:,} rows, in which A runs from {data['A'].min():.1f} to {data['A'].max():.1f}.\n")

    with seeded(seed):
        network = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1))
    training = {"X1": data["X1"], "X2": data["X2"]}, data["Y"], data["A"]
    least_squares = Trainer(weight=0, seed=seed).fit(network, *training)
    invariant = Trainer(HSICPenalty(), seed=seed).fit(network, *training)
    print(invariant.summary(), end="\n\n")

    models = {"least squares": least_squares, "causal function": causal_function, "ours": invariant}
    interventions = [{"A": level} for level in LEVELS]
    return {name: scm.risk(model, "Y", ["X1", "X2"], interventions) for name, model in models.items()}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m pyro_invariance", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--figure", type=Path, default=Path("risk_under_intervention.png"))
    options = parser.parse_args(arguments)

    risks = compare(options.seed)
    rows = [["Mean squared error", *risks]]
    for position, level in enumerate(LEVELS):
        rows.append([f"do(A = {level})", *(f"{risk.values[position]:.2f}" for risk in risks.values())])
    rows.append(["worst case", *(f"{risk.worst:.2f}" for risk in risks.values())])
    print(text_table(rows))
    print(f"\nLeast worst-case risk: {min(risks, key=lambda name: risks[name].worst)}.")

    if find_spec("matplotlib") is None:
        print("Install matplotlib to get this table as a figure.")
        return
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    plot_risk(LEVELS, risks, xlabel="a in do(A = a)", ax=figure.subplots())
    figure.savefig(options.figure, dpi=130)
    print(f"Figure saved to {options.figure.resolve()}")


if __name__ == "__main__":
    main()
