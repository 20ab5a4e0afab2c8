"""Kinetic designs, after Pfister, Bauer and Peters, PNAS 116(51), 2019."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.integrate import odeint
from scipy.special import expit

from pyro_invariance.inputs.settings import require_count, require_number
from pyro_invariance.zoo.reactions import NOISE_FLOOR, ReactionNetwork, long_table

# The published designs measure at ticks of one fine clock, densely at first.
_TICK, _TICKS = 0.005, 20_001


@dataclass(frozen=True)
class KineticStudy:
    """Simulated experiments: the columns of a long table, and the target's true terms with their coefficients."""

    data: dict[str, np.ndarray]
    target: str
    law: dict[tuple[str, ...], float]

    @property
    def parents(self) -> set[str]:
        """The measured species in the law."""
        return {name for term in self.law for name in term if name in self.data}


def maillard(n_times: int = 11, noise: float = 0.02) -> ReactionNetwork:
    """The Maillard reaction of glucose and lysine (Brands and van Boekel, 2002): 11 species, 11 reactions.

    >>> maillard().law("Amadori")
    {('Glu', 'lys_R'): 0.00018, ('Amadori',): -0.25493}
    """
    species = ["Glu", "Fru", "Formic_acid", "Triose", "Acetic_acid", "Cn", "Amadori", "AMP", "C5", "lys_R"]
    reactions = {
        "Glu -> Fru": 0.01,
        "Fru -> Glu": 0.00509,
        "Glu -> Formic_acid + C5": 0.00047,
        "Fru -> Formic_acid + C5": 0.0011,
        "Fru -> Triose + Triose": 0.00712,
        "Triose -> Acetic_acid + Cn": 0.00439,
        "Glu + lys_R -> Amadori": 0.00018,
        "Amadori -> Acetic_acid + lys_R": 0.11134,
        "Amadori -> AMP": 0.14359,
        "Fru + lys_R -> AMP": 0.00015,
        "AMP -> Melanoidin": 0.12514,
    }
    initial = dict.fromkeys([*species, "Melanoidin"], 0.0) | {"Glu": 160.0, "lys_R": 15.0}
    ticks = np.linspace(1, np.sqrt(_TICKS), require_count("n_times", n_times, 2)) ** 2
    return ReactionNetwork(initial, reactions, _TICK * (np.floor(ticks) - 1), noise)


def hidden_pathway(n_times: int = 20, noise: float = 0.02) -> ReactionNetwork:
    """``dY/dt = k4 H2 + k5 X3`` with H1 and H2 hidden. X2 is no cause of Y, but equals H2 while k7 = k4."""
    reactions = {
        "X1 -> H1": 0.08,
        "H1 -> X2 + H2": 0.08,
        "H1 -> X1": 0.01,
        "H2 -> Y": 0.1,
        "X3 -> X4 + Y": 0.003,
        "X1 + X4 -> X3": 0.06,
        "X2 -> X6": 0.1,
        "X5 -> X3": 0.02,
        "X4 -> X5": 0.05,
    }
    initial = dict.fromkeys(["X1", "X2", "X3", "X4", "X5", "X6", "H1", "H2", "Y"], 0.0) | {"X1": 5.0, "X4": 5.0}
    ticks = np.append(1, np.geomspace(np.e, _TICKS, require_count("n_times", n_times, 3) - 1))
    return ReactionNetwork(initial, reactions, _TICK * (np.floor(ticks) - 1), noise, hidden=("H1", "H2"))


def maillard_study(
    target: str, n_experiments: int = 5, repetitions: int = 3, *, noise: float = 0.02, seed: int | None = None
) -> KineticStudy:
    """Experiments on :func:`maillard`. All but the first draw new amounts of the sugars and of lysine, and
    block three reactions on average, never one that changes the target.

    >>> study = maillard_study("Amadori", seed=0)
    >>> len(study.data["time"]), sorted(study.parents)
    (165, ['Amadori', 'Glu', 'lys_R'])
    """
    network, rng = maillard(noise=noise), np.random.default_rng(seed)
    free = [rate for rate in network.rates if rate not in network.rates_of(target)]
    interventions = [
        {"Glu_0": rng.uniform(0, 800), "Fru_0": rng.uniform(0, 800), "lys_R_0": rng.uniform(0, 75)}
        | {rate: 0.0 for rate in free if rng.random() < 3 / len(free)}
        for _ in range(require_count("n_experiments", n_experiments) - 1)
    ]
    return _study(network, target, interventions, repetitions, seed)


