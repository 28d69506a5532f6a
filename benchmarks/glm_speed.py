"""`glm.fit` beside scikit-learn. G1 is a Poisson GLM on 500,000 x 20, against its Newton solver.

G2 prices motor claims from a frame, beside glum. It needs motor-claims.csv.gz, a sample of beMTPL97, in
the folder `--data`. `untuned` has every family, and tiny, wide, float32 and sparse inputs.
`scaling` has ten times the rows.
"""

from harness import header, options, race

OPTIONS = options(__doc__, ["G1", "G2", "untuned", "scaling"])

import tempfile  # noqa: E402
import timeit  # noqa: E402
import tracemalloc  # noqa: E402
import warnings  # noqa: E402
from functools import partial  # noqa: E402

import glum  # noqa: E402
import numpy as np  # noqa: E402
import pandas as pd  # noqa: E402
from scipy import sparse  # noqa: E402
from sklearn import linear_model  # noqa: E402
from statsmodels import api as statsmodels  # noqa: E402

from karush import glm  # noqa: E402

NEWTON = {"solver": "newton-cholesky"}
PEERS = {
    "gaussian": partial(linear_model.Ridge, 0, solver="cholesky"),
    "bernoulli": partial(linear_model.LogisticRegression, C=np.inf, **NEWTON),
    "categorical": partial(linear_model.LogisticRegression, C=np.inf, **NEWTON),
    "poisson": partial(linear_model.PoissonRegressor, alpha=0, **NEWTON),
    "gamma": partial(linear_model.GammaRegressor, alpha=0, **NEWTON),
    "inverse_gaussian": partial(linear_model.TweedieRegressor, power=3, alpha=0, **NEWTON),
    "tweedie": partial(linear_model.TweedieRegressor, power=1.5, alpha=0, **NEWTON),
}
SOURCES = {
    "gaussian": glm.Gaussian(dispersion=1.0),
    "bernoulli": glm.Bernoulli(),
    "categorical": glm.Categorical(4),
    "poisson": glm.Poisson(),
    "gamma": glm.Gamma(dispersion=0.5),
    "inverse_gaussian": glm.InverseGaussian(dispersion=0.2),
    "tweedie": glm.Tweedie(dispersion=1.0),
    "negative_binomial": glm.NegativeBinomial(dispersion=0.5),
}
MOTOR_CATEGORIES = ["coverage", "sex", "fuel", "use", "ageph_band", "power_band", "agec_band", "bm_band", "region"]
UNTUNED = [
    *((family, 100_000, 20) for family in SOURCES),
    ("poisson", 500, 5),
    ("poisson", 20_000, 10),
    ("poisson", 20_000, 200),
    ("bernoulli", 200_000, 40),
    ("gamma", 100_000, 100),
    ("poisson", 200_000, 40, "float32"),
    ("poisson", 100_000, 400, "sparse one-hot"),
]


