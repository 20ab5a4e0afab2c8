"""Random designs with valid instruments, on which the trainer's defaults are chosen and judged.

A seed picks one option for each trait, then the coefficients, then the rows. Defaults are chosen on seeds below 10,000.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

# An option that is listed twice is drawn twice as often.
TRAITS = {
    "rows": (500, 1000, 2000, 4000),
    "curve": ("line", "line", "smooth", "wiggly", "kink", "step"),
    "instrument": ("normal", "uniform", "binary", "labels", "several", "many"),
    "first stage": ("linear", "linear", "curved", "spread", "skewed", "weak"),
    "confounding": ("linear", "linear", "curved", "two-point", "skewed"),
    "noise": ("normal", "normal", "small", "heavy", "follows A", "follows X", "0/1", "counts", "zeros", "clustered"),
    "predictors": (1, 1, 1, 2, 3, 5, 10, 20),
    "controls": (0, 0, 0, 1, 3),
}
NEW_ROWS = 2000
CLUSTER_SIZE = 10


@dataclass
class Design:
    traits: dict
    phi: str
    X: np.ndarray
    y: np.ndarray
    instruments: np.ndarray
    controls: np.ndarray | None
    clusters: np.ndarray | None
    new_X: np.ndarray
    new_controls: np.ndarray | None
    n_moved: int
    """The first columns of X are moved by the instruments, and confounded. The others are neither."""
    causal: Callable
    """The mean of y under do(X), given the controls."""

    def error(self, predict):
        """The mean squared distance from the causal function on new rows, over the variance of y."""
        gap = predict(self.new_X, self.new_controls) - self.causal(self.new_X, self.new_controls)
        return float(np.mean(gap**2) / self.y.var())

    def contrasts(self, count=100):
        """New rows; the same with another row's moved predictors; their controls; and the true effects."""
        before, controls = self.new_X[:count], None if self.controls is None else self.new_controls[:count]
        after = np.column_stack([self.new_X[count : 2 * count, : self.n_moved], before[:, self.n_moved :]])
        return before, after, controls, self.causal(after, controls) - self.causal(before, controls)


def standard(values):
    return (values - values.mean(0)) / values.std(0)


def random_curve(rng, kind):
    """A function that is of size about one on standardised values."""
    slope, place = rng.choice([-1, 1]) * rng.uniform(0.3, 1), rng.uniform(-0.7, 0.7)
    if kind == "line":
        return lambda x: slope * x
    if kind == "kink":
        return lambda x: 1.5 * slope * np.abs(x - place)
    if kind == "step":
        return lambda x: 2 * slope * (x > place)
    frequencies = rng.uniform(0.5, 2, 3) if kind == "smooth" else rng.uniform(2, 6, 3)
    phases, heights = rng.uniform(0, 2 * np.pi, 3), rng.normal(0, 0.6, 3)
    return lambda x: slope * x / 2 + np.sin(x[:, None] * frequencies + phases) @ heights


def draw_instruments(rng, kind, latent, n_moved):
    """The instruments, and the standardised push that they give to each moved predictor."""
    if kind in ("several", "many"):
        values = latent[:, : rng.integers(2, 6)] if kind == "several" else np.digitize(latent, [-0.3, 1.0]) * 1.0
        directions = np.linalg.qr(rng.normal(size=(values.shape[1], n_moved)))[0]
        return values, standard(values @ directions)
    first = latent[:, 0]
    ranks = (first.argsort().argsort() + 0.5) / len(first)
    if kind == "labels":
        count = rng.integers(3, 13)
        codes = (ranks * count).astype(int)
        return np.array([f"site {code}" for code in codes]), standard(rng.normal(size=count)[codes])[:, None]
    values = {"normal": first, "uniform": ranks, "binary": 1.0 * (ranks < rng.uniform(0.2, 0.5))}[kind]
    return values, standard(values)[:, None]


def draw_moved(rng, kind, push, disturbance, n):
    share = rng.uniform(0, 5) / n if kind == "weak" else rng.uniform(0.1, 0.7)
    if kind == "curved":
        push = standard(push + np.sin(2 * push) + 0.3 * push**2)
    if kind == "spread":
        share, disturbance = share / 3, disturbance * np.exp(0.6 * np.tanh(push))
    moved = share**0.5 * push + (1 - share) ** 0.5 * disturbance
    return standard(np.exp(0.6 * moved) if kind == "skewed" else moved)


