"""From a Pyro model: are the instruments valid, what do they identify, and which estimator fits?"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pyro_invariance.inputs.seeding import resolve_seed
from pyro_invariance.inputs.settings import as_names, require_count
from pyro_invariance.report.summary import Report, Summary, summarise
from pyro_invariance.scm.equations import Equations
from pyro_invariance.scm.experiments import Experiments, Roles
from pyro_invariance.scm.graph import Graph, ancestors, open_path, read_graph
from pyro_invariance.scm.model import SCM, require_scm
from pyro_invariance.stats.linear.diagnosis import diagnose, directions_table

# Simulated rows are cheap, so the rank tests can afford to raise almost no false alarms.
_RANK_LEVEL = 1e-4
_GRAPH_ROWS = 20_000


@dataclass(frozen=True, eq=False, repr=False)
class Identification(Report):
    """The result of :func:`identify`. It prints in words.

    Attributes
    ----------
    reasons : dict
        Why each invalid instrument is invalid.
    equation : str
        The moment condition that valid instruments give for a linear effect.
    rank : int
        Of the instruments' covariance with the predictors, given the controls.
    unidentified_directions : shape (d - rank, d)
        Orthonormal changes of the coefficients that leave the equation true, up to simulation error.
    identified_by_independence : bool or None
        Whether asking for an independent residual pins down a linear effect. None if simulation could not tell.
    linear_effect : bool or None
        Whether the response is linear in the predictors, plus noise that they do not touch.
    """

    names: tuple[str, ...]
    reasons: Mapping[str, str]
    equation: str
    rank: int
    unidentified_directions: np.ndarray
    identified_by_independence: bool | None
    linear_effect: bool | None
    notes: Sequence[str]

    @property
    def valid_instruments(self) -> bool:
        return not self.reasons

    @property
    def invalid_instruments(self) -> list[str]:
        return list(self.reasons)

    @property
    def identified(self) -> bool:
        """Whether the rank is full. That identifies the effect only if the instruments are also valid."""
        return self.rank == len(self.names)

    @property
    def recommendation(self) -> str:
        if not self.valid_instruments:
            return (
                "Drop the invalid instruments, or add controls that block their paths. As they stand, only "
                "AnchorRegression with a finite gamma applies, and only to prediction under shifts."
            )
        if self.linear_effect is False:
            return (
                "The effect is not linear with additive noise, so the rank describes only a linear approximation. "
                "Use HSICX, or Trainer with a network, if the hidden causes add to the response; or ControlFunction "
                "if the instruments only shift and scale continuous predictors."
            )
        if self.identified:
            return 'The effect is identified. Use KClass("liml") to estimate it, or PULSE to predict.'
        if self.identified_by_independence:
            return 'Moments do not identify the effect, but independence does. Use HSICX("linear", goal="causal").'
        return (
            "Moments do not identify the effect. Use PULSE, AnchorRegression or ControlFunction for the most "
            "predictive invariant model, which has the least worst-case risk under interventions on the instruments."
        )

    def summary(self) -> Summary:
        words = {True: "yes", False: "no", None: "could not tell"}
        facts = {
            "valid instruments": words[self.valid_instruments],
            "identifying equation": self.equation,
            "rank": f"{self.rank} of {len(self.names)}",
            "identified by moments": words[self.identified and self.valid_instruments],
            "identified by independence": words[self.identified_by_independence],
        }
        invalid = [f"{name} is not a valid instrument: {reason}." for name, reason in self.reasons.items()]
        tables = directions_table(self.names, self.unidentified_directions)
        return summarise("Identification", facts, tables, [*invalid, self.recommendation, *self.notes])


def identify(
    scm: SCM,
    response: str,
    predictors: str | Sequence[str],
    instruments: str | Sequence[str],
    controls: str | Sequence[str] | None = None,
    *,
    graph: Graph | None = None,
    n: int = 200_000,
    seed: int | None = 0,
) -> Identification:
    """Say what the instruments of a model can identify, at its present parameter values.

    An instrument is valid if, once the predictors' effects on the response are cut from the graph, the controls
    d-separate it from the response, and if simulated interventions find no dependence that the graph lacks.

    Parameters
    ----------
    graph : {site: parents}, optional
        Replaces the traced parents of these sites.
    n : int
        The rows simulated for the rank. Correlations under about ``4 / sqrt(n)`` count as zero.

    Examples
    --------
    >>> from pyro_invariance import zoo
    >>> scm = SCM(zoo.underidentified_linear, hidden=["H"])
    >>> report = identify(scm, response="Y", predictors=["X1", "X2"], instruments=["A"])
    >>> report.valid_instruments, report.rank, report.identified, report.identified_by_independence
    (True, 1, False, False)
    """
    require_scm(scm)
    roles = Roles(response, as_names(predictors), as_names(instruments), as_names(controls))
    roles.require_in(scm)
    given = read_graph(graph or {}, scm.sites)
    n, seed = require_count("n", n, least=100), resolve_seed(seed)
    traced, notes = _checked_graph(scm)
    reasons = _graphical_faults({**traced, **given}, roles)

    experiments = Experiments(scm, roles, n, seed)
    X = experiments.columns(roles.predictors)
    instrument_values, control_values = map(experiments.with_dummies, (roles.instruments, roles.controls))
    # The rank does not involve the response, which may be an exact function of the predictors.
    noise = np.random.default_rng(seed).normal(size=n)
    diagnosis = diagnose(X, noise, instrument_values, control_values, alpha=_RANK_LEVEL)
    linear_effect = by_independence = None
    if refusal := experiments.refusal():
        notes.append(f"The graph could not be checked by simulating interventions: {refusal}")
    else:
        for name in roles.instruments:
            if name not in reasons and (fault := experiments.fault(name, bool(given or scm.given_graph))):
                reasons[name] = f"{fault}, although the graph shows no such path"
        linear_effect = experiments.effect_is_linear()
    if not reasons and diagnosis.identified:
        by_independence = True
    elif not reasons and not refusal:
        by_independence = experiments.independence_identifies(diagnosis.unidentified_directions)
    if diagnosis.rank < min(diagnosis.n_instruments, len(diagnosis.names)):
        notes.append(f"The rank comes from {n:,} simulated rows, which miss correlations below about {4 / n**0.5:.2g}.")

    terms = [f"b{i} {name}" for i, name in enumerate([*diagnosis.names, *roles.controls], 1)]
    equation = (
        f"E[({', '.join(['1', *roles.instruments, *roles.controls])}) ({' - '.join([response, 'b0', *terms])})] = 0"
    )
    return Identification(
        diagnosis.names,
        {name: reasons[name] for name in roles.instruments if name in reasons},
        equation,
        diagnosis.rank,
        diagnosis.unidentified_directions,
        by_independence,
        linear_effect,
        notes,
    )


def _checked_graph(scm: SCM) -> tuple[Graph, list[str]]:
    """The graph from many more rows than ``scm.graph`` uses, and without the edges that carry nothing."""
    equations = Equations(scm.program, _GRAPH_ROWS)
    idle = [edge for edge in equations.idle_edges() if edge[1] not in scm.given_graph]
    traced = {child: [p for p in parents if (p, child) not in idle] for child, parents in equations.parents.items()}
    listing = ", ".join(f"{parent} -> {child}" for parent, child in idle)
    return scm.intervened_graph(traced), [f"Traced edges that change no value were ignored: {listing}."] * bool(idle)


def _graphical_faults(graph: Graph, roles: Roles) -> dict[str, str]:
    predictors = set(roles.predictors)
    # The predictors' effect may pass through other sites, such as a network's recorded output.
    apart = {
        child: () if child in predictors or child in roles.controls else parents for child, parents in graph.items()
    }
    carriers = {name for name in ancestors(apart, roles.response) if predictors & ancestors(apart, name)}
    carriers = (carriers - set(roles.instruments)) | {roles.response}
    cut = {
        child: [p for p in parents if not (child in carriers and p in predictors)] for child, parents in graph.items()
    }
    faults = {}
    for name in roles.instruments:
        if path := open_path(cut, name, roles.response, roles.controls):
            faults[name] = f"the path {path} is open"
        for control in roles.controls:
            if (causes := carriers & ancestors(graph, control)) and name in ancestors(graph, *causes):
                faults.setdefault(name, f"the control {control} is an effect of {min(causes)}")
    return faults
