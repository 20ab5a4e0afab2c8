"""The Hilbert-Schmidt independence criterion of two samples, and its test."""

from __future__ import annotations

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from pyro_invariance.inputs.dataset import answer_like, given_tensors, read_rows
from pyro_invariance.inputs.seeding import resolve_seed
from pyro_invariance.inputs.settings import require_choice, require_count
from pyro_invariance.penalties.exact import ExactHSIC
from pyro_invariance.penalties.kernels import KERNELS, KernelRows, bandwidth_pair
from pyro_invariance.penalties.landmarks import Landmarks, centred_features
from pyro_invariance.rows.chunks import chunk_rows
from pyro_invariance.stats.groups import group_shares, group_sums
from pyro_invariance.stats.indicators import Indicators
from pyro_invariance.stats.null_law import (
    FeatureMoments,
    InvarianceTest,
    NullLaw,
    cross_product_and_law,
    permutation_test,
    raw_sums,
)

_FEWEST_ROWS_FOR_GAMMA = 20  # with fewer, three moments do not describe the tail
_FEW_ROWS = 400  # up to here, whole kernel matrices cost less than their features
_TOLERANCE = 1e-4  # of a kernel's entries: far below their sampling error
_MAX_RANK = 128


def hsic(x: Any, y: Any, *, bandwidth: Any = None, kernel: str | tuple[str, str] = "auto") -> Tensor:
    """``tr(K H L H) / n^2``, where K and L are the kernel matrices of x and y and H centres.

    The value is exact up to rounding, and differentiable once in both samples. Beyond 600 rows, no n x n matrix is
    formed. Time is about linear in n for one or two columns or a label, and quadratic where a kernel matrix has no
    low rank (more columns, or a narrow bandwidth).

    Parameters
    ----------
    x, y : shape (n,) or (n, d)
        Tensors, arrays or tables.
    bandwidth : number or pair, optional
        The s of the Gaussian kernel ``exp(-|u - v|^2 / (2 s^2))`` for x and for y; each may be one number
        per column. The default is the median rule on columns of equal scale, held fixed in the gradient.
    kernel : "auto", "gaussian", "discrete", or a pair of them
        The kernel of numeric columns. Labels always take the discrete one, and mixed columns the product.

    Examples
    --------
    >>> x = torch.linspace(-2, 2, 200)
    >>> round(float(hsic(x, x**2, bandwidth=(1.0, 1.0))), 3)
    0.043
    """
    left, right = _kernel_rows(x, y, bandwidth, kernel, min_rows=2)
    value = ExactHSIC.apply(left.coordinates, right.coordinates, left.detach(), right.detach())
    return answer_like(value, x, y) if given_tensors(x, y) else value


def hsic_test(
    x: Any,
    y: Any,
    *,
    bandwidth: Any = None,
    kernel: str | tuple[str, str] = "auto",
    permutations: int | None = None,
    seed: int | None = 0,
) -> InvarianceTest:
    """Test that x and y are independent, given independent rows.

    The statistic is :func:`hsic`. Beyond 400 rows each kernel is cut to rank 128 at most, which can cost power but
    never validity; one side that is a lone discrete column keeps all its categories. The null law is a gamma law
    with the exact mean and variance over all pairings of the rows. With under 20 rows, or rare values on both sides,
    999 permutations take its place.

    Parameters
    ----------
    x, y, bandwidth, kernel
        As in :func:`hsic`.
    permutations : int, optional
        Use this many permutations, drawn from ``seed``, in any case.

    Examples
    --------
    >>> x = torch.linspace(-2, 2, 200)
    >>> hsic_test(x, x**2).p_value < 0.001
    True
    """
    with torch.no_grad():
        sides = _kernel_rows(x, y, bandwidth, kernel, min_rows=4)
    n = len(sides[0])
    count = 999 if permutations is None else require_count("permutations", permutations)
    for labels, other in (sides[::-1], sides):
        if (codes := labels.categories()) is not None and codes.max() >= _MAX_RANK:
            return _test_by_category(other, codes[:, None], count, seed, smooth=permutations is None)
    if permutations is None and n >= _FEWEST_ROWS_FOR_GAMMA:
        total, law = _from_whole_kernels(sides) if n <= _FEW_ROWS else _from_features(sides)
        if not law.lumpy:
            return InvarianceTest(total / n**2, law.p_value(total))
    left, right = (centred_features(rows, tolerance=_TOLERANCE, max_rank=_MAX_RANK) for rows in sides)
    return permutation_test(lambda rows: (rows.T @ right).square().sum() / n**2, left, count, resolve_seed(seed))


def _from_whole_kernels(sides: list[KernelRows]) -> tuple[float, NullLaw]:
    left, right = grams = [rows.gram(rows) for rows in sides]
    for gram in grams:
        means = gram.mean(1)
        means -= means.mean() / 2
        gram.sub_(means).sub_(means[:, None])
    return float(left.flatten() @ right.flatten()), NullLaw.under_permutation(*map(FeatureMoments.from_gram, grams))


def _from_features(sides: list[KernelRows]) -> tuple[float, NullLaw]:
    landmarks = [Landmarks.of(rows, tolerance=_TOLERANCE, max_rank=_MAX_RANK) for rows in sides]
    step = chunk_rows(max(side.rank for side in landmarks), sides[0].codes.device)
    chunks = (side.feature_chunks(rows, step) for side, rows in zip(landmarks, sides, strict=True))
    return cross_product_and_law(reduce(torch.add, map(raw_sums, *chunks)), landmarks[0].rank)


def _test_by_category(rows: KernelRows, codes: Tensor, count: int, seed: int | None, smooth: bool) -> InvarianceTest:
    n, size = len(rows), int(codes.max()) + 1
    features = centred_features(rows, tolerance=_TOLERANCE, max_rank=_MAX_RANK)
    shares = group_shares(codes.double(), size)
    indicators = Indicators(torch.ones_like(shares), shares)
    total, law = indicators.product_and_law(group_sums(features, codes, size), raw_sums(features))
    if smooth and not law.lumpy:
        return InvarianceTest(total / n**2, law.p_value(total))
    return permutation_test(
        lambda shuffled: group_sums(features, shuffled, size).square().sum() / n**2, codes, count, resolve_seed(seed)
    )


def _kernel_rows(x: Any, y: Any, bandwidth: Any, kernel: str | tuple[str, str], min_rows: int) -> list[KernelRows]:
    kernels = (kernel, kernel) if isinstance(kernel, str) else kernel
    for name in kernels:
        require_choice("kernel", name, KERNELS)
    tables, _ = read_rows({"x": x, "y": y}, min_rows=min_rows)
    return [
        KernelRows.of(table, kernel=name, bandwidth=width)
        for table, name, width in zip(tables.values(), kernels, bandwidth_pair(bandwidth), strict=True)
    ]
