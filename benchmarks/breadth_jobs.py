"""The jobs of breadth.py. Each takes a Case and returns what to time: our call, or ours and the peer's."""

import subprocess
import sys
import tempfile
from functools import partial

import causalicp
import ivmodels
import numpy as np
import pandas as pd
import polars as pl
import pyro
import torch
import whole_models
from breadth_cases import CONTAINERS, COUNTS, MOST_DENSE_ROWS, job, methods
from hsic_speed import dense, with_gradient
from hyppo.independence import Hsic
from ivmodels.models.anchor_regression import AnchorRegression
from ivmodels.models.pulse import PULSE
from ivmodels.tests import anderson_rubin_test, inverse_anderson_rubin_test, j_test, rank_test
from linearmodels import IV2SLS
from nile import recipe
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LinearRegression
from subsets_speed import bandit, design
from time_series import peer_fit

import pyro_invariance as inv


def liml(c):
    return c.fitted(inv.KClass, "liml")


@job("`KClass.fit`, LIML", 1000, peer="ivmodels")
def _(c):
    return partial(liml, c), lambda: ivmodels.KClass("liml").fit(*c.theirs)


@job("`KClass.fit`, robust 2SLS", 1000, peer="linearmodels")
def _(c):
    """Here the categories are fixed effects."""
    X, y, _, W = c.ours
    model, exogenous = inv.KClass("2sls", covariance="robust", device=c.device), np.column_stack([np.ones(c.n), c.W])
    ours = partial(model.fit, X, y, c.held(c.Z, "a"), c.labels if c.labelled else W)
    return c.beside(ours, lambda: IV2SLS(c.y, exogenous, c.X, c.Z).fit(cov_type="robust").std_errors)


@job("`PULSE.fit`", 1000, peer="ivmodels")
def _(c):
    return c.beside(partial(c.fitted, inv.PULSE, arguments=3), lambda: PULSE().fit(*c.theirs[:3]))


@job("`AnchorRegression.fit`", 1000, peer="ivmodels")
def _(c):
    return c.beside(partial(c.fitted, inv.AnchorRegression, 5), lambda: AnchorRegression(5).fit(*c.theirs))


@job("`KClass.predict`", 1000, CONTAINERS, "ivmodels")
def _(c):
    peer = ivmodels.KClass("liml").fit(*c.theirs)
    return partial(liml(c).predict, *c.ours[::3]), partial(peer.predict, c.theirs[0], C=c.theirs[3])


@job("`KClass.conf_set`", 1000, (*COUNTS, "categories"), "ivmodels")
def _(c):
    return c.beside(liml(c).conf_set, lambda: inverse_anderson_rubin_test(c.Z, c.X, c.y, C=c.W))


@job("`KClass.anderson_rubin`", 1000, (*COUNTS, "categories"), "ivmodels")
def _(c):
    return c.beside(liml(c).anderson_rubin, lambda: anderson_rubin_test(c.Z, c.X, c.y, np.zeros(1), C=c.W))


@job("`KClass.summary`", 1000, (*COUNTS, "categories"), "ivmodels")
def _(c):
    peer = None if c.labelled else ivmodels.KClass("liml").fit(*c.theirs)
    return c.beside(liml(c).summary, lambda: peer.summary(*c.theirs, test="anderson-rubin"))


@job("`KClass.summary`, robust, 5 predictors", 1000, ())
def _(c):
    rng = np.random.default_rng(1)
    Z = rng.normal(size=(c.n, 10))
    X = Z @ rng.normal(size=(10, 5)) / 3 + c.X + rng.normal(size=(c.n, 5))
    return inv.KClass("liml", covariance="robust", device=c.device).fit(X, X.sum(1) + c.residual, Z).summary


methods("KClass", liml, 1000, {"conf_int": None})
methods("AnchorRegression", lambda c: c.fitted(inv.AnchorRegression), 1000, {"path": None, "summary": None})
methods("PULSE", lambda c: c.fitted(inv.PULSE), 1000, {"summary": None})


