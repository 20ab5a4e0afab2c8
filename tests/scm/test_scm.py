import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from chirho.interventional.handlers import do as chirho_do
from helpers import confounded
from pyro import poutine
from pyro.distributions import Normal
from pyro.nn import PyroModule, PyroParam, PyroSample
from torch import nn

import pyro_invariance as inv

one_row = confounded()


def with_plate(n):
    with pyro.plate("rows", n):
        one_row()


def with_default(n=10):
    with_plate(n)


class AsModule(PyroModule):
    def __init__(self, slope=2.0):
        super().__init__()
        self.slope = PyroParam(torch.tensor(slope))

    def forward(self):
        confounded(lambda x: self.slope * x)()


class AsModuleOfN(AsModule):
    def forward(self, size):
        with pyro.plate("rows", size):
            super().forward()


SPELLINGS = [one_row, with_plate, with_default, AsModule(), AsModuleOfN()]
spellings = pytest.mark.parametrize("model", SPELLINGS)
scm = inv.SCM(one_row, hidden=["H"])


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def vector_model():
    a = pyro.sample("A", Normal(torch.zeros(3), 1.0).to_event(1))
    pyro.deterministic("total", a.sum(-1))


@spellings
def test_every_spelling_gives_the_same_draws_and_graph(model):
    other = inv.SCM(model, hidden="H")
    assert same(other.sample(50, seed=1), scm.sample(50, seed=1))
    assert other.graph == {"A": (), "H": (), "X": ("A", "H"), "Y": ("H", "X")}


def test_draws_follow_the_model():
    data = scm.sample(100_000, seed=0)
    assert list(data) == ["A", "X", "Y"]
    expected = [[1, 1, 2], [1, 3, 9], [2, 9, 34]]
    np.testing.assert_allclose(torch.stack(list(data.values())).cov(), expected, rtol=0.03)
    assert not same(scm.sample(5), scm.sample(5))
    assert not same(scm.sample(5, seed=1), scm.sample(5, seed=2))


def test_bare_do_traces_the_natural_value():
    """The behaviour of Pyro that SCM corrects; if this fails, the correction may be obsolete."""
    trace = poutine.trace(poutine.do(with_plate, {"X": 10.0})).get_trace(1000)
    assert abs(trace.nodes["X"]["value"].mean()) < 1


@spellings
def test_an_intervened_site_holds_what_its_children_saw(model):
    ours = inv.SCM(model).do({"X": 10}).sample(5000, seed=0)
    assert ours["X"].dtype == torch.float32
    assert ours["X"].tolist() == [10] * 5000
    assert ours["Y"].mean() == pytest.approx(20, abs=0.2)
    wrapped = inv.SCM(poutine.do(model, {"X": 10}))
    assert same(wrapped.sample(5000, seed=0), ours)
    assert wrapped.graph["X"] == ()
    assert wrapped.graph["Y"] == ("H", "X")


def test_a_do_inside_the_model_with_one_value_per_row():
    values = {"X": torch.arange(40.0)}

    def model(n):
        with pyro.plate("rows", n), poutine.do(data=values):
            one_row()

    assert same(inv.SCM(model).sample(40, seed=0), inv.SCM(one_row).do(values).sample(40, seed=0))
    assert list(values) == ["X"]


def test_chirho_interventions_are_seen():
    shifted = inv.SCM(chirho_do(actions={"X": lambda x: x + 5})(one_row))
    assert same(shifted.sample(30, seed=0), inv.SCM(one_row).do({"X": lambda x: x + 5}).sample(30, seed=0))


@pytest.mark.parametrize("law", [Normal(1.0, 2.0), torch.distributions.Normal(1.0, 2.0)])
def test_a_randomised_intervention_reveals_the_effect(law):
    data = scm.do({"X": law}).sample(50_000, seed=0)
    assert np.polyfit(data["X"], data["Y"], 1)[0] == pytest.approx(2, abs=0.03)
    assert data["X"].std() == pytest.approx(2, abs=0.03)


