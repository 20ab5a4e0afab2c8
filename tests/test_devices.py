"""Each job must give the CPU's answer under a "meta" default device, which exposes stray tensors, and on CUDA."""

import pickle
from functools import partial

import numpy as np
import pyro
import pytest
import torch
import whole_models
from helpers import Covariance, confounded, confounded_rows
from pyro.params.param_store import ParamStoreDict
from torch import nn

import pyro_invariance as inv


def rows(device, n=800):
    return [torch.tensor(column, device=device) for column in confounded_rows(n)]


def network(device):
    torch.manual_seed(0)
    layers = (
        nn.Linear(1, 12, device="cpu"),
        nn.BatchNorm1d(12, device="cpu"),
        nn.Tanh(),
        nn.Linear(12, 1, device="cpu"),
    )
    return nn.Sequential(*layers).to(device, torch.float64)


def exact_hsic(device):
    x, y, _ = rows(device, 2000)
    return torch.autograd.grad(inv.hsic(x.requires_grad_() ** 3, y), x)[0] * 1e4


def hypothesis_tests(device):
    x, y, a = rows(device)
    mixed = {"a": a, "label": ["u", "v", "w", "w"] * 200}
    results = [
        inv.hsic_test(y - 2 * x, mixed),
        inv.hsic_test(y - 2 * x, a, permutations=99),
        Covariance().test(y - 2 * x, a),
    ]
    built_in = inv.HSICPenalty(), inv.KernelMomentPenalty(), inv.MomentPenalty(robust=True)
    results += [p.test(y - 2 * x, mixed, a.flip(0)) for p in built_in]
    return x.new_tensor([result.p_value for result in results])


def penalties(device):
    _, y, a = rows(device)
    total = inv.HSICPenalty(whiten=False)(y.requires_grad_(), a) + inv.HSICPenalty()(y**3, a)
    for penalty in (inv.HSICPenalty(unbiased=True), inv.MomentPenalty(unbiased=True)):
        total = total + penalty.bind(a)(y[:50], rows=list(range(50)))
    total = total + pyro.poutine.trace(inv.invariance_factor).get_trace("f", y, a, inv.MomentPenalty()).log_prob_sum()
    return torch.autograd.grad(total, y)[0]


def estimator(phi):
    def job(device):
        x, y, a = rows(device)
        controls = ["u", "v"] * 400
        y[0] = np.nan
        return inv.HSICX(phi, missing="drop").fit(x, y, a, controls).predict(x, controls)

    return job


def causal_questions(device):
    x, y, a = rows(device)
    spline, quadratic = (inv.HSICX(phi, "causal").fit(x, y, a) for phi in ("spline", lambda X: torch.cat([X, X**2], 1)))
    edges = x.new_tensor(quadratic.conf_set("phi0")).flatten()
    return torch.cat([*spline.effect(x[:3], x[3:6]), edges[edges.isfinite()], spline.outside_support(3 * x[:9])])


