"""Training a network inside a user's model, where it is handed raw units."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from pyro_invariance.inputs.dataset import constant_columns
from pyro_invariance.inputs.seeding import seeded
from pyro_invariance.training.prior import Prior
from pyro_invariance.training.problem import Parameters, Problem

_ABSURD = 25
"""Times the loss of a constant. A random start has one or two times that."""

Units = dict[nn.Linear, tuple[Tensor, Tensor]]
"""A centre and a scale for each of a layer's inputs, or outputs."""


def trained_layers(modules: Iterable[nn.Module], parameters: Parameters) -> list[nn.Linear]:
    trained = {id(tensor) for tensor in parameters.wholly_free()}
    return [one for one in modules if isinstance(one, nn.Linear) and {id(one.weight), id(one.bias)} <= trained]


@dataclass(frozen=True)
class Scaling:
    """What standardises the inputs of the first linear layers, and gives the last ones the units of the data."""

    inputs: Units = field(default_factory=dict)
    outputs: Units = field(default_factory=dict)

    @classmethod
    def of(cls, layers: list[nn.Linear], predict: Callable[[], list[tuple[Tensor, float, float]]]) -> Scaling:
        """``predict`` runs the layers. It returns predictions, each with the mean and spread of what it predicts."""
        calls: list[tuple[nn.Linear, Tensor, Tensor]] = []
        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_hook(lambda m, given, out: calls.append((m, given[0], out))))
            predictions = [one for one in predict() if one[0].requires_grad]
        scaling = cls()
        for layer, given, output in calls:
            if sum(layer is call[0] for call in calls) > 1:  # it has no one scale
                continue
            if not given.requires_grad:
                columns = given.reshape(-1, layer.in_features)
                scaling.inputs[layer] = columns.mean(0), columns.std(0).masked_fill(constant_columns(columns), 1.0)
            for prediction, mean, spread in predictions:
                (gains,) = torch.autograd.grad(prediction.sum(), output, retain_graph=True, materialize_grads=True)
                gains, units = gains.reshape(-1, layer.out_features), output.detach().reshape(-1, layer.out_features)
                if (gains == gains[0]).all() and len(used := gains[0].nonzero()) == 1:
                    unit = int(used)
                    gain, blank = gains[0, unit], (torch.zeros_like(units[0]), torch.ones_like(units[0]))
                    centre, scale = scaling.outputs.setdefault(layer, blank)
                    centre[unit] = (mean - prediction.detach().mean()) / gain + units[:, unit].mean()
                    scale[unit] = spread / gain.abs()
        return scaling

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The layers' weights are read as weights for standardised data."""
        inputs, outputs = self.inputs, self.outputs
        with ExitStack() as hooks:
            for layer in inputs:
                hooks.enter_context(
                    layer.register_forward_pre_hook(lambda m, given: (given[0] - inputs[m][0]) / inputs[m][1])
                )
            for layer in outputs:
                hooks.enter_context(layer.register_forward_hook(lambda m, _, out: outputs[m][0] + outputs[m][1] * out))
            yield

    @torch.no_grad()
    def fold(self) -> None:
        """Turn weights for standardised data into weights for raw units."""
        for layer, (centre, scale) in self.inputs.items():
            layer.weight.div_(scale)
            layer.bias.sub_(layer.weight @ centre)
        for layer, (centre, scale) in self.outputs.items():
            layer.weight.mul_(scale[:, None])
            layer.bias.mul_(scale).add_(centre)

    def raw_prior(self, prior: Prior, parameters: Parameters) -> Prior:
        """About the same prior for the folded weights, with a group for each parameter."""
        variances = prior.variances[prior.owner]
        pairs = zip(parameters.tensors, variances.split(parameters.sizes), strict=True)
        own = {id(tensor): part.view(tensor.shape) for tensor, part in pairs}
        for layer, (centre, scale) in self.inputs.items():
            own[id(layer.bias)].add_((own[id(layer.weight)].div_(scale**2) * centre**2).sum(1))
        for layer, (_, scale) in self.outputs.items():
            own[id(layer.weight)].mul_(scale[:, None] ** 2)
            own[id(layer.bias)].mul_(scale**2)
        flags = (flag[prior.owner] for flag in (prior.is_learnt, prior.is_input, prior.is_off))
        return Prior(torch.arange(len(variances), device=variances.device), variances, *flags)

    def inverse(self) -> Scaling:
        both = self.inputs, self.outputs
        return Scaling(*({layer: (-c / s, 1 / s) for layer, (c, s) in units.items()} for units in both))


@contextmanager
def standardised_layers(problem: Problem, seed: int) -> Iterator[Scaling]:
    """Train under a :class:`Scaling`, so that the optimiser and the prior see the same problem in any units.

    The weights present on entry are read as weights for standardised data, as an initialisation means them. Those of
    an earlier fit are in raw units, and can then be absurd. If so, the layers start anew.
    """
    layers, before = trained_layers(problem.modules, problem.parameters), problem.parameters.read()
    units = float(problem.shards.mean(problem.response)), problem.spread
    scaling = Scaling.of(layers, lambda: [(problem.function(problem.held.inputs), *units)])
    with scaling.applied():
        try:
            if problem.at(before)[0] > _ABSURD * problem.loss_of_constant:
                with seeded(seed):
                    for layer in layers:
                        layer.reset_parameters()
                problem.shards.share(problem.parameters.tensors)
            yield scaling
        except BaseException:
            problem.parameters.write(before)
            raise
    scaling.fold()
