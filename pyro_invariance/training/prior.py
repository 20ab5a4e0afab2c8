"""A normal prior on the parameters."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from pyro_invariance.stats.evidence import LEAST_VARIANCE
from pyro_invariance.stats.groups import group_sums
from pyro_invariance.training.constants import BIAS_SCALE, DECAYS, LEAST_DETERMINED, REVIVAL_SCORE, VARIANCE_RANGE
from pyro_invariance.training.problem import Problem

_MODEST = (VARIANCE_RANGE[0] * VARIANCE_RANGE[1]) ** 0.5


@dataclass(frozen=True)
class Prior:
    """The parameters of a group share a variance. Infinite variances are no prior."""

    owner: Tensor
    """The group of each parameter. The other tensors have an entry for each group."""
    variances: Tensor
    is_learnt: Tensor
    """Whether the evidence sets the variance."""
    is_input: Tensor
    """Whether these are a first layer's weights for one input."""
    is_off: Tensor
    """An input that the data do not need has weights of about zero, and is left out of the costly algebra."""

    @classmethod
    def of(cls, problem: Problem, decay: float | None) -> Prior:
        """A given weight decay, or with None the start of a learnt prior. Each tensor is a group, or each input."""
        tensors, width = problem.parameters.tensors, problem.held.inputs[0].numel()
        is_layered = problem.is_network and any(tensor.ndim > 1 for tensor in tensors)
        owners, scales, inputs = [], [], []  # type: ignore[var-annotated]
        for tensor in tensors:
            by_input = tensor.ndim == 2 and tensor.shape[1] == width and len(tensor) > 1
            count = width if by_input else 1
            owners.append(len(scales) + torch.arange(tensor.numel(), device=tensor.device) % count)
            scales += [BIAS_SCALE if is_layered and tensor.ndim == 1 else 1.0] * count
            inputs += [by_input] * count
        owner, is_input = torch.cat(owners), problem.response.new_tensor(inputs).bool()
        variances = problem.response.new_tensor(scales).square() / (DECAYS[0] if decay is None else decay)
        is_learnt = torch.full_like(is_input, decay is None)
        is_zero = group_sums(problem.parameters.read().abs(), owner, len(variances)) == 0
        is_off = is_learnt & is_input & is_zero
        return cls(owner, variances.masked_fill(is_off, LEAST_VARIANCE), is_learnt, is_input, is_off)

    @cached_property
    def precisions(self) -> Tensor:
        return self.variances.reciprocal()[self.owner]

    @cached_property
    def active(self) -> Tensor:
        """The numbers of the parameters that are not switched off."""
        return (~self.is_off[self.owner]).nonzero()[:, 0]

    def updated(self, variances: Tensor, determined: Tensor) -> Prior:
        """Given the evidence's variances, and how many of each group's parameters the data determine."""
        is_off = self.is_input & (determined < LEAST_DETERMINED)
        learnt = variances.clamp(*VARIANCE_RANGE).where(~self.is_input, variances.clamp(max=VARIANCE_RANGE[1]))
        variances = learnt.where(self.is_learnt, self.variances).masked_fill(is_off, LEAST_VARIANCE)
        return replace(self, variances=variances, is_off=is_off)

    def revived(self, scores: Tensor, by_chance: Tensor) -> Prior:
        """Given each parameter's squared gradient, and what that would be by chance."""
        excess = group_sums(scores - REVIVAL_SCORE * by_chance, self.owner, len(self.variances))
        is_wanted = self.is_off & (excess > 0)
        return replace(self, variances=self.variances.masked_fill(is_wanted, _MODEST), is_off=self.is_off & ~is_wanted)

    def widened(self) -> Prior:
        """For more rows than it was learnt on, which may show an effect that those did not."""
        is_layer = self.is_learnt & ~self.is_input
        return replace(self, variances=self.variances.clamp(min=_MODEST).where(is_layer, self.variances))