def hidden_pathway_study(
    n_experiments: int = 5, repetitions: int = 3, *, noise: float = 0.02, spread: float = 0.1, seed: int | None = None
) -> KineticStudy:
    """Experiments on :func:`hidden_pathway`. All but the first draw new initial values, block reactions that
    leave Y's law alone, and move k7 by up to ``spread``, which parts X2 from the hidden cause."""
    network, rng = hidden_pathway(noise=noise), np.random.default_rng(seed)
    interventions = [
        {site: rng.uniform(0, 10) for site in ("X1_0", "X4_0", "X5_0")}
        | {rate: 0.0 for rate in ("k1", "k2", "k3", "k6", "k8", "k9") if rng.random() < 1 / 6}
        | {"k7": max(0.0, network.rates["k7"] + rng.uniform(-spread, spread))}
        for _ in range(require_count("n_experiments", n_experiments) - 1)
    ]
    return _study(network, "Y", interventions, repetitions, seed)


def _study(
    network: ReactionNetwork, target: str, interventions: Sequence[dict[str, float]], repetitions: int, seed: int | None
) -> KineticStudy:
    experiments: dict[Hashable, dict[str, float]] = dict(enumerate([{}, *interventions], 1))
    return KineticStudy(network.table(experiments, repetitions, seed), target, network.law(target))


def large_study(
    n_predictors: int = 411,
    n_experiments: int = 5,
    repetitions: int = 3,
    *,
    noise: float = 0.02,
    seed: int | None = None,
) -> KineticStudy:
    """A study of the size of a metabolic screen, at 11 times, in which six of the predictors drive Y.

    ``dY/dt = Z (0.2 Xa Xb + 0.15 Xc Xd) - 0.3 Y Xe Xf`` with ``Z = 2 - Y`` and ``Y(0) = 0.2``. In each experiment
    each predictor is a new sum of two random logistic curves. The column Z is 2 minus the measured Y.

    >>> study = large_study(30, seed=0)
    >>> len(study.data), [term[0] for term in study.law]
    (35, ['Z', 'Z', 'Y'])
    """
    rng, times = np.random.default_rng(seed), np.linspace(0, 10, 11)
    shape = require_count("n_experiments", n_experiments), require_count("n_predictors", n_predictors, 6)
    heights, steepness = rng.normal(size=(2, 2, *shape))
    pairs, rates = rng.choice(n_predictors, (3, 2), replace=False), np.array([0.2, 0.15, -0.3])

    def predictors(time: float) -> np.ndarray:
        return (np.abs(heights) * expit(steepness * (3 - 0.6 * time))).sum(0)

    def slope(y: np.ndarray, time: float) -> np.ndarray:
        return (np.stack([2 - y, 2 - y, y], 1) * predictors(time)[:, pairs].prod(2)) @ rates

    target = odeint(slope, np.full(n_experiments, 0.2), times)
    exact = np.dstack([np.stack([predictors(time) for time in times]), target]).T[:, :, None]
    scale = require_number("noise", noise, zero=True) * np.ptp(exact, axis=3, keepdims=True) + NOISE_FLOOR
    measured = rng.normal(exact, scale, (*exact.shape[:2], require_count("repetitions", repetitions), len(times)))
    names = [f"X{number}" for number in range(1, n_predictors + 1)]
    curves = dict(zip([*names, "Y"], measured, strict=True)) | {"Z": 2 - measured[-1]}
    terms = [(factor, *sorted(names[i] for i in pair)) for factor, pair in zip("ZZY", pairs, strict=True)]
    law = dict(zip(terms, rates.tolist(), strict=True))
    return KineticStudy(long_table(range(1, n_experiments + 1), times, curves), "Y", law)