def clustered_counts(device):
    x, y, a = rows(device)
    model = inv.HSICX(goal="causal").fit(x, (y / 4).round(), a, clusters=torch.arange(800, device=device) // 4)
    return torch.stack(model.average_effect(x, x + 1))


def pictures(device):
    x, y, a = rows(device)
    X = (-((torch.linspace(-5, 5, 40, device=device) - x[:, None]) ** 2) / 4).exp()
    return inv.HSICX(goal="causal").fit(X, y, a).predict(X)


def many_rows(device):
    x, y, a = rows(device, 40_000)
    X = torch.stack([x, y + a.flip(0)], 1)
    return inv.HSICX("spline", progress=False).fit(X, y, a).predict(X[:100])


def nile(device):
    x, y, a = rows(device)
    return inv.NILE().fit(x, y, {"a": a, "label": ["u", "v"] * 400}).predict(2 * x)


def trained(**options):
    def job(device):
        x, y, a = rows(device)
        return inv.Trainer(**options).fit(network(device), x, y, a).predict(x)

    return job


def learnt_mechanism(device):
    x, y, a = rows(device)
    module = network(device)
    scm = inv.SCM(confounded(lambda x: module(x.double().reshape(-1, 1)).reshape(x.shape)), "H", device=device)
    fit = inv.Trainer().fit_scm(scm, {"X": x, "Y": y, "A": a}, "Y", "A")
    interventions = [{"A": 1.0}, {"A": lambda a: a + 1}, {"X": inv.Mechanism(torch.sin, "A")}]
    assert scm.do(interventions[0]).sample(3)["A"].device == x.device
    return x.new_tensor(scm.risk(fit, "Y", "X", interventions).values)


def linear_family(device):
    x, y, a = rows(device)
    groups, weights = torch.arange(800, device=device) % 40, a.abs()
    models = [
        inv.KClass("liml").fit(x, y, torch.stack([a, 2 * a, a**2], 1), sample_weight=weights, clusters=groups),
        inv.PULSE(covariance="robust").fit(x, y, a),
        inv.AnchorRegression("cv").fit(x, y, a, environments=groups),
    ]
    return torch.cat([*(model.predict(x) for model in models), x.new_tensor(models[0].std_errors_)])


def identification(device):
    cyclic = inv.zoo.LinearSCM.random(2, 1, cyclic=True, seed=0)
    reports = [
        inv.identify(cyclic.scm(device), "Y", cyclic.predictors, "A1", n=5000),
        inv.identify(inv.SCM(inv.zoo.spread(torch.neg), "H", device=device), "Y", "X", "A", n=5000),
    ]
    return torch.tensor([[float(r.rank), float(r.identified_by_independence)] for r in reports], device=device)


def classifiers(device):
    x, y, a = rows(device)
    X, site, layer = torch.stack([x, y], 1), (a > 0).long() + (a > 1), nn.Linear(2, 3, device="cpu")
    torch.manual_seed(0)
    layer.reset_parameters()
    labels = (x + x.flip(0)).round().clamp(-1, 1).long()
    return inv.Trainer(loss="multinomial", weight=1).fit(layer, X, labels, site).predict_proba(X)


def frozen_images_from_a_loader(device):
    x, y, a = rows(device)
    images, whole = x[:, None, None].expand(-1, 1, 3).float(), network(device)
    encoder = nn.Sequential(nn.Conv1d(1, 1, 3, device="cpu"), nn.Flatten()).requires_grad_(False)
    model = nn.Sequential(encoder.to(device), whole.float())
    return inv.Trainer(weight=1, epochs=5).fit(model, [(images, y, a)]).predict(images)


def whole_model(device):
    x, y, a = rows(device)
    scm = inv.SCM(partial(whole_models.linear, whole_models.learnt), "H", device=device)
    fit = inv.Trainer(alpha=1e-6).fit_scm(scm, {"X": x, "Y": y, "A": a})
    twins = scm.counterfactual({"X": x[:3], "Y": y[:3], "A": a[:3]}, {"X": 1.0}, 50)["Y"].mean(0)
    return torch.cat([twins, twins.new_tensor(fit.average_effect({"X": 0.0}, {"X": 1.0}))])


def mixed_devices(device):
    """Parts that were made on the CPU, beside rows on the device."""
    x, y, a = rows(device)
    scm = inv.SCM(partial(whole_models.linear, whole_models.learnt), "H", params=cpu_parameters(), device=device)
    risk = scm.risk(network("cpu").float(), "Y", "X", [{"A": 0.0}], n=20_000)
    inv.plot_risk(x.new_zeros(1), {"risk": risk})
    path = inv.AnchorRegression(2.0).fit(x, y, a).path(x.new_tensor([1.0, 4.0]))
    fixed = inv.HSICX(nn.Sequential(nn.Tanh()), weight=1).fit(x, y, a)
    constants = torch.ones(1, 2, dtype=torch.float64, device="cpu")
    own = inv.HSICX(lambda X: (X @ constants).tanh()[:, :1], weight=1).fit(x, y, a)
    stored = pickle.loads(pickle.dumps(fixed))
    assert next(stored.model_.parameters()).is_cpu
    batch = Covariance().bind(a.cpu())(y[:50], rows=torch.arange(50, device="cpu"))
    return torch.cat([x.new_tensor([*risk.values, *path.mse]), stored.predict(x[:5]), own.predict(x[:5]), batch[None]])


def cpu_parameters():
    store = ParamStoreDict()
    store["b"] = torch.tensor(2.0, device="cpu")
    return store


# With the tolerance between devices: networks amplify rounding, and CUDA draws other random numbers.
JOBS = {
    "hsic": (exact_hsic, 1e-6),
    "tests": (hypothesis_tests, 1e-4),
    "penalties": (penalties, 1e-6),
    "linear": (estimator("linear"), 1e-3),
    "basis": (estimator(lambda X: torch.cat([X, X.tanh()], 1)), 1e-3),
    "mlp": (estimator("mlp"), 0.1),
    "effects": (causal_questions, 0.02),
    "clustered counts": (clustered_counts, 0.05),
    "pictures": (pictures, 0.1),
    "many rows": (many_rows, 0.02),
    "nile": (nile, 1e-5),
    "network": (trained(), 0.1),
    "minibatches": (trained(weight=1, batch_size=100, epochs=3, loss=nn.HuberLoss()), 0.05),
    "linear family": (linear_family, 1e-8),
    "identify": (identification, 0),
    "classifiers": (classifiers, 1e-3),
    "loader": (frozen_images_from_a_loader, 0.1),
    "whole model": (whole_model, 0.02),
    "mixed devices": (mixed_devices, 0.05),
    "scm": (learnt_mechanism, 0.05),
}


@pytest.mark.parametrize("name", JOBS)
def test_no_tensor_is_made_on_the_default_device(name):
    job, _ = JOBS[name]
    expected = job("cpu")
    with torch.device("meta"):
        result = job("cpu")
    torch.testing.assert_close(result, expected)


cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@cuda
@pytest.mark.parametrize("name", JOBS)
def test_cuda_agrees_with_the_cpu(name):
    job, tolerance = JOBS[name]
    result, expected = job("cuda"), job("cpu")
    assert result.is_cuda
    assert (result.cpu() - expected).norm() <= tolerance * expected.norm()


@cuda
def test_the_device_setting_moves_arrays():
    x, y, a = confounded_rows()
    model = inv.HSICX("linear", device="cuda").fit(x, y, a)
    assert next(model.model_.parameters()).is_cuda
    np.testing.assert_allclose(model.predict(x), inv.HSICX("linear").fit(x, y, a).predict(x), atol=1e-3)
