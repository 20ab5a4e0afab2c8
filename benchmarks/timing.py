"""What the benchmarks share: a clock and a table."""

import argparse
import math
import platform
import statistics
import time

import torch
from threadpoolctl import threadpool_limits


def options(description, **others):
    """``others`` are further text options, with their help."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cpu")
    for name, text in others.items():
        parser.add_argument(f"--{name}", default="", help=text)
    chosen = parser.parse_args()
    print(f"{platform.machine()}, {torch.get_num_threads()} threads, torch {torch.__version__}, {chosen.device}\n")
    return chosen


def _once(job):
    start = time.perf_counter()
    job()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def seconds(job, budget=1.5, patience=math.inf):
    """The median of at least three runs after a warm-up run; or that run's time, if it is over ``patience``."""
    if (first := _once(job)) > patience:
        return first
    times = []
    while len(times) < 3 or sum(times) < budget:
        times.append(_once(job))
    return statistics.median(times)


def peer_seconds(job, *limits):
    """A peer gets the better of all BLAS threads and one, since on small inputs its threads can fight."""
    with threadpool_limits(1, user_api="blas"):
        single = seconds(job, *limits)
    return min(single, seconds(job, *limits))


def duration(value):
    return f"{value:.3g} s" if value >= 1 else f"{1e3 * value:.3g} ms"


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def compare(label, ours, peer):
    ours, peer = seconds(ours), peer_seconds(peer)
    row(label, duration(ours), duration(peer), f"{peer / ours:,.1f}x")