def test_shifts_and_mechanisms():
    natural = scm.sample(100, seed=0)
    shifted = scm.do({"A": lambda a: a.add_(3)}).sample(100, seed=0)
    torch.testing.assert_close(shifted["Y"], natural["Y"] + 6)
    policy = scm.do({"A": 1.5, "X": inv.Mechanism(lambda a: Normal(-a, 1e-3), parents=["A"])})
    assert policy.sample(100, seed=0)["X"].tolist() == pytest.approx([-1.5] * 100, abs=0.01)
    assert policy.graph["X"] == ("A",)
    assert scm.interventions == {}
    with pytest.raises(ValueError, match="not drawn before"):
        scm.do({"X": inv.Mechanism(abs, "Y")})


def test_noise_is_shared_even_past_rejection_samplers():
    def model():
        a = pyro.sample("A", dist.Exponential(1.0))
        pyro.sample("G", dist.Gamma(a + 0.1, 1.0))
        pyro.sample("Z", Normal(0.0, 1.0))

    base = inv.SCM(model)
    assert torch.equal(base.do({"A": dist.Uniform(5, 6)}).sample(99, seed=3)["Z"], base.sample(99, seed=3)["Z"])


@pytest.mark.parametrize("first", [scm.do({"X": 1.0}), inv.SCM(poutine.do(one_row, {"X": 1.0}))])
def test_the_later_intervention_wins_and_shifts_compose(first):
    assert first.do({"X": 5.0}).sample(2)["X"].tolist() == [5, 5]
    assert first.do({"X": lambda x: x + 2}).sample(2)["X"].tolist() == [3, 3]
    assert first.sample(2)["X"].tolist() == [1, 1]


def test_targets_that_would_change_nothing_are_refused():
    def series():
        pyro.sample("X_1", Normal(pyro.sample("X_0", Normal(0.0, 1.0)), 1.0))

    with pytest.raises(ValueError, match=r"no site 'x'\. Did you mean 'X'"):
        scm.do({"x": 1.0})
    with pytest.raises(ValueError, match="Did you mean 'X_0', 'X_1'"):
        inv.SCM(series).do({"X": 1.0})
    with pytest.raises(ValueError, match="no site 'slope'"):
        inv.SCM(AsModule()).do({"slope": 1.0})
    with pytest.raises(ValueError, match="got None"):
        scm.do({"X": None})
    with pytest.raises(ValueError, match="no site 'XX'"):
        inv.SCM(poutine.do(one_row, {"XX": 1.0}))
    with pytest.raises(ValueError, match="None"):
        inv.SCM(poutine.do(one_row, {"X": None}))
    with pytest.raises(ValueError, match="hidden: there is no site 'U'"):
        inv.SCM(one_row, hidden=["U"])


def test_values_are_broadcast_but_never_enlarge_a_site():
    assert inv.SCM(vector_model).do({"A": 1}).sample(2)["total"].tolist() == [3, 3]
    assert inv.SCM(poutine.do(vector_model, {"A": 1})).sample(2)["total"].tolist() == [3, 3]
    assert inv.SCM(vector_model).do({"A": np.array([1, 2, 4])}).sample(3)["total"].tolist() == [7, 7, 7]
    assert inv.SCM(vector_model).do({"A": Normal(0.0, 1.0)}).sample(5)["A"].unique().numel() == 15
    with pytest.raises(ValueError, match=r"shape \(5, 1\)"):
        scm.do({"X": torch.ones(5, 1)}).sample(5)


def test_values_take_the_type_of_the_site():
    def model():
        pyro.sample("D", Normal(torch.zeros((), dtype=torch.float64), 1.0))
        pyro.sample("C", dist.Categorical(torch.ones(3)))

    data = inv.SCM(model).do({"D": 0.1, "C": 2.0}).sample(1)
    assert (data["D"].item(), data["C"].dtype) == (0.1, torch.int64)
    with pytest.raises(ValueError, match="cannot hold"):
        inv.SCM(model).do({"C": 1.5}).sample(1)


