"""Fits that a process group shares. Run as a script with a folder and a rank, each process saves what it got."""

import itertools
import pickle
import sys
from datetime import timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.distributed as dist
from helpers import SummedCovariance, confounded, confounded_rows, mlp
from torch import nn

import pyro_invariance as inv

POINTS = np.linspace(-2, 2, 5)


def shard(n, group):
    """Sorted by the instrument and cut unequally, so that the parts differ in mean, scale and categories."""
    x, y, a = confounded_rows(n)
    table = pd.DataFrame({"x": x, "y": y, "a": a, "w": np.cos(np.arange(n))}).sort_values("a")
    table["band"] = np.array(["low", "middle", "high"])[np.digitize(table["a"], [-1, 1])]
    if group is None:
        return table
    return table[: n // 4] if dist.get_rank() == 0 else table[n // 4 :]


def trained(network, n, controlled=False, **settings):
    def job(group):
        table = shard(n, group)
        torch.manual_seed(dist.get_rank() if group else 0)  # only the first process's network counts
        trainer = inv.Trainer(**settings, progress=False, process_group=group)
        fit = trainer.fit(network(), table["x"], table["y"], table[["a", "band"]], table["w"] if controlled else None)
        return [*fit.predict(POINTS, POINTS if controlled else None), fit.p_value, fit.n_rows]

    return job


def line(width=1):
    return lambda: nn.Linear(width, 1).double()


def estimated(model, n, **arguments):
    def job(group):
        table = shard(n, group)
        extras = {name: function(table) for name, function in arguments.items()}
        instruments = table[["band", "a"] if group and dist.get_rank() else ["a", "band"]]
        model.fit(table["x"], table["y"], instruments, **extras, process_group=group)
        return [*pickle.loads(pickle.dumps(model)).predict(POINTS), model.p_value_, *getattr(model, "std_errors_", [])]

    return job


def mechanism(group):
    torch.manual_seed(0)
    slope, table = nn.Linear(1, 1), shard(36_000, group).rename(columns=str.upper)
    scm = inv.SCM(confounded(lambda x: slope(x[..., None])[..., 0]), "H")
    return inv.Trainer(progress=False, process_group=group).fit_scm(scm, table, "Y", "A").predict(POINTS)


class Waves(nn.Module):
    """Random features, which differ between processes."""

    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", torch.rand(1, 3, dtype=torch.float64))
        self.phases = nn.Parameter(torch.rand(3, dtype=torch.float64), requires_grad=False)

    def forward(self, x):
        return (x @ self.frequencies / 3 + self.phases).sin()


def frozen_features(group):
    torch.manual_seed(dist.get_rank() if group else 0)
    return estimated(inv.HSICX(Waves(), weight=5, progress=False), 600)(group)


def cluster(table):
    return table.index.to_numpy() % 30 + (table["a"].to_numpy() > 1) * 0.5


def by_site(group):
    table = shard(3000, group)
    x, y, a = (table[name] for name in "xya")
    sites = pd.Categorical((table["a"].clip(-2, 2) * 25).round() + 0.0)
    fits = [
        inv.KClass(covariance="robust").fit(x, y, a**3 + table["w"], sites, clusters=clusters, process_group=group)
        for clusters in (None, cluster(table))
    ]
    table = shard(36_000, group)
    trainer = inv.Trainer(inv.HSICPenalty(max_rank=8), weight=50, progress=False, process_group=group)
    torch.manual_seed(0)
    line_fit = trainer.fit(line()(), table["x"], table["y"], pd.Categorical(table["a"].round(1) + 0.0))
    errors = np.concatenate([part for fit in fits for part in (fit.control_coef_, fit.control_std_errors_)])
    return [*errors, *line_fit.predict(POINTS), line_fit.p_value]


# With the tolerance beside one process.
JOBS = {
    "moments": (trained(line(2), 36_000, True, penalty=inv.MomentPenalty()), 1e-4),
    "hsic": (trained(line(), 36_000), 1e-4),
    "hsic given controls": (trained(line(2), 34_000, True, penalty=inv.HSICPenalty(max_rank=8), weight=50), 1e-4),
    "few rows": (trained(mlp, 600), 1e-4),
    "network": (trained(lambda: mlp(1, 6).double(), 36_000, goal="causal"), 0.02),
    "adam": (trained(line(), 36_000, weight=3, lr=0.05, epochs=5, loss=nn.HuberLoss()), 1e-6),
    "minibatches": (
        trained(line(), 36_000, penalty=inv.MomentPenalty(), weight=30, batch_size=3000, lr=0.1, epochs=6),
        0.15,
    ),
    "own penalty": (trained(line(), 36_000, penalty=SummedCovariance(), weight=3), 1e-4),
    "buffers": (trained(lambda: nn.Sequential(Waves(), line(3)()), 600, weight=5), 1e-4),
    "frozen phi": (frozen_features, 1e-4),
    "mechanism": (mechanism, 1e-3),
    "pulse": (estimated(inv.PULSE(), 1000), 1e-8),
    "clusters": (estimated(inv.KClass(), 1000, clusters=cluster, sample_weight=lambda t: t["w"].abs()), 1e-8),
    "anchor": (estimated(inv.AnchorRegression("cv"), 1000, environments=cluster), 1e-8),
    "categories": (by_site, 1e-4),
    "nile": (estimated(inv.NILE(), 36_000), 1e-5),
    "hsicx": (estimated(inv.HSICX("spline", progress=False), 36_000), 0.01),
}


def errors(group):
    """What each process hears when only the second one's input is bad."""
    table, bad = shard(200, group), dist.get_rank() == 1
    x, y, a = table["x"], table["y"], table["a"]
    trainer = inv.Trainer(process_group=group)
    many, calls, faulty = shard(36_000, group), itertools.count(), line()()
    faulty.register_forward_hook(lambda *_: int("late failure") if next(calls) == 30 and bad else None)
    attempts = {
        "late failure": lambda: trainer.fit(faulty, many["x"], many["y"], many["a"]),
        "missing": lambda: inv.PULSE().fit(x, y * (np.nan if bad else 1), a, process_group=group),
        "Their lengths": lambda: trainer.fit(mlp(), x[int(bad) :], y, a),
        "same columns": lambda: inv.NILE().fit(x, y, table[["w" if bad else "a"]], process_group=group),
        "different arguments": lambda: trainer.fit(mlp(), x, y, a, table["w"] if bad else None),
        "network failed": lambda: trainer.fit(mlp(1 + bad), x, y, a),
        "different sizes": lambda: trainer.fit(mlp(1, 4 + bad), x, y, a),
    }
    heard = {}
    for cause, attempt in attempts.items():
        try:
            heard[cause] = repr(attempt())
        except ValueError as error:
            heard[cause] = str(error)
    return heard


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (folder / "store").as_uri(), timedelta(seconds=120), world_size=2, rank=rank)
    results = {"errors": errors(dist.group.WORLD)} | {name: job(dist.group.WORLD) for name, (job, _) in JOBS.items()}
    (folder / f"rank{rank}.pickle").write_bytes(pickle.dumps(results))
    dist.destroy_process_group()
