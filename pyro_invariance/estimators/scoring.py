"""Comparing models by their worst environment. The mean error, or R^2, would only ever select least squares."""

from __future__ import annotations

from typing import Any

from pyro_invariance.inputs.dataset import read_fit_rows
from pyro_invariance.inputs.labels import Labels, read_labels
from pyro_invariance.stats.groups import group_sums


def worst_environment_error(y: Any, prediction: Any, environments: Any = None) -> float:
    """The largest mean squared error of any environment, given one label per row.

    >>> worst_environment_error([0, 0, 0, 0], [1, 1, 1, 3], ["here", "here", "there", "there"])
    5.0
    """
    arguments = {"y": y, "prediction": prediction, "environments": read_labels(environments, "environments")}
    tables, _ = read_fit_rows(arguments, {}, None, None, min_rows=1)
    for name in ("y", "prediction"):
        if tables[name].schema.levels != (None,):
            raise ValueError(f"{name} must be one numeric column. Pass one number per row.")
    codes = Labels.of(tables["environments"]).codes
    errors = (tables["y"].values - tables["prediction"].values)[:, 0].square()
    sizes = codes.bincount()
    return float((group_sums(errors, codes, len(sizes)) / sizes).max())


def worst_environment_scorer() -> Any:
    """A scikit-learn scorer: minus :func:`worst_environment_error`, with ``environments`` routed as metadata.

    It needs ``sklearn.set_config(enable_metadata_routing=True)``.
    """
    from sklearn.metrics import make_scorer  # slow to import, and needed only here

    return make_scorer(worst_environment_error, greater_is_better=False).set_score_request(environments=True)
