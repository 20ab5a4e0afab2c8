import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pyro
import pytest
from hypothesis import settings

matplotlib.use("Agg")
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
