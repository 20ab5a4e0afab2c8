import numpy as np
import pyro
import pytest
import torch
from helpers import Covariance, confounded_rows, dense_hsic, k_class, partial_out
from pyro.distributions import Normal
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from scipy import stats

import pyro_invariance as inv

both = pytest.mark.parametrize("penalty_class", [inv.MomentPenalty, inv.HSICPenalty])


def tensors(n=500, seed=0):
    return tuple(torch.tensor(column) for column in confounded_rows(n, seed))


def test_moment_penalty_and_test_follow_their_formulas(rng):
    w = rng.normal(size=(300, 2))
    z = rng.normal(size=(300, 3)) + w[:, :1]
    residual = 0.1 * z[:, 0] + w[:, 1] + rng.normal(size=300)
    r, free = partial_out(residual, w), partial_out(z, w)
    share = r @ free @ np.linalg.lstsq(free, r)[0] / (r @ r)
    redundant = np.column_stack([z * [1e-7, 1, 1e7] + 5, z[:, 0] - w[:, 0], np.ones(300)])
    bound = inv.MomentPenalty().bind(redundant, w)
    assert bound(torch.tensor(residual)).item() == pytest.approx(share)
    assert bound.test(residual).p_value == pytest.approx(stats.chi2.sf((300 - 3 - 3) * share, 3))


def test_plain_hsic_penalty_is_hsic():
    x, y, a = tensors()
    residual = (y - x).requires_grad_()
    ours = inv.HSICPenalty(whiten=False, bandwidth=(2.5, 1.0))(residual, a)
    dense = dense_hsic(residual, a, 2.5, 1.0)
    assert ours.item() == pytest.approx(dense.item(), rel=1e-4)
    (got,), (expected,) = torch.autograd.grad(ours, residual), torch.autograd.grad(dense, residual)
    assert (got - expected).norm() < 1e-4 * expected.norm()


@both
@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize("outlier", [0, 1000])
def test_first_and_second_derivatives_are_exact(penalty_class, unbiased, outlier):
    x, y, a = tensors(60)
    y[0] += outlier
    bound = penalty_class(unbiased=unbiased).bind(a, controls=x)
    assert torch.autograd.gradcheck(bound, y.requires_grad_(), atol=1e-8)
    assert torch.autograd.gradgradcheck(bound, y, atol=1e-7)


@both
def test_units_and_shapes_do_not_matter(penalty_class):
    _, y, a = tensors()
    value = penalty_class()(y, a).item()
    assert value > 0
    assert penalty_class()(1e-6 * y[:, None] + 3, 1e5 * a.numpy() - 7).item() == pytest.approx(value, rel=1e-5)
    assert penalty_class().bind(a)(torch.stack([y, 2 * y]).float()).tolist() == pytest.approx([value] * 2, rel=1e-5)


@both
def test_a_constant_residual_has_no_penalty_and_a_finite_gradient(penalty_class):
    residual, a = torch.zeros(50, requires_grad=True), torch.randn(50)
    value = penalty_class()(residual, a)
    value.backward()
    assert value.item() == pytest.approx(0, abs=1e-20)
    assert residual.grad.isfinite().all()
    assert penalty_class().test(residual, a).p_value == 1


@both
def test_a_broadcast_residual_is_refused(penalty_class):
    x, y, a = tensors(30)
    with pytest.raises(ValueError, match="squeeze"):
        penalty_class()(y - x[:, None], a)
    with pytest.raises(ValueError, match="rows="):
        penalty_class().bind(a)(y[:10])


def test_one_gross_outlier_does_not_hide_a_dependence(rng):
    a = rng.normal(size=500)
    residual = a * rng.normal(size=500)
    residual[0] = 1e9
    assert inv.HSICPenalty().test(residual, a).p_value < 1e-6


@pytest.mark.parametrize(
    "make", [inv.MomentPenalty, inv.HSICPenalty, lambda **options: inv.HSICPenalty(whiten=False, **options)]
)
def test_only_the_unbiased_form_averages_to_the_full_value_on_minibatches(make):
    x, y, a = tensors(400)
    residual = y - x
    plain, unbiased = (make(unbiased=flag).bind(a, residual_scale=residual.std()) for flag in (False, True))
    batches = [torch.randperm(400)[:32] for _ in range(3000)]
    values = torch.stack([unbiased(residual[rows], rows=rows) for rows in batches])
    assert abs(values.mean() - unbiased(residual)) < 4 * values.std() / len(values) ** 0.5
    assert np.mean([plain(residual[rows], rows=rows) for rows in batches[:500]]) > 1.15 * plain(residual)


