"""Published designs that are hard for a network: fine detail, several columns, many weak instruments, pictures."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from sklearn.datasets import load_digits


@dataclass
class Task:
    """The rows to fit, and new rows with the causal function's values there."""

    X: np.ndarray
    y: np.ndarray
    instruments: np.ndarray
    new_X: np.ndarray
    truth: np.ndarray
    controls: np.ndarray | None = None
    new_controls: np.ndarray | None = None
    unit: float = 1.0

    def error(self, predict):
        return float(np.mean((predict(self.new_X, self.new_controls) - self.truth) ** 2) / self.unit)


def fast_sine(rng, n=1000):
    """Design A9-B5 of TabCF (Chen et al. 2026), scored between the 5% and 95% quantiles of x."""
    instrument = rng.uniform(0, 3, 50_000)
    hidden, x_noise, y_noise = rng.normal(size=(3, 50_000))
    x = instrument * (2 + instrument / 4) + (hidden + x_noise) * (1 + 0.15 * instrument)
    grid = np.quantile(x, np.linspace(0.05, 0.95, 180))

    def effect(x):
        return 2 * x + 3 * np.sin(2 * x)

    return Task(x[:n], (effect(x) - 3 * hidden + y_noise)[:n], instrument[:n], grid, effect(grid))


def demand(noise, overlap, n=5000):
    """Airline tickets (Hartford et al. 2017), scored on their grid. With their noise of 1, nothing is confounded."""

    def season(time):
        return (time - 5) ** 4 / 300 + 2 * np.exp(-4 * (time - 5) ** 2) + time / 5 - 4

    def tickets(price, time, customer):
        return 100 - 2 * price + customer * season(time) * (price + 10)

    def draw(rng):
        fuel, shock, own = rng.normal(size=(3, n))
        controls = np.column_stack([10 * rng.random(n), 1 + rng.integers(7, size=n)])
        price = 25 + shock + season(controls[:, 0]) * (3 + fuel)
        sold = tickets(price, *controls.T) + noise * (overlap * shock + (1 - overlap**2) ** 0.5 * own)
        grid = np.mgrid[10:25:20j, 0:10:20j, 1:8].reshape(3, -1)
        return Task(price, sold, fuel, grid[0], tickets(*grid), controls, grid[1:].T)

    return draw


def genetic_variants(rng, n=10_000, count=16):
    """Mendelian randomisation as in Zhang et al. (2023). The effect is 1."""
    alleles = rng.binomial(2, rng.uniform(0.1, 0.9, count), (2 * n, count)).astype(float)
    hidden = rng.normal(size=2 * n)
    x = (alleles * rng.uniform(0.8, 1.2, count)).mean(1) + hidden + rng.normal(0, 0.1, 2 * n)
    y = x + hidden + rng.normal(0, 0.1, 2 * n)
    return Task(x[:n], y[:n], alleles[:n], x[n:], x[n:], unit=y.var())


def pictured_treatment(rng, n=5000):
    """DeepGMM's MNIST_x (Bennett et al. 2019) on scikit-learn's digits. A third of the pictures is kept for scoring."""
    pictures, labels = load_digits(return_X_y=True)
    is_new_picture = rng.permutation(len(labels)) % 3 == 0
    instrument, hidden = rng.uniform(-3, 3, 2 * n), rng.normal(size=2 * n)
    x = instrument + hidden + rng.normal(0, 0.1, 2 * n)
    y = np.abs(x) + hidden + rng.normal(0, 0.1, 2 * n)
    digits = np.rint(5 + 1.5 * x).clip(0, 9)
    chosen = [
        rng.choice(np.flatnonzero((labels == digit) & (is_new_picture == (row >= n))))
        for row, digit in enumerate(digits)
    ]
    X = pictures[chosen] / 16
    return Task(X[:n], y[:n], instrument[:n], X[n:], np.abs(digits[n:] - 5) / 1.5, unit=y.var())


def _hearts(scale, turn, column, line, side=16):
    """Each pixel is the share of four points in it that a heart covers."""
    points = np.linspace(0, 1, 4 * side + 1)[1::2]
    plane = points + 1j * points[:, None]
    centres = 0.22 * (1 + 1j) + 0.56 / 31 * (column + 1j * line)
    frames = (0.08 + 0.016 * scale) * np.exp(2j * np.pi * turn / 40)
    local = (plane - centres[:, None, None]) / frames[:, None, None]
    is_covered = (np.abs(local) ** 2 - 1) ** 3 <= local.real**2 * local.imag**3
    return is_covered.reshape(-1, side, 2, side, 2).mean((2, 4)).reshape(len(scale), -1)


def sprites(rng, n=5000):
    """After the dSprites design of Xu et al. (2021), with drawn hearts. The hidden vertical place adds to y."""
    latents = np.stack([rng.integers(count, size=n) for count in (6, 40, 32, 32)])
    X = _hearts(*latents) + rng.normal(0, 0.1, (n, 256))
    places = np.arange(0, 31, 5)
    new_X = _hearts(*(axis.ravel() for axis in np.meshgrid([0, 3, 5], [0, 10, 20, 30], places, places)))
    energy = np.square(np.vstack([X, new_X]) @ rng.random((256, 10))).mean(1)
    effect = 10 * (energy - energy[:n].mean()) / energy[:n].std()
    y = effect[:n] + latents[3] - 16 + rng.normal(0, 0.5, n)
    return Task(X, y, latents[:3].T.astype(float), new_X, effect[n:])


TASKS: dict[str, tuple[Callable, int]] = {
    "a fast sine (TabCF A9-B5)": (fast_sine, 20),
    "demand, confounded": (demand(noise=158, overlap=0.9), 5),
    "demand, as published": (demand(noise=1, overlap=0.5), 3),
    "16 genetic variants": (genetic_variants, 5),
    "digits as X": (pictured_treatment, 5),
    "sprites as X": (sprites, 3),
}
"""With the number of data sets to average over."""