def data(family, rows, features, form="float64"):
    random, outputs = np.random.default_rng(0), SOURCES[family].outputs
    if form == "sparse one-hot":
        groups = [np.eye(51)[:, 1:]] * (features // 50)
        x = sparse.hstack([sparse.csr_array(group)[random.integers(51, size=rows)] for group in groups], "csr")
    else:
        x = random.standard_normal((rows, features), form)
    coefficients = random.normal(0, 0.7 / (x.size / rows) ** 0.5, (features, outputs) if outputs else features)
    return x, SOURCES[family].sample(0.5 + x @ coefficients, random)


def peer_fit(family, x, y, **settings):
    """scikit-learn has no negative binomial."""
    if family not in PEERS:
        return statsmodels.NegativeBinomial(y, statsmodels.add_constant(x)).fit(method="newton", disp=0).params[1:-1]
    coefficients = PEERS[family](**settings).fit(x, y).coef_
    return (coefficients[1:] - coefficients[0]).T if family == "categorical" else coefficients.ravel()


def compare(job, family, rows, features, form="float64"):
    x, y = data(family, rows, features, form)
    with warnings.catch_warnings(action="ignore"):
        exact = peer_fit(family, x.astype(float), y, tol=1e-12)
    race(
        f"{job} {family} {rows:,} x {features}, {form}",
        lambda: glm.fit(x, y, family).coefficients,
        "scikit-learn" if family in PEERS else "statsmodels",
        lambda: peer_fit(family, x, y),
        rounds=5 if family in PEERS else 1,
        accuracy=lambda coefficients: f"error {np.abs(coefficients - exact).max():.0e}",
    )


def price(policies, features, family, penalty):
    """Both get the same frame, with glum's own type for categories."""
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

    with warnings.catch_warnings(action="ignore"):
        exact = peer(gradient_tol=1e-10)(frame)
    race(
        f"G2 {family}, {len(features)} columns, penalty {penalty:g}",
        ours,
        "glum",
        peer,
        rounds=7,
        accuracy=lambda predict: f"error {np.abs(predict(frame) / exact - 1).max():.0e}",
    )


def motor_claims():
    """With the columns as they are, and as a tariff has them: in bands, with 25 regions."""
    policies = pd.read_csv(OPTIONS.data / "motor-claims.csv.gz")
    for name, bands in (("ageph", 12), ("power", 10), ("agec", 8), ("bm", 8), ("long", 5), ("lat", 5)):
        policies[f"{name}_band"] = pd.qcut(policies[name], bands, labels=False, duplicates="drop")
    policies["region"] = 5 * policies["long_band"] + policies["lat_band"]
    plain = ["coverage", "ageph", "sex", "bm", "power", "agec", "fuel", "use", "fleet", "long", "lat"]
    for features in (plain, ["fleet", *MOTOR_CATEGORIES]):
        for family, penalty in (("poisson", 0), ("tweedie", 0), ("poisson", 3e-4), ("tweedie", 0.03)):
            price(policies, features, family, penalty)


def one_row():
    x, y = data("poisson", 1000, 20)
    ours, peer = glm.fit(x, y, "poisson"), PEERS["poisson"]().fit(x, y)
    race("Predict one row", lambda: ours.predict(x[:1]), "scikit-learn", lambda: peer.predict(x[:1]), calls=100)


def scaling(family, mapped):
    """The peak counts what NumPy allocates, above the input."""
    cells, seconds = [], []
    for rows in (200_000, 2_000_000):
        x, y = data(family, rows, 20, "float32" if mapped else "float64")
        with tempfile.TemporaryFile() as file:
            if mapped:
                x.tofile(file)
                x = np.memmap(file, x.dtype, "r", shape=x.shape)
            seconds.append(min(timeit.repeat(partial(glm.fit, x, y, family), number=1, repeat=3)))
            tracemalloc.start()
            glm.fit(x, y, family)
            share = tracemalloc.get_traced_memory()[1] / (x.nbytes + y.nbytes)
            tracemalloc.stop()
        cells.append(f"{rows:,} rows in {seconds[-1]:.3f} s, peak {share:.2f} of the input")
    form = "memory-mapped float32" if mapped else "float64"
    print(f"{family}, {form}: {'; '.join(cells)}; {seconds[1] / seconds[0]:.1f} times the time", flush=True)


if __name__ == "__main__":
    header()
    if "G1" in OPTIONS.jobs:
        compare("G1", "poisson", 500_000, 20)
    if "G2" in OPTIONS.jobs and OPTIONS.data:
        motor_claims()
    elif "G2" in OPTIONS.jobs:
        print("G2 is left out, as it needs --data.")
    if "untuned" in OPTIONS.jobs:
        for case in UNTUNED:
            compare("Fit", *case)
        one_row()
    if "scaling" in OPTIONS.jobs:
        for case in [("poisson", False), ("bernoulli", False), ("poisson", True)]:
            scaling(*case)
