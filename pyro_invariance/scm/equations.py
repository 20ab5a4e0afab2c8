"""Which sites each equation reads, and the checks that follow from that."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import compress
from typing import Any

import torch
from pyro.ops.provenance import detach_provenance, get_provenance, track_provenance
from torch import Tensor

from pyro_invariance.scm.handlers import Clamp, Probe
from pyro_invariance.scm.parameters import holding
from pyro_invariance.scm.program import Program
from pyro_invariance.scm.pyro_internals import mark_in_place

_SITES_PER_RUN = 64


class Equations:
    """A model's equations, examined one by one with every site held at a recorded value."""

    def __init__(self, program: Program, n: int = 67) -> None:
        self.program, self.n = program, n

    @cached_property
    def recorded(self) -> dict[str, Tensor]:
        """A few simulated rows of every site."""
        probe = Probe()
        with torch.no_grad():
            self.program.run(self.n, probe, seed=0)
        sites = self.program.sites
        return {name: sites[name].from_model(site["value"], self.n) for name, site in probe.messages.items()}

    def _outputs(
        self,
        inputs: Mapping[str, Tensor],
        seen: Callable[[Any], None] | None = None,
        seed: int = 0,
        at: Mapping[str, Tensor] | None = None,
        copies: int = 1,
    ) -> dict[str, Tensor]:
        """What each equation makes of the inputs: its value, or its density at the recorded one (or `at`)."""
        outputs = {}

        def choose(msg: Any) -> Tensor:
            site = self.program.sites[msg["name"]]
            if seen:
                seen(msg)
            recorded = site.to_model((at or self.recorded)[site.name])
            outputs[site.name] = msg["value"] if site.deterministic else msg["fn"].log_prob(recorded)
            return site.to_model(inputs[site.name])

        with torch.enable_grad():
            self.program.run(copies * self.n, Clamp(choose), seed=seed, validate=False)
        return outputs

    @cached_property
    def _traced(self) -> tuple[dict[str, frozenset[Any]], dict[str, int]]:
        """What flows into each equation through tensor operations, and where deterministic values lie."""
        storages = {}

        def seen(msg: Any) -> None:
            if self.program.sites[msg["name"]].deterministic:
                storages[msg["name"]] = detach_provenance(msg["value"]).untyped_storage().data_ptr()
                mark_in_place(msg["value"], ("argument of", msg["name"]))

        inputs = {name: track_provenance(value, frozenset({name})) for name, value in self.recorded.items()}
        return {name: get_provenance(out) for name, out in self._outputs(inputs, seen).items()}, storages

    @cached_property
    def _felt(self) -> tuple[dict[str, set[str]], set[str]]:
        """The sites whose values make a difference to each equation, and the equations that can be trained."""
        trained = [tensor for tensor in self.program.tensors() if tensor.requires_grad]
        # A weight that starts at zero would hide an edge that training will use.
        with holding(trained, [tensor.detach().masked_fill(tensor == 0, 0.1) for tensor in trained]):
            return self._changes_felt()

    def _changes_felt(self) -> tuple[dict[str, set[str]], set[str]]:
        baseline = self._outputs(self.recorded)
        sources: dict[str, set[str]] = {name: set() for name in baseline}
        names = [name for name, site in self.program.sites.items() if site.row_axis is not None]
        # A run costs about the same for any few rows, so a large model changes many sites at once, in separate rows.
        size = _SITES_PER_RUN if len(names) > _SITES_PER_RUN / 2 and self._mixing_rows is None else 1
        copied = self._copies(size, ())
        unchanged = baseline if size == 1 else self._outputs(copied, at=copied, copies=size)
        for changed in (names[start : start + size] for start in range(0, len(names), size)):
            for child, output in self._outputs(self._copies(size, changed), at=copied, copies=size).items():
                axis, differs = self.program.sites[child].row_axis, ~_close(output, unchanged[child])
                flags = (differs if axis is None else differs.movedim(axis, 0)).reshape(1 if axis is None else size, -1)
                sources[child].update(compress(changed, flags.any(1).tolist()))
        return sources, {name for name, output in baseline.items() if output.requires_grad}

    def _copies(self, count: int, changed: Sequence[str]) -> dict[str, Tensor]:
        """The recorded rows several times over. In the k-th copy, the k-th changed site has its rows rotated."""
        copies = {}
        for name, value in self.recorded.items():
            if self.program.sites[name].row_axis is not None:
                value = value.expand(count, *value.shape).clone()
                if name in changed:
                    value[changed.index(name)] = self.recorded[name].roll(1, 0)
                value = value.flatten(end_dim=1)
            copies[name] = value
        return copies

    @cached_property
    def parents(self) -> dict[str, tuple[str, ...]]:
        """Tracing misses edges through NumPy or assignment; changing values misses zero weights. Use both."""
        traced, felt = self._traced[0], self._felt[0]
        return {child: tuple(name for name in felt if name in felt[child] or name in traced[child]) for child in felt}

    def idle_edges(self) -> list[tuple[str, str]]:
        """Traced edges, such as ``0 * a``, that make no difference and have no weight that training could change."""
        felt, trainable = self._felt
        sites, recorded = self.program.sites, self.recorded
        varied = {
            name for name in felt if sites[name].row_axis is not None and (recorded[name] != recorded[name][0]).any()
        }
        return [
            (parent, child)
            for child, parents in self.parents.items()
            for parent in parents
            if parent not in felt[child] and child not in trainable and parent in varied
        ]

    @cached_property
    def _mixing_rows(self) -> str | None:
        """The first site whose last row depends on other rows."""
        sites, kept = self.program.sites, self.n - 1
        others_changed = {
            name: value if sites[name].row_axis is None else torch.cat([value[1:kept], value[1:2], value[kept:]])
            for name, value in self.recorded.items()
        }
        before, after = self._outputs(self.recorded), self._outputs(others_changed)
        for name, site in sites.items():
            pair = [
                part[name] if site.row_axis is None else part[name].select(site.row_axis, kept)
                for part in (before, after)
            ]
            if not _same(*pair):
                return name
        return None

    def require_separate_rows(self) -> None:
        """Refuse a one-row model that, run on many rows at once, sums or indexes across them."""
        if self._mixing_rows is not None:
            raise ValueError(
                f"Site {self._mixing_rows!r} depends on other rows once the model runs for many rows at once. Reduce "
                "and index from the right: x.sum(-1) and x[..., 0], not x.sum() and x[0]."
            )

    def require_noise_per_row(self) -> None:
        """Refuse a one-row model that draws a number behind Pyro's back, which all rows would share."""
        alike = {
            name: value if self.program.sites[name].row_axis is None else value[:1].expand_as(value)
            for name, value in self.recorded.items()
        }
        found = [self._outputs(alike, seed=seed, at=alike) for seed in (0, 1)]
        for name, site in self.program.sites.items():
            first, second = found[0][name], found[1][name]
            if not _same(first, second) and (site.row_axis is None or _same(first, first.roll(1, site.row_axis))):
                raise ValueError(
                    f"Site {name!r} uses a random number that is drawn once for all rows. Draw it with pyro.sample."
                )

    def require_reachable(self, name: str) -> None:
        """Refuse to intervene on a deterministic site that only records a value, as the model would not react."""
        if not self.program.sites[name].deterministic:
            return
        sources, storages = self._traced
        if any(name in found for found in sources.values()):
            return
        if any(("argument of", name) in found for child, found in sources.items() if child != name):
            raise ValueError(
                f"do({name!r}) would change nothing downstream, because the model goes on with the value that "
                f"it passed to pyro.deterministic. Write x = pyro.deterministic({name!r}, ...) and use x."
            )
        if twins := [other for other, at in storages.items() if other != name and at == storages[name]]:
            raise ValueError(
                f"do({name!r}) would change nothing downstream, because {name!r} and {twins[0]!r} are parts of "
                "one solution. A model that solves its equations jointly must define intervene(interventions), "
                "which returns the model with those equations cut."
            )


def _close(first: Tensor, second: Tensor) -> Tensor:
    return torch.isclose(first, second, rtol=1e-5, atol=1e-6, equal_nan=True)


def _same(first: Tensor, second: Tensor) -> bool:
    return bool(_close(first, second).all())
