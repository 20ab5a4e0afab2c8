"""Default HSICX fits on random, published and hard designs.

To add another release in brackets, run ``git worktree add ../baseline <commit>``, and pass ``--baseline ../baseline``.
Each fit gets one thread, and its time is that of the processor.
"""

import inspect
import multiprocessing
import os
import sys
import time
import warnings

import hard_designs
import numpy as np
import pandas as pd
import random_designs
import torch
from threadpoolctl import threadpool_limits
from timing import duration, header, options, row

FIRST_SEED = 10_000
RANDOM_DESIGNS, PUBLISHED_DRAWS = 400, 40


def use_release(path):
    """Workers import the package only after this."""
    sys.path[:0] = [path] if path else []
    torch.set_num_threads(1)
    threadpool_limits(1)
    warnings.simplefilter("ignore")


def timed_fit(rows, phi, goal, clusters=None, **settings):
    from pyro_invariance import HSICX

    takes_clusters = "clusters" in inspect.signature(HSICX.fit).parameters
    model, start = HSICX(phi, goal, progress=False, **settings), time.process_time()
    model.fit(*rows, **({"clusters": clusters} if takes_clusters else {}))
    return model, {"time": time.process_time() - start, "rejected": model.status_ == "rejected"}


def on_random(seed):
    design = random_designs.draw(seed)
    rows = design.X, design.y, design.instruments, design.controls
    model, result = timed_fit(rows, design.phi, "causal", design.clusters)
    result["error"] = design.error(model.predict)
    if not result["rejected"]:
        *settings, truth = design.contrasts()
        _, lower, upper = model.effect(*settings)
        result["covers"] = np.mean((lower <= truth) & (truth <= upper))
    least_squares, _ = timed_fit(rows, design.phi, "causal", weight=0)
    result["harms"] = not result["rejected"] and result["error"] > 1.001 * design.error(least_squares.predict)
    return result | design.traits


def beside_least_squares(name, rows, phi, goal, error):
    model, result = timed_fit(rows, phi, goal)
    least_squares, _ = timed_fit(rows, phi, goal, weight=0)
    return result | {"design": name, "error": error(model.predict), "least squares": error(least_squares.predict)}


def on_published(name, seed):
    from designs import draw

    problem = draw(name, seed)
    return beside_least_squares(name, problem.rows, problem.phi, problem.goal, problem.score)


def on_hard(name, seed):
    task = hard_designs.TASKS[name][0](np.random.default_rng(seed))
    return beside_least_squares(name, (task.X, task.y, task.instruments, task.controls), "mlp", "causal", task.error)


def attempt(job, *arguments):
    try:
        return job(*arguments)
    except ValueError as error:
        print(f"{job.__name__}{arguments} raised: {error}")
        return {}


def run(job, cases, releases):
    """A frame of results for each release, on the cases that all of them finish."""
    frames = []
    for path in releases:
        with multiprocessing.get_context("spawn").Pool(os.cpu_count(), use_release, [path]) as pool:
            frames.append(pd.DataFrame(pool.starmap(attempt, [(job, *case) for case in cases], 1)))
    finished = np.all([frame["error"].notna() for frame in frames], axis=0)
    return [frame[finished] for frame in frames]


def cell(frames, rows, column, show, average=np.mean):
    """Ours, then the baseline's in brackets."""
    ours, *others = (show(average(frame.loc[rows, column].dropna().astype(float))) for frame in frames)
    return " ".join([ours, *(f"({other})" for other in others)])


def geometric_mean(values):
    return np.exp(np.log(values).mean())


def report_random(frames):
    header("family", "designs", "error", "rejected", "worse than least squares", "intervals cover", "mean time")
    ours = frames[0]
    families = {f"{trait}: {kind}": rows.index for trait in random_designs.TRAITS for kind, rows in ours.groupby(trait)}
    for name, rows in {"all": ours.index, **families}.items():
        error = cell(frames, rows, "error", "{:.2g}".format, geometric_mean)
        shares = [cell(frames, rows, column, "{:.1%}".format) for column in ("rejected", "harms", "covers")]
        row(name, len(rows), error, *shares, cell(frames, rows, "time", duration))


def report_by_design(frames):
    header("design", "data sets", "mean error", "of least squares", "rejected", "mean time")
    for name, rows in frames[0].groupby("design", sort=False).groups.items():
        errors = [cell(frames, rows, column, "{:.4g}".format) for column in ("error", "least squares")]
        rejected = cell(frames, rows, "rejected", "{:.0f}".format, sum)
        row(name, len(rows), *errors, rejected, cell(frames, rows, "time", duration))


def seeds(count):
    return range(FIRST_SEED, FIRST_SEED + count)


def main():
    from designs import AUTHORS, MMR_IV

    chosen = options(__doc__, baseline="a checkout of another release", only="random, published or hard")
    releases = ["", chosen.baseline] if chosen.baseline else [""]
    if chosen.only in ("", "random"):
        report_random(run(on_random, [(seed,) for seed in seeds(RANDOM_DESIGNS)], releases))
    if chosen.only in ("", "published"):
        # The errors of linear fits have long tails, and the fits are quick.
        counts = {name: PUBLISHED_DRAWS * (10 if name.startswith("linear") else 1) for name in [*AUTHORS, *MMR_IV]}
        report_by_design(run(on_published, [(name, seed) for name in counts for seed in seeds(counts[name])], releases))
    if chosen.only in ("", "hard"):
        cases = [(name, seed) for name, (_, count) in hard_designs.TASKS.items() for seed in seeds(count)]
        report_by_design(run(on_hard, cases, releases))


if __name__ == "__main__":
    main()
