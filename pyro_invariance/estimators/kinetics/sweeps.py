"""Sweeps: the least-squares fit of a partial model with each term of the class added in turn."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from pyro_invariance.stats.chunks import chunk_rows

_BLOCK = 64
_BATCH = 64


def whiten(terms: Tensor, target: Tensor, noise: float) -> tuple[Tensor, Tensor]:
    """Terms and target in the metric that treats the terms still missing from a model as random.

    Integrals of smooth curves are nearly parallel, so under plain least squares a term's fit says little about
    whether it belongs to the law. Here the residual of a partial model has the covariance of a random term of the
    target's size, plus noise. This plays down the few shapes that all terms share. The terms' covariance is
    Tyler's estimate, in which each term counts by its direction alone.
    """
    sample, lengths = terms[:: 1 + len(terms) // 20_000], target.new_ones(())
    transform = torch.eye(len(target), dtype=target.dtype, device=target.device)
    for _ in range(4):
        lengths = (sample @ transform).norm(dim=1, keepdim=True).clamp_min(1e-12)
        variances, axes = torch.linalg.eigh((sample / lengths).T @ (sample / lengths))
        variances = variances.clamp_min(0) * (target @ target) / variances.sum()
        transform = axes / (variances + noise**2).sqrt()
    transform = transform[:, variances >= min(0.05 * noise**2, float(variances[-8:].min()))]
    return terms @ transform, target @ transform


class Sweeper:
    """Works in single precision, since it only proposes the models that are then scored exactly."""

    def __init__(self, terms: Tensor, target: Tensor, signs: Tensor | None) -> None:
        self.n_terms, self.target = len(terms), normalize(target, dim=0).float()
        self.terms = normalize(terms, dim=1).float()
        filler = -len(terms) % _BLOCK
        self.least = None
        if signs is not None:
            self.terms[signs[:-1] < 0] *= -1
            self.least = pad(signs[:-1].abs().float() - 1, (0, filler))
        self.width = _BLOCK * max(1, chunk_rows(2 * _BATCH, terms.device) // _BLOCK)
        self.tiles = [tile.T.contiguous() for tile in pad(self.terms, (0, 0, 0, filler)).split(self.width)]
        self.gains = self.terms.new_empty(_BATCH * max(1, 2**14 // len(terms)), len(terms) + filler)

    @property
    def batch(self) -> int:
        """The most partial models that ``extend`` takes."""
        return len(self.gains)

    def extend(self, partial: Tensor, children: int) -> tuple[Tensor, Tensor]:
        """Each partial model's best extensions by one term, as sorted rows, and the share that each leaves unfitted."""
        n, gains = len(partial), self.gains[: len(partial)]
        basis = torch.linalg.qr(self.terms[partial].mT).Q.permute(2, 0, 1)
        residual = self.target - ((basis @ self.target)[..., None] * basis).sum(0)
        probes = torch.cat([residual[None], basis]).flatten(0, 1)
        # Slightly over one, so that a term in the span of the partial model gains nothing from rounding.
        one = gains.new_tensor(1 + 1e-5)
        for number, (tile, out) in enumerate(zip(self.tiles, gains.split(self.width, 1), strict=True)):
            along, *overlaps = (probes @ tile).split(n)
            if self.least is not None:
                along.clamp_(min=self.least[number * self.width : (number + 1) * self.width])
            novel = one
            for overlap in overlaps:
                novel = torch.addcmul(novel, overlap, overlap, value=-1, out=overlap)
            torch.div(along.square_(), novel, out=out)
        gains[:, self.n_terms :] = -1.0
        gains.scatter_(1, partial, -1.0)
        children = min(children, self.n_terms - partial.shape[1])
        best, added = _top(gains, children)
        models = torch.cat([partial.repeat_interleave(children, 0), added.reshape(-1, 1)], 1)
        return models.sort(1).values, (residual.square().sum(1, keepdim=True) - best).flatten()


def _top(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """``topk`` of each row. It lies in the blocks with the largest maxima, which are far quicker to find."""
    maxima = values.unflatten(1, (-1, _BLOCK)).amax(2)
    blocks = maxima.topk(min(count, maxima.shape[1])).indices
    columns = (blocks[..., None] * _BLOCK + torch.arange(_BLOCK, device=values.device)).flatten(1)
    best, positions = values.gather(1, columns).topk(count)
    return best, columns.gather(1, positions)
