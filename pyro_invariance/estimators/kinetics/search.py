"""Choosing between enumeration and the guided search, and reporting progress."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass

from torch import Tensor
from tqdm.auto import tqdm

from pyro_invariance.estimators.kinetics.guided import GuidedSearch
from pyro_invariance.estimators.kinetics.scoring import Scorer, TabulatedScorer
from pyro_invariance.estimators.kinetics.shortlist import Shortlist, all_subsets
from pyro_invariance.report.progress import progress_line
from pyro_invariance.rows.chunks import chunk_rows
from pyro_invariance.stats.outcomes import NotConvergedWarning


def affordable(scorer: Scorer, size: int, max_exhaustive: float) -> bool:
    """Whether to score every model. One counts as several under signs, on many curves, or without a table."""
    design = scorer.design
    cost = max(1, len(design.experiment) // 8 if TabulatedScorer.fits_in_memory(scorer) else len(design.curve) // 8)
    if scorer.signs is not None:
        cost *= 2 ** (size - 1)
    return size == 1 or math.comb(design.n_terms, size) * cost <= max_exhaustive


@dataclass
class LawSearch:
    """Fills a shortlist. An interruption keeps what has been found."""

    scorer: Scorer
    shortlist: Shortlist
    progress: bool
    sweeps: int = 0
    interrupted: bool = False

    def run(self, size: int, models: Tensor | None, budget: int | None) -> Tensor:
        """The best of the given models, or of those of this size: all of them, unless there is a budget."""
        try:
            if models is not None:
                self.shortlist.add(models, self.scorer.scores(models))
            elif budget is None:
                self._enumerate(size)
            else:
                self._guide(size, budget)
        except KeyboardInterrupt:
            if not self.shortlist.seen:
                raise
            self.interrupted = True
            warnings.warn("The search was interrupted; the best models so far were kept.", NotConvergedWarning, 4)
        return self.shortlist.best()

    def _bar(self, total: int, unit: str) -> tqdm:
        return progress_line("Searching", self.progress, total=total, unit=unit, unit_scale=True)

    def _enumerate(self, size: int) -> None:
        design = self.scorer.design
        score = (
            TabulatedScorer(self.scorer) if size > 1 and TabulatedScorer.fits_in_memory(self.scorer) else self.scorer
        ).scores
        chunk = chunk_rows(6 * len(design.experiment), design.misfit.device)
        with self._bar(math.comb(design.n_terms, size), " models") as bar:
            for models in all_subsets(design.n_terms, size, chunk, design.misfit.device):
                self.shortlist.add(models, score(models))
                bar.update(len(models))

    def _guide(self, size: int, budget: int) -> None:
        with self._bar(budget, " sweeps") as bar:

            def advance(sweeps: int) -> None:
                self.sweeps += sweeps
                bar.update(sweeps)

            GuidedSearch(self.scorer, size, self.shortlist, advance).run(budget)
