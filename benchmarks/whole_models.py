"""Pyro programs for learning whole models. Each takes ``p``, which gives a parameter its true value or learns it."""

from typing import Any, NamedTuple

import pyro
import pyro.distributions as dist
import torch
from pyro import sample
from pyro.distributions import Normal, constraints
from torch import nn
from torch.nn.functional import softplus


def true(name, value, start=None, positive=False):
    return torch.as_tensor(value)


def learnt(name, value, start=None, positive=False):
    """The start knows nothing of the true value: scales are one, and all else is zero."""
    initial = torch.full_like(torch.as_tensor(value), float(positive)) if start is None else torch.as_tensor(start)
    return pyro.param(name, initial, constraint=constraints.positive if positive else constraints.real)


def scale(p, name, value):
    return p(name, value, positive=True)


def standard(*names):
    return [sample(name, Normal(0.0, 1.0)) for name in names]


def linear(p):
    a, h = standard("A", "H")
    x = sample("X", Normal(p("a", 1.0) * a + p("hx", 1.0) * h, scale(p, "sx", 0.5)))
    sample("Y", Normal(p("b0", 1.0) + p("b", 2.0) * x + p("hy", -1.5) * h, scale(p, "sy", 0.7)))


def probit(p):
    a, h = standard("A", "H")
    x = sample("X", Normal(p("a", 1.0) * a + p("hx", 1.0) * h, scale(p, "sx", 0.6)))
    index = p("b0", 0.3) + p("b", 0.8) * x + p("hy", -1.5) * h
    sample("Y", dist.Bernoulli(Normal(0.0, 1.0).cdf(index).clamp(1e-6, 1 - 1e-6)))


def raw_units(p):
    """Income in dollars, and the year."""
    a, h = standard("A", "H")
    year = sample("year", Normal(2000.0, 5.0))
    x = sample("X", Normal(p("a0", 12.0) + p("a", 1.5) * a + p("hx", 2.0) * h, scale(p, "sx", 1.0)))
    mean = p("b0", -990_000.0) + p("b", 3000.0) * x + p("trend", 500.0) * year + p("hy", 8000.0) * h
    sample("Y", Normal(mean, scale(p, "sy", 6000.0)))


def counts(p):
    """A 0/1 treatment, a count that mediates, and a skewed response."""
    a, w, h = standard("A", "W", "H")
    x = sample("X", dist.Bernoulli(logits=p("a", 1.5) * a + p("wx", 0.5) * w + p("hx", 1.0) * h))
    m = sample("M", dist.Poisson((p("m0", 0.5) + p("xm", 0.7) * x + p("hm", 0.4) * h).exp()))
    shape = scale(p, "shape", 4.0)
    mean = (p("b0", 1.0) + p("b", 0.3) * x + p("my", 0.05) * m + p("hy", 0.4) * h).exp()
    sample("Y", dist.Gamma(shape, shape / mean))


def classes(p):
    """A hidden class and a hidden number."""
    a, h = standard("A", "H")
    c = sample("C", dist.Bernoulli(logits=p("share", -0.5)))
    x = sample("X", Normal(p("a", 1.0) * a + p("cx", 2.5) * c + p("hx", 0.7) * h, scale(p, "sx", 0.5)))
    sample("Y", Normal(p("b", 1.0) * x + p("cy", -3.0) * c + p("hy", 0.8) * h, scale(p, "sy", 0.5)))


def vectors(p):
    """Four hidden numbers behind a vector X."""
    a, h = (sample(name, Normal(0.0, 1.0).expand([size]).to_event(1)) for name, size in (("A", 3), ("H", 4)))
    first = p("first", [[1.0, 0.3], [-0.5, 1.0], [0.4, 0.4]])
    loadings = p("hx", [[0.8, 0.1], [0.0, 0.7], [0.3, -0.3], [0.2, 0.2]])
    x = sample("X", Normal(a @ first + h @ loadings, scale(p, "sx", [0.5, 0.5])).to_event(1))
    sample("Y", Normal(x @ p("b", [1.0, -0.5]) + h @ p("hy", [1.0, 1.0, -0.5, 0.3]), scale(p, "sy", 0.5)))