@job("`diagnose`", 1000, (*CONTAINERS, "10 instruments", "categories"), "ivmodels")
def _(c):
    """The peer makes the three classical tests, but not the robust one of the rank."""

    def tests():
        return rank_test(c.Z, c.X, C=c.W), [j_test(c.Z, c.X, c.y, C=c.W, estimator=name) for name in ("tsls", "liml")]

    return c.beside(partial(inv.diagnose, *c.ours, device=c.device), tests)


def on_device(c):
    """A residual that takes a gradient, and the instruments as a tensor."""
    return torch.tensor(c.residual, device=c.device, requires_grad=True), torch.tensor(c.Z, device=c.device)


@job("`hsic`", 300, peer="dense PyTorch")
def _(c):
    residual, Z = (part.detach() for part in on_device(c))
    ours = partial(inv.hsic, c.held(c.residual), c.ours[2], bandwidth=1)
    return c.beside(ours, lambda: dense(Z)(residual), quadratic=True)


@job("`hsic_test`", 300, peer="hyppo")
def _(c):
    ours = partial(inv.hsic_test, c.held(c.residual), c.ours[2])
    return c.beside(ours, lambda: Hsic().test(c.residual[:, None], c.Z), quadratic=True)


@job("`HSICPenalty.bind`", 1000)
def _(c):
    return partial(inv.HSICPenalty().bind, c.ours[2])


@job("bound `HSICPenalty` and gradient", 300, (*COUNTS, "categories"), "dense PyTorch")
def _(c):
    residual, Z = on_device(c)
    peer = with_gradient(dense(Z[:MOST_DENSE_ROWS]), residual)
    return c.beside(with_gradient(inv.HSICPenalty().bind(c.ours[2]), residual), peer, quadratic=True)


@job("`HSICPenalty.test`, with controls", 300)
def _(c):
    return partial(inv.HSICPenalty().test, c.held(c.residual), *c.ours[2:])


@job("`MomentPenalty.test`", 1000)
def _(c):
    return partial(inv.MomentPenalty().test, c.held(c.residual), c.ours[2])


@job("`invariance_factor`", 1000, COUNTS)
def _(c):
    residual, Z = on_device(c)
    return partial(pyro.poutine.trace(inv.invariance_factor).get_trace, "f", residual, Z, inv.HSICPenalty().bind(Z))


def hsicx(phi, c):
    return c.fitted(inv.HSICX, phi, "causal", arguments=3, progress=False)


job("`HSICX.fit`, linear", 300)(lambda c: partial(hsicx, "linear", c))
job("`HSICX.fit`, spline", 300, COUNTS)(lambda c: partial(hsicx, "spline", c))
job("`HSICX.fit`, network", 300, COUNTS)(lambda c: partial(hsicx, "mlp", c))
calls = {"predict": lambda c: c.ours[:1], "effect": lambda c: (c.ours[0], c.held(c.X + 1))}
methods("HSICX", partial(hsicx, "linear"), 300, calls, CONTAINERS)
methods("HSICX", partial(hsicx, "linear"), 300, {"conf_set": None, "summary": None}, COUNTS)


@job("`Trainer.fit`, linear moments", 300, (*CONTAINERS, *COUNTS))
def _(c):
    return partial(inv.Trainer(inv.MomentPenalty(), device=c.device).fit, torch.nn.Linear(1, 1), *c.ours[:3])


@job("`Trainer.fit_scm`", 300, ())
def _(c):
    scm = inv.SCM(inv.zoo.additive_instrument(lambda x: pyro.param("slope", torch.ones(())) * x), "H", device=c.device)
    trainer, data = inv.Trainer(device=c.device), scm.sample(c.n, seed=0)
    return partial(trainer.fit_scm, scm, data, "Y", "A1")


@job("`Trainer.fit`, logistic", 600, CONTAINERS)
def _(c):
    X, y, codes = design(c.n, 5)
    trainer = inv.Trainer(loss="logistic", device=c.device, progress=False)
    return partial(trainer.fit, torch.nn.Linear(5, 1), c.held(X), c.held(y > y.mean()), c.held(codes))


