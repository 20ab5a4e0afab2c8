"""A contextual bandit with a hidden confounder, in which a policy is an intervention on the action."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import pyro
import torch
from pyro.distributions import Categorical, Normal

from pyro_invariance.inputs.settings import require_choice

# For each environment: how X1 follows H, and the mean of X2.
_ENVIRONMENTS = {
    2: [(3.528105, 1.957476), (0.800314, 4.481786)],
    6: [
        (3.528105, 1.900177),
        (0.800314, -0.302714),
        (1.957476, -0.206438),
        (4.481786, 0.821197),
        (3.735116, 0.288087),
        (-1.954556, 2.908547),
    ],
}
# For each action: the reward's coefficients of (X2, H), and the logger's of (1, X1, X2).
_REWARD = [(0.384319, 1.496554), (-0.355382, -0.787534), (-0.459439, -0.059169)]
_LOGGER = [(-0.0744, -0.1482, -0.6104), (0.1219, 0.2428, -1.0752), (0.2457, 0.4895, -2.3060)]


def confounded_bandit(
    environments: int | Sequence[tuple[float, float]] = 2, logger_varies: bool = False
) -> Callable[[], None]:
    """The design of Saengkyongam, Thams, Peters and Pfister, "Invariant Policy Learning: A Causal Perspective".

    The reward R of the action A (0, 1 or 2) depends on X2 and on the hidden H. X1 is a proxy of H whose slope changes
    with the environment E, so only {X2} is invariant. P is the logger's probability of A, and "regret" is what the
    best action, given H, would have earned beyond R.

    Parameters
    ----------
    environments : 2, 6 or pairs
        The paper's training environments, or for each of your own the slope of X1 on H and the mean of X2.
    logger_varies : bool
        In every second environment, the logger's coefficients of X1 change sign.

    Examples
    --------
    >>> import pyro_invariance as inv
    >>> scm = inv.SCM(confounded_bandit(), hidden=["H", "regret"])
    >>> policy = inv.Mechanism(lambda x2: (x2 < 3.5).long(), parents=["X2"])
    >>> [round(float(world.sample(50_000, seed=0)["R"].mean()), 1) for world in (scm, scm.do({"A": policy}))]
    [-0.6, 0.2]
    """
    if isinstance(environments, int):
        require_choice("environments, unless pairs,", environments, tuple(_ENVIRONMENTS))
    pairs = _ENVIRONMENTS[environments] if isinstance(environments, int) else [list(pair) for pair in environments]

    def model() -> None:
        e = pyro.sample("E", Categorical(torch.ones(len(pairs))))
        h = pyro.sample("H", Normal(-1.133838, 1.0))
        slope, mean = h.new_tensor(pairs)[e].unbind(-1)
        x1 = pyro.sample("X1", Normal(slope * h, 1.0))
        x2 = pyro.sample("X2", Normal(mean, 1.0))
        seen = x1 * (1 - 2 * (e % 2)) if logger_varies else x1
        logger = Categorical(logits=torch.stack([c + c1 * seen + c2 * x2 for c, c1, c2 in _LOGGER], -1) / 1.75)
        a = pyro.sample("A", logger)
        pyro.deterministic("P", logger.log_prob(a).exp())
        rewards = torch.stack([b2 * x2 + bh * h for b2, bh in _REWARD], -1)
        r = pyro.deterministic("R", rewards.gather(-1, a[..., None])[..., 0])
        pyro.deterministic("regret", rewards.amax(-1) - r)

    return model