def noise_sites(p):
    """ChiRho's way of writing a model."""
    a, h, ux, uy = standard("A", "H", "UX", "UY")
    x = pyro.deterministic("X", p("a", 1.0) * a + p("hx", 1.0) * h + scale(p, "sx", 0.5) * ux)
    pyro.deterministic("Y", p("b", 2.0) * x + p("hy", -1.5) * h + scale(p, "sy", 0.7) * uy)


def clinic(p):
    site = sample("site", dist.Categorical(torch.tensor([0.5, 0.3, 0.2])))
    age, frailty = sample("age", Normal(60.0, 10.0)), sample("frailty", dist.Gamma(4.0, 4.0))
    dose = p("habit", [0.0, 1.0, -1.0])[site] + p("age_dose", -0.01) * age + p("frail_dose", 1.0) * frailty
    x = sample("X", dist.LogNormal(dose, scale(p, "sx", 0.3)))
    visits = sample("visits", dist.Poisson(frailty * (p("v0", 1.0) + p("xv", -0.3) * x.log()).exp()))
    risk = p("b0", -3.0) + p("b", -0.6) * x.log() + p("age_y", 0.02) * age + p("vy", 0.1) * visits
    sample("Y", dist.Bernoulli(logits=risk + p("frail_y", 1.5) * frailty))


def market(p):
    cost, season, taste, quality = standard("cost", "season", "taste", "quality")
    x = sample("X", Normal(p("a", 0.8) * cost + p("tx", 0.5) * taste + p("qx", 0.5) * quality, scale(p, "sx", 0.4)))
    sample("rating", dist.OrderedLogistic(p("qr", 2.0) * quality, torch.tensor([-1.5, 0.0, 1.5])))
    sample("searches", dist.StudentT(5.0, p("ts", 1.0) * taste + p("season", 0.5) * season, scale(p, "ss", 0.5)))
    # The season acts alike on searches and on sales.
    demand = p("b", -1.0) * x + p("ty", 0.7) * taste + p("qy", 0.7) * quality + p("season", 0.5) * season
    sample("Y", dist.Binomial(20, logits=demand))


def school(p):
    lottery = sample("lottery", dist.Bernoulli(0.5))
    kind = sample("kind", dist.Categorical(logits=p("kinds", [0.0, 0.3, -0.3])))
    x = sample("X", dist.Bernoulli(logits=p("a", 2.5) * lottery + p("keen", [-2.5, -1.0, 0.5])[kind]))
    means = p("marks", [[-1.5, -1.0], [0.0, 0.5], [1.5, 1.0]])[kind] + p("xm", [0.5, 0.2]) * x[..., None]
    marks = sample("marks", Normal(means, scale(p, "sm", [0.6, 0.6])).to_event(1))
    share = torch.sigmoid(p("b", 0.4) * x + marks @ p("my", [0.3, 0.1]) + p("ky", [-0.5, 0.0, 0.5])[kind])
    precision = scale(p, "precision", 12.0)
    sample("Y", dist.Beta(share * precision, (1 - share) * precision))


def farm(p):
    voucher, rain = sample("voucher", dist.Bernoulli(0.4)), sample("rain", dist.Gamma(8.0, 0.01))
    soil, skill = sample("soil", Normal(0.0, 1.0)), sample("skill", dist.Uniform(-1.0, 1.0))
    sample("probe", Normal(p("ph", 6.5) + p("sp", 0.6) * soil, 0.3))
    x = sample("X", Normal(p("a", 1.2) * voucher + p("sx", -0.5) * soil + p("kx", 0.8) * skill, scale(p, "ex", 0.4)))
    log_yield = p("b0", 7.0) + (p("b", 0.3) + p("bs", -0.1) * soil) * x + p("ry", 0.0005) * rain
    sample("Y", dist.LogNormal(log_yield + p("sy", 0.3) * soil + p("ky", 0.4) * skill, scale(p, "ey", 0.15)))


