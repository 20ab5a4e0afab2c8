"""Training a network inside a user's model, where it is handed raw units."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from pyro_invariance.inputs.dataset import constant_columns
from pyro_invariance.inputs.seeding import seeded
from pyro_invariance.training.problem import Problem

_ABSURD = 25
"""Times the loss of a constant. A random start has one or two times that."""


@contextmanager
def standardised_layers(problem: Problem, seed: int) -> Iterator[None]:
    """Standardise what enters the first linear layers and leaves the last; fold that into them afterwards.

    The optimiser and the weight decay then see the same problem in any units. The weights present on
    entry are read as weights for standardised data, as an initialisation means them. Those of an earlier fit are
    in raw units, and can then be absurd. If so, the layers start anew.
    """
    trained = {id(tensor) for tensor in problem.parameters.wholly_free()}
    layers = [
        module
        for module in problem.modules
        if isinstance(module, nn.Linear) and {id(module.weight), id(module.bias)} <= trained
    ]
    calls: list[tuple[nn.Linear, Tensor, Tensor]] = []
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(lambda m, given, out: calls.append((m, given[0], out))))
        prediction = problem.function(problem.held.inputs)
    # A layer that is called twice has no one scale.
    calls = [call for call in calls if sum(call[0] is other[0] for other in calls) == 1]
    before, mean, spread = problem.parameters.read(), float(problem.shards.mean(problem.response)), problem.spread
    inputs, outputs = {}, {}
    for layer, given, output in calls:
        if not given.requires_grad:
            columns = given.reshape(-1, layer.in_features)
            inputs[layer] = columns.mean(0), columns.std(0).masked_fill(constant_columns(columns), 1.0)
        if layer.out_features == 1:
            (effect,) = torch.autograd.grad(prediction.sum(), output, retain_graph=True, materialize_grads=True)
            if (effect == effect.flatten()[0]).all() and (gain := float(effect.flatten()[0])):
                outputs[layer] = (
                    (mean - float((prediction - gain * output.flatten()).detach().mean())) / gain,
                    spread / abs(gain),
                )

    with ExitStack() as hooks:
        for layer in inputs:
            hooks.enter_context(
                layer.register_forward_pre_hook(lambda m, given: (given[0] - inputs[m][0]) / inputs[m][1])
            )
        for layer in outputs:
            hooks.enter_context(layer.register_forward_hook(lambda m, _, out: outputs[m][0] + outputs[m][1] * out))
        try:
            if problem.at(before)[0] > _ABSURD * problem.loss_of_constant:
                with seeded(seed):
                    for layer in layers:
                        layer.reset_parameters()
                problem.shards.share(problem.parameters.tensors)
            yield
        except BaseException:
            problem.parameters.write(before)
            raise
    fold_scaling(inputs, outputs)


def fold_scaling(inputs: dict[nn.Linear, Any], outputs: dict[nn.Linear, Any]) -> None:
    """Make layers take and give raw units, given each one's centre and scale."""
    with torch.no_grad():
        for layer, (centre, scale) in inputs.items():
            layer.weight.div_(scale)
            layer.bias.sub_(layer.weight @ centre)
        for layer, (centre, scale) in outputs.items():
            layer.weight.mul_(scale)
            layer.bias.mul_(scale).add_(centre)
