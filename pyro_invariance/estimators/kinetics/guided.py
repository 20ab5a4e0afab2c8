"""A search over a class that is too large to enumerate."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pyro_invariance.estimators.kinetics.scoring import Scorer
from pyro_invariance.estimators.kinetics.shortlist import Shortlist, fingerprints, first_occurrences
from pyro_invariance.estimators.kinetics.sweeps import Sweeper, whiten

MAX_DIRECTIONS = 96
# Each round's share of the budget, and the noise it assumes as a multiple of what the best model leaves unfitted.
ROUNDS = ((0.01, 0.1), (0.04, 0.5), (0.3, 0.5), (0.3, 1.0), (0.3, 0.25), (0.05, 4.0))
GROWTH_SHARE, SWAP_STEPS = 0.7, 6
CHILDREN, SCORED_CHILDREN = 32, 4
LEVEL = 3


class GuidedSearch:
    """Rounds of a beam search, then of swaps of one term in the best models. Nothing in it is random."""

    def __init__(self, scorer: Scorer, size: int, shortlist: Shortlist, advance: Callable[[int], object]) -> None:
        self.scorer, self.size, self.shortlist, self.advance = scorer, size, shortlist, advance
        misfit = scorer.design.misfit
        self.terms = normalize(misfit[:-2], dim=1, eps=1e-300)
        self.target = misfit[-1]
        if len(self.target) > MAX_DIRECTIONS:
            sample = torch.cat([self.terms[:: 1 + len(self.terms) // 2000], self.target[None]])
            axes = torch.linalg.svd(sample, full_matrices=False).Vh[:MAX_DIRECTIONS].T
            self.terms, self.target = self.terms @ axes, self.target @ axes

    def run(self, budget: int) -> None:
        """Make at most ``budget`` sweeps."""
        for share, multiple in ROUNDS:
            noise = max(multiple * self._unfitted(), 1e-4 * float(self.target.norm()))
            self.sweeper = Sweeper(*whiten(self.terms, self.target, noise), self.scorer.signs)
            sweeps = int(share * budget)
            swept = self._grow(int(GROWTH_SHARE * sweeps))
            for _ in range(SWAP_STEPS):
                swept = self._swap(swept, int((1 - GROWTH_SHARE) * sweeps / SWAP_STEPS))

    def _unfitted(self) -> float:
        """The root mean square that the best model so far leaves of the target."""
        residual = self.target
        if self.shortlist.seen:
            basis = torch.linalg.qr(self.terms[self.shortlist.best()[0]].T).Q
            residual = residual - basis @ (residual @ basis)
        return float(residual.square().mean().sqrt())

    def _grow(self, sweeps: int) -> Tensor:
        """Build models term by term from the partial ones that fit best. Returns those that were completed."""
        partial = torch.empty(1, 0, dtype=torch.long, device=self.target.device)
        shares = [1] * (self.size - 2) + [LEVEL] * (self.size > 1)
        for share in shares:
            width = max(1, (sweeps - 1) * share // sum(shares))
            beam = Shortlist(width)
            for batch in partial.split(self.sweeper.batch):
                beam.add(*self.sweeper.extend(batch, max(CHILDREN, width // len(partial))))
                self.advance(len(batch))
            partial = beam.best()
        self._complete(partial)
        return partial

    def _swap(self, swept: Tensor, sweeps: int) -> Tensor:
        """Replace each term of the best models in turn, where this round has not yet done so."""
        others = ~torch.eye(self.size, dtype=torch.bool, device=swept.device)
        best = self.shortlist.best()
        partial = torch.stack([best[:, kept] for kept in others], 1).flatten(0, 1)
        partial = partial[first_occurrences(partial)]
        partial = partial[~torch.isin(fingerprints(partial), fingerprints(swept))][:sweeps]
        if len(partial):
            self._complete(partial)
        return torch.cat([swept, partial])

    def _complete(self, partial: Tensor) -> None:
        for batch in partial.split(self.sweeper.batch):
            models, _ = self.sweeper.extend(batch, SCORED_CHILDREN)
            self.shortlist.add(models, self.scorer.scores(models))
            self.advance(len(batch))
