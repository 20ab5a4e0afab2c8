"""How many rows to work on at once."""

import torch

_CELLS = 2**17


def chunk_rows(width: int, device: torch.device) -> int:
    """A CPU wants the rows of this width in its cache; a GPU wants many."""
    return max(64, _CELLS * (1 if device.type == "cpu" else 128) // max(width, 1))
