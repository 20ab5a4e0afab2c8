import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pyro
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from matplotlib.text import Annotation
from pyro.distributions import Normal
from sklearn.linear_model import LinearRegression

import pyro_invariance as inv
from pyro_invariance.report.graph import plot_nodes_and_edges

INF = np.inf
TEXT = "$x_$ <b>"  # drawing fails if this is read as mathematics


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def confounded():
    a, h = pyro.sample("A", Normal(0.0, 1.0)), pyro.sample("H", Normal(0.0, 1.0))
    x = pyro.sample(TEXT, Normal(a + h, 1.0))
    pyro.sample("Y", Normal(x + h, 1.0))


def risk_of(*values):
    return inv.Risk(np.array(values), np.zeros(len(values)), [{}] * len(values))


def nodes(ax):
    return {text.get_text(): text for text in ax.texts if not isinstance(text, Annotation)}


def arrow_heads(ax):
    names = {text.get_position(): name for name, text in nodes(ax).items()}
    return sorted(names[tuple(text.xy)] for text in ax.texts if isinstance(text, Annotation))


def means(ax):
    return ax.containers[0].lines[0].get_xydata().astype(float).T


def deciles(ax):
    return [line.get_ydata() for line in ax.lines if line.get_color() == "tab:orange"]


@pytest.mark.parametrize(
    "draw",
    [
        lambda **ax: inv.plot_graph(inv.SCM(confounded), **ax),
        lambda **ax: inv.plot_residuals(np.arange(8.0), {TEXT: [TEXT, "b"] * 4}, **ax),
        lambda **ax: inv.plot_conf_sets({TEXT: [(0, 1)]}, xlabel=TEXT, **ax),
        lambda **ax: inv.plot_risk([0, 1], {TEXT: risk_of(1, 2)}, xlabel=TEXT, **ax),
    ],
)
def test_a_figure_uses_the_given_axes_and_keeps_text_as_text(draw):
    ax = Figure().subplots()
    assert draw(ax=ax) is ax
    assert not plt.get_fignums()
    draw().figure.canvas.draw()


def test_the_graph_shows_hidden_and_intervened_sites():
    scm = inv.SCM(confounded, hidden="H")
    assert arrow_heads(inv.plot_graph(scm)) == [TEXT, TEXT, "Y", "Y"]
    for cut in (scm.do({TEXT: 1.0}), inv.SCM(pyro.poutine.do(confounded, {TEXT: torch.tensor(1.0)}), hidden="H")):
        ax = inv.plot_graph(cut)
        boxes = {name: text.get_bbox_patch() for name, text in nodes(ax).items()}
        assert arrow_heads(ax) == ["Y", "Y"]
        assert [name for name, box in boxes.items() if box.get_linestyle() == "--"] == ["H"]
        assert boxes["A"].get_facecolor() == boxes["Y"].get_facecolor() != boxes[TEXT].get_facecolor()


@given(st.sets(st.tuples(st.sampled_from("abcdef"), st.sampled_from("abcdef"))), st.booleans())
def test_any_graph_has_one_place_per_node_and_one_arrow_per_edge(edges, acyclic):
    edges = sorted(edge for edge in edges if edge[0] > edge[1] or not acyclic)
    parents = {name: [parent for parent, child in edges if child == name] for name in "abcdef"}
    ax = plot_nodes_and_edges(parents, (), (), Figure().subplots())
    places = {name: text.get_position() for name, text in nodes(ax).items()}
    assert len(set(places.values())) == 6
    assert arrow_heads(ax) == sorted(child for _, child in edges)
    assert not acyclic or all(places[parent][0] < places[child][0] for parent, child in edges)


def test_a_long_edge_goes_round_the_nodes_on_its_way():
    ax = plot_nodes_and_edges({"a": [], "b": ["a"], "c": ["a", "b"]}, (), (), None)
    corner = ax.patches[0].get_path().vertices[2]
    assert abs(corner - nodes(ax)["b"].get_position()).tolist() == [0, 1]


def test_residuals_show_a_trend_and_a_spread_from_all_rows(rng):
    a, noise = rng.uniform(1, 3, 50_000), rng.normal(size=50_000)
    ax = inv.plot_residuals(a + a * noise, {"other": noise, "a": a}, instrument="a")
    centres, heights = means(ax)
    assert heights == pytest.approx(centres, abs=0.15)
    assert np.array(deciles(ax)) == pytest.approx(np.outer([1 - 1.28, 1 + 1.28], centres), abs=0.25)
    assert len(ax.lines[0].get_xdata()) == 2000


@pytest.mark.parametrize("kind", [dict, pd.DataFrame, pl.DataFrame])
def test_residuals_by_label(kind):
    table = kind({"site": ["south", "north", "south", "north", "south", "west", None]})
    ax = inv.plot_residuals(torch.tensor([1.0, 5, 2, 7, 3, 9, 0], requires_grad=True), table, missing="drop")
    shown = dict(zip((label.get_text() for label in ax.get_xticklabels()), means(ax)[1], strict=True))
    assert shown == {"north": 6, "south": 2, "west": 9}


