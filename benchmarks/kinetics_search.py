"""How often the guided search of CausalKinetiX recovers the exact law of `zoo.large_study`."""

import sys

import numpy as np
from timing import header, options, row

import pyro_invariance as inv

PROBLEMS = {30: 30, 60: 30, 120: 30, 411: 20}

if __name__ == "__main__":
    device = options(__doc__).device
    header("predictors", "models", "exact law", "not found", "outscored", "median sweeps")
    for predictors, problems in PROBLEMS.items():
        outcomes, sweeps = [], []
        for seed in range(20_000, 20_000 + problems):
            study = inv.zoo.large_study(predictors, seed=seed)
            fit = inv.CausalKinetiX(factors=["Y", "Z"], device=device, progress=False).fit(study.data, "Y")
            truth = inv.CausalKinetiX(models=[list(study.law)], device=device).fit(study.data, "Y")
            # A miss is the search's fault if the true law scores better than what was returned, and else the score's.
            miss = "not found" if truth.models_[0].score < fit.models_[0].score else "outscored"
            outcomes.append("exact" if set(fit.best_terms_) == set(study.law) else miss)
            sweeps.append(fit.n_sweeps_)
            print(f"{predictors} predictors, seed {seed}: {outcomes[-1]} after {sweeps[-1]:,} sweeps", file=sys.stderr)
        exact, *misses = map(outcomes.count, ("exact", "not found", "outscored"))
        row(predictors, f"{fit.n_models_:.1e}", f"{exact} of {problems}", *misses, f"{np.median(sweeps):,.0f}")
