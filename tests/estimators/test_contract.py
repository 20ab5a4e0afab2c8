"""What every estimator promises."""

import io
import pickle
import random
import struct
import subprocess
import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyro
import pytest
import torch
from contract_cases import CASES, FIRST, SECOND
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import NotFittedError

import pyro_invariance as inv


def cases(*without):
    return pytest.mark.parametrize(
        "case", [pytest.param(c, id=name) for name, c in CASES.items() if name not in without]
    )


every = cases()
with_separate_arguments = cases("CausalKinetiX")


def outcome(case, arguments=None, **settings):
    arguments = arguments or case.arguments()
    return np.asarray(case.predict(case.fit(clone(case.model).set_params(**settings), arguments), arguments))


def assert_same(case, result, expected):
    np.testing.assert_allclose(result, expected, atol=case.tolerance * np.nanstd(expected))


def test_no_estimator_is_left_out():
    exported = (getattr(inv, name) for name in inv.__all__)
    estimators = {one for one in exported if isinstance(one, type) and issubclass(one, BaseEstimator)}
    assert estimators == {type(case.model) for case in CASES.values()}


@every
def test_a_refit_starts_afresh_and_leaves_the_settings(case):
    model, arguments = clone(case.model), case.arguments()
    with pytest.raises(NotFittedError):
        case.predict(model, arguments)
    assert case.fit(model, case.arguments(case.table.iloc[len(case.table) // 4 :])) is model
    np.testing.assert_array_equal(case.predict(case.fit(model, arguments), arguments), outcome(case))
    assert model.get_params() == case.model.get_params()
    assert model.status_ in ("invariant", "unconstrained", "validated", "fixed")
    with pytest.raises(ValueError, match="missing"):
        case.fit(model.set_params(missing="guess"), arguments)
    with pytest.raises(NotFittedError):
        case.predict(model, arguments)


def test_pickles_work_in_a_new_process():
    jobs = [
        (case.fit(clone(case.model), case.arguments()), {role: case.arguments()[role] for role in case.predicts_from})
        for case in CASES.values()
    ]
    script = (
        "import pickle, sys; jobs = pickle.load(sys.stdin.buffer);"
        "pickle.dump([(model.predict(**rows), str(model.summary())) for model, rows in jobs], sys.stdout.buffer)"
    )
    done = subprocess.run([sys.executable, "-c", script], input=pickle.dumps(jobs), stdout=subprocess.PIPE, check=True)
    for (model, rows), (prediction, summary) in zip(jobs, pickle.loads(done.stdout), strict=True):
        np.testing.assert_allclose(prediction, model.predict(**rows))
        assert summary == model.summary()


@every
def test_a_saved_fit_opens_whole(case, tmp_path):
    model, arguments = case.fit(clone(case.model), case.arguments()), case.arguments()
    inv.save(model, tmp_path / "fit")
    loaded = inv.load(tmp_path / "fit")
    np.testing.assert_allclose(case.predict(loaded, arguments), case.predict(model, arguments), atol=1e-12)
    assert (type(loaded), loaded.summary(), vars(loaded).keys()) == (type(model), model.summary(), vars(model).keys())
    stored, cells = (tmp_path / "fit").read_bytes(), case.table.select_dtypes(float)
    found = cells.map(
        lambda cell: bool(cell % 1) and (struct.pack("d", cell) in stored or repr(cell).encode() in stored)
    )
    assert found.sum().max() <= 3 and found.sum(axis=1).max() <= 2


@every
def test_a_pickle_holds_no_rows(case):
    model = case.fit(clone(case.model), case.arguments())
    if hasattr(model, "effect"):
        model.effect(*[case.arguments()["X"]] * 2)
    stored, cells = pickle.dumps(model), case.table.select_dtypes(float)
    # Python pickles its own floats with the most significant byte first.
    found = cells.map(lambda cell: bool(cell % 1) and any(struct.pack(f"{o}d", cell) in stored for o in "<>"))
    assert found.sum().max() <= 3  # a column's median and its ends
    assert found.sum(axis=1).max() <= 2


def is_numeric(data):
    return np.asarray(data).dtype != object


def read_only(data):
    array = np.array(data)
    array.flags.writeable = False
    return array


NAMED = {
    "polars": pl.from_pandas,
    "arrow": lambda data: pa.table(data) if data.ndim == 2 else pa.chunked_array([pa.array(data)]),
    "dict": lambda data: data.to_dict("list") if data.ndim == 2 else data.tolist(),
    "categories": lambda data: (
        data.apply(lambda c: c if is_numeric(c) else c.astype("category")) if data.ndim == 2 else data
    ),
    "nullable": lambda data: data.convert_dtypes(),
}
UNNAMED = {
    "array": read_only,
    "lists": lambda data: data.to_numpy().tolist(),
    "tensor": lambda data: torch.tensor(data.to_numpy()) if is_numeric(data) else data,
}


@every
@pytest.mark.parametrize("kind", NAMED)
def test_tables_of_every_kind_agree(case, kind):
    assert_same(
        case, outcome(case, {role: NAMED[kind](data) for role, data in case.arguments().items()}), outcome(case)
    )


@with_separate_arguments
@pytest.mark.parametrize("kind", UNNAMED)
def test_arrays_of_every_kind_agree_and_are_answered_in_kind(case, kind):
    arguments = {role: UNNAMED[kind](data) for role, data in case.arguments().items()}
    prediction = case.predict(case.fit(clone(case.model), arguments), arguments)
    assert type(prediction) is (torch.Tensor if kind == "tensor" else np.ndarray)
    assert_same(case, prediction, outcome(case))


@every
def test_the_order_of_rows_and_columns_does_not_matter(case):
    order = np.random.default_rng(0).permutation(len(case.table))
    shuffled = {r: d.iloc[:, ::-1] if d.ndim == 2 else d for r, d in case.arguments(case.table.iloc[order]).items()}
    assert_same(case, case.predict(case.fit(clone(case.model), shuffled), case.arguments()), outcome(case))


@every
def test_units_and_offsets_do_not_matter(case):
    table, response = case.table.copy(), case.roles.get("y") or case.roles.get("rewards", "y")
    offset = 0 if "data" in case.roles else 500  # concentrations have a true zero
    for column, unit in {FIRST: 1e5, SECOND: 1e-4, "a": 1e3, "w": 1e-2, response: 8}.items():
        if column in table:
            table[column] = unit * (table[column] + offset)
    result = outcome(case, case.arguments(table))
    assert_same(case, result if "actions" in case.roles else result / 8 - offset, outcome(case))


def global_state():
    generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()  # noqa: NPY002
    settings = torch.get_default_dtype(), torch.get_num_threads(), torch.is_grad_enabled(), pyro.settings.get()
    return generators, settings, list(pyro.get_param_store()), np.geterr()


@every
def test_inputs_and_global_state_are_untouched(case):
    arguments, before = case.arguments(), global_state()
    model = case.fit(clone(case.model), arguments)
    case.predict(model, arguments)
    model.summary()
    assert global_state() == before
    assert all(data.equals(case.table[case.roles[role]]) for role, data in arguments.items())


@every
def test_names_stay_text(case):
    model = case.fit(clone(case.model), case.arguments())
    assert FIRST in model.summary()
    assert "&lt;b&gt;" in model.summary()._repr_html_()
    assert "<b>" not in model.summary()._repr_html_()
    given = plt.subplots()[1]
    assert model.plot(ax=given) is given
    given.figure.canvas.draw()  # "$x_$" is a syntax error as mathematics
    plt.close("all")


def with_cell(value):
    def change(table):
        column = table[SECOND].astype(type(value) if isinstance(value, float) else object)
        return table.assign(**{SECOND: column.mask(table.index == 3, value)})

    return change


FLAWS = {
    "missing": with_cell(np.nan),
    "infinite": with_cell(np.inf),
    "decimal commas": lambda table: table.assign(**{SECOND: table[SECOND].map(lambda v: f"{v:.3f}".replace(".", ","))}),
    "a word among numbers": with_cell("n/a"),
    "dates": lambda table: table.assign(**{SECOND: pd.date_range("2020-01-01", periods=len(table))}),
    "repeated name": lambda table: pd.concat([table, table[SECOND]], axis=1),
}


@every
@pytest.mark.parametrize("flaw", FLAWS)
def test_a_flawed_column_is_named(case, flaw):
    with pytest.raises(ValueError, match=rf"{next(iter(case.roles))}\b.*'\$x_\$'"):
        outcome(case, case.arguments(FLAWS[flaw](case.table)))


@every
def test_incomplete_rows_can_be_dropped(case):
    model = case.fit(clone(case.model).set_params(missing="drop"), case.arguments(FLAWS["missing"](case.table)))
    expected = case.fit(clone(case.model), case.arguments(case.table.drop(index=3)))
    assert model.n_dropped_ == 1
    assert "1 dropped" in model.summary()
    assert_same(case, case.predict(model, case.arguments()), case.predict(expected, case.arguments()))


@with_separate_arguments
def test_arguments_that_do_not_belong_together_are_refused(case):
    arguments = case.arguments()
    X, source = arguments["X"], "instruments" if "instruments" in arguments else "environments"
    for change, cause in [
        ({"X": X.to_numpy()[1:]}, "X has 599 rows"),
        ({"X": X.iloc[::-1]}, "indexes of X"),
        ({source: np.ones(len(X))}, f"{source} (is|are) constant"),
        (case.arguments(case.table.iloc[:3]), "Too few rows"),
    ]:
        with pytest.raises(ValueError, match=cause):
            outcome(case, arguments | change)


@cases("CausalKinetiX", "InvariantPolicy", "HSICX, network", "ShiftRobustRegressor", "ShiftRobustClassifier")
def test_collinear_predictors_are_named(case):
    arguments = case.arguments()
    with pytest.raises(ValueError, match=r"collinear.*twice"):
        outcome(case, arguments | {"X": arguments["X"].assign(twice=2 * arguments["X"][FIRST])})


@with_separate_arguments
@pytest.mark.filterwarnings("ignore::pyro_invariance.NotIdentifiedWarning")
def test_new_rows_must_have_the_fitted_columns_and_categories(case):
    arguments = case.arguments()
    X = arguments["X"].assign(kind=np.where(case.table["a"].abs() > 0.7, "far", "near"))
    model = case.fit(clone(case.model), arguments | {"X": X})
    with pytest.raises(ValueError, match="'kind' has the unseen categories 'new'"):
        case.predict(model, arguments | {"X": X.assign(kind="new")})
    with pytest.raises(ValueError, match="lacks the columns 'kind'"):
        case.predict(model, arguments)


def respelt(change):
    """The text of a file in which every other label is written differently."""

    def write(table):
        labels = "site" if "site" in table else "experiment"
        return table.assign(**{labels: table[labels].mask(table.index % 2 == 0, table[labels].map(change))}).to_csv(
            index=False
        )

    return write


# How a file was saved; and what the error must name, unless it gives the clean result.
FILES = {
    "windows": (lambda table: "\ufeff" + table.to_csv(index=False, lineterminator="\r\n"), None),
    "padded labels": (respelt(" {}\u00a0".format), None),
    "mixed case": (respelt(str.upper), "'(site|experiment)' has the labels"),
    "empty rows": (lambda table: table.to_csv(index=False) + "," * (table.shape[1] - 1) + "\n", "missing.*column"),
    "decimal commas": (lambda table: table.to_csv(index=False, decimal=","), "column .* holds numbers"),
}


@every
@pytest.mark.parametrize("read", [pd.read_csv, pl.read_csv], ids=["pandas", "polars"])
@pytest.mark.parametrize("file", FILES)
def test_files_as_people_save_them(case, read, file):
    write, cause = FILES[file]
    table = read(io.BytesIO(write(case.table).encode()))
    arguments = {role: table[columns] for role, columns in case.roles.items()}
    if cause is None:
        assert_same(case, outcome(case, arguments), outcome(case))
    else:
        with pytest.raises(ValueError, match=cause):
            outcome(case, arguments)
