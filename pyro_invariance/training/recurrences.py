"""Recurrent layers on a GPU."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn


@contextmanager
def differentiable_recurrences(modules: Iterable[nn.Module]) -> Iterator[None]:
    """cuDNN differentiates a recurrent layer only in training mode. So it runs in that, with its dropout off."""
    dropouts: dict[nn.Module, float] = {}

    def before(layer: nn.RNNBase, _: Any) -> None:
        if torch.is_grad_enabled() and not layer.training:
            dropouts[layer], layer.dropout, layer.training = layer.dropout, 0.0, True

    def after(layer: nn.RNNBase, *_: Any) -> None:
        if layer in dropouts:
            layer.dropout, layer.training = dropouts.pop(layer), False

    with ExitStack() as hooks:
        for layer in (module for module in modules if isinstance(module, nn.RNNBase)):
            hooks.enter_context(layer.register_forward_pre_hook(before))
            hooks.enter_context(layer.register_forward_hook(after, always_call=True))
        yield
