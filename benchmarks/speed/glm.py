"""`glm.fit` beside scikit-learn's Newton solver on arrays, and beside glum on frames."""

from functools import partial

import numpy as np
import pandas as pd
from sklearn import linear_model

from benchmarks.harness import race
from karush import glm

NEWTON = {"solver": "newton-cholesky"}
PEERS = {
    "bernoulli": partial(linear_model.LogisticRegression, C=np.inf, **NEWTON),
    "poisson": partial(linear_model.PoissonRegressor, alpha=0, **NEWTON),
    "gamma": partial(linear_model.GammaRegressor, alpha=0, **NEWTON),
}
FAMILIES = {"bernoulli": glm.Bernoulli(), "poisson": glm.Poisson(), "gamma": glm.Gamma(dispersion=0.5)}
MOTOR_COLUMNS = ["coverage", "ageph", "sex", "bm", "power", "agec", "fuel", "use", "fleet", "long", "lat"]
MOTOR_BANDS = {"ageph": 12, "power": 10, "agec": 8, "bm": 8, "long": 5, "lat": 5}
MOTOR_CATEGORIES = ["coverage", "sex", "fuel", "use", "ageph_band", "power_band", "agec_band", "bm_band", "region"]
LASSO = {"poisson": 3e-4, "tweedie": 0.03}


def from_arrays(run):
    yield _race_arrays("poisson", 500_000, 20, tuned=True)
    yield _race_arrays("bernoulli", 150_000, 35, tuned=False)
    yield _race_arrays("gamma", 8000, 12, tuned=False)


def _race_arrays(family, rows, features, tuned):
    random = np.random.default_rng(0)
    x = random.standard_normal((rows, features))
    y = FAMILIES[family].sample(0.5 + x @ random.normal(0, 0.7 / features**0.5, features), random)

    def peer(**settings):
        return PEERS[family](**settings).fit(x, y).coef_.ravel()

    exact = peer(tol=1e-12)
    return race(
        f"{family.capitalize()}, {rows:,} rows of {features} columns",
        lambda: glm.fit(x, y, family).coefficients,
        "scikit-learn",
        peer,
        rounds=5,
        accuracy=lambda coefficients: f"error {np.abs(coefficients - exact).max():.0e}",
        tuned=tuned,
    )


def motor_claims(run):
    """With the columns as they are, and as a tariff has them: in bands, with 25 regions."""
    policies = run.table("motor-claims.csv.gz")
    for name, bands in MOTOR_BANDS.items():
        policies[f"{name}_band"] = pd.qcut(policies[name], bands, labels=False, duplicates="drop")
    policies["region"] = MOTOR_BANDS["lat"] * policies["long_band"] + policies["lat_band"]
    for form, features in (("raw columns", MOTOR_COLUMNS), ("bands", ["fleet", *MOTOR_CATEGORIES])):
        for family, lasso in LASSO.items():
            case = f"Motor claims, {family.capitalize()} on {form}"
            yield _race_prices(case, policies, features, family, 0)
            yield _race_prices(f"{case}, with a lasso", policies, features, family, lasso)


def _race_prices(case, policies, features, family, penalty):
    """Both get the same frame, with glum's own type for categories."""
    import glum

    frame = policies[features].astype({name: "category" for name in features if name in MOTOR_CATEGORIES})
    rates = policies["nclaims" if family == "poisson" else "amount"] / policies["expo"]
    peer_family = "poisson" if family == "poisson" else glum.TweedieDistribution(1.5)

    def ours():
        return glm.fit(frame, rates, family, variance_weights=policies["expo"], penalty=penalty).predict

    def peer(**settings):
        model = glum.GeneralizedLinearRegressor(
            family=peer_family, alpha=penalty, l1_ratio=1, drop_first=True, **settings
        )
        return model.fit(frame, rates, sample_weight=policies["expo"]).predict

    exact = peer(gradient_tol=1e-10)(frame)
    return race(
        case,
        ours,
        "glum",
        peer,
        accuracy=lambda predict: f"error {np.abs(predict(frame) / exact - 1).max():.0e}",
        tuned=True,
    )
