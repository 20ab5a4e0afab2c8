"""HSICX with its defaults on the published designs, beside published figures and the paper's recipe."""

import statistics
import warnings

import hsicx_recipe
import torch
from designs import AUTHORS, MMR_IV, draw
from timing import header, options, row

import pyro_invariance as inv

SEEDS = range(7000, 7040)
RECIPE_SEEDS = SEEDS[:20]


def mean_and_error(scores):
    return f"{statistics.mean(scores):.3g} ± {statistics.stdev(scores) / len(scores) ** 0.5:.1g}"


def ours(problem, device):
    return problem.score(inv.HSICX(problem.phi, problem.goal, device=device, progress=False).fit(*problem.rows).predict)


def against_published(figures, device):
    header("design", "ours", "published", "ratio", "ours on the first 20")
    ratios = []
    for name, figure in figures.items():
        scores = [ours(draw(name, seed), device) for seed in SEEDS]
        ratios.append(statistics.mean(scores) / figure)
        row(name, mean_and_error(scores), f"{figure:.3g}", f"{ratios[-1]:.2f}", mean_and_error(scores[:20]))
    row("geometric mean", "", "", f"{statistics.geometric_mean(ratios):.2f}", "")


def recipe():
    header("design", "the recipe on the first 20")
    for name in AUTHORS:
        torch.manual_seed(0)
        problems = [draw(name, seed) for seed in RECIPE_SEEDS]
        row(name, mean_and_error([one.score(hsicx_recipe.fit(name, one.phi, *one.rows)) for one in problems]))


if __name__ == "__main__":
    device = options(__doc__).device
    warnings.simplefilter("ignore", inv.NotInvariantWarning)
    against_published(AUTHORS, device)
    against_published(MMR_IV, device)
    recipe()
