"""Classification where a feature that predicts well in training fails in a new environment."""

import numpy as np
from scipy.special import expit
from scipy.stats import ortho_group


def child_of_the_label(rng, n=3000, shift=0.7):
    """Two causes, and a child whose slope is 2, 1.2 and 0.4 in training and -1.5 in the test."""

    def draw(n, slope, centre):
        causes = rng.normal(size=(n, 2)) + np.array([centre, 0])
        y = rng.random(n) < expit(causes @ [1.5, -1.5])
        return np.column_stack([causes, slope * (2 * y - 1) + rng.normal(size=n)]), y.astype(int)

    X, y = map(np.concatenate, zip(draw(n, 2, -shift), draw(n, 1.2, 0), draw(n, 0.4, shift), strict=True))
    return (X, y, np.repeat([0, 1, 2], n)), draw(20_000, -1.5, 0)


def shortcuts(rng, n=10_000, environments=6, d=5):
    """Example 3 of Aubin et al. (2021), rotated: a small stable margin, and a large one that differs by environment."""
    turn, means = ortho_group.rvs(2 * d, random_state=rng), rng.normal(size=(environments, d))
    site = np.repeat(np.arange(environments), n)

    def draw(shuffled):
        y, (stable, spurious) = rng.integers(2, size=len(site)), rng.normal(size=(2, len(site), d)) / 10
        sign = 1 - 2 * y[:, None]
        spurious += sign * means[site]
        return np.hstack([stable + sign / 10, rng.permutation(spurious) if shuffled else spurious]) @ turn, y

    return (*draw(False), site), draw(True)


def coloured_digits(rng, n=2500):
    """After Arjovsky et al. (2019), on scikit-learn's digits. The colour agrees with the label in 90%, 80% and 10%."""
    from sklearn.datasets import load_digits

    images, digits = load_digits(return_X_y=True)
    seen, unseen = np.split(rng.permutation(len(digits)), [1200])

    def draw(pool, flip):
        rows = rng.choice(pool, n)
        y = (digits[rows] < 5) ^ (rng.random(n) < 0.25)
        red = (y ^ (rng.random(n) < flip))[:, None]
        return np.hstack([images[rows] * red, images[rows] * ~red]), y.astype(int)

    X, y = map(np.concatenate, zip(draw(seen, 0.1), draw(seen, 0.2), strict=True))
    return (X, y, np.repeat([0, 1], n)), draw(unseen, 0.9)
