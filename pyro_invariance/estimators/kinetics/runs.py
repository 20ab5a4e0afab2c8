"""Reading a long table into runs."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyro_invariance.inputs.containers import column_names, read_table
from pyro_invariance.inputs.dataset import read_rows
from pyro_invariance.inputs.settings import Device, require_known
from pyro_invariance.inputs.table import Table, listed


class Keys(NamedTuple):
    """The columns that say where a row belongs. Without a label column, all rows have the label 1."""

    time: str
    experiment: str | None
    repetition: str | None


@dataclass(frozen=True)
class Run:
    """One repetition of one experiment, in the order of time."""

    experiment: Hashable
    repetition: Hashable
    rows: Tensor
    """Positions in the table."""
    times: Tensor
    values: Tensor
    """(times, species)"""

    def __str__(self) -> str:
        return f"experiment {self.experiment!r}, repetition {self.repetition!r}"

    def look_up(self, setting: Any) -> Any:
        """This run's value of a setting that may be a dict by experiment or by (experiment, repetition)."""
        if not isinstance(setting, Mapping):
            return setting
        return setting.get((self.experiment, self.repetition), setting.get(self.experiment))


def select(data: Any, names: Sequence[str]) -> dict[str, Any]:
    """The named columns, unread."""
    available = column_names(data, "data")
    require_known("data", names, available, "column")
    keys = dict(zip(available, getattr(data, "keys", lambda: available)(), strict=True))  # names need not be text
    return {name: data[keys[name]] for name in names}


def read_runs(
    data: Any, keys: Keys, species: Sequence[str], missing: str | None = None, device: Device = None
) -> tuple[list[Run], int]:
    """The runs, sorted by experiment and repetition, and the number of rows dropped."""
    numeric, labels = [keys.time, *species], [name for name in keys[1:] if name is not None]
    arguments = {"data": select(data, numeric), "environments": select(data, labels) or None}
    tables, dropped = read_rows(arguments, missing=missing, device=device, min_rows=1)
    require_numbers(tables["data"], numeric)
    values = tables["data"].values.detach()
    groups = tables["environments"].groups() if labels else values.new_zeros(len(values), dtype=torch.long)
    order = values[:, 0].argsort()
    order = order[groups[order].argsort(stable=True)]
    runs = []
    for rows in order.split(groups.bincount().tolist()):
        experiment, repetition = (
            1 if name is None else _label(tables["environments"], name, rows) for name in keys[1:]
        )
        run = Run(experiment, repetition, rows, values[rows, 0], values[rows, 1:])
        if repeated := run.times[1:][run.times.diff() == 0].tolist():
            raise ValueError(
                f"data has several rows at time {repeated[0]:g} of {run}. "
                "Drop the duplicates, or tell them apart in the repetition column."
            )
        runs.append(run)
    return runs, dropped


def read_study(
    data: Any, target: str, time: str, experiment: str, repetition: str | None, missing: str, device: Device
) -> tuple[Keys, list[str], list[Run], int]:
    """The keys, species and runs of a table to fit, and the number of rows dropped."""
    columns = column_names(data, "data")
    keys = Keys(time, experiment, repetition)
    if len(set(keys)) < len(keys):
        raise ValueError(f"time, experiment and repetition must be different columns, but got {listed(keys)}.")
    species = [name for name in columns if name not in keys]
    require_known("target", [target], species, "species")
    unrepeated = repetition == "repetition" and repetition not in columns
    runs, dropped = read_runs(data, keys._replace(repetition=None) if unrepeated else keys, species, missing, device)
    if runs[0].experiment == runs[-1].experiment:
        raise ValueError(
            f"data has one experiment in column {experiment!r}, but a law is scored on experiments that it was "
            "not fitted to. Pass at least two."
        )
    return keys, species, runs, dropped


def read_column(data: Any, name: str) -> Tensor:
    """One numeric column, with its gaps."""
    table = read_table(select(data, [name]), "data")
    require_numbers(table, [name])
    return table.values.detach()[:, 0]


def require_numbers(table: Table, names: Sequence[str]) -> None:
    numeric = {name for name, levels in zip(table.schema.names, table.schema.levels, strict=True) if levels is None}
    if others := [name for name in names if name not in numeric]:
        raise ValueError(
            f"data: column {listed(others)} must hold one number per row, as times and species do. Convert or drop it."
        )


def _label(table: Table, name: str, rows: Tensor) -> Hashable:
    column = table.schema.names.index(name)
    code, levels = float(table.values[rows[0], column]), table.schema.levels[column]
    return levels[int(code)] if levels is not None else int(code) if code.is_integer() else code


def replicates(runs: Sequence[Run]) -> list[list[Run]]:
    """The runs, grouped by experiment and time grid: those that can be averaged."""
    groups: dict[Hashable, list[Run]] = {}
    for run in runs:
        groups.setdefault((run.experiment, *run.times.tolist()), []).append(run)
    return list(groups.values())