def test_deterministic_sites_can_be_set_unless_the_model_ignores_them():
    def model(use=True):
        x = 2 * pyro.sample("A", Normal(0.0, 1.0))
        recorded = pyro.deterministic("X", x)
        pyro.deterministic("Y", (recorded if use else x) + 1)

    data = inv.SCM(model).do({"X": lambda x: x + 5}).sample(4, seed=0)
    torch.testing.assert_close(data["Y"], 2 * data["A"] + 6)
    assert inv.SCM(model).do({"X": 1}).graph == {"A": (), "X": (), "Y": ("X",)}
    with pytest.raises(ValueError, match="change nothing downstream"):
        inv.SCM(lambda: model(use=False)).do({"X": 1.0})


class Cycle:
    """X = Y / 2 + A and Y = X / 2, solved jointly."""

    def __init__(self, x=None):
        self.x = x

    def __call__(self):
        a = pyro.sample("A", Normal(0.0, 1.0))
        x = 4 * a / 3 if self.x is None else torch.full_like(a, self.x)
        solution = torch.stack([x, x / 2], -1)
        pyro.deterministic("X", solution[..., 0])
        pyro.deterministic("Y", solution[..., 1])

    def intervene(self, interventions):
        return Cycle(interventions["X"])


def test_a_cyclic_model_must_solve_its_equations_again():
    assert inv.SCM(Cycle()).do({"X": 10.0}).sample(2)["Y"].tolist() == [5, 5]
    with pytest.raises(ValueError, match="intervene"):
        inv.SCM(lambda: Cycle()()).do({"X": 10.0})


def test_observations_do_not_freeze_descendants():
    def observed():
        x = pyro.sample("X", Normal(0.0, 1.0))
        pyro.sample("Y", Normal(2 * x, 0.01), obs=torch.zeros(7))
        pyro.factor("ignored", x)

    for model in (observed, poutine.condition(observed, {"X": torch.tensor(0.0)})):
        data = inv.SCM(model).do({"X": 10.0}).sample(50, seed=0)
        assert list(data) == ["X", "Y"]
        assert data["Y"].mean() == pytest.approx(20, abs=0.01)


def test_replayed_rows_are_refused():
    trace = poutine.trace(with_plate).get_trace(13)
    with pytest.raises(ValueError, match="replayed"):
        inv.SCM(poutine.replay(one_row, trace=trace))


@pytest.mark.parametrize(
    ("mean", "message"),
    [
        (lambda a: nn.Linear(3, 1)(a), "squeeze"),
        (lambda a: a, "to_event"),
        (lambda a: a.sum(), "other rows"),
        (lambda a: a.sum(-1) + torch.randn(()), "once for all rows"),
        (lambda a: a[0][0], "other rows"),
        (lambda a: 1.0 if a[..., 0] > 0 else 0.0, "torch.where"),
    ],
)
def test_models_that_break_when_vectorised_are_refused(mean, message):
    def model():
        pyro.sample("Y", Normal(mean(pyro.sample("A", Normal(torch.zeros(3), 1.0).to_event(1))), 1.0))

    with pytest.raises(ValueError, match=message):
        inv.SCM(model)


def test_inner_plates_and_global_sites_have_the_rows_first():
    def one(n=None):
        a = pyro.sample("A", Normal(0.0, 1.0))
        with pyro.plate("features", 3):
            pyro.sample("X", Normal(a + torch.arange(3.0), 1e-6))

    def many(n):
        level = pyro.sample("level", Normal(0.0, 1.0))
        with pyro.plate("rows", n), pyro.plate("features", 3):
            pyro.sample("X", Normal(level, 1e-6))

    data = inv.SCM(lambda: one()).do({"A": torch.arange(3.0)}).sample(3)
    torch.testing.assert_close(data["X"], data["A"][:, None] + torch.arange(3.0))
    data = inv.SCM(many).do({"level": 4}).sample(5)
    torch.testing.assert_close(data, {"level": torch.full((5,), 4.0), "X": torch.full((5, 3), 4.0)})


