"""Which sets of covariates are tested."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pyro_invariance.inputs.settings import as_names, require_count, require_known
from pyro_invariance.inputs.table import Schema, listed
from pyro_invariance.stats.projection import RANK_TOLERANCE, orthonormal_basis, project_out, unit_columns

Groups = Mapping[str, Iterable[str]]
NamedSet = tuple[str, ...]


@dataclass(frozen=True)
class Covariates:
    """What enters or leaves a set as a whole: a column, a factor with its dummies, or a group of these."""

    names: NamedSet
    owners: np.ndarray
    """For each column of the design, the position of its covariate."""

    @classmethod
    def of(cls, schema: Schema, groups: Groups | None) -> Covariates:
        if not isinstance(groups, Mapping | None):
            raise ValueError(f"groups must be a dict from a group's name to its columns, but got {groups!r}.")
        grouped: dict[str, str] = {}
        for group, columns in (groups or {}).items():
            require_known("groups", columns := as_names(columns), schema.names, "column")
            if shared := [column for column in columns if grouped.setdefault(column, group) != group]:
                raise ValueError(f"groups: column {listed(shared)} is in two groups. Keep it in one.")
        if taken := [group for group in groups or () if group in schema.names and group not in grouped]:
            raise ValueError(f"groups: {listed(taken)} is also the name of another column. Rename the group.")
        owners = [grouped.get(name, name) for name in schema.names]
        positions = {name: position for position, name in enumerate(dict.fromkeys(owners))}
        widths = [1 if levels is None else len(levels) - 1 for levels in schema.levels]
        return cls(tuple(positions), np.repeat([positions[name] for name in owners], widths))

    def named(self, members: np.ndarray) -> list[NamedSet]:
        """The names in each set. Sets are the rows of a boolean matrix with one column per covariate."""
        names = map(self.names.__getitem__, members.nonzero()[1].tolist())
        return [tuple(itertools.islice(names, size)) for size in members.sum(1).tolist()]


def given_sets(covariates: Covariates, candidates: Iterable[Iterable[str]], limit: int) -> np.ndarray:
    """The user's own sets, each once and the smallest first."""
    sets = [as_names(names) for names in itertools.islice(candidates, limit + 1)]
    if not 0 < len(sets) <= limit:
        raise ValueError(f"candidates must hold between 1 and {limit:,} sets. Pass a list of lists of names.")
    require_known("candidates", dict.fromkeys(itertools.chain(*sets)), covariates.names, "covariate")
    members = np.unique([[name in names for name in covariates.names] for names in sets], axis=0)[::-1]
    return members[members.sum(1).argsort(kind="stable")]


def require_few_sets(count: int, max_size: int | None, limit: int) -> int:
    """The largest size to test among so many covariates, unless that makes too many sets."""
    largest = count if max_size is None else min(count, require_count("max_size", max_size, least=0))
    totals = itertools.accumulate(math.comb(count, size) for size in range(largest + 1))
    affordable = len(list(itertools.takewhile(lambda total: total <= limit, totals))) - 1
    if affordable < largest:
        raise ValueError(
            f"Too many subsets: {count} covariates in sets of up to {largest} are past the limit of {limit:,} sets. "
            f"Pass a largest set size (max_size={affordable}), your own candidate sets (candidates=[...]), or "
            f"screen={limit.bit_length() - 1} to search only the most predictive covariates. Screening can drop a "
            "cause of the response, which voids the guarantee; the other two keep it if the causes are among the sets."
        )
    return largest


def all_sets(among: np.ndarray, largest: int) -> np.ndarray:
    """Every subset of the flagged covariates up to a size, the smallest first."""
    blocks = []
    for size in range(largest + 1):
        chosen = np.array(list(itertools.combinations(among.nonzero()[0].tolist(), size)), dtype=int)
        blocks.append(np.zeros((len(chosen), len(among)), dtype=bool))
        np.put_along_axis(blocks[-1], chosen, True, axis=1)
    return np.concatenate(blocks)


def screen(covariates: Covariates, design: Tensor, targets: Tensor, count: int) -> np.ndarray:
    """Flag the first covariates that forward selection takes, to predict the (n, t) targets from the design."""
    kept = np.zeros(len(covariates.names), dtype=bool)
    columns = unit_columns(design)
    for _ in range(count):
        lengths = columns.square().sum(0)
        if lengths.max() <= RANK_TOLERANCE**2:
            break
        gains = torch.where(lengths > RANK_TOLERANCE**2, (targets.T @ columns).square().sum(0) / lengths, -1.0)
        best = covariates.owners[int(gains.argmax())]
        kept[best] = True
        columns = project_out(columns, orthonormal_basis(columns[:, covariates.owners == best]))
    return kept
