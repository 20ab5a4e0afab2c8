"""A site's value as an increasing function of its own noise, so that two worlds can share that noise."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from scipy import special, stats
from torch import Tensor
from torch import distributions as laws

_SCIPY_LAWS: dict[type, Any] = {
    laws.Gamma: lambda law: (stats.gamma, law.concentration, torch.zeros_like(law.rate), 1 / law.rate),
    laws.Beta: lambda law: (stats.beta, law.concentration1, law.concentration0),
    laws.StudentT: lambda law: (stats.t, law.df, law.loc, law.scale),
    laws.Poisson: lambda law: (stats.poisson, law.rate),
    laws.Binomial: lambda law: (stats.binom, law.total_count, law.probs),
    laws.Geometric: lambda law: (stats.nbinom, torch.ones_like(law.probs), law.probs),
    laws.NegativeBinomial: lambda law: (stats.nbinom, law.total_count, torch.sigmoid(-law.logits.double())),
    dist.GammaPoisson: lambda law: (stats.nbinom, law.concentration, law.rate.double() / (1 + law.rate)),
}
"""For laws whose quantiles PyTorch lacks: SciPy's family, then its arguments."""
_DRAWN_BY_REJECTION = laws.Gamma, laws.Beta, laws.Poisson, laws.Binomial, laws.NegativeBinomial, dist.GammaPoisson
_EDGE = 2.0**-53  # keeps quantiles finite


def bare(law: Any) -> Any:
    """The law inside any ``to_event`` or ``mask``."""
    while isinstance(law, laws.Independent | dist.MaskedDistribution):
        law = law.base_dist
    return law


def draw_by_inversion(law: Any) -> Tensor | None:
    """None where PyTorch's own sampler already uses the same random numbers whatever the parameters."""
    law = bare(law)
    if isinstance(law, laws.TransformedDistribution):
        base = draw_by_inversion(law.base_dist)
        return None if base is None else laws.ComposeTransform(law.transforms)(base)
    if isinstance(law, laws.Dirichlet):
        return _normalised(draw_by_inversion(_gammas(law.concentration)))
    if not isinstance(law, _DRAWN_BY_REJECTION):
        return None
    like = law.mean
    return _quantile(law, torch.rand_like(like, dtype=torch.float64), like)


def with_same_noise(value: Tensor, factual: Any, changed: Any) -> Tensor:
    """What a site that had this value under the ``factual`` law becomes under the ``changed`` one.

    A discrete value leaves an interval for its uniform noise, from which that is drawn.
    """
    factual, changed = bare(factual), bare(changed)
    if isinstance(factual, laws.Normal | laws.Laplace | laws.Cauchy) or _have_one_df(factual, changed):
        return changed.loc + changed.scale / factual.scale * (value - factual.loc)
    if isinstance(factual, laws.MultivariateNormal):
        noise = torch.linalg.solve_triangular(factual.scale_tril, (value - factual.loc)[..., None], upper=False)
        return changed.loc + (changed.scale_tril @ noise)[..., 0]
    if isinstance(factual, laws.TransformedDistribution):
        base = laws.ComposeTransform(factual.transforms).inv(value)
        return laws.ComposeTransform(changed.transforms)(with_same_noise(base, factual.base_dist, changed.base_dist))
    if isinstance(factual, laws.Dirichlet):
        parts = value * _gammas(factual.concentration.sum(-1, keepdim=True)).sample()
        return _normalised(with_same_noise(parts, _gammas(factual.concentration), _gammas(changed.concentration)))
    if isinstance(factual, laws.OneHotCategorical):
        chosen = with_same_noise(value.argmax(-1), *(laws.Categorical(law.probs) for law in (factual, changed)))
        return torch.nn.functional.one_hot(chosen, value.shape[-1]).to(value)
    uniform = _cdf(factual, value)
    if factual.support.is_discrete:
        uniform = torch.lerp(_cdf(factual, value - 1), uniform, torch.rand_like(uniform))
    return _quantile(changed, uniform, value)


def _have_one_df(first: Any, second: Any) -> bool:
    return isinstance(first, laws.StudentT) and bool((first.df == second.df).all())


def _gammas(concentration: Tensor) -> Any:
    return laws.Gamma(concentration, torch.ones_like(concentration))


def _normalised(parts: Any) -> Tensor:
    return parts / parts.sum(-1, keepdim=True)


def _in_scipy(law: Any, values: Tensor) -> tuple[Any, list[np.ndarray]] | None:
    """SciPy's family; and the values followed by its arguments, as flat arrays."""
    for kind, translate in _SCIPY_LAWS.items():
        if isinstance(law, kind):
            family, *arguments = translate(law)
            parts = (values, *arguments)
            return family, [part.detach().expand_as(values).flatten().double().cpu().numpy() for part in parts]
    return None


def _cdf(law: Any, value: Tensor) -> Tensor:
    if isinstance(law, laws.Categorical):
        categories = torch.arange(law.probs.shape[-1], device=value.device)
        return (law.probs.double() * (categories <= value[..., None])).sum(-1)
    if isinstance(law, laws.Bernoulli):
        return (value >= 0) * (1 - law.probs.double() * (value < 1))
    if (found := _in_scipy(law, value)) is None:
        return law.cdf(value).double()
    return torch.from_numpy(found[0].cdf(*found[1])).reshape(value.shape).to(value.device)


def _quantile(law: Any, uniform: Tensor, like: Tensor) -> Tensor:
    uniform = uniform.clamp(_EDGE, 1 - _EDGE)
    if isinstance(law, laws.Categorical):
        size = law.probs.shape[-1]
        cumulative = law.probs.double() @ uniform.new_ones(size, size).triu()
        return (cumulative[..., :-1] < uniform[..., None]).sum(-1)
    if isinstance(law, laws.Bernoulli):
        return (uniform > 1 - law.probs.double()).to(like)
    if (found := _in_scipy(law, uniform)) is None:
        return law.icdf(uniform.to(like).clamp(max=1 - torch.finfo(like.dtype).eps))
    family, arrays = found
    values = _count_quantile(family, *arrays) if law.support.is_discrete else family.ppf(*arrays)
    result = torch.from_numpy(values).reshape(uniform.shape).to(like)
    if isinstance(law, laws.Gamma | laws.Beta):  # rounding must not leave the open support
        limits = torch.finfo(like.dtype)
        return result.clamp(limits.tiny, 1 - limits.eps if isinstance(law, laws.Beta) else None)
    return result


def _count_quantile(family: Any, uniform: np.ndarray, *arguments: np.ndarray) -> np.ndarray:
    """SciPy's search is slow. The Cornish-Fisher expansion is right for most rows, and cheap to verify."""
    with np.errstate(divide="ignore", invalid="ignore"):
        (mean, variance, skew), z = family.stats(*arguments, moments="mvs"), special.ndtri(uniform)
        guess = np.nan_to_num(mean + np.sqrt(variance) * (z + skew * (z**2 - 1) / 6)).round().clip(min=0)
    wrong = np.arange(len(guess))
    for _ in range(4):  # and the rest are mostly a step or two away
        own = [argument[wrong] for argument in arguments]
        is_low = family.cdf(guess[wrong], *own) < uniform[wrong]
        is_high = family.cdf(guess[wrong] - 1, *own) >= uniform[wrong]
        guess[wrong] += is_low.astype(float) - is_high
        if not len(wrong := wrong[is_low | is_high]):
            return guess
    guess[wrong] = family.ppf(uniform[wrong], *(argument[wrong] for argument in arguments))
    return guess
