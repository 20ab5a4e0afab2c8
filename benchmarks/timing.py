"""What the benchmarks share: a clock and a table."""

import argparse
import platform
import statistics
import time

import torch
from threadpoolctl import threadpool_limits


def options(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cpu")
    chosen = parser.parse_args()
    print(f"{platform.machine()}, {torch.get_num_threads()} threads, torch {torch.__version__}, {chosen.device}\n")
    return chosen


def seconds(job, budget=1.5):
    """The median time of a job after one warm-up run, over at least three runs."""
    job()
    times = []
    while len(times) < 3 or sum(times) < budget:
        start = time.perf_counter()
        job()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def duration(value):
    return f"{value:.3g} s" if value >= 1 else f"{1e3 * value:.3g} ms"


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def compare(label, ours, peer):
    """The peer gets the better of all BLAS threads and one, since on small inputs its threads can fight."""
    ours = seconds(ours)
    with threadpool_limits(1, user_api="blas"):
        single = seconds(peer)
    peer = min(single, seconds(peer))
    row(label, duration(ours), duration(peer), f"{peer / ours:,.1f}x")
