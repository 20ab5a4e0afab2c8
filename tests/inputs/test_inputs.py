from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from helpers import confounded_rows

import pyro_invariance as inv

x, y, a = confounded_rows(300)
x = np.round(4 * x)
group = np.array(["low", "mid", "high"])[np.digitize(a, [-0.5, 0.5])]
flag = np.arange(300) % 2 == 0


def fit(X=x, y=y, instruments=a, controls=None, **options):
    return inv.HSICX("linear", weight=1.0, **options).fit(X, y, instruments, controls)


def read_only(values):
    values = values.copy()
    values.flags.writeable = False
    return values


COLUMNS = {
    "list": np.ndarray.tolist,
    "tensor": torch.tensor,
    "column": lambda values: values[:, None],
    "read-only": read_only,
    "reversed view": lambda values: values[::-1].copy()[::-1],
    "big-endian": lambda values: values.astype(">f8"),
    "objects": lambda values: values.astype(object),
    "decimals": lambda values: [Decimal(value) for value in values],
    "dict": lambda values: {"v": values},
    "pandas series": pd.Series,
    "pandas nullable": lambda values: pd.Series(values).convert_dtypes(),
    "pandas frame": pd.DataFrame,
    "polars series": pl.Series,
    "polars frame": lambda values: pl.DataFrame({"v": values}),
    "arrow array": pa.array,
    "arrow chunks": lambda values: pa.chunked_array([values]),
    "arrow table": lambda values: pa.table({"v": values}),
}


@pytest.mark.parametrize("kind", COLUMNS)
def test_every_container_gives_the_same_fit(kind):
    wrap = COLUMNS[kind]
    model = fit(wrap(x), wrap(y), wrap(a))
    prediction = model.predict(wrap(x))
    assert isinstance(prediction, torch.Tensor if kind == "tensor" else np.ndarray)
    np.testing.assert_allclose(prediction, fit().predict(x.astype(int)), atol=1e-9)


LABELS = {
    "list": np.ndarray.tolist,
    "padded": lambda labels: [f" {label}" if i % 2 else label for i, label in enumerate(labels)],
    "composed and decomposed": lambda labels: [label + ("\u00e9", "e\u0301")[i % 2] for i, label in enumerate(labels)],
    "pandas": pd.Series,
    "pandas categorical": lambda labels: pd.Series(pd.Categorical(labels, ["mid", "unused", "low", "high"])),
    "polars": pl.Series,
    "polars categorical": lambda labels: pl.Series(labels).cast(pl.Categorical),
    "arrow dictionary": lambda labels: pa.table({"g": pa.array(labels).dictionary_encode()}),
    "integer categories": lambda labels: pd.Series(np.unique(labels, return_inverse=True)[1], dtype="category"),
    "bare categorical": lambda labels: pd.Categorical(np.unique(labels, return_inverse=True)[1]),
    "tuples": lambda labels: pd.Series([(label, 1) for label in labels]),
}


@pytest.mark.parametrize("kind", LABELS)
def test_every_spelling_of_labels_gives_the_same_fit(kind):
    assert fit(instruments=LABELS[kind](group)).coef_ == pytest.approx(fit(instruments=group).coef_)


def test_two_values_are_one_instrument_however_they_are_coded():
    codings = [a > 0, (a > 0) * 1, np.where(a > 0, -2.5, 7), np.where(a > 0, "yes", "no")]
    assert [fit(instruments=coding).coef_[0] for coding in codings] == pytest.approx(
        [fit(instruments=a > 0).coef_[0]] * 4
    )


