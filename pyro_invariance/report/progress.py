"""The progress line of a long search."""

import sys
from typing import Any

from tqdm import tqdm

DELAY = 3.0
_SECONDS_BETWEEN_LOGS = 60.0


def progress_line(description: str, shown: bool, **options: Any) -> tqdm:
    """It appears after a few seconds, so quick fits print nothing. A log file, which keeps every update, gets few."""
    is_redrawn = "ipykernel" in sys.modules or sys.stderr.isatty()
    interval = 0.1 if is_redrawn else _SECONDS_BETWEEN_LOGS
    return tqdm(
        desc=description,
        delay=DELAY,
        mininterval=interval,
        maxinterval=10 * _SECONDS_BETWEEN_LOGS,
        miniters=1,
        leave=False,
        disable=not shown,
        **options,
    )
