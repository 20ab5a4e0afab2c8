"""The arguments that are particular to logged bandit data."""

from __future__ import annotations

from torch import Tensor

from pyro_invariance.inputs.labels import Labels
from pyro_invariance.inputs.table import Table, listed

MAX_ACTIONS = 200


def read_actions(table: Table | None) -> Labels:
    if table is None:
        raise ValueError("actions is None. Pass one label per observation.")
    actions = Labels.of(table)
    if not 2 <= len(actions) <= MAX_ACTIONS:
        raise ValueError(
            f"actions must take between 2 and {MAX_ACTIONS} values, but takes {len(actions):,} "
            f"({listed(actions.names, 3)}). Pass a label for each row; cut a continuous action into a few ranges."
        )
    return actions


def read_propensities(table: Table, actions: Labels) -> Tensor:
    """The probability of the action taken, from one column or from one for each action."""
    values, names, labels = table.values, table.schema.names, [str(name) for name in actions.names]
    if any(table.schema.levels) or len(names) not in (1, len(actions)):
        raise ValueError(
            f"propensities has the columns {listed(names)}. Pass one numeric column, the probability of the action "
            f"taken, or one for each of the actions {listed(actions.names)}."
        )
    if len(names) > 1:
        if table.schema.named and sorted(names) != sorted(labels):
            raise ValueError(
                f"propensities has the columns {listed(names)}, which do not say which action is which. Name them "
                f"{listed(labels)}, or pass an array in that order."
            )
        if (values.sum(1) - 1).abs().max() > 0.02:
            raise ValueError("propensities has a column for each action, so each row must sum to one. Rescale them.")
        ordered = values[:, [names.index(label) for label in labels]] if table.schema.named else values
        values = ordered.gather(1, actions.codes[:, None])
    if invalid := ((values <= 0) | (values > 1 + 1e-6)).nonzero()[:, 0].tolist():
        raise ValueError(
            f"propensities must be probabilities in (0, 1] for the actions taken, but rows {listed(invalid, 3)} have "
            f"{listed(values[invalid[:3], 0].tolist())}. Pass no percentages, weights or logarithms."
        )
    return values[:, 0]
