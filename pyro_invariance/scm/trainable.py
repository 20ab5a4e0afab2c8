"""Which parameters belong to the response's structural function, and which must stay as the user wrote them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyro_invariance.inputs.table import listed
from pyro_invariance.scm.equations import Equations
from pyro_invariance.scm.graph import ancestors
from pyro_invariance.scm.handlers import Clamp
from pyro_invariance.scm.noise import bare

_MOST_COEFFICIENTS = 16
"""More shared numbers than this are a layer, whose features serve as they are."""


def gradient_of(output: Tensor, tensors: Sequence[Tensor]) -> Tensor:
    """Of an uneven sum of the output, in which nothing cancels by symmetry, as one vector."""
    if not output.requires_grad:
        return torch.cat([torch.zeros_like(tensor).flatten() for tensor in tensors])
    weights = 2 + torch.arange(output.numel(), device=output.device).cos()
    total = (output.flatten() * weights).sum()
    parts = torch.autograd.grad(total, tensors, materialize_grads=True, retain_graph=True)
    return torch.cat([part.flatten() for part in parts]).nan_to_num()


def differ(first: Tensor, second: Tensor) -> Tensor:
    return (first - second).abs() > 1e-4 * (first.abs() + second.abs())


class Uses(NamedTuple):
    """For each entry of the parameters, whether it enters these parts of the model."""

    centre: Tensor
    spread: Tensor
    """Of the response, where its distribution has one apart from its centre."""
    others: dict[str, Tensor]
    """The equation of each other site."""

    @classmethod
    def of(cls, equations: Equations, response: str, hidden: Sequence[str], tensors: Sequence[Tensor]) -> Uses:
        sites, graph, outputs = equations.program.sites, equations.parents, {}
        feeding = ancestors(graph, response)

        def choose(msg: Any) -> Tensor | None:
            site = sites[msg["name"]]
            # A deterministic site only passes a value on, unless it has noise of its own and is not part of y's mean.
            has_noise = site.name not in feeding and set(graph[site.name]) & set(hidden)
            if site.deterministic and not has_noise and site.name != response:
                return None
            recorded = site.to_model(equations.recorded[site.name])
            outputs[site.name] = msg["value"] if site.deterministic else msg["fn"].log_prob(recorded)
            if site.name == response:
                outputs[response] = _centre_and_spread(msg, site.deterministic)
            return recorded

        equations.program.run(equations.n, Clamp(choose), validate=False)
        centre, spread = (gradient_of(part, tensors) != 0 for part in outputs.pop(response))
        return cls(centre, spread, {name: gradient_of(output, tensors) != 0 for name, output in outputs.items()})


def _centre_and_spread(msg: Any, is_deterministic: bool) -> tuple[Tensor, Tensor]:
    law = bare(msg["fn"])
    if hasattr(law, "loc") and hasattr(law, "scale"):
        return law.loc, law.scale + getattr(law, "df", 0)
    centre = msg["value"] if is_deterministic else law.mean
    return centre, centre.detach()


def trainable_entries(uses: Uses, by_observed: Tensor, by_hidden: Tensor, sizes: list[int], response: str) -> Tensor:
    """``by_observed`` and ``by_hidden`` flag the entries whose effect on the mean varies with those parents."""
    elsewhere = torch.stack([torch.zeros_like(uses.spread), *uses.others.values()]).any(0)
    is_free = ~(by_hidden & ~by_observed) & (uses.centre | ~(elsewhere | uses.spread))
    is_shared = is_free & uses.centre & (elsewhere | uses.spread)
    if is_shared.sum() > _MOST_COEFFICIENTS:
        # Whole tensors, since a unit that is idle on these few rows is shared too.
        return is_free & torch.cat([~part.any().expand(len(part)) for part in is_shared.split(sizes)])
    if sharing := [name for name, used in uses.others.items() if (used & is_shared).any()]:
        raise ValueError(
            f"The mean of {response!r} shares parameters with the equation of {listed(sharing)}, which training would "
            "change. Give each equation its own, or freeze the shared ones with requires_grad_(False)."
        )
    return is_free
