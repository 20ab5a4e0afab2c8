"""What only a real GPU can show: cuDNN, NCCL, CUDA's generators and its unordered sums."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from contract_cases import CASES
from helpers import confounded_rows
from sklearn.base import clone
from torch import nn

import pyro_invariance as inv

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

WITH_A_DEVICE = [name for name, case in CASES.items() if "device" in case.model.get_params()]


@pytest.mark.parametrize("name", WITH_A_DEVICE)
def test_an_estimator_gives_the_fit_of_the_cpu_and_can_be_saved(name, tmp_path):
    case, arguments = CASES[name], CASES[name].arguments()
    on_gpu, on_cpu = (case.fit(clone(case.model).set_params(device=device), arguments) for device in ("cuda", "cpu"))
    inv.save(on_gpu, tmp_path / "fit")
    expected = case.predict(on_cpu, arguments)
    for model in (on_gpu, inv.load(tmp_path / "fit")):
        tolerance = 10 * case.tolerance * np.nanmax(np.abs(expected))
        np.testing.assert_allclose(case.predict(model, arguments), expected, atol=tolerance, rtol=0)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.recurrence, self.head = nn.LSTM(6, 3, 2, batch_first=True, dropout=0.1), nn.Linear(3, 1)

    def forward(self, rows):
        return self.head(self.recurrence(rows[:, 0])[0].mean(1))


NETWORKS = {
    "convolutional": lambda: nn.Sequential(
        nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 1)
    ),
    "recurrent": Recurrent,
    "dropout": lambda: nn.Sequential(nn.Flatten(), nn.Linear(36, 16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 1)),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_finds_the_effect_twice_alike_and_leaves_the_generator_alone(name):
    a, h, e = torch.randn(3, 1000)
    images, network = (a + h)[:, None, None, None] + torch.randn(1000, 1, 6, 6) / 10, NETWORKS[name]()
    state, trainer = torch.cuda.get_rng_state(), inv.Trainer(goal="causal", alpha=0.001, device="cuda", progress=False)
    probes = torch.stack([-torch.ones(1, 6, 6), torch.ones(1, 6, 6)]) / 2
    first, second = (trainer.fit(network, images, 2 * (a + h) + 2 * h + e / 2, a).predict(probes) for _ in range(2))
    assert float(first.diff()) == pytest.approx(2, abs=0.45)  # least squares gives 3
    torch.testing.assert_close(first, second, atol=1e-3, rtol=0)
    assert torch.equal(torch.cuda.get_rng_state(), state)


def test_a_process_group_on_nccl(tmp_path):
    rows = confounded_rows(40_000)
    torch.cuda.set_device(0)
    dist.init_process_group("nccl", init_method=(tmp_path / "meeting").as_uri(), rank=0, world_size=1)
    try:
        for model in (inv.PULSE(device="cuda"), inv.HSICX("linear", device="cuda"), inv.NILE(device="cuda")):
            together = clone(model).fit(*rows, process_group=dist.group.WORLD).predict(rows[0][:50])
            np.testing.assert_allclose(together, model.fit(*rows).predict(rows[0][:50]), atol=0.02)
    finally:
        dist.destroy_process_group()