@job("`Trainer.fit`, Poisson", 600, ())
def _(c):
    counts = np.random.default_rng(1).poisson(np.exp(c.y / 4))
    trainer = inv.Trainer(loss="poisson", goal="causal", device=c.device, progress=False)
    return partial(trainer.fit, torch.nn.Linear(1, 1), c.X, counts, c.Z)


def probit(c, parameters):
    return inv.SCM(partial(whole_models.probit, parameters), ["H"], device=c.device)


def whole(c):
    data = probit(c, whole_models.true).sample(c.n, 0)
    return inv.Trainer(alpha=0.001, progress=False).fit_scm(probit(c, whole_models.learnt), data)


job("`Trainer.fit_scm`, whole model", 1000, ())(lambda c: partial(whole, c))
methods("ModelFit", whole, 1000, {"average_effect": lambda c: ({"X": 0.0}, {"X": 1.0}), "summary": None}, ())


@job("`SCM.counterfactual`", 100, ())
def _(c):
    scm = probit(c, whole_models.true)
    return partial(scm.counterfactual, scm.sample(c.n, 0), {"X": 1.0})


def control_function(c):
    return inv.ControlFunction().fit(*c.ours[:3])


job("`ControlFunction.fit`", 1000, COUNTS)(lambda c: partial(control_function, c))
calls = {"predict": lambda c: c.ours[:1], "effect": lambda c: (c.X, c.X + 1)}
methods("ControlFunction", control_function, 1000, calls, ())


def sites(c):
    X, y, _ = design(c.n, 5)
    return c.held(X), c.held(y), c.labels if c.labelled else c.held(np.arange(c.n) % 12)


def shift_robust(c):
    return inv.ShiftRobustRegressor().fit(*sites(c))


job("`ShiftRobustRegressor.fit`", 1000, ("pandas", "categories"))(lambda c: partial(shift_robust, c))
methods("ShiftRobustRegressor", shift_robust, 1000, {"predict": lambda c: sites(c)[:1]}, ())


@job("`ShiftRobustClassifier.fit`", 1000, ())
def _(c):
    X, y, codes = sites(c)
    return partial(inv.ShiftRobustClassifier().fit, X, y > y.mean(), codes)


job("`compare`", 1000, ())(lambda c: partial(inv.compare, {"trees": HistGradientBoostingRegressor()}, *sites(c)))


@job("`save` and `load`", 1000, ())
def _(c):
    model = shift_robust(c)

    def round_trip():
        with tempfile.TemporaryDirectory() as folder:
            inv.save(model, f"{folder}/fit")
            inv.load(f"{folder}/fit")

    return round_trip


def nile(c):
    return c.fitted(inv.NILE, arguments=3)


@job("`NILE.fit`", 300, peer="dense recipe")
def _(c):
    """The recipe takes only one instrument."""
    ours = partial(nile, c)
    return ours if c.k > 1 else (ours, lambda: recipe(c.X[:, 0], c.y, c.Z[:, 0]))


methods("NILE", nile, 300, {"predict": lambda c: c.ours[:1], "summary": None}, CONTAINERS)


def series(c):
    """X follows the instruments, and y follows X, one step later."""
    X = np.roll(c.X, 1) + 0.5 * np.roll(c.X, 2)
    y = np.roll(X[:, 0], 1) + c.residual
    return (X, y, c.Z), (c.held(X), c.held(y), c.ours[2])


def series_fit(c):
    return inv.TimeSeriesIV(device=c.device).fit(*series(c)[1])


@job("`TimeSeriesIV.fit`", 1000, (*CONTAINERS, *COUNTS), "linearmodels")
def _(c):
    (arrays, ours), model = series(c), series_fit(c)
    return partial(model.fit, *ours), peer_fit(model, *arrays)


calls = {"predict": lambda c: series(c)[1][:2], "predict_do": lambda c: (1.0, *series(c)[1][:2])}
methods("TimeSeriesIV", series_fit, 1000, calls | {"conf_set": None, "summary": None}, (*CONTAINERS, *COUNTS))


