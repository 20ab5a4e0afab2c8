"""From an SCM and a table to learnt parameters."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from pyro_invariance.inputs.seeding import permutations
from pyro_invariance.inputs.table import listed
from pyro_invariance.scm.joint import Joint, is_unbounded
from pyro_invariance.scm.noise import bare
from pyro_invariance.scm.observations import Observations, Values, count_rows, take
from pyro_invariance.scm.parameters import leaves_of
from pyro_invariance.scm.quadrature import Quadrature
from pyro_invariance.training.plan import Choice
from pyro_invariance.training.problem import Parameters
from pyro_invariance.training.raw_units import Scaling, trained_layers
from pyro_invariance.training.whole.likelihood import SAMPLE_ROWS, Completed, Likelihood
from pyro_invariance.training.whole.scoring import Tick, random_starts, rough_fit, search
from pyro_invariance.training.whole.stochastic import (
    EnergyScore,
    descend_on_minibatches,
    minimise_energy,
    with_other_signs,
)
from pyro_invariance.training.whole.uncertainty import Uncertainty

if TYPE_CHECKING:
    from pyro_invariance.training.trainer import Trainer

FEWEST_ROWS = 20
_WEIGHT_PRECISION, _BIAS_PRECISION = 1.0, 0.25
"""Of the prior on a network for standardised data."""
_MOST_SCALED = 64
"""The columns of a vector site that set a network's units."""


class Held(NamedTuple):
    """Parameters that invariance has fitted, with a root of their covariance."""

    parameters: Parameters
    root: Tensor


@dataclass(frozen=True)
class Learnt:
    parameters: Parameters
    uncertainty: Uncertainty
    choices: dict[str, Choice]
    log_likelihood: float | None
    converged: bool


def shuffled(observations: Observations, seed: int) -> Observations:
    """In a random order that does not depend on the order given."""
    values, clusters, dropped = observations
    columns = torch.cat([value.reshape(len(value), -1).double() for value in values.values()], 1)
    key = (columns / columns.std(0).clamp(min=1e-300)) @ torch.arange(
        columns.shape[1], device=columns.device
    ).double().cos()
    (order,) = permutations(len(key), 1, seed, key.device)
    order = key.argsort()[order]
    return Observations(take(values, order), None if clusters is None else clusters[order], dropped)


def learn(
    joint: Joint, data: Observations, settings: Trainer, seed: int, tick: Tick, held: Held | None, anew: bool
) -> Learnt:
    """Leave the learnt values in the model's parameters.

    ``data`` is shuffled. ``anew`` gives networks another start.
    """
    rows = data.values
    if (n := count_rows(rows)) < FEWEST_ROWS:
        raise ValueError(f"Too few rows: learning a model needs at least {FEWEST_ROWS}, but got {n}.")
    joint.require_support(rows)
    lacking = _without_density(joint)
    energy = EnergyScore(joint, rows) if lacking else None
    few = take(rows, slice(64))
    output = energy(few, 0) if energy else Completed.from_priors(joint, few, 0).log_likelihood()
    parameters, held_root = _parameters(leaves_of(output), held)
    precisions = _precisions(joint, parameters, few, settings.weight_decay)
    likelihood = Likelihood(joint, rows, parameters, precisions, seed, settings.batch_size)
    scaling = _scaling(likelihood) if settings.standardize and likelihood.is_network else Scaling()
    choices = {"method": _method(joint, lacking)}
    if anew:
        parameters.write(with_other_signs(parameters.read(), precisions > 0, seed))
    with scaling.applied():
        if energy:
            minimise_energy(energy, rows, parameters, precisions == 0, settings, seed, tick)
            uncertainty, value, converged = Uncertainty(parameters.read(), None), None, True
        else:
            if settings.optimizer or settings.lr:
                _with_given_optimiser(likelihood, settings, tick)
                points, converged = [parameters.read()], True
            else:
                optima = search(likelihood, tick, settings.epochs)
                points, converged = [optimum.point for optimum in optima], optima[0].converged
                likelihood = replace(likelihood, fineness=optima[0].fineness)
            uncertainty = Uncertainty.of(likelihood, points, data.clusters, held_root)
            parameters.write(points[0])
            value = float(points[0].square() @ precisions / 2) - likelihood.value(likelihood.batches())

    def in_raw_units(point: Tensor) -> Tensor:
        Parameters(parameters.tensors).write(point)  # those that are held have errors too
        scaling.fold()
        return parameters.read()

    uncertainty = uncertainty.converted(in_raw_units)
    parameters.write(uncertainty.point)
    is_stochastic = energy or settings.optimizer or settings.lr
    name = getattr(settings.optimizer or torch.optim.Adam, "__name__", "your optimiser")
    choices["solver"] = Choice(name, "on minibatches") if is_stochastic else Choice("Fisher scoring", "with L-BFGS")
    if likelihood.is_network and not energy:
        choices["prior"] = Choice("weight decay", "on the networks' layers, for standardised data")
    return Learnt(parameters, uncertainty, choices, value, converged)


