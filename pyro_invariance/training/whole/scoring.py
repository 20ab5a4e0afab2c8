"""Maximising the likelihood by Fisher scoring and L-BFGS, from several starts."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyro_invariance.inputs.seeding import derive_seed, random_signs
from pyro_invariance.scm.parameters import leaves_of
from pyro_invariance.scm.quadrature import Quadrature
from pyro_invariance.training.lbfgs import Iterate, descend
from pyro_invariance.training.problem import Parameters
from pyro_invariance.training.whole.likelihood import SAMPLE_ROWS, Likelihood, first_batches

_ROUND_STEPS = 12
"""The steps between two adaptations of the nodes and the curvature."""
_FAR = 0.15
"""After this gain in log likelihood per row, the posteriors have moved away from their nodes."""
_MOST_ROUNDS, _FINEST = 80, 4
_NEGLIGIBLE = 0.02
"""A gain in log likelihood: that of moving by a fifth of a standard error."""
_NEGLIGIBLE_FOR_NETWORK = 0.001
"""For each row. Past it, a network mostly fits noise, and slowly."""
_DAMPING = 1e-3
"""The share of the complete rows' information that is added, which keeps steps along a ridge short."""
_NETWORK_DAMPING = 0.003
_AGREEING_STARTS, _MOST_STARTS, _FIRST_ROWS = 3, 10, 1024
_LONGEST_STEP = 5.0
"""Of a constrained parameter in one round."""
_JITTER = 0.4
"""In units that change one row's log likelihood by about one."""
EQUALLY_GOOD = 3.0
"""Two fits whose log likelihoods differ by less cannot be told apart."""

Tick = Callable[[], object]


class Optimum(NamedTuple):
    point: Tensor
    value: float
    converged: bool
    fineness: int
    """Of the quadrature that it needed."""


