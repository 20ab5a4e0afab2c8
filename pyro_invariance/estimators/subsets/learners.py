"""Policies on one set of covariates, learnt from each row's doubly robust reward under every action."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from pyro_invariance.estimators.subsets.moments import factorise
from pyro_invariance.estimators.subsets.stacks import with_intercept
from pyro_invariance.inputs.seeding import permutations, seeded
from pyro_invariance.scm.pyro_internals import independent_copy
from pyro_invariance.stats.projection import Standardiser

_FOLDS = 3
_STEPS, _BATCH, _LEARNING_RATE, _CHECK_EVERY = 300, 512, 0.02, 20


class Powers(nn.Module):
    """Standardised columns, followed by the higher powers of those that take more than two values."""

    centre: Tensor
    inverse: Tensor

    def __init__(self, design: Tensor, degree: int) -> None:
        super().__init__()
        standardise = Standardiser(design)
        self.register_buffer("centre", standardise.centre)
        self.register_buffer("inverse", standardise.factors)
        between = (design > design.amin(0)) & (design < design.amax(0))
        self.curved, self.degree = between.any(0).nonzero()[:, 0].tolist(), degree
        self.sources = np.array([*range(design.shape[1]), *self.curved * (degree - 1)], dtype=int)
        """For each feature, its column of the design."""

    def forward(self, design: Tensor) -> Tensor:
        columns = (design - self.centre) * self.inverse
        return torch.cat([columns, *(columns[:, self.curved] ** power for power in range(2, self.degree + 1))], 1)


class Masked(nn.Module):
    """A module that sees zeros in place of the columns outside its set, in its own precision."""

    mask: Tensor

    def __init__(self, module: nn.Module, mask: Tensor) -> None:
        super().__init__()
        self.module = module
        self.register_buffer("mask", mask.to(next(module.parameters()).dtype))

    def forward(self, features: Tensor) -> Tensor:
        return self.module(features[:, : len(self.mask)].to(self.mask.dtype) * self.mask)


class Greedy:
    """Regress every action's reward on the set, and take the action whose prediction is highest."""

    def __init__(self, features: Tensor, rewards: Tensor) -> None:
        self.standardise = Standardiser(features)
        self.columns, self.rewards = with_intercept(self.standardise(features)).T.contiguous(), rewards
        self.contrasts = (rewards - rewards.mean(1, keepdim=True)).T.contiguous()
        self.products = self.columns @ self.columns.T / len(features)

    def _factor(self, flags: np.ndarray) -> tuple[Tensor, Tensor]:
        """The set's columns made orthonormal, and the triangle that does it."""
        index = torch.as_tensor(np.append(True, flags).nonzero()[0], device=self.columns.device)
        factor = factorise(self.products[index][None, :, index])[0][0] * len(self.rewards) ** 0.5
        inverse = torch.linalg.inv(factor)
        return inverse @ self.columns[index], inverse

    def losses(self, flags: np.ndarray) -> Tensor:
        """Each row's held-out squared error in the differences between actions.

        These differences decide the policy, and their error tells sets apart with far less noise than its value does.
        """
        basis, _ = self._factor(flags)
        residuals = self.contrasts - self.contrasts @ basis.T @ basis
        return residuals.square_().sum(0) / (1 - basis.square_().sum(0).clamp_max(0.9)).square()

    def held_out_actions(self, flags: np.ndarray) -> Tensor:
        """What the policy does on each row when it is fitted without that row."""
        basis, _ = self._factor(flags)
        # This is the held-out prediction times one minus the leverage, which is the same for all actions.
        return (self.contrasts @ basis.T @ basis - basis.square().sum(0) * self.contrasts).max(0).indices

    def fit(self, flags: np.ndarray) -> nn.Module:
        basis, inverse = self._factor(flags)
        coef = self.contrasts @ basis.T @ inverse
        weight = coef.new_zeros(len(coef), len(flags))
        weight[:, flags] = coef[:, 1:] * self.standardise.factors[flags]
        layer = nn.Linear(len(flags), len(coef), device="meta")
        layer.weight = nn.Parameter(weight)
        layer.bias = nn.Parameter(coef[:, 0] - weight @ self.standardise.centre)
        return layer