def environments(c):
    X, y, codes = design(c.n, 5)
    return c.held(X), c.held(y), c.labels if c.labelled else c.held(codes)


def sets(c):
    return inv.InvariantSets(alpha=0.001, device=c.device).fit(*environments(c))


@job("`InvariantSets.fit`", 1000, (*CONTAINERS, "categories"), "causalicp")
def _(c):
    X, y, codes = design(c.n, 5)
    parts = [np.column_stack([X, y])[codes == code] for code in range(3)]
    return c.beside(partial(inv.InvariantSets(device=c.device).fit, *environments(c)), lambda: causalicp.fit(parts, 5))


calls = {"predict": lambda c: environments(c)[:1], "conf_int": None, "summary": None}
methods("InvariantSets", sets, 1000, calls, CONTAINERS)


@job("`causal_gof`", 300, CONTAINERS)
def _(c):
    return partial(inv.causal_gof, LinearRegression(), *environments(c), device=c.device)


def log(c):
    return list(map(c.held, bandit(c.n, 2)))


def policy(c):
    return inv.InvariantPolicy(fallback=1, device=c.device)


job("`InvariantPolicy.fit`", 1000, CONTAINERS)(lambda c: partial(policy(c).fit, *log(c)))
calls = {"predict": lambda c: log(c)[:1], "summary": None}
methods("InvariantPolicy", lambda c: policy(c).fit(*log(c)), 1000, calls, CONTAINERS)


def study(c):
    """Five experiments of 11 times, which grow by repetitions."""
    data = inv.zoo.maillard_study("Amadori", repetitions=c.n // 55, seed=0).data
    return {"pandas": pd.DataFrame, "polars": pl.DataFrame}.get(c.variant, dict)(data)


def kinetics(c):
    return partial(inv.CausalKinetiX(n_terms=2, device=c.device).fit, study(c), target="Amadori")


job("`CausalKinetiX.fit`", 165, CONTAINERS[:2])(kinetics)
methods("CausalKinetiX", lambda c: kinetics(c)(), 55, {"predict": lambda c: [study(c)], "summary": None}, ())


def demo(c):
    return inv.SCM(inv.zoo.underidentified_nonlinear, ["H1", "H2"], device=c.device)


def plain_draws(n, device):
    a = torch.distributions.Laplace(torch.zeros((), device=device), 0.7).sample((n,))
    h1, h2, e1, e2, e = (torch.randn(n, device=device) for _ in range(5))
    x1, x2 = a + h1 + 0.3 * e1, h2 + 0.5 * e2
    return a, x1, x2, x1 + 2 * torch.sin(x1) + x2 + 1.5 * h1 + h2 + 0.5 * e


ROLES = "Y", ["X1", "X2"]
SHIFTS = [{"A": 2.0}, {"A": lambda a: a + 1}]
job("`SCM.sample`", 10_000, (), "plain PyTorch")(
    lambda c: (partial(demo(c).sample, c.n, 0), partial(plain_draws, c.n, c.device))
)
job("`SCM.do` and `sample`", 10_000, ())(lambda c: partial(lambda scm: scm.do(SHIFTS[1]).sample(c.n, 0), demo(c)))
job("`SCM.risk`", 10_000, ())(lambda c: partial(demo(c).risk, lambda X: X.sum(1), *ROLES, SHIFTS, n=c.n))
job("`identify`", 2000, ())(lambda c: partial(inv.identify, demo(c), *ROLES, "A", n=c.n))
job("`SCM`", None)(lambda c: partial(demo, c))
job("`identify_var`", None)(lambda c: partial(inv.identify_var, [[0.5, 0, 0], [0, 0.5, 0], [0.7, 0.4, 0.3]], [1, 1, 0]))


@job("import", None, peer="`pyro, sklearn.base`")
def _(c):
    imports = "import pyro_invariance", "import pyro, sklearn.base"
    return tuple(partial(subprocess.run, [sys.executable, "-c", line], check=True) for line in imports)
