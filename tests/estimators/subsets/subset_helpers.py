"""Data for the tests of the methods that compare environments."""

import pandas as pd

import pyro_invariance as inv


def draws(model, n, count=1, seed=0):
    """Independent samples of n rows, as dicts of arrays."""
    rows = inv.SCM(model).sample(n * count, seed)
    arrays = {
        name: (values.double() if values.is_floating_point() else values).numpy() for name, values in rows.items()
    }
    return [{name: values[i * n : (i + 1) * n] for name, values in arrays.items()} for i in range(count)]


def frame(data):
    return pd.DataFrame({name: values for name, values in data.items() if name.startswith("X")})