def draw_response(rng, kind, signal, confounding, push, x, noise):
    """y, whose mean is ``link(signal)`` plus a term of mean zero given the instruments; and the link."""
    if kind in ("0/1", "counts", "zeros"):
        bounded = np.tanh(confounding) - np.tanh(confounding).mean()
        # These responses need a bounded mean, so every curve is squashed.
        mean = np.clip(0.5 + 0.2 * np.tanh(signal) + 0.22 * bounded, 0, 1)
        scale = {"0/1": 1, "counts": 8, "zeros": 1}[kind]
        if kind == "counts":
            y = rng.poisson(scale * mean)
        else:
            y = (rng.random(len(mean)) < mean) * (1 if kind == "0/1" else rng.gamma(8, 1 / 8, len(mean)))
        return 1.0 * y, lambda values: scale * (0.5 + 0.2 * np.tanh(values))
    if kind == "heavy":
        noise = rng.standard_t(3, len(noise)) / 3**0.5
    spread = {"small": 0.15, "follows A": np.exp(0.6 * np.tanh(push)), "follows X": np.exp(0.6 * np.tanh(x))}
    return signal + confounding + rng.uniform(0.4, 1.2) * spread.get(kind, 1) * noise, lambda values: values


def draw(seed, **fixed):
    """``fixed`` sets traits in place of their random choice."""
    rng = np.random.default_rng(seed)
    traits = {name: options[rng.integers(len(options))] for name, options in TRAITS.items()} | fixed
    n, d, c = traits["rows"], traits["predictors"], traits["controls"]
    total, clustered = n + NEW_ROWS, traits["noise"] == "clustered"
    n_moved = 2 if d > 1 and traits["instrument"] in ("several", "many") and rng.random() < 0.5 else 1
    clusters = np.arange(total) // CLUSTER_SIZE

    def normal(width, shared=0.5):
        """Standard normal columns. In a clustered design, this share of their variance is common to a cluster."""
        own, common = rng.normal(size=(2, total, width))
        return (1 - shared) ** 0.5 * own + shared**0.5 * common[clusters] if clustered else own

    controls, others = normal(c), normal(d - n_moved)
    of_controls = controls.sum(1, keepdims=True) / max(c, 1) ** 0.5
    instruments, push = draw_instruments(rng, traits["instrument"], normal(16, 1.0) + 0.3 * of_controls, n_moved)
    hidden = normal(1)
    hidden = standard({"two-point": np.sign(hidden), "skewed": np.exp(hidden / 2)}.get(traits["confounding"], hidden))
    overlap = rng.uniform(0.5, 0.95)
    disturbance = overlap * hidden + (1 - overlap**2) ** 0.5 * normal(n_moved)
    disturbance += 0.3 * (of_controls + 0.5 * np.sin(2 * of_controls)) + 0.3 * others[:, :1].sum(1, keepdims=True)
    X = np.column_stack([draw_moved(rng, traits["first stage"], push, disturbance, n), others])

    straight = traits["curve"] == "line"
    curves = [random_curve(rng, traits["curve"])]
    curves += [random_curve(rng, "line" if straight else "smooth") for _ in range(min(d - 1, rng.integers(1, 5)))]
    of_control = random_curve(rng, "line" if straight else "smooth")
    interaction = 0 if straight or d == 1 else rng.choice([0, 0.4])

    def signal(X, controls):
        values = curves[0](X[:, 0]) + sum(0.6 * curve(x) for curve, x in zip(curves[1:], X.T[1:], strict=False))
        return values + interaction * np.tanh(X[:, 0]) * X[:, -1] + (0.6 * of_control(controls[:, 0]) if c else 0)

    h = hidden[:, 0]
    confounding = standard(np.tanh(1.5 * h) + 0.3 * h**2 if traits["confounding"] == "curved" else h)
    confounding *= rng.choice([-1, 1]) * rng.uniform(0.7, 2.5)
    y, link = draw_response(
        rng, traits["noise"], signal(X, controls), confounding, push[:, 0], X[:, 0], normal(1)[:, 0]
    )
    is_linear = straight and traits["noise"] not in ("0/1", "counts", "zeros")
    return Design(
        traits,
        "linear" if is_linear and rng.random() < 0.6 else "mlp",
        X[:n],
        y[:n],
        instruments[:n],
        controls[:n] if c else None,
        clusters[:n] if clustered else None,
        X[n:],
        controls[n:] if c else None,
        n_moved,
        lambda X, controls: link(signal(X, controls)),
    )
