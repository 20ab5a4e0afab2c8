"""Learn a model, check it, and report on it."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pyro_invariance.inputs.table import listed
from pyro_invariance.rows.private import Private
from pyro_invariance.scm.graph import ancestors
from pyro_invariance.scm.joint import Joint
from pyro_invariance.scm.model import SCM
from pyro_invariance.scm.observations import Observations, Values, count_rows, read_observations, repeat, take
from pyro_invariance.scm.parameters import named_values
from pyro_invariance.stats.outcomes import NotIdentifiedWarning, Status
from pyro_invariance.training.checks import IDENTIFICATION, Check
from pyro_invariance.training.fit import WARNINGS, Fit
from pyro_invariance.training.monitor import Monitor
from pyro_invariance.training.plan import Choice, PlanTable
from pyro_invariance.training.recurrences import differentiable_recurrences
from pyro_invariance.training.whole import goodness
from pyro_invariance.training.whole.fit import ModelFit
from pyro_invariance.training.whole.learning import Held, Learnt, learn, shuffled
from pyro_invariance.training.whole.questions import Questions, World
from pyro_invariance.training.whole.scoring import EQUALLY_GOOD

if TYPE_CHECKING:
    from pyro_invariance.training.trainer import Trainer

_CONTRAST_DRAWS = 2**12
_MOST_ATTEMPTS = 3


def fit_model(
    scm: SCM, data: Any, clusters: Any, settings: Trainer, seed: int, monitor: Monitor, first: tuple[Fit, Held] | None
) -> ModelFit:
    """``first`` is a fit of the response's function, which is then left as it is."""
    joint, (response_fit, held) = scm.joint(data), first or (None, None)
    rows = shuffled(read_observations(scm.program, data, joint.observed, settings.missing, clusters), seed)
    learnt, checks, comparisons = _best_attempt(scm, joint, rows, settings, seed, monitor, held)
    roots = Private({name: rows.values[name] for name in joint.roots})
    questions = Questions(scm, learnt.parameters, learnt.uncertainty, roots, seed)
    if response_fit is not None:
        explanation = "No invariant function of the response was found."
        checks.insert(0, Check.of("response", response_fit.status != "rejected", response_fit.p_value, explanation))
        learnt.choices["response"] = Choice("invariance", "its function assumes no distribution")
    status: Status = "invariant" if all(check.passed for check in checks) else "rejected"
    if learnt.uncertainty.determined is not None:
        checks.append(_identification(questions, joint, rows.values))
    fit = ModelFit(
        status=status if learnt.converged else "not_converged",
        checks=tuple(checks),
        params=named_values(scm.program, learnt.parameters.tensors),
        log_likelihood=learnt.log_likelihood,
        plan=PlanTable(learnt.choices),
        response_fit=response_fit,
        n_rows=count_rows(rows.values),
        n_dropped=rows.dropped,
        _comparisons=tuple(comparisons),
        _notes=tuple(_notes(joint, learnt.uncertainty.determined is None)),
        _questions=questions,
    )
    if fit.status in WARNINGS:
        warnings.warn(fit.conclusion, WARNINGS[fit.status], stacklevel=3)
    if checks and checks[-1].name == IDENTIFICATION and not checks[-1].passed:
        warnings.warn(checks[-1].explanation, NotIdentifiedWarning, stacklevel=3)
    return fit


def _best_attempt(
    scm: SCM, joint: Joint, rows: Observations, settings: Trainer, seed: int, monitor: Monitor, held: Held | None
) -> tuple[Learnt, list[Check], list[goodness.SiteComparison]]:
    """The first that passes its checks, or else the likeliest. Its parameters are left in place."""
    attempts, given = [], [tensor.detach().clone() for tensor in scm.program.tensors()]
    for number in range(_MOST_ATTEMPTS):
        monitor.enter("whole model", "then its checks" if number == 0 else f"start {number + 1} of {_MOST_ATTEMPTS}")
        for tensor, value in zip(scm.program.tensors(), given, strict=True):
            tensor.data.copy_(value)
        with differentiable_recurrences(scm.program.modules):
            learnt = learn(joint, rows, settings, seed + number, monitor.tick, held, number > 0)
        least_gap = goodness.LEAST_GAP_ON_MINIBATCHES if learnt.log_likelihood is None else goodness.LEAST_GAP
        attempts.append((learnt, *_compared(scm, joint, rows, settings.alpha, least_gap, seed)))
        if all(check.passed for check in attempts[-1][1]):
            break
        # A rejection may only mean a poor local optimum, unless two searches agree on it.
        attempts.sort(key=lambda attempt: attempt[0].log_likelihood or 0.0)
        values = [attempt[0].log_likelihood or 0.0 for attempt in attempts]
        if learnt.log_likelihood is None or (number and values[-1] - values[-2] < EQUALLY_GOOD):
            break
    learnt = attempts[-1][0]
    learnt.parameters.write(learnt.uncertainty.point)
    return attempts[-1]


def _compared(
    scm: SCM, joint: Joint, rows: Observations, alpha: float, least_gap: float, seed: int
) -> tuple[list[Check], list[goodness.SiteComparison]]:
    observed = take(rows.values, slice(goodness.MOST_ROWS))
    roots = repeat({name: observed[name] for name in joint.roots}, goodness.COPIES)
    drawn = World(scm, roots, count_rows(observed) * goodness.COPIES, seed).values
    simulated = {name: drawn[name] for name in joint.observed}
    clusters = None if rows.clusters is None else rows.clusters[: goodness.MOST_ROWS]
    checks = goodness.check_model(joint, observed, simulated, clusters, alpha, least_gap)
    return checks, goodness.compare_sites(joint, observed, simulated)


def _identification(questions: Questions, joint: Joint, rows: Values) -> Check:
    """Whether equally good fits agree on what each observed site does to those after it."""
    graph, open_effects = {name: tuple(parents) for name, parents in joint.parents.items()}, []
    for cause in joint.observed if questions.uncertainty.may_be_open else ():
        affected = [name for name in joint.observed if cause in ancestors(graph, name)]
        if not affected or cause in joint.roots:
            continue

        def changes(low: World, high: World) -> Tensor:
            parts = [(high.expected(name) - low.expected(name)).mean(0).sum() for name in affected]  # noqa: B023
            return torch.stack(parts)

        variances = questions.ask(changes, [{cause: value} for value in _contrast(rows[cause])], _CONTRAST_DRAWS)[1]
        open_effects += [f"{cause!r} on {name!r}" for name, v in zip(affected, variances, strict=True) if v.isinf()]
    explanation = (
        f"The effect of {', and of '.join(open_effects)} is not identified: fits that are equally good disagree about "
        "it. Add an instrument, or measure the hidden cause."
    )
    return Check.of(IDENTIFICATION, not open_effects, None, explanation)


def _contrast(values: Tensor) -> Tensor:
    """A low and a high one among these rows."""
    ordered = values[values.reshape(len(values), -1)[:, 0].argsort()]
    inner = ordered[[len(values) // 10, -1 - len(values) // 10]]
    return ordered[[0, -1]] if torch.equal(*inner) else inner


def _notes(joint: Joint, lacks_errors: bool) -> list[str]:
    notes = []
    if placeholders := [name for name in joint.roots if name not in joint.scored]:
        notes.append(
            f"The distribution of {listed(placeholders)} was not learnt. This fit's methods draw from the training "
            "rows; scm.sample does so if it is given roots=data."
        )
    if lacks_errors:
        notes.append("This way of learning gives no intervals, and does not check that effects are identified.")
    return notes
