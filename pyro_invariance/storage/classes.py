"""The classes that a file may name. Files hold bare names, so a class may move but keeps its name."""

from __future__ import annotations

import datetime
import decimal
import sys
from functools import cache

from torch import nn

TEXT_TYPES = {
    "datetime": (datetime.datetime, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.fromisoformat),
    "decimal": (decimal.Decimal, decimal.Decimal),
}
"""Labels that are stored as their text, and how to read that."""
STORED_NAMES = {
    "_fitted_ols_share": "_fitted_slack",
    "liml_ols_share": "liml_slack",
    "rival_error_ratio": "rival_slack",
}
"""Attributes that have another name in files than in the code."""
CONTAINERS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
TREE_FIELDS = "left_child", "right_child", "feature", "threshold"


def is_own(kind: type) -> bool:
    return kind.__module__.startswith("pyro_invariance.")


@cache
def known_classes() -> dict[str, type]:
    """This library's, and PyTorch's layers. Reading only sets their attributes."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("pyro_invariance.")]
    classes = [value for module in modules for value in vars(module).values() if isinstance(value, type)]
    layers = [value for value in vars(nn).values() if isinstance(value, type) and issubclass(value, nn.Module)]
    return {kind.__name__: kind for kind in classes if is_own(kind)} | {f"nn.{kind.__name__}": kind for kind in layers}


def name_of(kind: type) -> str | None:
    return next((name for name in (kind.__name__, f"nn.{kind.__name__}") if known_classes().get(name) is kind), None)