def maximise(
    likelihood: Likelihood, start: Tensor, tick: Tick, epochs: int | None = None, to_beat: float = math.inf
) -> Optimum:
    """The nodes stay put during a round, so that L-BFGS sees a smooth function.

    Where new nodes do not confirm a round's gain, the rule is made finer, and after that the rounds shorter. The search
    gives up once ten more rounds like the last would not bring it near the value ``to_beat``.
    """
    negligible = _NEGLIGIBLE_FOR_NETWORK * max(len(likelihood), SAMPLE_ROWS) if likelihood.is_network else _NEGLIGIBLE
    negligible *= 50 if likelihood.hidden_from_priors else 1
    previous, point, steps = Optimum(start, math.inf, False, likelihood.fineness), start, _ROUND_STEPS
    remaining, promised = epochs or _MOST_ROUNDS * _ROUND_STEPS, math.inf
    while True:
        likelihood.parameters.write(point)
        batches = likelihood.batches()
        value = likelihood.value(batches)
        if previous.value == value == math.inf:
            return previous
        if value - promised > (previous.value - promised) / 2 + EQUALLY_GOOD:
            # A network bends to fit any nodes, so more of them only cost time.
            if likelihood.fineness < _FINEST and not (likelihood.is_network or likelihood.hidden_from_priors):
                likelihood = replace(likelihood, fineness=2 * likelihood.fineness)
            elif (steps := steps // 2) < 2:
                return previous._replace(converged=True)
            point, promised = point if value < previous.value else previous.point, math.inf
            continue
        previous = Optimum(point, value, False, likelihood.fineness)
        if remaining <= 0:
            return previous
        point, promised, used = _round(likelihood, batches, point, min(steps, remaining), negligible / 20, tick)
        remaining, gain = remaining - max(used, steps // 2), value - promised
        is_hopeless = gain < _FAR * len(likelihood) and promised - 10 * gain > to_beat + EQUALLY_GOOD
        if gain < negligible or is_hopeless:
            return Optimum(point, promised, gain < negligible, likelihood.fineness)


def _round(
    likelihood: Likelihood, batches: list[Any], start: Tensor, steps: int, tolerance: float, tick: Tick
) -> tuple[Tensor, float, int]:
    """L-BFGS in coordinates in which the information is the identity: the point, its value, and the steps taken."""
    whiten, stretch = _whitening(likelihood, first_batches(batches)), 1.0

    def change(vector: Tensor, transpose: bool) -> Tensor:
        return stretch * whiten(vector, transpose)

    def evaluate(offset: Tensor) -> tuple[float, Tensor]:
        step = change(offset, False)
        # A leap could reach values, such as vast degrees of freedom, at which rounding feigns a high density.
        if (step * likelihood.is_constrained).abs().max() > _LONGEST_STEP:
            return math.inf, offset * math.nan
        value, gradient = likelihood.value_and_gradient(start + step, batches)
        return value, change(gradient.nan_to_num(0.0) if math.isfinite(value) else gradient * math.nan, True)

    last, used = Iterate(torch.zeros_like(start), *evaluate(torch.zeros_like(start))), 0
    if likelihood.hidden_from_priors:
        stretch = _best_length(lambda length: evaluate(-length * last.gradient)[0], last.value) ** 0.5
        last = replace(last, gradient=stretch * last.gradient)
    initial, is_integrated = (
        last.value,
        bool(likelihood.joint.continuous) and not (likelihood.hidden_from_priors or likelihood.is_network),
    )
    if float(last.gradient @ last.gradient) / 2 > tolerance:
        for current in islice(descend(evaluate, last, is_whitened=True), steps):
            tick()
            gain, last, used = last.value - current.value, current, used + 1
            if (gain < tolerance and used > 2) or (is_integrated and initial - last.value > _FAR * len(likelihood)):
                break
    return start + change(last.point, False), last.value, used


def _best_length(value_at: Callable[[float], float], initial: float) -> float:
    """Far from the optimum, as in raw units, squared scores overstate the curvature by many orders of magnitude."""
    best, least = 1.0, initial
    for power in range(1, 25):
        if (value := value_at(10.0**power)) < least:
            best, least = 10.0**power, value
        elif not value <= least + 1e-5 * abs(least):  # more than rounding
            break
    return best


def _whitening(likelihood: Likelihood, batches: list[Any]) -> Callable[[Tensor, bool], Tensor]:
    information, n, precisions = likelihood.information, len(likelihood), likelihood.precisions
    dense, is_free = information.dense, likelihood.parameters.is_free
    gram = information.gram(batches)
    if likelihood.is_network:
        gram.diagonal().mul_(1 + _DAMPING)
    elif not likelihood.hidden_from_priors:
        gram += _DAMPING * information.gram(likelihood.completed(batches))
    if likelihood.rough_information is not None:
        gram += _DAMPING * likelihood.rough_information
    extra = precisions + n * _NETWORK_DAMPING * (precisions > 0) + likelihood.is_constrained
    gram = n * gram + extra[dense].diag()
    if is_free is not None:
        gram *= is_free[dense] * is_free[dense, None]
    # A parameter may do nothing yet, or repeat others as the logits of a softmax do. Rounding must not move it far.
    gram.diagonal().copy_((gram.diagonal() * (1 + 1e-6)).where(gram.diagonal() > 0, 1.0))
    root, scales = torch.linalg.cholesky(gram), torch.ones_like(precisions)
    if len(dense) < len(precisions):
        sizes = 4 * n * information.diagonal(batches[0]) + extra
        scales = sizes.where(sizes > 0, 1.0).rsqrt()

    def change(vector: Tensor, transpose: bool) -> Tensor:
        solved = torch.linalg.solve_triangular(root if transpose else root.T, vector[dense, None], upper=not transpose)
        return (vector * scales).index_copy_(0, dense, solved[:, 0])

    return change


def search(likelihood: Likelihood, tick: Tick, epochs: int | None) -> list[Optimum]:
    """The best optimum, and then any others that are about as good."""
    given, size = likelihood.parameters.read(), Quadrature.size_for(likelihood.joint)
    rough, sizes = rough_fit(likelihood.first(SAMPLE_ROWS), tick)
    if not likelihood.is_network:
        ignoring = replace(likelihood, hidden_from_priors=True)
        likelihood = replace(likelihood, rough_information=ignoring.information.gram(ignoring.batches(SAMPLE_ROWS)))
    sample = likelihood.first(SAMPLE_ROWS)
    # The first and longest part of the way is gone on fewer rows.
    first = sample.first(_FIRST_ROWS) if size > 1 and len(sample) >= 2 * _FIRST_ROWS else sample
    starts: Iterable[Tensor] = [rough]
    if size > 1:
        starts = islice(random_starts(sample, rough, sizes), 1 if likelihood.is_network else _MOST_STARTS)
    # The user's own values may know of an optimum that those starts miss.
    if not likelihood.is_network and _value_at(sample, given) < _value_at(sample, rough):
        starts = chain([given], starts)
    optima = _best_optima(first, starts, tick, epochs)
    if first is not sample:
        optima = _best_optima(sample, [optimum.point for optimum in optima], tick, epochs)
    if len(sample) == len(likelihood):
        return optima
    # A rival matters only if it differs by more than the sample's error, so it needs no refining.
    return [maximise(replace(likelihood, fineness=optima[0].fineness), optima[0].point, tick, epochs), *optima[1:]]


def random_starts(likelihood: Likelihood, rough: Tensor, sizes: Tensor) -> Iterator[Tensor]:
    """No confounding is a saddle point, and which way a hidden cause acts is open. So each start guesses anew."""
    for signs in random_signs(rough, derive_seed(likelihood.seed, "starts")):
        yield _finite_step(likelihood, rough, _JITTER * sizes * signs)


def _best_optima(likelihood: Likelihood, starts: Iterable[Tensor], tick: Tick, epochs: int | None) -> list[Optimum]:
    """It stops once several starts have done as well as the best."""
    best: list[Optimum] = []
    for start in starts:
        found = maximise(likelihood, start, tick, epochs, best[0].value if best else math.inf)
        best = sorted([*best, found], key=lambda optimum: optimum.value)
        best = [optimum for optimum in best if optimum.value <= best[0].value + EQUALLY_GOOD]
        if len(best) == _AGREEING_STARTS:
            break
    return best


def _value_at(likelihood: Likelihood, point: Tensor) -> float:
    likelihood.parameters.write(point)
    return likelihood.value(likelihood.batches())


def rough_fit(likelihood: Likelihood, tick: Tick) -> tuple[Tensor, Tensor]:
    """Of all but a network's weights, with the hidden sites as mere noise; and the parameters' natural sizes."""
    parameters, rough = likelihood.parameters, replace(likelihood, hidden_from_priors=True)
    start = _finite_step(
        rough, parameters.read() * (likelihood.precisions > 0), parameters.read() * (likelihood.precisions == 0)
    )
    parameters.write(start)
    is_plain = (likelihood.precisions == 0) & (True if parameters.is_free is None else parameters.is_free)
    is_plain_in = dict(zip(map(id, parameters.tensors), is_plain.split(parameters.sizes), strict=True))
    # One equation at a time, since one that is far off in its units would hide all others.
    for name in likelihood.joint.observed:
        equation = replace(rough, only=name)
        leaves = leaves_of(equation.batches(64)[0].log_likelihood()) if name in likelihood.joint.scored else []
        if tensors := [tensor for tensor in leaves if is_plain_in[id(tensor)].any()]:
            own = Parameters(tensors, torch.cat([is_plain_in[id(tensor)] for tensor in tensors]))
            equation = replace(equation, parameters=own, precisions=torch.zeros_like(own.read()))
            own.write(maximise(equation, own.read(), tick).point)
    squares = rough.information.diagonal(rough.batches()[0])
    squares = squares.maximum(rough.is_constrained / 4)
    return parameters.read(), squares.rsqrt().where(is_plain & (squares > 0), 0.0)


def _finite_step(likelihood: Likelihood, point: Tensor, step: Tensor) -> Tensor:
    """As much of the step as leaves a likelihood."""
    for share in (1.0, 0.1, 1e-2, 1e-4, 0.0):
        if _value_at(likelihood, point + share * step) < 1e30:
            return point + share * step
    raise ValueError(_describe_overflow(likelihood, point + step))


def _describe_overflow(likelihood: Likelihood, point: Tensor) -> str:
    joint, batch = likelihood.joint, replace(likelihood, hidden_from_priors=True)
    likelihood.parameters.write(point)
    rows = batch.batches()[0]
    run = joint.evaluate(rows.rows, rows.points)[1]
    names = [
        name for name in joint.scored if name not in joint.exact and not joint.log_prob(run, name).isfinite().all()
    ]
    return (
        f"The density of site {(names or joint.observed[-1:])[0]!r} is zero or NaN on some rows at the initial "
        "parameters. Give scales a positive constraint, and write probabilities as logits."
    )
