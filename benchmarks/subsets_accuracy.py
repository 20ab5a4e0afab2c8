"""Level, power, risk and regret of the methods that compare environments. Name "sets", "gof" or "policy"."""

import argparse
import warnings

import causalicp
import numpy as np
from scipy import stats
from sklearn.ensemble import RandomForestRegressor
from sklearn.model_selection import cross_val_predict
from timing import header, row

import pyro_invariance as inv

SEED = 2718
LARGE_SHIFT = {"E": 0, "X1": lambda x: x - 3, "X2": lambda x: x + 3, "X3": lambda x: x - 8}


def draws(model, n, count):
    rows = inv.SCM(model).sample(n * count, SEED)
    return [{name: values[i * n : (i + 1) * n].numpy() for name, values in rows.items()} for i in range(count)]


def pick(data, names):
    return {name: data[name] for name in names}


def shares(outcomes):
    return [f"{share:.1%}" for share in np.mean(outcomes, axis=0)]


def sets():
    header("{X1, X2} rejected, 600 rows, 1,000 draws", "default test", "causalicp")
    models = {
        "invariant, Gaussian noise": inv.zoo.stable_blanket(),
        "invariant, t(3) noise": inv.zoo.stable_blanket(heavy_tails=True),
        "a slope changes sign": inv.zoo.changing_slope,
    }
    for label, model in models.items():
        outcomes = []
        for data in draws(model, 600, 1000):
            ours = inv.InvariantSets(candidates=[["X1", "X2"]]).fit(pick(data, ["X1", "X2"]), data["Y"], data["E"])
            table = np.column_stack([data["X1"], data["X2"], data["Y"]]).astype(float)
            peer = causalicp.fit([table[data["E"] == name] for name in np.unique(data["E"])], 2)
            outcomes.append([not ours.accepted_sets_, {0, 1} in peer.rejected_sets])
        row(label, *shares(outcomes))
    names, variants = ["X1", "X2", "X3", "X4", "X5"], ["default", "`fallback=1`", '`prediction="average"`']
    header("risk under a large shift, 500 draws", *variants, "best invariant set", "all predictors", "no estimate")
    for label, model in list(models.items())[:2]:
        test = inv.SCM(model).do(LARGE_SHIFT).sample(50_000, SEED + 1)
        shifted, risks = np.column_stack([test[name] for name in names]), []
        known = ({"candidates": [own], "fallback": 1} for own in (["X1", "X2", "X4"], names))
        settings = [{}, {"fallback": 1}, {"prediction": "average"}, *known]
        for data in draws(model, 600, 500):
            fits = [inv.InvariantSets(**own).fit(pick(data, names), data["Y"], data["E"]) for own in settings]
            errors = [np.nan if fit.best_set_ is None else fit.predict(shifted) - test["Y"].numpy() for fit in fits]
            risks.append([np.mean(error**2) for error in errors])
        row(label.removeprefix("invariant, "), *np.nanmean(risks, axis=0).round(3), shares(np.isnan(risks))[0])


def gof():
    header("rejected, forest of 30 trees, 600 rows", "draws", "`causal_gof`", "rank and Levene tests of the residuals")
    forest = RandomForestRegressor(30, random_state=0)
    for names, count in ((["X1", "X2"], 400), (["X1"], 50), (["X1", "X2", "X3"], 50)):
        outcomes = []
        for data in draws(inv.zoo.nonlinear_environments, 600, count):
            X = np.column_stack([data[name] for name in names])
            residual = data["Y"] - cross_val_predict(forest, X, data["Y"])
            groups = [residual[data["E"] == name] for name in range(3)]
            plain = 2 * min(stats.kruskal(*groups).pvalue, stats.levene(*groups).pvalue)
            outcomes.append([inv.causal_gof(forest, X, data["Y"], data["E"]).p_value <= 0.05, plain <= 0.05])
        row("{" + ", ".join(names) + "}", count, *shares(outcomes))


def fit_policy(log, given=True, **settings):
    arguments = pick(log, ["X1", "X2"]), log["A"], log["R"], log["E"], log["P"] if given else None
    return inv.InvariantPolicy(**settings).fit(*arguments)


def rejections(logs, **settings):
    p_values = (fit_policy(log, **settings).set_p_values_ for log in logs)
    return " / ".join(shares([[own["X2",] <= 0.05, own["X1", "X2"] <= 0.05] for own in p_values]))


def policy():
    header("{X2} / {X1, X2} rejected, 1,000 rows", "default", "estimated propensities", "resampling")
    for count in (2, 6):
        for varies in (False, True):
            logs = draws(inv.zoo.confounded_bandit(count, varies), 1000, 2000)
            rates = rejections(logs), rejections(logs[:500], given=False), rejections(logs[:200], test="resampling")
            row(f"{count} environments" + ", logger varies" * varies, *rates)
    unseen = np.random.default_rng(SEED).normal(0, 4, size=(1000, 2))
    world = inv.SCM(inv.zoo.confounded_bandit(unseen))
    contexts = pick(world.sample(50_000, SEED + 1), ["X1", "X2"])
    regrets = np.column_stack([world.do({"A": action}).sample(50_000, SEED + 1)["regret"] for action in range(3)])

    def regret(fit):
        return np.nan if fit.best_set_ is None else regrets[np.arange(len(regrets)), fit.predict(contexts)].mean()

    header("mean regret, 200 draws", "default", "`fallback=1`", "both covariates", "no estimate")
    for count in (2, 6):
        for n in (1000, 10_000):
            settings = [{}, {"fallback": 1}, {"fallback": 1, "candidates": [["X1", "X2"]]}]
            logs = draws(inv.zoo.confounded_bandit(count), n, 200)
            results = [[regret(fit_policy(log, **own)) for own in settings] for log in logs]
            row(
                f"{count} environments, {n:,} rows", *np.nanmean(results, axis=0).round(3), shares(np.isnan(results))[0]
            )


if __name__ == "__main__":
    studies = {study.__name__: study for study in (sets, gof, policy)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    warnings.simplefilter("ignore", inv.NotInvariantWarning)
    warnings.simplefilter("ignore", inv.LowPowerWarning)
    studies[parser.parse_args().study]()