def test_a_subsampled_or_fixed_row_plate_is_refused():
    def subsampled(n):
        with pyro.plate("rows", n, subsample_size=20):
            one_row()

    with pytest.raises(ValueError, match="subsample_size"):
        inv.SCM(subsampled).sample(100)
    with pytest.raises(ValueError, match="takes no argument"):
        inv.SCM(lambda: with_plate(100))


def test_graph_keeps_edges_that_tracing_or_values_alone_would_miss():
    def model():
        a = pyro.sample("A", Normal(0.0, 1.0), obs=torch.tensor(0.0))
        b = pyro.sample("B", Normal(torch.from_numpy(np.sin(a.numpy())), 1.0))
        filled = torch.zeros(b.shape)
        filled[...] = b
        c = pyro.deterministic("C", filled)
        pyro.sample("D", Normal(pyro.param("slope", torch.tensor(0.0)) * c, 1.0))

    assert inv.SCM(model).graph == {"A": (), "B": ("A",), "C": ("B",), "D": ("C",)}
    assert inv.SCM(model, graph={"D": []}).graph["D"] == ()


def test_sampling_changes_and_reads_nothing_global():
    def model(n):
        noise = torch.tensor(np.random.rand(n) + random.random())  # noqa: NPY002
        pyro.sample("X", Normal(pyro.param("mean", lambda: torch.randn(())) + noise, 1.0))

    pyro.param("mean", torch.tensor(100.0))
    before = pyro.util.get_rng_state()
    with poutine.trace() as outer, pyro.plate("outer", 4), poutine.condition(data={"X": 50.0}):
        inside = inv.SCM(model).sample(9, seed=0)
    after = pyro.util.get_rng_state()
    assert same(inside, inv.SCM(model).sample(9, seed=0))
    assert inside["X"].abs().max() < 20
    assert list(outer.trace.nodes) == ["outer"]
    assert torch.equal(before["torch"], after["torch"])
    assert before["random"] == after["random"]
    assert before["numpy"][2] == after["numpy"][2]
    assert dict(pyro.get_param_store()) == {"mean": 100}


def test_parameters_from_svi_can_be_handed_over():
    pyro.param("slope", torch.tensor(2.0))
    initialised = confounded(lambda x: pyro.param("slope", torch.tensor(0.0)) * x)
    for other in (
        inv.SCM(initialised, "H", params=pyro.get_param_store()),
        inv.SCM(confounded(lambda x: pyro.param("slope") * x), "H"),
    ):
        assert same(other.sample(9, seed=0), scm.sample(9, seed=0))


@pytest.mark.parametrize("local", [False, True])
def test_two_modules_keep_their_own_parameters(local):
    with pyro.settings.context(module_local_params=local):
        effects = [inv.SCM(AsModule(slope)).do({"X": 100}).sample(99)["Y"].mean() / 100 for slope in (1.0, -3.0)]
    assert effects == pytest.approx([1, -3], abs=0.05)


def test_a_method_of_a_pyro_module_traces_its_samples():
    class Model(PyroModule):
        @PyroSample
        def noise(self):
            return Normal(0.0, 1.0)

        def simulate(self):
            pyro.deterministic("zero", self.noise - self.noise)

    data = inv.SCM(Model().simulate).sample(5)
    assert list(data) == ["noise", "zero"]
    assert not data["zero"].any()