def shop(p):
    coupon, tenure = sample("coupon", dist.Bernoulli(0.5)), sample("tenure", dist.Exponential(0.2))
    (interest,) = standard("interest")
    x = sample("X", dist.Bernoulli(logits=p("a0", -1.0) + p("a", 2.0) * coupon + p("ix", 1.2) * interest))
    plans = p("plans", [0.5, 0.0, -1.0]) + p("xp", [0.0, 0.5, 1.0]) * x[..., None]
    plan = sample("plan", dist.Categorical(logits=plans + p("ip", [0.0, 0.4, 0.8]) * interest[..., None]))
    visits = p("py", [-0.5, -0.2, 0.2])[plan] + p("b", 0.4) * x + p("ty", -0.05) * tenure + p("iy", 0.5) * interest
    sample("Y", dist.NegativeBinomial(scale(p, "size", 5.0), logits=visits))


class Design(NamedTuple):
    model: Any
    hidden: list[str]
    before: Any = 0.0
    after: Any = 1.0
    runs: int = 20


# The defaults were chosen on these.
TUNING = {
    "linear": Design(linear, ["H"]),
    "probit": Design(probit, ["H"]),
    "dollars and years": Design(raw_units, ["H"], 12.0, 13.0),
    "0/1, count and skewed sites": Design(counts, ["H"]),
    "a hidden class": Design(classes, ["H", "C"]),
    "four hidden numbers": Design(vectors, ["H"], runs=5),
    "noise sites": Design(noise_sites, ["H", "UX", "UY"]),
    "two hidden causes with proxies": Design(market, ["taste", "quality"], runs=5),
    "three hidden classes": Design(school, ["kind"]),
}
UNSEEN = {
    "clinic (6 sites)": Design(clinic, ["frailty"], 1.0, 3.0),
    "farm (7 sites)": Design(farm, ["soil", "skill"]),
    "shop (6 sites)": Design(shop, ["interest"]),
}


def network(inputs, outputs=1, bend=nn.Tanh):
    return nn.Sequential(nn.Linear(inputs, 32), bend(), nn.Linear(32, 32), bend(), nn.Linear(32, outputs))


def applied(module, *columns):
    return module(torch.stack(columns, -1)).squeeze(-1)


def non_additive(p, module=None):
    a, h = standard("A", "H")
    x = sample("X", Normal(p("a", 1.5) * a + p("hx", 1.0) * h, scale(p, "sx", 0.5)))
    mean = softplus(x + 1.5 * h) + x.sin() if module is None else applied(module, x, h)
    sample("Y", Normal(mean, scale(p, "sy", 0.3)))


def scaling_instrument():
    """The design of Holovchak, Saengkyongam, Meinshausen and Shen (2025), section 5.4."""
    a, (h, e, f) = sample("A", dist.Uniform(-3.0, 3.0)), (sample(name, dist.Uniform(-1.0, 1.0)) for name in "HEF")
    x = pyro.deterministic("X", a * (3 * h + e) / 2)
    pyro.deterministic("Y", softplus(2 * x - 3 * h + f) / 2)


def two_generators(of_x, of_y):
    a, h, e, f = standard("A", "H", "E", "F")
    x = pyro.deterministic("X", applied(of_x, a, h, e))
    pyro.deterministic("Y", applied(of_y, x, h, f))


def two_networks(of_x, of_y):
    """Each gives a mean and a scale."""
    a, h = standard("A", "H")
    mean, spread = of_x(torch.stack([a, h], -1)).unbind(-1)
    mean, spread = of_y(torch.stack([sample("X", Normal(mean, softplus(spread) + 0.01)), h], -1)).unbind(-1)
    sample("Y", Normal(mean, softplus(spread) + 0.01))


def two_wide_generators(of_x, of_y):
    """As the authors' method has it: several noise inputs, some of them shared."""
    a, (h, e, f) = (
        sample("A", Normal(0.0, 1.0)),
        (sample(name, Normal(0.0, 1.0).expand([4]).to_event(1)) for name in "HEF"),
    )
    x = pyro.deterministic("X", of_x(torch.cat([a[..., None], h, e], -1)).squeeze(-1))
    pyro.deterministic("Y", of_y(torch.cat([x[..., None], h, f], -1)).squeeze(-1))
