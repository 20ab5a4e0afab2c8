"""What given rows would have been under an intervention."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from pyro_invariance.inputs.seeding import derive_seed, seeded
from pyro_invariance.scm.handlers import draw_natural_value
from pyro_invariance.scm.interventions import Interventions, Simulation, is_shift
from pyro_invariance.scm.joint import Joint, ModelRun, exact_value
from pyro_invariance.scm.noise import bare, with_same_noise
from pyro_invariance.scm.observations import Values, count_rows, take
from pyro_invariance.scm.quadrature import Quadrature

_ROWS_AT_ONCE = 2**17


def counterfactual(joint: Joint, rows: Values, interventions: Interventions, count: int, seed: int) -> Values:
    """Infer the hidden sites, recover each site's noise, intervene, and run the equations again."""
    for name in joint.implicit:
        if joint.probe.values[name].double().frac().any():  # whole numbers can be matched by chance
            raise ValueError(
                f"The noise of the deterministic site {name!r} cannot be recovered from its value. Draw the site with "
                "pyro.sample, or give it a hidden noise site of its own that enters linearly."
            )
    joint.require_support(rows)
    n, parts = count_rows(rows), []
    step = max(1, _ROWS_AT_ONCE // max(count, Quadrature.size_for(joint)))
    for start in range(0, n, step):
        chunk, own_seed = slice(start, start + step), derive_seed(seed, start)
        known, points = Quadrature.of(joint, take(rows, chunk), own_seed).draws(count, own_seed)
        with torch.no_grad():
            factual = joint.evaluate(known, points)[1]
        steps = {
            name: [_for_chunk(step, n, chunk, count, joint.sites[name].event_shape) for step in made]
            for name, made in interventions.items()
        }
        values = _Twin(joint, factual, steps, len(points), own_seed).run()
        parts.append({name: _by_draw(value, joint, name, len(points), count) for name, value in values.items()})
    return {name: torch.cat([part[name] for part in parts], 1) for name in joint.sites}


def _for_chunk(intervention: Any, n: int, chunk: slice, count: int, event_shape: tuple[int, ...]) -> Any:
    """One value for each row becomes one for each of the chunk's draws."""
    if isinstance(intervention, Tensor) and intervention.ndim > len(event_shape) and len(intervention) == n:
        return intervention[chunk].repeat_interleave(count, 0)
    return intervention


def _by_draw(value: Tensor, joint: Joint, name: str, n: int, count: int) -> Tensor:
    shape = joint.sites[name].event_shape
    return value.expand(n, *shape).reshape(n // count, count, *shape).transpose(0, 1)


class _Twin(Simulation):
    """A simulation in which each site has the noise that it had in the factual run."""

    def __init__(self, joint: Joint, factual: ModelRun, interventions: Interventions, n: int, seed: int) -> None:
        super().__init__(joint.program, interventions, n, seed)
        self.joint, self.factual = joint, factual

    def draw(self, msg: Any) -> None:
        name, joint = msg["name"], self.joint
        site, before = joint.sites[name], self.factual.values[name]
        if name in joint.idle or (name in joint.exact and name not in joint.observed):
            return draw_natural_value(msg, self.seed)
        is_replaced = any(not is_shift(step) for step in self.interventions.get(name, ()))
        # Where nothing has changed for a site, it keeps its value exactly.
        changed = torch.zeros(self.n, dtype=torch.bool, device=before.device)
        for source in self._sources(name):
            changed |= (self.value(source) != self.factual.values[source]).reshape(self.n, -1).any(1)
        value = before
        if changed.any() and not is_replaced:
            after = site.from_model(self._changed_value(msg, site.to_model(before)), self.n)
            value = after.where(changed.view(-1, *[1] * len(site.event_shape)), before)
        msg.update(value=site.to_model(value), done=True, is_observed=site.deterministic)
        return None

    def _sources(self, name: str) -> set[str]:
        """A site's parents, and any intervened site between those and it."""
        between = {other for other in self.interventions if other in self.joint.exact and other in self.messages}
        return self.joint.parents[name] | between - {name}

    def _changed_value(self, msg: Any, before: Tensor) -> Tensor:
        name = msg["name"]
        if name in self.joint.exact:
            return exact_value(msg).expand_as(before)
        try:
            with seeded(derive_seed(self.seed, name)):
                return with_same_noise(before, self.factual.laws[name], msg["fn"]).to(before)
        except NotImplementedError as error:
            raise ValueError(
                f"Site {name!r} has a {type(bare(msg['fn'])).__name__} distribution, whose noise cannot be recovered "
                "from its value. Write it in terms of simpler sites, or of hidden noise sites."
            ) from error
