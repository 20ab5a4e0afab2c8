"""A search over a class that is too large to enumerate."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pyro_invariance.estimators.kinetics.scoring import Scorer
from pyro_invariance.estimators.kinetics.shortlist import Shortlist, fingerprints, first_occurrences
from pyro_invariance.estimators.kinetics.sweeps import Sweeper, joined, whiten

MIN_BUDGET = 1000
MAX_DIRECTIONS = 96
# The share of the budget spent by the end of each round, and the noise that the round assumes, as a multiple of
# what the best model so far leaves unfitted. A law that is hard to see at one level is often plain at another.
ROUNDS = ((0.002, 0.1), (0.01, 0.5), (0.04, 0.25), (0.1, 0.5), (0.25, 1.0), (0.55, 0.25), (1.0, 0.5))
SWAP_SHARE, SWAP_STEPS = 0.15, 5
SCORED_PER_SWEEP, SCORED_PER_STEM = 6, 32
CLEAR_LEAD, EARLIEST_STOP = 1.5, 0.1


class GuidedSearch:
    """Rounds that grow models from their most promising terms, then swap single terms of the best. It is not random.

    Work is counted in sweeps: a sweep is as many trial fits as the class has terms.
    """

    def __init__(self, scorer: Scorer, size: int, shortlist: Shortlist, advance: Callable[[int], object]) -> None:
        self.scorer, self.size, self.shortlist, self.advance = scorer, size, shortlist, advance
        misfit = scorer.design.misfit
        self.terms, self.target = normalize(misfit[:-2], dim=1, eps=1e-300), misfit[-1]
        if len(self.target) > MAX_DIRECTIONS:
            sample = torch.cat([self.terms[:: 1 + len(self.terms) // 2000], self.target[None]])
            axes = torch.linalg.svd(sample, full_matrices=False).Vh[:MAX_DIRECTIONS].T
            self.terms, self.target = self.terms @ axes, self.target @ axes
        self.completed = torch.empty(0, dtype=torch.long, device=misfit.device)
        self.spent = 0

    def run(self, budget: int) -> None:
        """Stop at the budget, or once a model far ahead of all others has outlasted a whole round."""
        leader = None
        for share, multiple in ROUNDS:
            unfitted, sweeps = self._unfitted(), int(share * budget) - self.spent
            self.guide = Sweeper(*whiten(self.terms, self.target, multiple * unfitted, 0.05), self.scorer.signs)
            # The last term leaves only noise, and a few strong directions are enough to recognise it.
            self.closer = Sweeper(*whiten(self.terms, self.target, 2 * unfitted, 1.0), self.scorer.signs)
            self._grow(int((1 - SWAP_SHARE) * sweeps))
            for _ in range(SWAP_STEPS):
                self._swap(min(int(SWAP_SHARE * sweeps) // SWAP_STEPS, budget - self.spent))
            best = self.shortlist.best()[:2]
            scores, previous, leader = self.scorer.scores(best), leader, best[0].tolist()
            if share >= EARLIEST_STOP and leader == previous and scores[-1] > CLEAR_LEAD * scores[0]:
                return

    def _spend(self, sweeps: int) -> None:
        self.spent += sweeps
        self.advance(sweeps)

    def _score(self, models: Tensor) -> None:
        self.shortlist.add(models, self.scorer.scores(models))

    def _unfitted(self) -> float:
        """The root mean square that the best model so far leaves of the target."""
        residual = self.target
        if self.shortlist.seen:
            basis = torch.linalg.qr(self.terms[self.shortlist.best()[0]].T).Q
            residual = residual - basis @ (residual @ basis)
        return max(float(residual.square().mean().sqrt()), 1e-4 * float(self.target.norm()))

    def _stems(self, width: int) -> Tensor:
        """By beam search, the best partial models that lack two terms."""
        partial = self.completed.new_empty(1, 0)
        for _ in range(self.size - 2):
            beam = Shortlist(width)
            for batch in partial.split(self.guide.batch):
                added, unfitted = self.guide.sweep(batch, max(32, width // len(partial)))
                beam.add(joined(batch, added), unfitted.flatten())
                self._spend(len(batch))
            partial = beam.best()
        return partial

    def _grow(self, sweeps: int) -> None:
        """Give each stem work in inverse proportion to its rank: stems 1, 2-3, 4-7 and so on get equal shares."""
        bands = max(1, int(math.log2(max(sweeps, 1) / 8))) if self.size > 2 else 1
        most = max(1, int(sweeps / (1.5 * bands + self.size)))
        stems = self._stems(min(most, 2**bands - 1))
        for band in range(len(stems).bit_length()):
            for batch in stems[2**band - 1 : 2 ** (band + 1) - 1].split(self.guide.batch):
                self._finish(batch, most >> band)

    def _finish(self, stems: Tensor, children: int) -> None:
        """Sweep after each stem's best next terms, and spend half as much again on pairs of its good ones.

        Of two missing terms, either one explains most of the residual and so ranks near the top, or both explain
        a part and rank fairly high. The sweeps cover the first case and the pairs the second.
        """
        children = min(children, len(self.terms))
        fits = children // 2 * len(self.terms)
        added, _ = self.guide.sweep(stems, max(children, math.isqrt(16 * fits)))
        self._spend(len(stems))
        self._complete(self._untried(joined(stems, added[:, :children])))
        if fits:
            leaders = min(fits // added.shape[1], added.shape[1])
            pairs = zip(stems, added, strict=True)
            self._score(torch.cat([self.closer.add_pairs(*pair, leaders, SCORED_PER_STEM) for pair in pairs]))
            self._spend(children // 2 * len(stems))

    def _swap(self, sweeps: int) -> None:
        """Replace each term of the best models in turn."""
        best = self.shortlist.best()
        others = ~torch.eye(self.size, dtype=torch.bool, device=best.device)
        partial = torch.stack([best[:, kept] for kept in others], 1).flatten(0, 1)
        self._complete(self._untried(partial)[: max(sweeps, 0)])

    def _untried(self, partial: Tensor) -> Tensor:
        partial = partial[first_occurrences(partial)]
        return partial[~torch.isin(fingerprints(partial), self.completed)]

    def _complete(self, partial: Tensor) -> None:
        self.completed = torch.cat([self.completed, fingerprints(partial)])
        for start in range(0, len(partial), self.closer.batch):
            batch = partial[start : start + self.closer.batch]
            self._score(joined(batch, self.closer.sweep(batch, SCORED_PER_SWEEP)[0]))
            self._spend(len(batch))
