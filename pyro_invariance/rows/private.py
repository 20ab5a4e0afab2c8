"""Training rows that a fit may use, but must not pass on."""

from __future__ import annotations

from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Private(Generic[T]):
    """Holds ``rows`` in this process. In a pickle they become None."""

    def __init__(self, rows: T | None) -> None:
        self.rows = rows

    def __reduce__(self) -> tuple[Any, ...]:
        return Private, (None,)

    def __deepcopy__(self, memo: Any) -> Private[T]:
        return self
