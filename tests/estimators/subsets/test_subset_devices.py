"""The methods that compare environments, checked as in test_devices."""

import pytest
import torch
from sklearn.linear_model import LinearRegression
from torch import nn

import pyro_invariance as inv

pytestmark = pytest.mark.filterwarnings("ignore::pyro_invariance.NotInvariantWarning")


def rows(model, device):
    data = {name: values.to(device) for name, values in inv.SCM(model, device="cpu").sample(900, seed=0).items()}
    return torch.stack([values for name, values in data.items() if name.startswith("X")], 1).double(), data


def sets(**settings):
    def job(device):
        X, data = rows(inv.zoo.stable_blanket(), device)
        model = inv.InvariantSets(**settings).fit(X, data["Y"], data["E"])
        return torch.cat([model.predict(X), X.new_tensor(list(model.set_p_values_.values()))])

    return job


def gof(device):
    X, data = rows(inv.zoo.stable_blanket(), device)
    result = inv.causal_gof(LinearRegression(), X[:, :2], data["Y"], data["E"])
    return X.new_tensor([*result.p_values.values(), *result.overlap.values()])


def policy(*module, known=True, **settings):
    def job(device):
        X, data = rows(inv.zoo.confounded_bandit(), device)
        model = inv.InvariantPolicy(*module, **settings)
        model.fit(X, data["A"], data["R"], data["E"], data["P"] if known else None)
        return torch.cat([model.predict(X), X.new_tensor([model.value_, model.p_value_])])

    return job


def clustered(response):
    def job(device):
        X, data = rows(inv.zoo.stable_blanket(), device)
        y, people = response(data["Y"].double(), X[:, 0]), torch.arange(900, device=device) // 3
        model = inv.InvariantSets(fallback=1).fit(X[:, :3], y, data["E"], clusters=people)
        check = inv.causal_gof(LinearRegression(), X[:, :2], y, data["E"], clusters=people)
        return X.new_tensor([*model.set_p_values_.values(), check.p_value])

    return job


JOBS = {
    "clustered clicks": clustered(lambda y, x: (y > 0).double()),
    "clustered noise": clustered(lambda y, x: x + (x / 2).exp() * (100 * y).sin()),
    "robust": sets(prediction="average", screen=4),
    "residual": sets(test="residual"),
    "chow": sets(test="chow", max_size=3),
    "regressor": sets(regressor=LinearRegression(), candidates=[[], ["x0", "x1"]]),
    "gof": gof,
    "greedy": policy(known=False, degree=2),
    "resampling": policy(test="resampling"),
    "module": policy(nn.Linear(2, 3).double()),
}


@pytest.mark.parametrize("name", JOBS)
def test_no_tensor_is_made_on_the_default_device(name):
    expected = JOBS[name]("cpu")
    with torch.device("meta"):
        result = JOBS[name]("cpu")
    torch.testing.assert_close(result, expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", JOBS)
def test_cuda_agrees_with_the_cpu(name):
    result = JOBS[name]("cuda")
    assert result.is_cuda
    torch.testing.assert_close(result.cpu(), JOBS[name]("cpu"), atol=1e-3, rtol=1e-3)
