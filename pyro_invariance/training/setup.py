"""From a user's network and rows to the problem that a search solves."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from pyro_invariance.inputs.dataset import Dataset
from pyro_invariance.inputs.seeding import seeded
from pyro_invariance.inputs.streams import working_sample
from pyro_invariance.scm.pyro_internals import independent_copy
from pyro_invariance.training.frozen import Encoded, Staged
from pyro_invariance.training.layout import Layout
from pyro_invariance.training.losses.base import Loss
from pyro_invariance.training.problem import Parameters, Problem
from pyro_invariance.training.regressor import Head, Regressor, learning_batch_norms


@dataclass(frozen=True)
class Setup:
    """A copy of the network, ready to train."""

    regressor: Regressor
    features: Callable[[Tensor], Tensor]
    """What the network takes of the design."""
    problem: Problem
    sample: Dataset
    """Of the rows as the regressor takes them: with a frozen encoder, its features are X."""

    @classmethod
    def of(
        cls,
        network: nn.Module,
        data: Dataset,
        features: Callable[[Tensor], Tensor],
        loss_for: Callable[[Dataset], Loss],
        standardize: bool,
        seed: int,
    ) -> Setup:
        if not isinstance(network, nn.Module) or not any(tensor.requires_grad for tensor in network.parameters()):
            raise ValueError(f"network must be an nn.Module with trainable parameters, but got {network!r}.")
        network, rows = independent_copy(network).to(data.response.device), features(data.sample(3).design())
        batch_norms = learning_batch_norms(network)
        with seeded(seed):
            layout = Layout.of(network.eval(), rows, data)
        data.shards.share([*network.parameters(), *network.buffers()])
        can_split = layout.controls != "joined" or data.controls is None
        if staged := Staged.of(network, layout, rows, data.n) if can_split else None:
            network, layout, data = staged, staged.layout_of_features(), staged.with_features(data)
        sample = working_sample(data)
        design = features(sample.design())
        with seeded(seed):
            loss = loss_for(sample)
            regressor = Regressor(
                Head(network, layout, design, loss, sample.response, standardize), design, standardize
            )
        regressor.set_batch_norm(batch_norms, design)
        return cls(regressor, features, _problem(regressor, features, loss, data, sample), sample)

    def problem_of(self, data: Dataset, loss: Loss) -> Problem:
        """The same problem on other rows."""
        if isinstance(self.regressor.network, Staged):
            data = self.regressor.network.with_features(data)
        return _problem(self.regressor, self.features, loss, data, working_sample(data))

    def finished(self) -> tuple[nn.Module, dict[str, Tensor]]:
        """The model of raw rows, and the state of the user's network."""
        state = self.regressor.state_of_network(self.features(self.sample.design()[:256]))
        if not isinstance(self.regressor.network, Staged):
            return self.regressor, state
        return Encoded(self.regressor).eval(), {name.removeprefix("network."): value for name, value in state.items()}


def _problem(
    regressor: Regressor, features: Callable[[Tensor], Tensor], loss: Loss, data: Dataset, sample: Dataset
) -> Problem:
    return Problem.of(
        data,
        sample,
        lambda rows: regressor.prepare(features(rows)),
        function=regressor.head,
        parameters=Parameters([tensor for tensor in regressor.parameters() if tensor.requires_grad]),
        modules=list(regressor.modules()),
        loss=loss,
        free_intercept=loss.is_squared,
    )
