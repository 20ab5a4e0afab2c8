"""Learning on minibatches: by the energy score where a site has no density, or with a user's optimiser."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pyro_invariance.inputs.seeding import derive_seed, random_signs
from pyro_invariance.inputs.settings import as_default
from pyro_invariance.scm.joint import Joint
from pyro_invariance.scm.observations import Values, count_rows, repeat, take
from pyro_invariance.training.problem import Parameters

_STEPS, _BATCH_SIZE, _RATE = 2000, 256, 0.03
_DRAWS = 4
"""Simulated rows for each observed one."""
_MOST_PROBED = 256
_STARTS, _TRIAL_SHARE, _JUDGED_ROWS = 6, 0.1, 8192
_POWER = 0.5
"""Of the distances. Below one, near rows count for more, which shows the detail of one site given another."""


class EnergyScore:
    """``E d(Z', Z) - E d(Z', Z'') / 2`` for an observed row Z and simulated rows with its roots.

    d is a power of the distance. The score is least where both have the same distribution (Holovchak,
    Saengkyongam, Meinshausen and Shen, 2025).
    """

    def __init__(self, joint: Joint, rows: Values) -> None:
        self.joint, self.targets = joint, [name for name in joint.observed if name not in joint.roots]
        self.scale = self._matrix(rows).std(0).clamp(min=1e-12)
        with torch.enable_grad():
            run = joint.run({name: joint.probe.values[name].detach() for name in joint.roots}, joint.equations.n, 0)
            for name, law in run.laws.items():
                if name in joint.roots or name in joint.idle or not run.laws[name].support.is_discrete:
                    continue
                if law.log_prob(joint.sites[name].to_model(run.values[name])).requires_grad:
                    raise ValueError(self._no_gradient(name))
        for name in joint.implicit:
            if not (run.values[name].requires_grad or rows[name].double().frac().any()):
                raise ValueError(self._no_gradient(name))

    def _no_gradient(self, name: str) -> str:
        lacking = [*self.joint.implicit, *self.joint.observed[-1:]][0]
        return (
            f"Site {lacking!r} has no smooth density, so the model must be learnt by simulation, but no gradient "
            f"passes through the discrete site {name!r}. Draw each observed site with pyro.sample, from a distribution "
            "such as Normal or Bernoulli whose parameters are functions of its parents."
        )

    def _matrix(self, values: Values) -> Tensor:
        return torch.cat([values[name].reshape(len(values[name]), -1) for name in self.targets], 1)

    def simulate(self, rows: Values, seed: int) -> Tensor:
        """Standardised, of shape (rows, draws, columns)."""
        n, roots = count_rows(rows), {name: rows[name] for name in self.joint.roots}
        drawn = self.joint.run(repeat(roots, _DRAWS), n * _DRAWS, seed).values
        return (self._matrix(drawn) / self.scale).view(n, _DRAWS, -1)

    def __call__(self, rows: Values, seed: int) -> Tensor:
        drawn = self.simulate(rows, seed)
        to_data = _distances(drawn - (self._matrix(rows) / self.scale)[:, None]).mean()
        first, second = torch.triu_indices(_DRAWS, _DRAWS, 1, device=drawn.device)
        return to_data - _distances(drawn.index_select(1, first) - drawn.index_select(1, second)).mean() / 2

    @torch.no_grad()
    def natural_sizes(self, parameters: Parameters, is_plain: Tensor, rows: Values) -> Tensor:
        """For each parameter outside a network, the change that moves the simulated rows by half their spread."""
        few, point = take(rows, slice(64)), parameters.read()
        centre, sizes, ladder = self.simulate(few, 0), torch.ones_like(point), [4.0**power for power in range(-12, 13)]

        def is_felt(position: int, size: float) -> bool:
            moved = point.clone()
            moved[position] += size
            parameters.write(moved)
            return not (self.simulate(few, 0) - centre).square().sum(2).mean() < 0.25

        for position in is_plain.nonzero()[:_MOST_PROBED, 0].tolist():
            rung = bisect_left(ladder, True, key=lambda size: is_felt(position, size))
            sizes[position] = ladder[rung] if rung < len(ladder) else 1.0
        parameters.write(point)
        return sizes


def _distances(differences: Tensor) -> Tensor:
    """Rounded off near zero, where the power has no derivative."""
    return ((differences.square() @ torch.ones_like(differences[0, 0])) + 1e-4) ** (_POWER / 2)


def with_other_signs(values: Tensor, chosen: Tensor, seed: int) -> Tensor:
    """Random signs give a network another start of the same size."""
    return (values * next(random_signs(values, seed))).where(chosen, values)


def minimise_energy(
    energy: EnergyScore,
    rows: Values,
    parameters: Parameters,
    is_plain: Tensor,
    settings: Any,
    seed: int,
    tick: Callable[[], object],
) -> None:
    """Short runs from several starts, then a long one from the best. A network settles early on its use of noise."""
    sizes, given, trials = energy.natural_sizes(parameters, is_plain, rows), parameters.read(), []
    for number in range(_STARTS):
        own_seed = derive_seed(seed, "start", number)
        start = with_other_signs(given, ~is_plain, own_seed) if number else given
        parameters.write(start + with_other_signs(sizes * is_plain / 4, is_plain, own_seed))
        descend_on_minibatches(energy, rows, parameters, sizes, settings, seed, tick, _TRIAL_SHARE)
        with torch.no_grad():
            trials.append(
                (float(energy(take(rows, slice(_JUDGED_ROWS)), seed).nan_to_num(math.inf)), parameters.read())
            )
    parameters.write(min(trials, key=lambda trial: trial[0])[1])
    descend_on_minibatches(
        energy, rows, parameters, energy.natural_sizes(parameters, is_plain, rows), settings, seed, tick
    )


def descend_on_minibatches(
    loss: Callable[[Values, int], Tensor],
    rows: Values,
    parameters: Parameters,
    sizes: Tensor,
    settings: Any,
    seed: int,
    tick: Callable[[], object],
    share: float = 1.0,
) -> None:
    """A PyTorch optimiser whose rate falls to zero, and whose steps are scaled by ``sizes``.

    It takes this ``share`` of the steps.
    """
    n, device = count_rows(rows), sizes.device
    count = max(1, n // (settings.batch_size or _BATCH_SIZE))
    steps = count * settings.epochs if settings.epochs else max(_STEPS, 2 * count)
    steps = steps if share == 1 else math.ceil(share * min(steps, _STEPS))
    options: dict[str, Any] = {"lr": settings.lr or _RATE} if settings.lr or not settings.optimizer else {}
    optimizer = (
        settings.optimizer or partial(torch.optim.Adam, betas=(0.9, 0.99), fused=device.type in ("cpu", "cuda"))
    )(parameters.tensors, **options)
    generator, point = torch.Generator().manual_seed(seed), parameters.read()
    for step in range(steps):
        if step % count == 0:
            batches = torch.randperm(n, generator=generator, device="cpu").to(device).tensor_split(count)
            tick()
        value = loss(take(rows, batches[step % count]), derive_seed(seed, step))
        parameters.set_gradient(parameters.gradient(value).nan_to_num(0.0, 0.0, 0.0))
        with as_default(device):
            optimizer.step()
        pace = min((step + 1) / 50, (1 + math.cos(math.pi * step / steps)) / 2)
        parameters.write(point := point + pace * sizes * (parameters.read() - point))
    optimizer.zero_grad()
