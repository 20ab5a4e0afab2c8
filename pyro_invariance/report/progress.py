"""The progress line of a long search."""

from typing import Any

from tqdm import tqdm

DELAY = 3.0


def progress_line(description: str, shown: bool, **options: Any) -> tqdm:
    """It appears after a few seconds, so quick fits print nothing."""
    return tqdm(desc=description, delay=DELAY, leave=False, disable=not shown, **options)
