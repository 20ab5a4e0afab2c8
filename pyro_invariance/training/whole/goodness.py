"""Whether rows simulated from a model look like the observed ones.

Each site is taken in turn, less what the earlier sites predict of it. Polynomials of that residual's rank, alone and
times polynomials of the earlier sites' ranks, must have the same mean in both kinds of row.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from scipy.special import ndtr
from torch import Tensor

from pyro_invariance.scm.joint import Joint
from pyro_invariance.scm.observations import Values, count_rows
from pyro_invariance.stats.groups import group_sums
from pyro_invariance.training.checks import Check

COPIES = 8
"""The simulated rows for each observed one. They share its roots."""
MOST_ROWS = 8192  # enough to see LEAST_GAP, at over three standard errors
_MOST_COLUMNS = 8
"""Of one vector site."""
LEAST_GAP = 0.04
"""In standard deviations. A smaller difference harms no answer, however sure many rows make it."""
LEAST_GAP_ON_MINIBATCHES = 0.1
"""The energy score's optimiser stops about this far from a perfect match, also for the right model."""
_LEVELS = (0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99)
_SHAPES = ("location", "spread", "skewness", "tails")


class Gap(NamedTuple):
    """The clearest difference among some moments."""

    p_value: float
    description: str


class SiteComparison(NamedTuple):
    """One column in the observed and in the simulated rows. Each pair has the observed value first."""

    name: str
    means: tuple[float, float]
    spreads: tuple[float, float]
    quantiles: tuple[list[float], list[float]]


def columns_of(joint: Joint, values: Values, name: str) -> dict[str, Tensor]:
    """A site as numbers. The categories of a categorical one have no order, so each has a column."""
    value = values[name].reshape(count_rows(values), -1)
    if joint.sites[name].dtype == torch.int64 and value.shape[1] == 1:
        count = min(_MOST_COLUMNS, int(joint.probe.values[name].max()) + 1)
        return {f"{name} = {category}": (value[:, 0] == category).double() for category in range(count)}
    columns = value.double().T[:_MOST_COLUMNS]
    return {name if len(columns) == 1 else f"{name}[{j}]": column for j, column in enumerate(columns)}


def compare_sites(joint: Joint, observed: Values, simulated: Values) -> list[SiteComparison]:
    found = []
    for name in joint.observed:
        real, drawn = (columns_of(joint, values, name) for values in (observed, simulated))
        for label in real if name not in joint.roots else ():
            pair = real[label], drawn[label]
            quantiles = [column.cpu().quantile(column.cpu().new_tensor(_LEVELS)).tolist() for column in pair]
            means, spreads = (
                (float(summary(pair[0])), float(summary(pair[1]))) for summary in (Tensor.mean, Tensor.std)
            )
            found.append(SiteComparison(label, means, spreads, (quantiles[0], quantiles[1])))
    return found


def check_model(
    joint: Joint, observed: Values, simulated: Values, clusters: Tensor | None, alpha: float, least_gap: float
) -> list[Check]:
    """``simulated`` has ``COPIES`` rows in succession for each observed one. The two checks share the level."""
    n = count_rows(observed)
    pooled = {name: torch.cat([observed[name], simulated[name].to(observed[name])]) for name in joint.observed}
    earlier: list[tuple[str, str, Tensor, Tensor]] = []
    gaps: dict[str, list[Gap]] = {"distributions": [], "invariance": []}
    for name in sorted(joint.observed, key=lambda name: name not in joint.roots):
        for label, column in columns_of(joint, pooled, name).items():
            column = column.nan_to_num(0.0, 1e30, -1e30)
            if name not in joint.roots:
                fitted = _prediction(column, [torch.cat([x[:, None], ranks[:, :3]], 1) for *_, x, ranks in earlier], n)
                is_discrete = len(column[:n].unique()) <= 2
                # A yes or no has nothing but its mean.
                shapes = (column - fitted)[:, None] if is_discrete else _polynomials(column - fitted, n)
                tested = [("distributions", "", torch.ones_like(column)[:, None])]
                tested += [("distributions", " along its fitted value", _polynomials(fitted, n)[:, :3])]
                for site, other, _, ranks in earlier:
                    kind = "distributions" if site in joint.parents[name] or site == name else "invariance"
                    tested.append((kind, f" along {other!r}", ranks[:, :3]))
                for kind, where, features in tested:
                    gaps[kind] += _gaps(shapes, features, n, clusters, least_gap, f"{label!r}{where}")
            earlier.append((name, label, _clipped(column, n), _polynomials(column, n)))
    remedies = {
        "distributions": "Try a more flexible equation, or another distribution.",
        "invariance": "The graph has no such edge: an instrument may be invalid, or an equation too simple.",
    }
    checks = []
    for kind, found in gaps.items():
        if found:
            worst = min(found)
            p_value = min(1.0, worst.p_value * len(found))
            explanation = f"Simulated and observed rows differ in {worst.description} (p = {p_value:.2g})."
            checks.append(Check.of(kind, p_value >= alpha / 2, p_value, f"{explanation} {remedies[kind]}"))
    return checks


def _clipped(column: Tensor, n: int) -> Tensor:
    """Standardised, and within the observed range, so that a wild simulated value has no leverage."""
    return (column.clamp(column[:n].min(), column[:n].max()) - column[:n].mean()) / (column[:n].std() + 1e-300)


def _polynomials(column: Tensor, n: int) -> Tensor:
    """Legendre's first four, of the rank among the simulated rows. Ties share a rank."""
    ordered = column[n:].sort().values
    ranks = sum(torch.searchsorted(ordered, column.contiguous(), right=right) for right in (False, True))
    u = ranks.double() / len(ordered) - 1  # type: ignore[union-attr]
    return torch.stack([u, (3 * u**2 - 1) / 2, (5 * u**3 - 3 * u) / 2, (35 * u**4 - 30 * u**2 + 3) / 8], 1)


def _prediction(column: Tensor, features: list[Tensor], n: int) -> Tensor:
    """An additive regression on the simulated rows, for all rows."""
    design = torch.cat([torch.ones_like(column)[:, None], *features], 1)
    gram, target = design[n:].T @ design[n:], column.clamp(column[:n].min(), column[:n].max())
    gram.diagonal().add_(1e-8 * len(design))
    return design @ torch.linalg.solve(gram, design[n:].T @ target[n:])


def _gaps(shapes: Tensor, features: Tensor, n: int, clusters: Tensor | None, least_gap: float, what: str) -> list[Gap]:
    moments = (shapes[:, :, None] * features[:, None]).flatten(1)
    differences = moments[:n] - moments[n:].view(n, COPIES, -1).mean(1)
    gap, spread = differences.mean(0), moments[n:].std(0)
    differences = differences - gap
    if clusters is not None:
        differences = group_sums(differences, clusters, int(clusters.max()) + 1)
    # A moment that few rows decide has too small a variance in a sample that lacks them, so the model's counts too.
    under_model = moments[n:].view(n, COPIES, -1).var(1).sum(0) * (1 + 1 / COPIES)
    errors = differences.square().sum(0).maximum(under_model).sqrt() / n
    z = (gap.abs() / errors).nan_to_num(0.0) * (gap.abs() > least_gap * spread) * (spread > 1e-9)
    return [
        Gap(2 * float(ndtr(-score)), f"the {_SHAPES[position // features.shape[1]]} of {what}")
        for position, score in enumerate(z.tolist())
    ]