def test_labels_become_dummies_and_columns_are_matched_by_name():
    table = pd.DataFrame({"dose": x, "group": group, "flag": flag})
    model = fit(table)
    assert list(model.coef_names_) == ["dose", "group[low]", "group[mid]", "flag"]
    assert fit(np.column_stack([x, group == "low", group == "mid", flag])).coef_ == pytest.approx(model.coef_)
    assert fit(table.to_numpy().tolist()).coef_ == pytest.approx(model.coef_)
    some = table[table["group"] == "mid"].assign(note="1,5", when=pd.Timestamp(0))
    np.testing.assert_allclose(model.predict(some.iloc[:, ::-1]), model.predict(table)[group == "mid"])
    with pytest.raises(ValueError, match="'group' has the unseen categories 'new'"):
        model.predict(table.assign(group="new"))
    with pytest.raises(ValueError, match="lacks the columns 'flag'"):
        model.predict(table[["dose", "group"]])
    with pytest.raises(ValueError, match="has 1 columns, but 3"):
        model.predict(x)
    with pytest.raises(ValueError, match="no controls"):
        model.predict(table, x)


def gap(values, row, filler=np.nan):
    values = list(values)
    values[row] = filler
    return values


def test_dropping_removes_whole_rows_and_their_categories():
    labels = gap(gap(group, 2, None), 0, "only in a dropped row")
    model = fit(
        pd.DataFrame({"x": gap(x, 0), "g": labels}),
        gap(y, 1, np.inf),
        pl.Series(gap(a, 3, None)),
        missing="drop",
    )
    assert model.coef_ == pytest.approx(fit({"x": x[4:], "g": group[4:]}, y[4:], a[4:]).coef_)
    assert model.n_dropped_ == 4
    assert "4 dropped" in model.summary()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": {"dose": gap(x, 7)}}, r"X has missing .* 'dose' \(rows 7\).*missing=\"drop\""),
        ({"y": gap(y, 0, np.inf)}, "y has missing"),
        ({"y": np.ma.masked_less(y, 0)}, "y has missing"),
        ({"instruments": pd.Series(gap(group, 0, pd.NA), name="g")}, "instruments has missing .* 'g'"),
        ({"instruments": gap(group, 0, " ")}, "instruments has missing"),
        ({"controls": pd.Series(gap(flag, 0, None), dtype="boolean")}, "controls has missing"),
        ({"y": y[1:]}, "X has 300 rows but y has 299"),
        ({"X": {"u": x, "v": x[1:]}}, "column 'v' has 299"),
        ({"X": pd.Series(x), "y": pd.Series(y)[::-1]}, "indexes of X and y disagree"),
        (
            {"X": {"dose": [f"{value:.1f}".replace(".", ",") for value in x]}},
            "'dose' is text that holds numbers",
        ),
        ({"X": {"dose": gap(x, 0, "n/a")}}, "'dose' is text that holds numbers"),
        ({"instruments": {"g": gap(group, 0, "LOW")}}, "'g' has the labels 'LOW' and 'low'"),
        ({"X": {"day": pd.Series(pd.date_range("2020", periods=300))}}, "'day' holds dates"),
        ({"X": x + 1j}, "complex"),
        ({"X": {"u": x, "v": 3 * x + 1, "w": a}}, "collinear: column 'u', 'v' is"),
        ({"controls": {"one": np.ones(300)}}, "collinear: column 'one'"),
        ({"instruments": np.full((300, 2), 0.1)}, "instruments are constant"),
        ({"controls": 2 * a}, "constant given the controls"),
        ({"instruments": None}, "instruments is None"),
        ({"y": group}, "y must be one numeric column"),
        ({"y": np.ones(300)}, "y is constant"),
        ({"X": x[:4], "y": y[:4], "instruments": a[:4]}, "Too few rows"),
        ({"X": {"id": [f"row {i}" for i in range(300)]}}, "Too few rows"),
        ({"X": pl.LazyFrame({"x": x})}, "lazy"),
        ({"X": 3.0}, "one row per observation"),
    ],
)
def test_errors_name_the_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        fit(**arguments)


def test_predictions_are_differentiable_in_tensors():
    model, points = fit(), torch.zeros(3, requires_grad=True)
    model.predict(points).sum().backward()
    assert points.grad.tolist() == pytest.approx([model.coef_[0]] * 3)
