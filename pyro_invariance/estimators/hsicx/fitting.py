"""Training each kind of phi."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pyro_invariance.estimators.hsicx import phi as classes
from pyro_invariance.estimators.hsicx.network import Network
from pyro_invariance.inputs.dataset import Dataset
from pyro_invariance.inputs.seeding import seeded
from pyro_invariance.inputs.streams import Streams, working_sample
from pyro_invariance.rows.private import Private
from pyro_invariance.scm.pyro_internals import independent_copy
from pyro_invariance.stats.projection import require_full_rank
from pyro_invariance.training.constants import MOST_MOVED, MOST_PARAMETERS
from pyro_invariance.training.fit import Fit
from pyro_invariance.training.layout import Layout
from pyro_invariance.training.moved import Moved
from pyro_invariance.training.trainer import Trainer


class Coefficients(NamedTuple):
    """In raw units."""

    names: np.ndarray
    of_features: np.ndarray
    of_controls: np.ndarray
    intercept: float

    @classmethod
    def of(cls, model: Any, scales: Tensor | float, names: list[str]) -> Coefficients:
        (weights,) = model.network.parameters()
        slopes = weights.detach()[0] * scales * model.head.spread / model.scale
        of_features, of_controls = np.split(slopes.cpu().numpy(), [len(names)])
        intercept = float(model.intercept - slopes @ model.centre)
        return cls(np.array(names, dtype=object), of_features, of_controls, intercept)


def train(phi: Any, trainer: Trainer, data: Dataset) -> tuple[Fit, Coefficients | None]:
    """A network has no coefficients."""
    if isinstance(phi, nn.Module):
        phi = independent_copy(phi).to(data.response.device).eval()
        is_flat = data.predictors.schema.row_shape is None and data.predictors.cells.is_floating_point()
        if any(parameter.requires_grad for parameter in phi.parameters()) or not is_flat:
            return _train_features(phi, trainer, data), None
        data.shards.share([*phi.parameters(), *phi.buffers()])
    sample = working_sample(data)
    design, names = sample.design(), data.predictors.schema.design_names
    if phi == "mlp":
        return _train_network(trainer, data, sample), None
    if phi in ("linear", "spline"):
        require_full_rank(Streams.of(data, sample).design(), data.design_names)
    if phi == "linear":
        fit = trainer.fit_dataset(classes.linear(design), data)
        return fit, Coefficients.of(fit.model, 1.0, names)
    phi = classes.SplineFeatures(design[:, : len(names)]) if phi == "spline" else phi
    return _train_on_basis(phi, trainer, data, sample)


def _train_features(phi: nn.Module, trainer: Trainer, data: Dataset) -> Fit:
    rows = data.sample(2).predictors.design()
    count = 0 if data.controls is None else len(data.controls.schema.design_names)
    with seeded(trainer.seed or 0), torch.no_grad():
        like = next(phi.parameters(), rows)
        arguments = Layout.of(phi, rows, replace(data, controls=None)).arguments(rows.to(like.dtype))
        network = classes.LearntFeatures(phi, classes.features_of(phi, *arguments), count)
    return trainer.fit_dataset(network, data)


def _train_network(trainer: Trainer, data: Dataset, sample: Dataset) -> Fit:
    """Among many moved columns, an effect is sought only in what they say about the instruments.

    Their other directions are invariant whatever their coefficients, and least squares would fill them with
    confounding.
    """
    width, reduction = len(data.predictors.schema.design_names), None
    if trainer.goal == "causal" and trainer.weight != 0 and MOST_MOVED < width <= MOST_PARAMETERS:
        rows = Streams.of(sample, sample)
        reduction = Moved.of(rows, rows).reduction
    if reduction is None:
        return trainer.fit_dataset(Network(sample.design(), sample.response, trainer.seed or 0), data)
    reduced = replace(data, predictors=reduction.of_table(data.predictors))
    fit = _train_network(trainer, reduced, working_sample(reduced))
    count = len(reduced.predictors.schema.names)
    plan = fit.plan.noting("inputs", f"{count} canonical variates of X", f"over {MOST_MOVED} columns are moved")
    model = nn.Sequential(classes.FixedFeatures(reduction, width, data.response.device), fit.model).eval()
    return replace(fit, model=model, schemas=data.schemas, plan=plan, _rows=Private(None))


def _train_on_basis(phi: Any, trainer: Trainer, data: Dataset, sample: Dataset) -> tuple[Fit, Coefficients]:
    """The features stand in for X."""
    design, names = sample.design(), data.predictors.schema.design_names
    basis = classes.FixedFeatures(phi, len(names), design.device)
    features = basis(design).detach()
    if not features.isfinite().all():
        raise ValueError("phi returns NaN or infinite features for some rows of X. It must be finite on all.")
    if isinstance(phi, classes.SplineFeatures):
        (scales, decay), names = phi.prior(features, len(names), sample.response), phi.names(names)
    else:
        scales, decay = classes.basis_prior(features, sample.response)
        names = [f"phi{position}" for position in range(features.shape[1] - design.shape[1] + len(names))]
    fit = replace(trainer, weight_decay=decay).fit_dataset(
        classes.BasisHead(scales), data, torch.no_grad()(basis.forward)
    )
    return replace(fit, model=nn.Sequential(basis, fit.model).eval(), _rows=Private(None)), Coefficients.of(
        fit.model, scales, names
    )
