"""The DIGLM's accuracy with default settings, on XOR and on three UCI tables.

`--data` is the folder with magic.csv, wine-white.csv, wine-red.csv and bike-hourly.csv. Each table loses its
duplicate rows, and is then split 80/20 by the seed.
"""

from harness import options

OPTIONS = options(__doc__, ["xor", "magic", "wine", "bike"])

import numpy as np  # noqa: E402
import pandas as pd  # noqa: E402
from scipy import stats  # noqa: E402
from sklearn.ensemble import HistGradientBoostingClassifier  # noqa: E402
from sklearn.metrics import roc_auc_score  # noqa: E402

import karush as ks  # noqa: E402
from karush import flows, glm  # noqa: E402


def read(name, **how):
    if OPTIONS.data is None:
        raise SystemExit("This job needs --data.")
    return pd.read_csv(OPTIONS.data / name, **how)


def split(table, target, seed):
    table = table.drop_duplicates().sample(frac=1, random_state=seed)
    parts = table[: len(table) * 4 // 5], table[len(table) * 4 // 5 :]
    return [each for part in parts for each in (part.drop(columns=target), part[target])]


def worst_marginal(model, x):
    return max(marginal.distance for marginal in flows.diagnostics.marginals(model, x))


def xor(seed):
    points = np.random.default_rng(seed).uniform(-1, 1, (49_152, 2))
    (x, test_x), (y, test_y) = (np.split(each, [32_768]) for each in (points, points.prod(1) < 0))
    model = ks.DIGLM(flows.SplineFlow(2)).fit(x, y, density_weight=1.0, seed=seed)
    samples = model.sample(20_000, seed=seed)[0]
    return {
        "accuracy": ((model.predict(test_x) > 0.5) == test_y).mean(),
        "loss": model.loss(test_x, test_y),
        "KS": max(stats.kstest(column, "uniform", (-1, 2)).statistic for column in samples.T),
    }


def magic(seed):
    table = read("magic.csv")
    x, y, test_x, test_y = split(table.assign(**{"class": pd.factorize(table["class"])[0]}), "class", seed)
    model = ks.DIGLM(flows.SplineFlow(10)).fit(x, y, seed=seed)
    boosted = HistGradientBoostingClassifier(random_state=seed).fit(x, y)
    return {
        "AUC": roc_auc_score(test_y, model.predict(test_x)),
        "boosting's AUC": roc_auc_score(test_y, boosted.decision_function(test_x)),
        "feature NLL": -model.log_prob(test_x).mean(),
        "KS": worst_marginal(model, x),
    }


def wine(seed):
    x, y, test_x, _ = split(read("wine-white.csv", sep=";"), "quality", seed)
    model = ks.DIGLM(flows.SplineFlow(11), "gaussian").fit(x, y, seed=seed)
    red = read("wine-red.csv", sep=";").drop_duplicates()
    return {"red caught": model.is_outlier(red).mean(), "white rejected": model.is_outlier(test_x).mean()}


def bike(seed):
    table = read("bike-hourly.csv").drop(columns=["instant", "dteday", "casual", "registered"])
    x, y, test_x, test_y = split(table, "cnt", seed)
    model = ks.DIGLM(flows.SplineFlow(12), "negative_binomial").fit(x, y, seed=seed)
    # Weekday and holiday fix the working day, so the plain GLM needs a little ridge.
    one_hot = pd.get_dummies(pd.concat([x, test_x]), columns=x.columns[:8], drop_first=True, dtype=float)
    plain = glm.fit(one_hot[: len(x)], y, "negative_binomial", ridge=0.01)
    return {
        "label NLL": -model.label_log_prob(test_x, test_y).mean(),
        "plain GLM's": -plain.label_log_prob(one_hot[len(x) :], test_y).mean(),
        "KS": worst_marginal(model, x),
    }


if __name__ == "__main__":
    for backend in OPTIONS.backends:
        ks.use_backend(backend)
        for job, seeds in [(xor, 5), (magic, 3), (wine, 3), (bike, 2)]:
            for seed in range(seeds if job.__name__ in OPTIONS.jobs else 0):
                figures = ", ".join(f"{name} {value:.4f}" for name, value in job(seed).items())
                print(f"{job.__name__}, {backend}, seed {seed}: {figures}", flush=True)
