"""How well CausalKinetiX ranks the species of the Maillard network, what its support means, and its rates."""

import numpy as np
from sklearn.linear_model import lars_path
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import PolynomialFeatures, scale
from timing import header, options, row

import pyro_invariance as inv

SPECIES = inv.zoo.maillard().species
SEEDS = range(10_000, 10_220)


def shuffled_study(seed):
    """Each species is the target in turn, with noise of 1% to 10% of the range."""
    rng = np.random.default_rng([seed, 1])
    study = inv.zoo.maillard_study(SPECIES[seed % len(SPECIES)], noise=rng.uniform(0.01, 0.1), seed=seed)
    return study, {str(name): study.data[name] for name in rng.permutation(list(study.data))}


def lasso(data, target):
    """Species in the order in which they enter a lasso of the target's steps on the terms' integrals."""
    names, expansion = [name for name in data if name in SPECIES], PolynomialFeatures(2, include_bias=False)
    terms = expansion.fit_transform(np.column_stack([data[name] for name in names]))
    gaps = np.diff(data["time"])
    integrals, steps = (gaps[:, None] * (terms[1:] + terms[:-1]))[gaps > 0], np.diff(data[target])[gaps > 0]
    active = lars_path(scale(integrals), scale(steps), method="lasso", max_iter=150)[2] != 0
    entry = np.where(active.any(1), active.argmax(1), np.inf)
    return [names[i] for i in np.argsort([entry[powers > 0].min() for powers in expansion.powers_.T], kind="stable")]


def rates(device):
    header("noise", "median fitted rate over the true one", "95% intervals cover")
    for noise in (0.02, 0.05, 0.1):
        ratios, covered = [], []
        for seed in SEEDS[:60]:
            study = inv.zoo.maillard_study("Amadori", noise=noise, seed=seed)
            fit = inv.CausalKinetiX(models=[list(study.law)], device=device).fit(study.data, study.target)
            truth = np.array([study.law[term] for term in fit.best_terms_])
            lower, upper = fit.conf_int().T
            ratios.extend(fit.coef_ / truth)
            covered.extend((lower <= truth) & (truth <= upper))
        row(f"{noise:.0%}", f"{np.median(ratios):.2f}", f"{np.mean(covered):.0%}")


def rankings(device):
    published = inv.CausalKinetiX(criterion="absolute", ranking="hypergeometric", device=device)
    areas, supports = {}, []
    for study, data in map(shuffled_study, SEEDS):
        fit = inv.CausalKinetiX(device=device).fit(data, study.target)
        supports += [(support, name in study.parents) for name, support in fit.variable_support_.items()]
        orders = {
            "defaults": fit.variable_ranking_,
            "published score and ranking": published.fit(data, study.target).variable_ranking_,
            "lasso": lasso(data, study.target),
        }
        for method, ranking in orders.items():
            area = roc_auc_score([name in study.parents for name in ranking], -np.arange(len(ranking)))
            areas.setdefault(method, []).append(area)

    header("method", "mean AUROC", "standard error", "perfect rankings")
    for method, values in areas.items():
        error = np.std(values) / np.sqrt(len(values))
        row(method, f"{np.mean(values):.3f}", f"{error:.3f}", f"{np.isclose(values, 1).mean():.0%}")

    header("support", "species", "true parents")
    support, parent = np.array(supports).T
    for band, label in enumerate(["under 10%", "10% to 50%", "50% to 90%", "90% to 99%", "99% or more"]):
        inside = np.digitize(support, [0.1, 0.5, 0.9, 0.99]) == band
        row(label, inside.sum(), f"{parent[inside].mean():.0%}")


if __name__ == "__main__":
    device = options(__doc__).device
    rankings(device)
    rates(device)
