"""Time, peak memory and error as the rows grow. Each fit runs in a fresh process, so that its peak is its own."""

import multiprocessing
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from designs import draw
from timing import duration, header, options, row

import pyro_invariance as inv


def measured(model, rows):
    start = time.perf_counter()
    model.fit(*rows)
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def network(n, seed, device):
    problem, model = draw("deepgmm-sin", seed, n), inv.HSICX(goal="causal", device=device, progress=False)
    return *measured(model, problem.rows), problem.score(model.predict)


def on_disk(model, path):
    columns = np.load(path, mmap_mode="r")
    return measured(model, (columns[:, 0], columns[:, 1], columns[:, 2]))


def write_rows(path, n):
    a, h, e = np.random.default_rng(0).standard_normal((3, n), dtype=np.float32)
    np.save(path, np.column_stack([a + h, 2 * a + 3 * h + e, a]))


if __name__ == "__main__":
    device = options(__doc__).device
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        header("rows", "time", "peak memory", "error")
        for n in (10_000, 100_000, 1_000_000):
            results = [pool.submit(network, n, seed, device).result() for seed in range(7000, 7003)]
            times, peaks, errors = zip(*results, strict=True)
            row(f"{n:,}", duration(statistics.mean(times)), f"{max(peaks):.0f} MB", f"{statistics.mean(errors):.1e}")
        header("10,000,000 rows, memory-mapped float32", "time", "peak memory")
        with tempfile.TemporaryDirectory() as folder:
            pool.submit(write_rows, path := Path(folder) / "rows.npy", 10_000_000).result()
            for model in (inv.PULSE(), inv.NILE(), inv.HSICX("linear", progress=False)):
                seconds, peak = pool.submit(on_disk, model.set_params(device=device), path).result()
                row(type(model).__name__, duration(seconds), f"{peak:.0f} MB")
