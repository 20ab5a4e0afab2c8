"""Coverage of HSICX's 95% confidence sets, effect intervals and plotted bands."""

import warnings

import matplotlib.pyplot as plt
import numpy as np
import torch
from designs import draw
from timing import header, options, row

import pyro_invariance as inv


def one_coefficient(name):
    return lambda seed: (draw(name, seed).rows, "linear", -2.0)


def square(seed):
    """Two coefficients and one binary instrument."""
    rng = np.random.default_rng(seed)
    a, (h, e, f) = rng.integers(2, size=1000), rng.normal(size=(3, 1000))
    x = h + 2 * a + e * (1 + a)
    return (x, x - 0.5 * x**2 + h + f / 2, a), lambda X: torch.cat([X, X**2], 1), 1.0


def second_predictor(strength):
    def make(seed):
        a, b, h, e, f, g = np.random.default_rng(seed).normal(size=(6, 1000))
        X = np.column_stack([a + h + e, strength * a + h + f])
        return (X, X.sum(1) + 2 * h + g, np.column_stack([a, b])), "linear", 1.0

    return make


def sets(device):
    header("design", "`conf_set` covers", "bounded", "median length")
    designs = {
        "linear-gaussian-0": one_coefficient("linear-gaussian-0"),
        "linear-binary-0.4": one_coefficient("linear-binary-0.4"),
        "x and x², one binary instrument": square,
        "a second, confounded predictor that A does not move": second_predictor(0.0),
        "the same, barely moved": second_predictor(0.1),
    }
    for name, make in designs.items():
        covered, lengths = [], []
        for rows, phi, truth in map(make, range(7000, 7200)):
            model = inv.HSICX(phi, "causal", device=device, progress=False).fit(*rows)
            intervals = model.conf_set(model.coef_names_[0])
            covered.append(any(low <= truth <= high for low, high in intervals))
            lengths.append(sum(high - low for low, high in intervals))
        row(name, f"{np.mean(covered):.1%}", f"{np.isfinite(lengths).mean():.0%}", f"{np.median(lengths):.2f}")


def curves(device):
    header("design", "phi", "not rejected", "`effect` covers", "band covers")
    for name, phi, count in [
        ("linear-gaussian-0", "linear", 200),
        ("linear-binary-0.4", "linear", 200),
        ("neural-gaussian-0.5", "spline", 60),
        ("neural-gaussian-0.5", "mlp", 60),
        ("neural-binary-1", "spline", 60),
        ("neural-binary-1", "mlp", 60),
        ("deepgmm-sin", "spline", 60),
    ]:
        effects, bands = [], []
        for problem in (draw(name, seed) for seed in range(7000, 7000 + count)):
            model = inv.HSICX(phi, "causal", device=device, progress=False).fit(*problem.rows)
            if model.status_ == "rejected":
                continue
            before, after = problem.rows[0][:200, 0].chunk(2)
            _, lower, upper = model.effect(before, after)
            truth = problem.f(after) - problem.f(before)
            effects.append(float(((lower <= truth) & (truth <= upper)).float().mean()))
            (outline,) = model.plot().collections[0].get_paths()
            bands.append(outline.contains_points(torch.stack([after, problem.f(after)], 1)).mean())
            plt.close()
        row(name, phi, f"{len(effects)} of {count}", f"{np.mean(effects):.1%}", f"{np.mean(bands):.1%}")


if __name__ == "__main__":
    device = options(__doc__).device
    warnings.simplefilter("ignore", inv.NotInvariantWarning)
    sets(device)
    curves(device)
