"""Columns that could be read as something else give the same result as clean ones, or an error."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from contract_cases import CASES
from helpers import confounded_rows
from sklearn.base import clone

import pyro_invariance as inv

LONG = 20240101000000001
SPELLINGS = {
    "array": lambda codes: codes + LONG,
    "tensor": lambda codes: torch.tensor(codes + LONG),
    "unsigned": lambda codes: codes.astype(np.uint64) + np.uint64(2**63),
    "list": lambda codes: [10**25 + int(code) for code in codes],
    "pandas": lambda codes: pd.Series(codes + LONG),
    "nullable": lambda codes: pd.Series(codes + LONG, dtype="Int64"),
    "polars": lambda codes: pl.Series(codes + LONG),
}
x, y, a = confounded_rows(600)
JOBS = {
    "clusters": lambda spell: inv.KClass().fit(x, y, a, clusters=spell(np.arange(600) % 50)).std_errors_,
    "penalty": lambda spell: inv.MomentPenalty().test(y - 2 * x, a, clusters=spell(np.arange(600) % 50)).p_value,
    "environments": lambda spell: inv.worst_environment_error(y, x, spell(np.arange(600) % 3)),
    "series": lambda spell: (
        inv.TimeSeriesIV("conditional", effect_lag=0).fit(x, y, a, series=spell(np.arange(600) // 100)).coef_
    ),
}


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_long_integer_labels_stay_apart(job, spelling):
    assert JOBS[job](SPELLINGS[spelling]) == pytest.approx(JOBS[job](lambda codes: codes))


def test_long_labels_stay_apart_beside_gaps_and_other_columns():
    def with_gap(codes):
        return pd.Series(codes, dtype="Int64").mask(np.arange(600) == 0)

    errors = [
        inv.KClass(missing="drop").fit(x, y, a, clusters=with_gap(np.arange(600) % 50 + k)).std_errors_
        for k in (0, LONG)
    ]
    assert errors[0] == pytest.approx(errors[1])
    table = pd.DataFrame({"site": np.arange(600) % 3 + LONG, "dose": 0.5})
    assert inv.worst_environment_error(y, x, table) == pytest.approx(JOBS["environments"](lambda codes: codes))
    case = CASES["CausalKinetiX"]
    runs = case.table.assign(experiment=case.table["experiment"].str[1].astype(int) + LONG)
    assert list(clone(case.model).fit(runs, "y").models_[0].experiment_scores) == [LONG + k for k in range(4)]


@pytest.mark.parametrize(("start", "dtype"), [(LONG, np.float64), (2**24, np.float32)])
def test_labels_that_were_rounded_already_are_refused(start, dtype):
    with pytest.raises(ValueError, match="may have rounded"):
        inv.KClass().fit(x, y, a, clusters=(np.arange(600) % 50 + start).astype(dtype))


@pytest.mark.parametrize(
    "form",
    [
        "{:.2f} km",
        "{:.0f}kg",
        "¥{:.0f}",
        "₹ {:,.0f}",
        "USD {:.0f}",
        "R$ {:.2f}",
        "{:.1f} °C",
        "{:.1f} mg/dL",
        "pH {:.1f}",
    ],
)
def test_numbers_with_a_unit_are_refused(form):
    with pytest.raises(ValueError, match="text that holds numbers"):
        inv.KClass().fit(x, y, [form.format(2000 + 100 * value) for value in a])


@pytest.mark.parametrize(
    "form", ["%Y-%m-%d", "%d/%m/%Y", "%d.%m.%y", "%Y-%m-%dT%H:%M:%SZ", "%d %b %Y", "%B %d, %Y", "%H:%M"]
)
def test_dates_as_text_are_refused(form):
    dates = pd.Timestamp("2024-06-01") + pd.to_timedelta(100 * a, unit="D")
    with pytest.raises(ValueError, match="dates or times"):
        inv.KClass().fit(x, y, list(dates.strftime(form)))


@pytest.mark.parametrize(
    "labels",
    [
        ("site 1", "site 2", "site 3"),
        ("1st", "2nd", "3rd"),
        ("5A", "5B", "6A"),
        ("18-24", "25-34", "35+"),
        ("Q1", "Q2", "Q3"),
    ],
)
def test_labels_with_digits_are_labels(labels):
    codes = np.digitize(a, [-0.5, 0.5])
    fits = [inv.KClass().fit(x, y, column) for column in (np.array(labels)[codes], pd.Categorical(codes))]
    assert fits[0].coef_ == pytest.approx(fits[1].coef_)


table = pd.DataFrame({"x": x, "y": y, "a": a})
shuffled = table.sample(frac=1, random_state=0)
PAIRINGS = {
    "penalty": lambda other: inv.HSICPenalty()(other["y"], table["a"]),
    "test": lambda other: inv.KernelMomentPenalty().test(other["y"], table["a"]),
    "bound": lambda other: inv.MomentPenalty().bind(table["a"])(other["y"]),
    "bound test": lambda other: inv.MomentPenalty().bind(a, table["x"]).test(other["y"]),
    "minibatch": lambda other: inv.MomentPenalty().bind(table["a"])(other["y"][:50], rows=slice(50)),
    "effect": lambda other: inv.HSICX("linear").fit(x, y, a).effect(table[["x"]], other[["x"]] + 1),
    "support": lambda other: inv.NILE().fit(x, y, a).outside_support(table["x"], instruments=other["a"]),
    "hsic": lambda other: inv.hsic_test(other["y"], table["a"]),
    "score": lambda other: inv.worst_environment_error(table["y"], other["x"], a > 0),
}


@pytest.mark.parametrize("name", PAIRINGS)
def test_every_entry_point_checks_pandas_indexes(name):
    PAIRINGS[name](table)
    with pytest.raises(ValueError, match="indexes"):
        PAIRINGS[name](shuffled)


def test_an_identifier_among_a_networks_controls_is_refused():
    with pytest.raises(ValueError, match="identifier"):
        inv.HSICX().fit(x, y, a, {"customer": [f"c{row}" for row in range(600)]})
