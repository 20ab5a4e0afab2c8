from fractions import Fraction

import numpy as np
import pyro
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pyro.distributions import Normal

import pyro_invariance as inv
from pyro_invariance.zoo import VARModel

SCALAR = VARModel([[0.7, 0, 0, 0], [0, 0.6, 0, 0], [0.8, 0.7, 0.3, 0.1], [0, 0.8, 0.5, 0.6]], 1)


def exact_rank(matrix):
    rows, rank = [[Fraction(int(entry)) for entry in row] for row in matrix], 0
    while rows:
        pivot = rows.pop()
        if (column := next((i for i, entry in enumerate(pivot) if entry), None)) is not None:
            rows = [[a - b * row[column] / pivot[column] for a, b in zip(row, pivot, strict=True)] for row in rows]
            rank += 1
    return rank


@settings(max_examples=300)
@given(st.integers(0, 10**6), st.integers(2, 5), st.integers(1, 2))
def test_the_staircase_is_exact_on_repeated_eigenvalues_in_any_units(seed, size, k):
    rng = np.random.default_rng(seed)
    jordan = np.diag(rng.choice([-6, 0, 5], size)) + np.diag(10 * rng.integers(0, 2, size - 1), 1)
    lower, upper = np.tril(rng.integers(-1, 2, (2, size, size)), -1) + np.eye(size)
    basis = lower @ upper.T
    F, G = basis @ jordan @ np.linalg.inv(basis).round(), basis @ rng.integers(-1, 2, (size, k))
    responses = np.hstack([np.linalg.matrix_power(F, power) @ G for power in range(size)])
    units = 10 ** rng.uniform(-3, 3, size)
    assert inv.identify_var(F / 10 * units[:, None] / units, G * units[:, None]).rank == exact_rank(responses)
    report = inv.identify_var(F / 10, G)
    assert len(report.unidentified_directions) == size - report.rank == size - exact_rank(responses)
    assert abs(report.unidentified_directions @ responses).max(initial=0) <= 1e-9 * abs(responses).max()


def test_a_jordan_block_must_be_entered_at_its_source():
    block = 0.5 * np.eye(30) + np.eye(30, k=-1)
    assert inv.identify_var(block, np.eye(30)[0]).identified
    assert inv.identify_var(block, np.eye(30)[1]).rank == 29
    assert inv.identify_var(np.diag(np.linspace(-0.9, 0.9, 30)), np.ones(30)).identified


def test_higher_orders():
    assert VARModel.random(2, 1, order=2, feedback=True, seed=0).identify().rank == 6
    # With no second lag, y(t-1) is moved exactly as its own equation says.
    report = VARModel([SCALAR.lags[0], np.zeros((4, 4))], 1).identify()
    assert report.names == ("x0(t-1)", "x0(t-2)", "y(t-1)", "y(t-2)")
    (direction,) = report.unidentified_directions
    np.testing.assert_allclose(direction / direction[2], [0, -0.5, 1, -0.6], atol=1e-9)
    assert "open direction" in report.summary()


def paths(model, n):
    data = model.scm().sample(n, seed=0, include_hidden=True)
    return np.column_stack([data[name] for name in model.names]), data["noise"].numpy()


@pytest.mark.parametrize("n", [3, 49, 500])
def test_paths_obey_the_equations_and_the_interventions(n):
    lags, same_time = VARModel.random(1, 1, order=2, feedback=True, seed=0).lags, np.tril(np.full((4, 4), 0.1), -1)
    model = VARModel(lags, 1, same_time=same_time, noise_scale=2)
    values, noise = paths(model.intervene({"X1": [7, 8]}, [10, 200]).intervene({"Y": lambda y: y + 1}, [11]), n)
    for t in range(2, n):
        expected = same_time @ values[t] + lags[0] @ values[t - 1] + lags[1] @ values[t - 2] + 2 * noise[t]
        expected[2], expected[3] = {10: 7, 200: 8}.get(t, expected[2]), expected[3] + (t == 11)
        np.testing.assert_allclose(values[t], expected, atol=1e-12)


def test_the_series_starts_stationary():
    scm = SCALAR.scm()
    first = np.array([float(scm.sample(1, seed)["Y"][0]) for seed in range(400)])
    assert first.std() == pytest.approx(paths(SCALAR, 50_000)[0][:, 3].std(), rel=0.1)


def test_interventions_on_the_whole_instrument_process():
    natural = SCALAR.scm().sample(2000, seed=0)
    for change in (torch.sign, natural["I1"].sign(), Normal(3.0, 5.0), 2.0):
        data = SCALAR.scm().do({"I1": change}).sample(2000, seed=0)
        shift = {name: data[name] - natural[name] for name in data}
        torch.testing.assert_close(shift["X1"][1:], (0.8 * shift["I1"] + 0.3 * shift["X1"] + 0.1 * shift["Y"])[:-1])
        assert shift["I1"].abs().mean() > 0.5
    torch.testing.assert_close(SCALAR.scm().do({"I1": torch.sign}).sample(2000, seed=0)["I1"], natural["I1"].sign())
    trace = pyro.poutine.trace(pyro.poutine.do(SCALAR, {"I1": torch.full((100,), 100.0)})).get_trace(100)
    assert trace.nodes["X1"]["value"][-1] > 100


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (lambda: VARModel(np.eye(4), 1), "not stable"),
        (lambda: VARModel(np.full((4, 4), 0.1), 1), "drive the instruments"),
        (lambda: VARModel(np.zeros((3, 3)), 1), "at least one X"),
        (lambda: SCALAR.intervene({"X": 1.0}), "Did you mean 'X1'"),
        (lambda: SCALAR.intervene({"X1": [1.0, 2.0]}, [3]), "one per time"),
        (lambda: SCALAR.intervene({"X1": 1.0}, [-1]), "counted from 0"),
        (lambda: SCALAR.scm().do({"X1": torch.sin}), "not an affine function"),
        (lambda: inv.identify_var(np.eye(3), np.ones((2, 1))), "Pass shapes"),
    ],
)
def test_errors_name_their_cause(job, message):
    with pytest.raises(ValueError, match=message):
        job()


def response(device):
    """To interventions, which does not depend on the noise."""
    changed = SCALAR.intervene({"X1": lambda x: x + 1}, [3, 5]).intervene({"I1": lambda path: path + 2})
    models = [model.intervene({"H1": [1.0, 2.0]}) for model in (changed, SCALAR)]
    return torch.sub(*(model.scm(device).sample(50, seed=0)["Y"] for model in models))


def test_no_tensor_is_made_on_the_default_device():
    with torch.device("meta"):
        result = response("cpu")
    torch.testing.assert_close(result, response("cpu"))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_agrees_with_the_cpu():
    torch.testing.assert_close(response("cuda").cpu(), response("cpu"))
