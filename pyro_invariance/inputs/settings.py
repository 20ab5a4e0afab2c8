"""Checks of the settings that users pass."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from difflib import get_close_matches
from typing import Any, TypeAlias

import torch

from pyro_invariance.inputs.table import listed

Device: TypeAlias = str | torch.device | None


def as_default(device: torch.device) -> AbstractContextManager[Any]:
    """Make other people's code create its tensors here. Entering a device slows every call, so skip it if set."""
    return nullcontext() if torch.get_default_device() == device else device


def require_choice(name: str, value: Any, allowed: Sequence[Any]) -> None:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {listed(allowed)}, but got {value!r}.")


def require_number(name: str, value: Any, *, zero: bool = False, below: float = math.inf) -> float:
    """A positive number (or zero, if allowed) under ``below``."""
    number = value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value
    if not isinstance(number, numbers.Real) or not 0 <= float(number) < below or (number == 0 and not zero):
        interval = f"{'[' if zero else '('}0, {below:g})"
        raise ValueError(f"{name} must be a number in {interval}, but got {value!r}.")
    return float(number)


def require_count(name: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, but got {value!r}.")
    return int(value)


def as_names(names: str | Iterable[str] | None) -> list[str]:
    """A list of names; a lone string is one name, not a list of letters."""
    return [names] if isinstance(names, str) else [] if names is None else list(names)


def as_list(values: Any) -> list[Any]:
    """Plain numbers, also from tensors on a device."""
    return [value.item() if isinstance(value, torch.Tensor) else value for value in values]


def require_known(argument: str, names: Iterable[str], known: Sequence[str], kind: str = "site") -> None:
    for name in names:
        if name not in known:
            text = str(name).casefold()
            close = [other for other in known if text in other.casefold()] or get_close_matches(str(name), known)
            hint = f"Did you mean {listed(close)}? " if close else ""
            raise ValueError(f"{argument}: there is no {kind} {name!r}. {hint}Available: {listed(known, 20)}.")
