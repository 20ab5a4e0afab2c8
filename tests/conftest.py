import os

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pyro
import pytest
import torch
from hypothesis import settings
from threadpoolctl import threadpool_limits

matplotlib.use("Agg")
if "PYTEST_XDIST_WORKER" in os.environ:  # each worker has one core, also for the notebooks that it starts
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    threadpool_limits(1)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def fresh_pyro_state():
    pyro.set_rng_seed(0)
    with pyro.get_param_store().scope():
        yield
    plt.close("all")


@pytest.fixture
def rng():
    return np.random.default_rng(2024)
