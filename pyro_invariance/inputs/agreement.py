"""Columns and labels that mean the same in every process."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pyro_invariance.inputs.table import Table, label_order, listed
from pyro_invariance.rows.shards import Shards


def shared_groups(shards: Shards, table: Table) -> Tensor:
    """As :meth:`Table.groups`, numbered alike in every process."""
    if shards.group is None:
        return table.groups()
    known = torch.cat(shards.gather(table.values.unique(dim=0)))
    return replace(table, cells=torch.cat([known, table.values])).groups()[len(known) :]


def agree(shards: Shards, tables: dict[str, Table]) -> tuple[Shards, dict[str, Table]]:
    """The shards' sizes, and the tables with the first process's column order and everyone's categories."""
    if shards.group is None:
        return shards, tables
    sizes, schemas = zip(*shards.gather((len(tables["y"]), {n: t.schema for n, t in tables.items()})), strict=True)
    if any(other.keys() != schemas[0].keys() for other in schemas):
        raise ValueError(f"The processes passed different arguments: {listed([list(s) for s in schemas])}.")
    agreed = {name: table.conform(_union(name, [s[name] for s in schemas])) for name, table in tables.items()}
    return Shards(shards.group, sizes), agreed


def _union(argument: str, schemas: list[Any]) -> Any:
    kinds = [{name: levels is None for name, levels in zip(s.names, s.levels, strict=True)} for s in schemas]
    for rank, kind in enumerate(kinds):
        if differing := sorted({name for name, _ in kind.items() ^ kinds[0].items()}):
            raise ValueError(
                f"{argument}: column {listed(differing)} is missing from the process of rank 0 or {rank}, or holds "
                "numbers in one and labels in the other. Pass the same columns everywhere."
            )
    levels = [
        old and tuple(sorted({label for s in schemas for label in s.levels[s.names.index(name)]}, key=label_order))
        for name, old in zip(schemas[0].names, schemas[0].levels, strict=True)
    ]
    return replace(schemas[0], levels=tuple(levels))