@dataclass(frozen=True)
class Trained:
    """Train copies of a module, from standardised columns to one logit per action, to maximise the reward."""

    module: nn.Module
    columns: Tensor
    rewards: Tensor
    order: Tensor
    """The rows in random order."""
    seed: int
    _held_out: dict[bytes, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        width, count = self.columns.shape[1], self.rewards.shape[1]
        wanted = f"policy must map the {width} columns of X (dummies included) to {count} logits, one for each action"
        try:
            with seeded(self.seed):
                shape = self._copy(np.ones(width, dtype=bool)).eval()(self.columns[:5]).shape
        except RuntimeError as error:
            raise ValueError(f"{wanted}, but it fails on them: {error}") from error
        if shape != (5, count):
            raise ValueError(f"{wanted}, but for 5 rows it returns the shape {tuple(shape)}.")

    def _copy(self, flags: np.ndarray) -> Masked:
        mask = torch.as_tensor(flags[: self.columns.shape[1]], device=self.columns.device)
        return Masked(independent_copy(self.module).to(mask.device), mask)

    def losses(self, flags: np.ndarray) -> Tensor:
        return -held_out_values(self, flags)

    def held_out_actions(self, flags: np.ndarray) -> Tensor:
        if flags.tobytes() not in self._held_out:
            self._held_out[flags.tobytes()] = self._cross_fit(flags)
        return self._held_out[flags.tobytes()]

    def _cross_fit(self, flags: np.ndarray) -> Tensor:
        actions = torch.empty_like(self.order)
        folds = self.order.tensor_split(_FOLDS)
        for position, rows in enumerate(folds):
            policy = self._train(flags, torch.cat(folds[:position] + folds[position + 1 :]))
            with torch.no_grad():
                actions[rows] = policy(self.columns[rows]).argmax(1)
        return actions

    def fit(self, flags: np.ndarray) -> nn.Module:
        return self._train(flags, self.order)

    def _train(self, flags: np.ndarray, rows: Tensor) -> nn.Module:
        """Adam on the softmax policy's value. A fifth of the rows decides which step is kept."""
        policy = self._copy(flags)
        gains = self.rewards - self.rewards.mean(1, keepdim=True)
        gains = (gains / gains.abs().mean().clamp_min(1e-300)).to(policy.mask.dtype)
        checked, trained = rows.tensor_split([len(rows) // 5])
        parts = -(-len(trained) // _BATCH)
        orders = permutations(len(trained), -(-_STEPS // parts), self.seed, rows.device)
        minibatches = (batch for order in orders for batch in trained[order].tensor_split(parts))
        best, kept = -torch.inf, None
        with seeded(self.seed), torch.enable_grad():
            optimiser = torch.optim.Adam(policy.parameters(), _LEARNING_RATE)
            for step, batch in zip(range(1, _STEPS + 1), minibatches, strict=False):
                left = 1 - step / (_STEPS + 1)
                optimiser.param_groups[0]["lr"] = _LEARNING_RATE * min(1, 2 * left)
                # A fading reward for entropy keeps an early favourite from shutting the other actions out.
                logarithms = policy.train()(self.columns[batch]).log_softmax(1)
                optimiser.zero_grad()
                (logarithms.exp() * ((0.1 + 0.9 * left) * logarithms - gains[batch])).sum(1).mean().backward()
                optimiser.step()
                if step % _CHECK_EVERY == 0:
                    with torch.no_grad():
                        value = float((policy.eval()(self.columns[checked]).softmax(1) * gains[checked]).sum())
                    if value > best:
                        best, kept = value, independent_copy(policy)
        if kept is None:
            raise ValueError("policy gives NaN or infinite logits. They must be finite for standardised X.")
        return kept


def held_out_values(learner: Greedy | Trained, flags: np.ndarray) -> Tensor:
    """Each row's reward under a policy on the flagged features that was learnt without it."""
    return learner.rewards.gather(1, learner.held_out_actions(flags)[:, None])[:, 0]
