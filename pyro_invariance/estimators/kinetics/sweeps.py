"""Sweeps: the least-squares fit of a partial model with each term of the class added in turn."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from pyro_invariance.rows.chunks import chunk_rows

MIN_DIRECTIONS = 16
_BLOCK, _BATCH = 64, 64
_ONE = 1 + 1e-5  # so that a term in the span of a partial model gains nothing from rounding


def whiten(terms: Tensor, target: Tensor, noise: float, faintest: float) -> tuple[Tensor, Tensor]:
    """Terms and target in the metric that treats the terms still missing from a model as random.

    Integrals of smooth curves are nearly parallel, so under plain least squares a term's fit says little about
    whether it belongs to the law. Here the residual of a partial model has the covariance of a random term of the
    target's size, plus noise, which plays down the few shapes that all terms share. The terms' covariance is
    Tyler's estimate, in which each counts by its direction alone. Directions in which it is under ``faintest``
    times the noise's are dropped.
    """
    sample = terms[:: 1 + len(terms) // 5000]
    transform = torch.eye(len(target), dtype=target.dtype, device=target.device)
    for _ in range(4):
        directions = sample / (sample @ transform).norm(dim=1, keepdim=True).clamp_min(1e-12)
        variances, axes = torch.linalg.eigh(directions.T @ directions)
        variances = normalize(variances.clamp_min(0), p=1, dim=0, eps=1e-300) * (target @ target)
        transform = axes / (variances + noise**2).sqrt()
    transform = transform[:, -max(MIN_DIRECTIONS, int((variances > faintest * noise**2).sum())) :]
    return terms @ transform, target @ transform


def joined(partial: Tensor, added: Tensor) -> Tensor:
    """Each of n partial models with each of its (n, m) added terms in turn, as n m sorted rows."""
    return torch.cat([partial.repeat_interleave(added.shape[1], 0), added.reshape(-1, 1)], 1).sort(1).values


class Sweeper:
    """Works in single precision, since it only proposes models, which are then scored exactly."""

    def __init__(self, terms: Tensor, target: Tensor, signs: Tensor | None) -> None:
        self.terms, self.target = normalize(terms, dim=1).float(), normalize(target, dim=0).float()
        filler, self.width = -len(terms) % _BLOCK, chunk_rows(2 * _BATCH, terms.device)
        self.least = None
        if signs is not None:
            # With the negative terms flipped, an inner product under zero is a wrong sign, unless the term is free.
            self.terms[signs[:-1] < 0] *= -1
            self.least = pad(signs[:-1].abs().float() - 1, (0, filler)).split(self.width)
        self.tiles = [tile.T.contiguous() for tile in pad(self.terms, (0, 0, 0, filler)).split(self.width)]
        self.batch = _BATCH * max(1, 2**13 // len(terms))
        self._gains = self.terms.new_empty(self.batch, len(terms) + filler)

    def _fit(self, partial: Tensor) -> tuple[Tensor, Tensor]:
        """Orthonormal bases, (terms, n, directions), and residuals of n partial models."""
        basis = torch.linalg.qr(self.terms[partial].mT).Q.permute(2, 0, 1)
        return basis, self.target - ((basis @ self.target)[..., None] * basis).sum(0)

    def sweep(self, partial: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """For up to ``batch`` partial models, the best terms to add and the share that each leaves unfitted."""
        basis, residual = self._fit(partial)
        probes, gains = torch.cat([residual[None], basis]), self._gains[: len(partial)]
        one = gains.new_tensor(_ONE)
        for number, (tile, out) in enumerate(zip(self.tiles, gains.split(self.width, 1), strict=True)):
            along, *overlaps = (probes @ tile).unbind()
            if self.least is not None:
                along.clamp_(min=self.least[number])
            novel = one
            for overlap in overlaps:
                novel = torch.addcmul(novel, overlap, overlap, value=-1, out=overlap)
            torch.div(along.square_(), novel, out=out)
        gains[:, len(self.terms) :] = -1.0
        best, added = _top(gains.scatter_(1, partial, -1.0), min(count, len(self.terms) - partial.shape[1]))
        return added, residual.square().sum(1, keepdim=True) - best

    def add_pairs(self, stem: Tensor, candidates: Tensor, leaders: int, count: int) -> Tensor:
        """The ``count`` best models that add to the stem one of the first ``leaders`` candidates, and any other."""
        basis, residual = self._fit(stem[None])
        terms = self.terms[candidates]
        terms = normalize(terms - terms @ basis[:, 0].T @ basis[:, 0], dim=1, eps=1e-3)
        along, one = terms @ residual[0], terms.new_tensor(_ONE)

        def gains(rows: Tensor) -> Tensor:
            overlap = terms[rows] @ terms.T
            second = torch.addcmul(along, overlap, along[rows, None], value=-1).square_()
            second.div_(torch.addcmul(one, overlap, overlap, value=-1, out=overlap))
            return second.scatter_(1, rows[:, None], -1.0)

        # Summed in place: small results kept between large temporaries would fragment the heap by gigabytes.
        totals = along[:leaders].square()
        for rows in torch.arange(leaders, device=stem.device).split(chunk_rows(len(terms), stem.device)):
            totals[rows] += gains(rows).amax(1)
        rows = totals.topk(min(count, leaders)).indices
        return joined(joined(stem[None], candidates[None, rows]), candidates[gains(rows).argmax(1), None])


def _top(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """``topk`` of each row. A few lie in the blocks with the largest maxima, which are far quicker to find."""
    if 4 * count * _BLOCK > values.shape[1]:
        return values.topk(count)
    blocks = values.unflatten(1, (-1, _BLOCK)).amax(2).topk(count).indices
    columns = (blocks[..., None] * _BLOCK + torch.arange(_BLOCK, device=values.device)).flatten(1)
    best, positions = values.gather(1, columns).topk(count)
    return best, columns.gather(1, positions)