def test_dropout_and_batch_norm_are_off_while_simulating():
    network = nn.Sequential(nn.BatchNorm1d(1), nn.Dropout(0.5))
    through = inv.SCM(confounded(lambda x: 2 * network(x.reshape(-1, 1)).reshape(x.shape)), "H")
    expected = scm.do({"X": 3}).sample(20, seed=0)
    torch.testing.assert_close(through.do({"X": 3}).sample(20, seed=0), expected, atol=1e-3, rtol=0)
    assert all(module.training for module in network.modules())
    assert network[0].num_batches_tracked == 0


def test_threads_do_not_see_each_others_interventions():
    def draw(level):
        return scm.do({"X": level}).sample(20_000, seed=level)

    with ThreadPoolExecutor(4) as pool:
        assert all(map(same, list(pool.map(draw, range(24))), map(draw, range(24))))


@pytest.mark.parametrize("slope", [2.0, 3.0])
def test_risk_matches_its_closed_form(slope):
    risk = scm.risk(lambda X: slope * X, "Y", ["X"], [{"A": a} for a in range(4)])
    expected = np.array([(2 - slope) ** 2 * (a**2 + 1) + (5 - slope) ** 2 + 1 for a in range(4)])
    assert (abs(risk.values - expected) < 4 * risk.std_errors).all()
    assert risk.worst == max(risk.values)


@pytest.mark.parametrize("loss", [nn.L1Loss(), lambda prediction, y: (prediction - y).abs()])
def test_risk_under_another_loss(loss):
    risk = scm.risk(lambda X: 2 * X[:, 0], response="Y", predictors="X", loss=loss)
    assert risk.worst == pytest.approx((20 / np.pi) ** 0.5, rel=0.01)


def test_risk_matches_fitted_columns_by_name_and_passes_controls():
    model = inv.SCM(inv.zoo.underidentified_linear, "H")
    data = model.sample(500, seed=0)
    trainer = inv.Trainer(inv.MomentPenalty(), weight=1)
    fit = trainer.fit(nn.Linear(2, 1), {name: data[name] for name in ("X2", "X1")}, data["Y"], data["A"])
    expected = model.risk(fit.model, "Y", ["X2", "X1"]).worst
    assert model.risk(fit, "Y", ["X1", "X2"]).worst == pytest.approx(expected)
    assert model.risk(lambda X, w: fit.model(torch.cat([X, w], 1)), "Y", "X2", controls="X1").worst == expected
    controlled = trainer.fit(nn.Linear(2, 1), data["X2"], data["Y"], data["A"], data["X1"])
    assert model.risk(controlled, "Y", "X2", controls="X1").worst < 1


def test_risk_keeps_the_order_of_columns_that_were_fitted_without_names():
    def model():
        x1, x0 = pyro.sample("x1", Normal(0.0, 1.0)), pyro.sample("x0", Normal(0.0, 1.0))
        pyro.sample("Y", Normal(3 * x1 - x0, 1.0))

    data = inv.SCM(model).sample(500, seed=0)
    X = torch.stack([data["x1"], data["x0"]], 1)
    fit = inv.Trainer(inv.MomentPenalty(), weight=0).fit(nn.Linear(2, 1), X, data["Y"], data["x0"])
    assert inv.SCM(model).risk(fit, "Y", ["x1", "x0"]).worst == pytest.approx(1, abs=0.05)


def test_risk_refuses_wrong_shapes_and_nan():
    with pytest.raises(ValueError, match="one prediction per row"):
        scm.risk(lambda X: X - X[:, 0], "Y", "X", n=20)
    with pytest.raises(ValueError, match="NaN"):
        scm.risk(torch.log, "Y", "X", n=20)


def test_an_edge_through_an_assignment_is_found_while_its_weight_is_zero():
    def model():
        x = pyro.sample("X", dist.Normal(0.0, 1.0))
        pyro.sample("Y", dist.OrderedLogistic(pyro.param("b", torch.tensor(0.0)) * x, torch.tensor([-1.0, 1.0])))

    assert inv.SCM(model).graph["Y"] == ("X",)
