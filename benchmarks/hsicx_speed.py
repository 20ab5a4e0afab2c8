"""A whole HSICX fit on 1,000 rows, beside the paper's recipe in bare PyTorch."""

import time
import warnings

import hsicx_recipe
import torch
from designs import AUTHORS, draw
from timing import duration, header, options, row

import pyro_invariance as inv

if __name__ == "__main__":
    device = options(__doc__).device
    warnings.simplefilter("ignore", inv.NotInvariantWarning)
    torch.manual_seed(0)
    header("design", "ours", "recipe", "ratio")
    for name in list(AUTHORS)[:5]:
        times = []
        for seed in (7000, 7000, 7001, 7002):  # the first warms up
            problem, start = draw(name, seed), time.perf_counter()
            inv.HSICX(problem.phi, problem.goal, device=device, progress=False).fit(*problem.rows)
            middle = time.perf_counter()
            hsicx_recipe.fit(name, problem.phi, *problem.rows)
            times.append((middle - start, time.perf_counter() - middle))
        ours, peer = torch.tensor(times[1:]).median(0).values.tolist()
        row(name, duration(ours), duration(peer), f"{peer / ours:.1f}x")
