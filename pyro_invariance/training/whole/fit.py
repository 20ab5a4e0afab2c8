"""What learning a whole model returns."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from pyro_invariance.inputs.containers import column_names
from pyro_invariance.inputs.seeding import resolve_seed
from pyro_invariance.inputs.settings import require_count, require_known, require_number
from pyro_invariance.report.figures import plot_quantiles
from pyro_invariance.report.summary import Cells, Summary, describe_rows, summarise
from pyro_invariance.scm.observations import count_rows, read_observations, repeat
from pyro_invariance.stats.intervals import Effect, with_interval
from pyro_invariance.stats.outcomes import MEANINGS, NotIdentifiedWarning, Status
from pyro_invariance.training.checks import IDENTIFICATION, Check
from pyro_invariance.training.fit import Fit
from pyro_invariance.training.plan import PlanTable
from pyro_invariance.training.whole.goodness import SiteComparison
from pyro_invariance.training.whole.questions import DRAWS, Questions, World

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Do = Mapping[str, Any]
_MEANINGS = MEANINGS | {
    "invariant": "Rows simulated from the model look like the observed ones, and have the invariance that the graph "
    "implies. That cannot show that the graph is right.",
    "rejected": "The model cannot reproduce the data, so its answers are not to be trusted.",
}
_MOST_SHOWN = 4
"""The entries of a parameter in the summary."""
_LEAST_DRAWS_PER_ROW = 16


@dataclass(frozen=True, eq=False, repr=False)
class ModelFit:
    """A model whose every equation was learnt, and the questions that can be put to it.

    Each question takes interventions as :meth:`SCM.do` does, and draws the observed roots from the training rows. It
    returns an :class:`Effect`, whose interval holds the errors of estimation and of simulation. That interval is
    infinite, with a warning, if the data do not determine the answer. It is NaN after the energy score.

    Attributes
    ----------
    status : "invariant", "rejected" or "not_converged"
    checks : tuple
        "distributions", "invariance" and "identification", each with ``passed``, ``p_value`` and ``explanation``.
    params : dict
        The learnt parameters by name. A hidden site's sign and scale are often arbitrary, and so are its coefficients.
    log_likelihood : float or None
        Of the observed sites, given the roots that have no parameters.
    plan : mapping
        How the model was learnt, and why.
    response_fit : Fit or None
        With ``rest="likelihood"``, the fit of the response's function by invariance.
    """

    status: Status
    checks: tuple[Check, ...]
    params: Mapping[str, Tensor]
    log_likelihood: float | None
    plan: PlanTable
    response_fit: Fit | None
    n_rows: int
    n_dropped: int
    _comparisons: tuple[SiteComparison, ...]
    _notes: tuple[str, ...]
    _questions: Questions

    def sample(self, n: int, do: Do | None = None, seed: int | None = 0) -> dict[str, Tensor]:
        """As :meth:`SCM.sample`, with the observed roots drawn from the training rows."""
        ask, n, seed = self._questions, require_count("n", n), resolve_seed(seed)
        worlds, roots = [ask.scm.do(do or {})], ask.roots_for(n, seed)
        values = ask.at(ask.uncertainty.point, worlds, roots, n, seed, lambda world: world.values)
        return {name: values[name] for name in ask.scm.observed}

    def mean(self, site: str, do: Do | None = None, *, alpha: float = 0.05) -> Effect:
        """The mean of a site under an intervention."""
        site = self._site(site)
        return self._answer(lambda world: world.expected(site).mean(0), [do or {}], alpha)

    def quantile(self, site: str, q: Any, do: Do | None = None, *, alpha: float = 0.05) -> Effect:
        """One or several quantiles of a site under an intervention."""
        site, levels = self._site(site), np.asarray(q, dtype=float)
        if not ((levels > 0) & (levels < 1)).all():
            raise ValueError(f"q must lie strictly between 0 and 1, but got {q!r}.")
        nearby = levels[..., None] + np.minimum(levels, 1 - levels)[..., None] * np.linspace(-0.3, 0.3, 201)

        def at(world: World, where: np.ndarray) -> Tensor:
            ordered = world.values[site].double().sort(0).values
            return ordered[torch.as_tensor(where * len(ordered), device=ordered.device).long()]

        def smooth(world: World) -> Tensor:
            return at(world, nearby).mean(levels.ndim)

        return self._answer(lambda world: at(world, levels), [do or {}], alpha, smooth=smooth)

    def probability(
        self, event: Callable[[Mapping[str, Tensor]], Any], do: Do | None = None, *, alpha: float = 0.05
    ) -> Effect:
        """That of an event under an intervention, such as ``lambda rows: rows["Y"] > 0``."""
        if not callable(event):
            raise ValueError(f'event must be a function such as lambda rows: rows["Y"] > 0, but got {event!r}.')
        found = self._answer(lambda world: torch.as_tensor(event(world.values)).double().mean(0), [do or {}], alpha)
        return Effect(*(np.clip(part, 0, 1) for part in found))

    def average_effect(self, before: Do, after: Do, response: str | None = None, *, alpha: float = 0.05) -> Effect:
        """The change in the mean of ``response``, by default the last observed site, between two interventions."""
        site = self._site(response)
        return self._answer(lambda a, b: (b.expected(site) - a.expected(site)).mean(0), [before, after], alpha)

    def effect(
        self, before: Do, after: Do, response: str | None = None, *, given: Any = None, alpha: float = 0.05
    ) -> Effect:
        """As :meth:`average_effect`, for each row of the table ``given``, whose sites are held at its values.

        For roots, such as a person's age, that is the conditional effect.
        """
        if given is None:
            return self.average_effect(before, after, response, alpha=alpha)
        site, scm = self._site(response), self._questions.scm
        names = column_names(given, "given")
        require_known("given", names, [name for name in scm.observed if name not in (site, *before, *after)])
        rows = read_observations(scm.program, given, names).values
        count = count_rows(rows)
        held = repeat(rows, draws := max(_LEAST_DRAWS_PER_ROW, DRAWS // count))

        def by_row(first: World, second: World) -> Tensor:
            return (second.expected(site) - first.expected(site)).unflatten(0, (count, draws)).mean(1)

        return self._answer(by_row, [{**held, **before}, {**held, **after}], alpha, n=count * draws)

    def _site(self, name: str | None) -> str:
        observed = self._questions.scm.observed
        require_known("response", [name := name or observed[-1]], observed, "observed site")
        return name

    def _answer(self, statistic: Callable[..., Tensor], worlds: list[Do], alpha: float, **options: Any) -> Effect:
        require_number("alpha", alpha, below=1)
        if any(not check.passed and check.name != IDENTIFICATION for check in self.checks):
            raise ValueError(f"{self.conclusion} To simulate from it all the same, use sample(n, do).")
        estimate, variance = self._questions.ask(statistic, worlds, **options)
        if variance.isinf().any():
            message = "The data do not identify this: fits that are equally good disagree about it."
            warnings.warn(message, NotIdentifiedWarning, stacklevel=3)
        return Effect(*(part.cpu().numpy()[()] for part in with_interval(estimate, variance, alpha)))

    @property
    def conclusion(self) -> str:
        """The status in words."""
        return " ".join([_MEANINGS[self.status], *(check.explanation for check in self.checks if not check.passed)])

    def summary(self) -> Summary:
        """The checks, the parameters, and each site in the observed and in simulated rows."""
        facts = {
            "status": self.status,
            "method": self.plan["method"].choice,
            "rows": describe_rows(self.n_rows, self.n_dropped),
        }
        if self.log_likelihood is not None:
            facts["log likelihood"] = f"{self.log_likelihood:.1f}"
        for check in self.checks:
            p_value = "" if check.p_value is None else f" (p = {check.p_value:.2g})"
            facts[check.name] = ("passed" if check.passed else "failed") + p_value
        values = [(name, _shown(value)) for name, value in self.params.items()]
        sites = [(one.name, *one.means, *one.spreads) for one in self._comparisons]
        tables: list[Cells] = [
            [("parameter", "value"), *values],
            [("site", "mean", "simulated", "sd", "simulated"), *sites],
        ]
        return summarise("Learnt model", facts, tables, [self.conclusion, *self._notes])

    def plot(self, ax: Axes | None = None) -> Axes:
        """Each site's observed quantiles against the simulated ones. A model that fits lies on the diagonal."""
        curves = {
            one.name: (np.array(one.quantiles) - one.means[0]) / one.spreads[0]
            for one in self._comparisons
            if one.spreads[0] > 0
        }
        return plot_quantiles(curves, ax)

    def __repr__(self) -> str:
        return f"ModelFit(status={self.status!r}, method={self.plan['method'].choice!r})"


def _shown(value: Tensor) -> str:
    if value.numel() > _MOST_SHOWN:
        return f"{value.numel()} numbers"
    return ", ".join(f"{number:.4g}" for number in value.flatten().tolist())