def _without_density(joint: Joint) -> list[str]:
    """The sites whose density is unknown, or has edges that no gradient can move."""
    bounded = [name for name, noise in joint.noise_of.items() if not is_unbounded(joint.probe.laws[noise])]
    moving = [
        name for name in joint.observed if name not in (*joint.exact, *joint.roots) and joint.has_moving_support(name)
    ]
    return [*joint.implicit, *bounded, *moving]


def _method(joint: Joint, lacking: list[str]) -> Choice:
    if lacking:
        return Choice("energy score", f"{listed(lacking)} has no smooth density")
    if not (hidden := [*joint.discrete, *joint.continuous]):
        return Choice("maximum likelihood", "no hidden site is left to integrate out")
    return Choice("maximum likelihood", f"{listed(hidden)} integrated out on {Quadrature.size_for(joint)} nodes a row")


def _parameters(tensors: list[Tensor], held: Held | None) -> tuple[Parameters, Tensor | None]:
    """All that the model's output depends on, and ``held.root`` in the order of those."""
    if not tensors:
        raise ValueError("The model has no learnable parameters. Use a pyro.param or an nn.Module in its equations.")
    if held is None:
        return Parameters(tensors), None
    others = Parameters([one for one in tensors if all(one is not other for other in held.parameters.tensors)])
    own = held.parameters.is_free
    is_held = torch.ones_like(held.root[:, 0]).bool() if own is None else own
    is_free = torch.cat([~is_held, is_held.new_ones(len(others))])
    if not is_free.any():
        raise ValueError(
            'The model has no parameters outside the function of the response. Leave out rest="likelihood".'
        )
    root = torch.cat([held.root, held.root.new_zeros(len(others), held.root.shape[1])])
    return Parameters([*held.parameters.tensors, *others.tensors], is_free), root


def _precisions(joint: Joint, parameters: Parameters, few: Values, decay: float | str) -> Tensor:
    """A prior for the layers of networks. A lone linear layer is a regression, and has none."""
    layers = [module for module in joint.program.modules if isinstance(module, nn.Linear)]
    chained: set[int] = set()

    def record(layer: nn.Linear, given: tuple[Tensor, ...], _: Tensor) -> None:
        if feeding := {id(tensor) for tensor in leaves_of(given[0])} & {id(other.weight) for other in layers}:
            chained.update({id(layer.weight), *feeding})

    hooks = [layer.register_forward_hook(record) for layer in layers]
    try:
        joint.run(few, count_rows(few), 0)
    finally:
        for hook in hooks:
            hook.remove()
    factor = 1.0 if isinstance(decay, str) else max(decay, 1e-6)
    values: dict[int, float] = {}
    for layer in (layer for layer in layers if id(layer.weight) in chained):
        values |= {id(layer.weight): factor * _WEIGHT_PRECISION, id(layer.bias): factor * _BIAS_PRECISION}
    parts = [torch.full_like(tensor, values.get(id(tensor), 0.0)).flatten() for tensor in parameters.tensors]
    return torch.cat(parts).double() * (1 if parameters.is_free is None else parameters.is_free)


def _scaling(likelihood: Likelihood) -> Scaling:
    """The weights are read as an initialisation for standardised data, unless they fit better as they are."""
    joint, parameters, rows = likelihood.joint, likelihood.parameters, take(likelihood.rows, slice(SAMPLE_ROWS))
    n = count_rows(rows)

    def columns() -> Iterator[tuple[Tensor, Tensor]]:
        """The centre of each continuous column under the model, and its observed values."""
        run = joint.run(rows, n, 0)
        for name in joint.observed:
            site, law = joint.sites[name], bare(run.laws[name])
            if name in joint.exact or (is_unbounded(law) and hasattr(law, "loc")):
                centre = run.computed.get(name)
                centre = site.from_model(law.loc.expand(site.model_shape(n)), n) if centre is None else centre
                yield from zip(centre.reshape(n, -1).T[:_MOST_SCALED], rows[name].reshape(n, -1).T, strict=False)

    def misfit() -> float:
        with torch.no_grad():
            errors = sum(float((centre - real).square().mean() / real.var()) for centre, real in columns())
        return n * errors + float(parameters.read().square() @ likelihood.precisions)

    layers, given = trained_layers(joint.program.modules, parameters), parameters.read()
    scaling = Scaling.of(layers, lambda: [(one, float(real.mean()), float(real.std())) for one, real in columns()])
    with scaling.applied():
        as_initialisation = misfit()
        scaling.inverse().fold()
        if not misfit() < 0.8 * as_initialisation:
            parameters.write(given)
    return scaling


def _with_given_optimiser(likelihood: Likelihood, settings: Trainer, tick: Tick) -> None:
    joint, parameters = likelihood.joint, likelihood.parameters

    def loss(rows: Values, seed: int) -> Tensor:
        point = torch.cat([tensor.flatten() for tensor in parameters.tensors])
        prior = (point.square() * likelihood.precisions).sum() / 2 / len(likelihood)
        return prior - Quadrature.of(joint, rows, seed).log_likelihood().mean()

    sample = likelihood.first(SAMPLE_ROWS)
    rough, sizes = rough_fit(sample, tick)
    parameters.write(next(random_starts(sample, rough, sizes)))
    descend_on_minibatches(
        loss, likelihood.rows, parameters, sizes.where(sizes > 0, 1.0), settings, likelihood.seed, tick
    )
