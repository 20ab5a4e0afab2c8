"""Invariant policy learning from logged contextual-bandit data."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn

from pyro_invariance.estimators.subsets.bandit import DoublyRobust, Log, Overlap, estimate_propensities
from pyro_invariance.estimators.subsets.base import MAX_TRAINED_SETS, SubsetSearch
from pyro_invariance.estimators.subsets.candidates import Groups
from pyro_invariance.estimators.subsets.learners import Greedy, Powers, Trained, held_out_values
from pyro_invariance.estimators.subsets.resampling import Resampling
from pyro_invariance.estimators.subsets.search import near_best
from pyro_invariance.estimators.subsets.stacks import sums_by_cluster
from pyro_invariance.inputs.labels import answer_labels, cluster_codes, read_environments, read_labels
from pyro_invariance.inputs.logs import read_actions, read_propensities
from pyro_invariance.inputs.seeding import resolve_seed
from pyro_invariance.inputs.settings import Device, require_choice, require_count
from pyro_invariance.inputs.table import listed
from pyro_invariance.report.summary import Summary

MAX_GREEDY_SETS = 2**16


class InvariantPolicy(SubsetSearch):
    """The best policy among those that read only an invariant set of covariates.

    S is invariant if, under actions that depend on X^S alone, the mean reward given X^S and the action is the same in
    all environments. Hidden causes may link X and the reward. Environments may change how X arises and how actions
    were logged, but not the reward's mechanism; the logger saw nothing but X and the environment, and gave every
    action some chance. After Saengkyongam, Thams, Peters and Pfister, "Invariant Policy Learning: A Causal
    Perspective" (2023).

    Parameters
    ----------
    policy : "greedy" or nn.Module
        "greedy" regresses each action's doubly robust reward on the set. A module maps the standardised columns of X
        (after any screening), with zeros outside the set, to one logit for each of ``actions_``. Copies are trained.
    test : "doubly_robust" or "resampling"
        A score test of the doubly robust rewards on all rows, or the paper's rank test on a resample.
    degree : int
        The test and the greedy policy take rewards to be sums of polynomials of this degree in single columns.
    alpha, max_size, candidates, screen, groups, fallback, missing, device
        As in :class:`InvariantSets`.
    random_state : int or None
        Seeds the resample and the training of a module.

    Attributes
    ----------
    status_, best_set_, p_value_, accepted_sets_, set_p_values_
        As in :class:`InvariantSets`.
    actions_ : the labels of the actions, sorted
    value_, value_std_error_ : the cross-fitted, doubly robust mean reward in the pooled environments
    effective_sample_size_ : of the rows in which the logger agreed with the policy, weighted by 1 / propensity
    overlap_ : {environment: its rows, least propensity, effective sample size and mean weight}
    untested_ : the pairs of environment and action that had too few rows for the default test
    model_ : an ``nn.Module`` from the raw columns of X (after dummies and screening) to a score for each action

    Examples
    --------
    >>> import pyro_invariance as inv
    >>> log = inv.SCM(inv.zoo.confounded_bandit(6), hidden=["H", "regret"]).sample(3000, seed=0)
    >>> X = {"X1": log["X1"], "X2": log["X2"]}
    >>> policy = InvariantPolicy().fit(X, log["A"], log["R"], log["E"], log["P"])
    >>> policy.best_set_, policy.predict({"X1": [0.0, 0.0], "X2": [0.0, 6.0]}).tolist()
    (('X2',), [1, 0])
    """

    _why_rejected = (
        "The environments may act on the reward directly, the propensities may be wrong, or the reward may be "
        "curved in X (try degree=3)."
    )

    def __init__(
        self,
        policy: str | nn.Module = "greedy",
        *,
        test: str = "doubly_robust",
        degree: int = 1,
        alpha: float = 0.05,
        max_size: int | None = None,
        candidates: Iterable[Iterable[str]] | None = None,
        screen: int | None = None,
        groups: Groups | None = None,
        fallback: int | None = None,
        missing: str = "raise",
        device: Device = None,
        random_state: int | None = 0,
    ) -> None:
        self.policy = policy
        self.test = test
        self.degree = degree
        self.alpha = alpha
        self.max_size = max_size
        self.candidates = candidates
        self.screen = screen
        self.groups = groups
        self.fallback = fallback
        self.missing = missing
        self.device = device
        self.random_state = random_state

    def fit(
        self, X: Any, actions: Any, rewards: Any, environments: Any, propensities: Any = None, *, clusters: Any = None
    ) -> Self:
        """Fit to contexts X (n, d) and, for each row, the action's label, its reward and the environment's label.

        ``propensities`` are the logger's probabilities of the actions taken, shape (n,), or of all actions, one column
        each. None estimates them in each environment. Rows with the same label in ``clusters``, such as one user's
        decisions, may depend on each other.
        """
        self._forget()
        greedy, seed = self._check_settings(), resolve_seed(self.random_state, "random_state")
        extras = {"actions": read_labels(actions, "actions"), "propensities": propensities, "clusters": clusters}
        if clusters is not None:
            require_choice("test, with clusters,", self.test, ("doubly_robust",))
        data, labels = read_environments(X, ("rewards", rewards), environments, self.missing, self.device, **extras)
        taken = read_actions(data.extras.get("actions"))
        targets = taken.indicators() * (data.response - data.response.mean())[:, None]
        members, design = self._propose(data, labels, targets, MAX_GREEDY_SETS if greedy else MAX_TRAINED_SETS)
        powers = Powers(design, self.degree)
        features, owners = powers(design), self._owners[powers.sources]
        self._estimated = propensities is None
        if self._estimated:
            seen = data.design()  # the logger may have read what screening dropped
            probabilities = estimate_propensities(Powers(seen, self.degree)(seen), taken, labels)
        else:
            probabilities = read_propensities(data.extras["propensities"], taken)
        log = Log(taken, data.response, probabilities, labels, cluster_codes(data))
        outcomes = DoublyRobust(features, log, len(members), self.alpha)
        test = outcomes.test if self.test == "doubly_robust" else Resampling(features, log, seed).test
        learner = self._learner(features, design.shape[1], outcomes.rewards, log, seed)
        eligible = self._search(data, members, owners, test)
        self.actions_, self.untested_ = taken.array(), outcomes.left_out if self.test == "doubly_robust" else []
        if len(eligible):
            self.model_ = nn.Sequential(powers, self._learn(learner, eligible, owners, log)).eval()
        return self

    def _check_settings(self) -> bool:
        """Whether the policy is the greedy one."""
        require_choice("test", self.test, ("doubly_robust", "resampling"))
        require_count("degree", self.degree)
        if not isinstance(self.policy, nn.Module):
            require_choice("policy, unless a module,", self.policy, ("greedy",))
            return True
        if not any(parameter.requires_grad for parameter in self.policy.parameters()):
            raise ValueError("policy has no parameters to train. Pass a module with some that require gradients.")
        return False

    def _learner(self, features: Tensor, width: int, rewards: Tensor, log: Log, seed: int) -> Greedy | Trained:
        if not isinstance(self.policy, nn.Module):
            return Greedy(features, rewards)
        keys = [column.cpu().numpy() for column in (log.environments.codes, log.actions.codes, log.rewards)]
        order = np.random.default_rng(seed).permutation(np.lexsort(keys))  # whatever order the rows came in
        return Trained(self.policy, features[:, :width], rewards, torch.as_tensor(order, device=rewards.device), seed)

    def _learn(self, learner: Greedy | Trained, eligible: np.ndarray, owners: np.ndarray, log: Log) -> nn.Module:
        members = self._tested.members[eligible]
        sizes, sets = members.sum(1), members[:, owners]
        # Values are noisy, so they only rule out the clear losers; the learner's own loss decides among the rest.
        close = list(near_best(sizes, lambda position: -held_out_values(learner, sets[position]), errors=3))
        best = close[next(near_best(sizes[close], lambda position: learner.losses(sets[close[position]])))]
        self._choose(eligible[best])
        flags = sets[best]
        earned = held_out_values(learner, flags)
        sums = sums_by_cluster(earned - earned.mean(), log.clusters)
        self.value_, self.value_std_error_ = (
            float(earned.mean()),
            float(sums.std()) * math.sqrt(len(sums)) / len(earned),
        )
        self._logged_value = float(log.rewards.mean())
        weights = (learner.held_out_actions(flags) == log.actions.codes) / log.propensities
        self.effective_sample_size_ = Overlap.of(weights, log.propensities).effective_sample_size
        self.overlap_ = {
            name: Overlap.of(weights[rows], log.propensities[rows])
            for name, rows in zip(log.environments.names, log.environments.rows(), strict=True)
        }
        return learner.fit(flags)

    def predict(self, X: Any) -> Any:
        """The action for each row, as the labels that were fitted: a tensor for tensors if they are numbers."""
        design = self._read_new(X)[:, self._kept]
        with torch.no_grad():
            scores = self.model_(design.to(next(self.model_.buffers()).device))
        return answer_labels(self.actions_, scores.argmax(1), X)

    def summary(self) -> Summary:
        """The outcome, the policy's value and the overlap, as text and (in a notebook) as tables."""
        check_is_fitted(self)
        facts: dict[str, Any] = {"test": self.test, "propensities": "estimated" if self._estimated else "given"}
        tables, notes = [], []
        if self.best_set_ is not None:
            facts = {
                "value": f"{self.value_:.4g} (standard error {self.value_std_error_:.2g})",
                "value of the logger": self._logged_value,
                "effective sample size": round(self.effective_sample_size_),
                **facts,
            }
            header = ("environment", *(field.replace("_", " ") for field in Overlap._fields))
            tables.append([header, *((name, *overlap) for name, overlap in self.overlap_.items())])
            if poor := [name for name, overlap in self.overlap_.items() if overlap.poor]:
                notes.append(
                    f"Overlap is poor in the environments {listed(poor)}: the logger took some actions too seldom, "
                    "or the propensities are wrong. The value and its standard error may be far off."
                )
        if self.untested_:
            notes.append(f"These pairs of environment and action had too few rows to test: {listed(self.untested_)}.")
        return self._summarise("Invariant policy", facts, tables, notes)
