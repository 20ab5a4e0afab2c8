"""HSIC beside the dense PyTorch form and hyppo, and its growth with the rows."""

import torch
from hyppo.independence import Hsic
from timing import compare, duration, header, options, row, seconds

import pyro_invariance as inv


def sample(n, device, dtype=torch.float64, columns=1):
    generator = torch.Generator().manual_seed(n)
    a, noise = torch.randn(n, columns, generator=generator), torch.randn(n, generator=generator)
    return (noise * (1 + 0.2 * a[:, 0])).to(device, dtype).requires_grad_(), a.to(device, dtype)


def dense(instruments):
    """The fastest dense form: the instruments' kernel is centred beforehand, and bandwidths are given."""
    L = torch.exp(-torch.cdist(instruments, instruments).square() / 2)
    L = L - L.mean(0) - L.mean(1, keepdim=True) + L.mean()
    return lambda residual: (torch.exp(-((residual[:, None] - residual) ** 2) / 2) * L).mean()


def with_gradient(penalty, residual):
    return lambda: torch.autograd.grad(penalty(residual), residual)


def against_peers(n, device):
    for dtype, columns in [(torch.float64, 1), (torch.float32, 1), (torch.float64, 3)]:
        residual, a = sample(n, device, dtype, columns)
        label = f"bound `HSICPenalty`, n = {n:,}, {columns} column(s), {str(dtype)[6:]}"
        compare(label, with_gradient(inv.HSICPenalty().bind(a), residual), with_gradient(dense(a), residual))
    residual, a = sample(n, device)
    peer = with_gradient(dense(a), residual)
    plain = inv.HSICPenalty(whiten=False).bind(a)
    compare(f"the same with `whiten=False`, n = {n:,}, 1 column, float64", with_gradient(plain, residual), peer)
    unprepared = with_gradient(lambda r: dense(a)(r), residual)
    compare(f"`hsic`, building both kernels, n = {n:,}", with_gradient(lambda r: inv.hsic(r, a), residual), unprepared)
    x, y = residual.detach().cpu().numpy()[:, None], a.cpu().numpy()
    compare(f"`hsic_test` beside hyppo, n = {n:,}", lambda: inv.hsic_test(x, y), lambda: Hsic().test(x, y))


def jobs(n, device):
    residual, a = sample(n, device)
    heavy = (residual.detach() / a[:, 0].flip(0)).requires_grad_()
    bound = inv.HSICPenalty().bind(a)
    return {
        "bound `HSICPenalty`, value and gradient": with_gradient(bound, residual),
        "the same, Cauchy residual": with_gradient(bound, heavy),
        "`bound.test`": lambda: bound.test(residual),
        "`HSICPenalty().bind`": lambda: inv.HSICPenalty().bind(a),
        "`hsic_test`": lambda: inv.hsic_test(residual, a),
        "`hsic`, value and gradient": with_gradient(lambda r: inv.hsic(r, a), residual),
    }


if __name__ == "__main__":
    device = options(__doc__).device
    header("job", "ours", "peer", "ratio")
    for n in (300, 1000, 4000):
        against_peers(n, device)
    if device != "cpu":  # its matrices take 4 GB each
        residual, a = sample(30_000, device, torch.float32)
        compare(
            "bound `HSICPenalty`, n = 30,000, float32",
            *(with_gradient(p, residual) for p in (inv.HSICPenalty().bind(a), dense(a))),
        )
    header("job", "1e5 rows", "1e6 rows", "growth")
    small, large = jobs(10**5, device), jobs(10**6, device)
    for name in small:
        times = seconds(small[name]), seconds(large[name])
        row(name, *map(duration, times), f"{times[1] / times[0]:.1f}x")
