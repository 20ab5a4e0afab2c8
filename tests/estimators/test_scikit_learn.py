import numpy as np
import pytest
import sklearn
from contract_cases import CASES, FIRST, SECOND, survey
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, LeaveOneGroupOut
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import pyro_invariance as inv

WITH_CONTROLS = [name for name, case in CASES.items() if "controls" in case.roles]


@pytest.fixture
def routing():
    with sklearn.config_context(enable_metadata_routing=True):
        yield


@pytest.mark.usefixtures("routing")
@pytest.mark.parametrize("name", [*WITH_CONTROLS, "NILE", "InvariantSets"])
def test_a_search_over_a_pipeline_routes_the_metadata(name):
    case = CASES[name]
    metadata = case.arguments()
    expected = case.predict(case.fit(clone(case.model), metadata), metadata)
    X, y = metadata.pop("X"), metadata.pop("y")
    if "controls" in metadata:
        X, metadata["controls"] = X.join(metadata["controls"]), ["w"]
    pipeline = make_pipeline(StandardScaler().set_output(transform="pandas"), clone(case.model))
    grid = {f"{type(case.model).__name__.lower()}__missing": ["raise", "drop"]}
    search = GridSearchCV(pipeline, grid, scoring=inv.worst_environment_scorer(), cv=2, error_score="raise")
    search.fit(X, y, **metadata | {"environments": case.table["site"]})
    np.testing.assert_allclose(search.predict(X), expected, atol=1e-2)
    assert -y.var() < search.best_score_ < 0


@pytest.mark.usefixtures("routing")
def test_the_worst_environment_selects_a_robust_model_where_the_mean_does_not(rng):
    environments = rng.choice(7, 20_000, p=[0.01, 0.04, 0.2, 0.5, 0.2, 0.04, 0.01])
    a, (h, e) = environments - 3.0, rng.normal(size=(2, 20_000))
    X, y = (a + h)[:, None], a + 3 * h + e
    chosen = []
    for scoring in ("r2", inv.worst_environment_scorer()):
        search = GridSearchCV(inv.AnchorRegression(1.0), {"gamma": [1.0, 10.0]}, scoring=scoring)
        chosen.append(search.fit(X, y, instruments=a, environments=environments).best_params_["gamma"])
    assert chosen == [1.0, 10.0]


def test_it_also_works_without_routing():
    table = survey()
    search = GridSearchCV(inv.PULSE(), {"alpha": [0.05, 0.2]}, scoring="neg_mean_squared_error", cv=LeaveOneGroupOut())
    search.fit(
        table[[FIRST, "w"]],
        table["confounded"] + table[SECOND],
        groups=table["action"],
        instruments=table["a"],
        controls="w",
    )
    assert search.best_estimator_.control_coef_ == pytest.approx([1], abs=0.15)


@pytest.mark.parametrize("name", WITH_CONTROLS)
def test_controls_can_be_named_among_unnamed_columns(name):
    case = CASES[name]
    arguments = case.arguments()
    expected = case.predict(case.fit(clone(case.model), arguments), arguments)
    np.testing.assert_allclose(case.fit(clone(case.model), arguments).predict(case.table), expected)
    X = case.table[[FIRST, "w", SECOND]].to_numpy()
    model = case.fit(clone(case.model), arguments | {"X": X, "controls": ["x1"]})
    np.testing.assert_allclose(model.predict(X), expected)
    np.testing.assert_allclose(model.predict(X[:, [0, 2]], X[:, 1]), expected)
    assert model.n_features_in_ == 2
    assert list(getattr(model, "coef_names_", ["x0", "x2"])) == ["x0", "x2"]


@pytest.mark.parametrize(
    ("controls", "cause"), [(["W"], "no column of X 'W'. Did you mean 'w'"), (["w", FIRST], "every")]
)
def test_wrong_names_of_controls_are_refused(controls, cause):
    table = survey()
    with pytest.raises(ValueError, match=cause):
        inv.PULSE().fit(table[[FIRST, "w"]], table["confounded"], table["a"], controls)