@pytest.mark.parametrize("sign", [1, -1])
def test_a_heap_of_zeros_gets_a_bin_of_its_own(rng, sign):
    a = sign * rng.normal(size=5000).clip(min=0)
    centres, heights = means(inv.plot_residuals(1.0 * (a == 0), a))
    assert heights.tolist() == (centres == 0).tolist()


def test_an_outlier_does_not_flatten_the_residuals(rng):
    a, residual = rng.normal(size=(2, 1000))
    residual[0] = 100
    assert inv.plot_residuals(residual, a).get_ylim()[1] < 10


@pytest.mark.parametrize(
    ("intervals", "arrows"),
    [
        ([(1, 2)], []),
        (np.array([1.0, 2.0]), []),
        ([(1, 1)], []),
        ([(1, 2), (3, 4)], []),
        ([(-INF, 1), (2, INF)], ["<", ">"]),
        ([(1e9, INF)], [">"]),
        ([(-INF, INF)], ["<", ">"]),
        ([], []),
    ],
)
def test_every_shape_of_confidence_set(intervals, arrows):
    ax = inv.plot_conf_sets({"set": intervals})
    ends, (left, right) = np.ravel(intervals), ax.get_xlim()
    drawn = np.ravel([line.get_xdata() for line in ax.lines if line.get_linewidth() > 2])
    assert drawn[np.isfinite(ends)].tolist() == ends[np.isfinite(ends)].tolist()
    assert ((left < drawn) & (drawn < right)).all()
    assert [line.get_marker() for line in ax.lines if line.get_marker() in ("<", ">")] == arrows
    assert bool(ax.texts) == (len(ends) == 0)


def test_an_estimate_outside_its_set_is_in_view():
    ax = inv.plot_conf_sets({"a": [(0, 1)], "b": []}, estimates={"b": np.array([7.0])})
    assert [line.get_xydata().tolist() for line in ax.lines if line.get_marker() == "o"] == [[[7, 1]]]
    assert ax.get_xlim()[1] > 7


def test_one_huge_risk_does_not_hide_the_others():
    assert inv.plot_risk([0, 1], {"a": risk_of(1, 2), "b": risk_of(1, 5)}).get_ylim()[0] == 0
    assert inv.plot_risk([0, 1], {"a": risk_of(1, 2), "b": risk_of(1, 500)}).get_yscale() == "log"


def test_the_trade_off_marks_the_ordinary_and_the_returned_fit(rng):
    a, h, noise = rng.normal(size=(3, 500))
    x, y = a + h, a + 3 * h + noise
    marks = {line.get_label(): line.get_xydata()[0] for line in inv.PULSE().fit(x, y, a).plot().lines}
    assert marks["ordinary fit"][0] == pytest.approx(np.var(y - np.polyval(np.polyfit(x, y, 1), x)))
    assert marks["returned"][1] == pytest.approx(0.05)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: inv.plot_graph(confounded), "must be an SCM"),
        (lambda: inv.plot_residuals(np.ones((9, 9)), range(9)), "one numeric column"),
        (lambda: inv.plot_residuals(range(9), range(8)), "9 rows"),
        (lambda: inv.plot_residuals(range(9), {"dose": range(9)}, instrument="dos"), "Did you mean 'dose'"),
        (lambda: inv.plot_residuals(range(99), [f"site {n}" for n in range(99)]), "99 categories"),
        (lambda: inv.plot_conf_sets([(0, 1)]), "must be a dict"),
        (lambda: inv.plot_conf_sets({"a": [(1, 0)]}), "low <= high"),
        (lambda: inv.plot_conf_sets({"a": [(0, np.nan)]}), "low <= high"),
        (lambda: inv.plot_conf_sets({"a": inv.PULSE()}), "low <= high"),
        (lambda: inv.plot_conf_sets({1: []}, estimates={2: 0.0}), "no set '2'"),
        (lambda: inv.plot_risk([0], risk_of(1)), "must be a dict"),
        (lambda: inv.plot_risk([0], {"a": risk_of(1, 2)}), "one strength for each"),
    ],
)
def test_bad_input_is_refused_before_a_figure_opens(draw, message):
    with pytest.raises(ValueError, match=message):
        draw()
    assert not plt.get_fignums()


def test_the_graph_marks_interventions_in_a_model_that_solves_its_equations():
    scm = inv.zoo.LinearSCM.random(2, 1, cyclic=True, seed=0).scm().do({"A1": 1.0})
    assert nodes(inv.plot_graph(scm))["A1"].get_bbox_patch().get_linewidth() == 2


@pytest.mark.parametrize("regressor", [None, LinearRegression()])
def test_sets_are_shown_with_their_errors(regressor):
    data = inv.SCM(inv.zoo.stable_blanket()).sample(600, seed=0)
    ax = inv.InvariantSets(regressor).fit({name: data[name] for name in ("X1", "X2")}, data["Y"], data["E"]).plot()
    names, errors = ([label.get_text() for label in own.get_yticklabels()] for own in (ax, *ax.child_axes))
    assert float(errors[names.index("{}")]) == pytest.approx(float(data["Y"].var()), rel=0.01)
    assert float(errors[names.index("{X1, X2}")]) == pytest.approx(1, abs=0.15)
