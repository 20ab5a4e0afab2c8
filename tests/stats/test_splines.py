import numpy as np
import pytest
import torch
from scipy.integrate import quad
from scipy.interpolate import BSpline

from pyro_invariance.stats.splines import SplineBasis

BREAKS = np.array([-1.0, -0.9, 0.2, 0.5, 2.0, 7.0])


@pytest.mark.parametrize("degree", [1, 2, 3, 4])
@pytest.mark.parametrize("derivative", [0, 1])
def test_agrees_with_scipy_between_the_ends(degree, derivative):
    basis, x = SplineBasis.on(BREAKS, degree), np.concatenate([np.linspace(-1, 7, 57), BREAKS])
    expected = BSpline(np.pad(BREAKS, degree, mode="edge"), np.eye(basis.size), degree)(x, nu=derivative)
    np.testing.assert_allclose(basis.matrix(torch.from_numpy(x), derivative), expected, atol=1e-11)


def test_continues_along_the_tangent():
    basis, ends, steps = SplineBasis.on(BREAKS), torch.tensor([-1.0, 7.0]), torch.tensor([-3.0, 5.0])
    tangent = basis.matrix(ends) + steps[:, None] * basis.matrix(ends, 1)
    torch.testing.assert_close(basis.matrix(ends + steps), tangent)


def test_roughness_is_the_integral_of_the_squared_curvature():
    basis = SplineBasis.on(BREAKS)
    coefficients = np.random.default_rng(0).normal(size=basis.size)
    curve = BSpline(np.pad(BREAKS, 3, mode="edge"), coefficients, 3)
    integral, _ = quad(lambda x: curve(x, nu=2) ** 2, -1, 7, points=BREAKS[1:-1])
    assert np.sum((basis.roughness_root() @ coefficients) ** 2) == pytest.approx(integral)
