"""The summary of a fit."""

from __future__ import annotations

from typing import Any

from pyro_invariance.inputs.table import listed
from pyro_invariance.report.summary import Summary, describe_rows, summarise

SHOWN_MODELS, SHOWN_SPECIES = 5, 12


def describe(fit: Any) -> Summary:
    """Of a fitted :class:`CausalKinetiX`."""
    best, (n_rows, n_runs) = fit.models_[0], fit._sizes
    search = "exhaustive" if fit.exhaustive_ else f"not exhaustive: {fit.n_scored_:,} scores"
    facts = {
        "target": best.target,
        "status": fit.status_,
        "rows": describe_rows(n_rows, fit.n_dropped_),
        "runs": f"{n_runs} in {len(best.experiment_scores)} experiments",
        "models": f"{fit.n_models_:,}",
        "search": search + (f" from {fit.n_sweeps_:,} sweeps" if fit.n_sweeps_ else ""),
    }
    models = [("law", f"{fit.criterion} score"), *((model, model.score) for model in fit.models_[:SHOWN_MODELS])]
    names = [" * ".join(term) or "constant" for term in best.terms]
    rates = [("term of the best law", "rate", "2.5%", "97.5%"), *zip(names, fit.coef_, *fit.conf_int().T, strict=True)]
    species: list[tuple[Any, ...]] = [
        ("species", "weight" if fit.ranking == "weighted" else "tail", "support", "ranks")
    ]
    for name in fit.variable_ranking_[:SHOWN_SPECIES]:
        low, high = fit.variable_rank_intervals_[name]
        species.append((name, fit.variable_scores_[name], f"{fit.variable_support_[name]:.0%}", f"{low} to {high}"))
    notes = [
        "Lower scores are better. Support is how often the best law uses a species when the experiments are "
        "resampled, and its ranks cover 90% of those resamples. None of these numbers is a test."
    ]
    if not fit.exhaustive_:
        notes.append("Not every model was scored, so a better one may exist. A larger budget searches further.")
    if derived := [name for name in fit.predictor_.integrator.following if name != best.target]:
        notes.append(f"Predictions compute {listed(derived)} from the predicted {best.target}.")
    return summarise("CausalKinetiX", facts, [models, rates, species], notes)