def test_a_users_minibatch_loop_reaches_the_k_class_solution():
    x, y, a = tensors(2000)
    bound = inv.MomentPenalty(unbiased=True).bind(a, residual_scale=y.std())
    slope = torch.zeros((), dtype=torch.float64, requires_grad=True)
    optimizer, trail = torch.optim.SGD([slope], lr=0.02), []
    x, y = x - x.mean(), y - y.mean()
    for rows in torch.randint(2000, (4000, 16)):
        residual = y[rows] - slope * x[rows]
        optimizer.zero_grad()
        (residual.square().mean() / y.var() + 10 * bound(residual, rows=rows)).backward()
        optimizer.step()
        trail.append(slope.item())
    assert np.mean(trail[1000:]) == pytest.approx(k_class(x, y, a, 10)[0], abs=0.03)


def test_moment_test_level(rng):
    p_values = [inv.MomentPenalty().test(rng.standard_t(5, 200), rng.normal(size=(200, 3))).p_value for _ in range(800)]
    assert 0.03 <= np.mean(np.array(p_values) < 0.05) <= 0.07


@pytest.mark.parametrize("penalty", [inv.HSICPenalty(), inv.MomentPenalty(robust=True)], ids=["hsic", "robust"])
def test_noise_that_depends_on_a_control_is_no_violation(rng, penalty):
    rejections = []
    for _ in range(200):
        w = rng.normal(size=800)
        a = w + 0.5 * w**2 + rng.normal(size=800)
        residual = np.exp(w / 2) * rng.normal(size=800) + w
        p_values = penalty.test(residual, a, w), penalty.test(residual + 0.4 * a, a, w)
        rejections.append([result.p_value < 0.05 for result in p_values])
    level, power = np.mean(rejections, axis=0)
    assert level <= 0.09
    assert power >= 0.9


def test_a_users_penalty_gets_binding_and_a_permutation_test():
    x, y, a = tensors()
    bound = Covariance().bind(a)
    assert bound(y[:9], rows=slice(9)) == Covariance()(y[:9], a[:9, None])
    assert bound.test(y).p_value == 1 / 200
    assert bound.test(y - 2 * x).p_value == pytest.approx(inv.MomentPenalty().test(y - 2 * x, a).p_value, abs=0.1)


@pytest.mark.parametrize("batch", [None, 32])
def test_a_weight_means_the_same_in_svi_as_in_a_plain_loss(batch):
    x, y, a = (column - column.mean() for column in tensors(1000))
    bound = inv.MomentPenalty().bind(a, residual_scale=1.0)

    def model():
        slope = pyro.param("slope", torch.tensor(2.5, dtype=torch.float64))
        with pyro.plate("rows", 1000, subsample_size=batch) as rows:
            pyro.sample("y", Normal(slope * x[rows], 1.0), obs=y[rows])
        inv.invariance_factor("invariance", (y - slope * x)[rows], None, bound, 10, rows=rows if batch else None)

    svi = SVI(model, lambda: None, pyro.optim.SGD({"lr": 2e-6}), Trace_ELBO())
    trail = [(svi.step(), pyro.param("slope").item())[1] for _ in range(2500 if batch else 700)]
    assert np.mean(trail[600:]) == pytest.approx(k_class(x, y, a, 10)[0], abs=0.04 if batch else 1e-3)


@both
def test_vectorised_particles_each_get_their_own_factor(penalty_class):
    x, y, a = tensors(100)

    def model():
        slope = pyro.sample("slope", Normal(2.0, 1.0))
        with pyro.plate("rows", 100):
            pyro.sample("y", Normal(slope * x, 3.0), obs=y)
        inv.invariance_factor("invariance", y - slope * x, a, penalty_class(), 2.0)

    elbo = Trace_ELBO(num_particles=100, vectorize_particles=True, max_plate_nesting=1)
    guide = AutoNormal(model)
    guide()
    trace, _ = next(elbo._get_traces(model, guide, (), {}))
    expected = [-100 * penalty_class()(y - slope * x, a).item() for slope in trace.nodes["slope"]["value"][:5]]
    assert trace.nodes["invariance"]["log_prob"].shape == (100, 1)
    assert trace.nodes["invariance"]["log_prob"][:5, 0].tolist() == pytest.approx(expected)


def test_a_factor_inside_the_row_plate_is_refused():
    _, y, a = tensors(30)
    with pyro.plate("rows", 30), pytest.raises(ValueError, match="inside the plate 'rows'"):
        inv.invariance_factor("invariance", y, a, inv.MomentPenalty())
