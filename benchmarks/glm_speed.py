"""`glm.fit` beside scikit-learn's Newton solver. G1 is a Poisson GLM on 500,000 x 20."""

from harness import header, options, race

OPTIONS = options(__doc__, ["G1", "untuned"])

import numpy as np  # noqa: E402
from sklearn.linear_model import GammaRegressor, LogisticRegression, PoissonRegressor  # noqa: E402

from karush import glm  # noqa: E402

PEERS = {
    "poisson": lambda: PoissonRegressor(alpha=0, solver="newton-cholesky"),
    "gamma": lambda: GammaRegressor(alpha=0, solver="newton-cholesky"),
    "bernoulli": lambda: LogisticRegression(C=np.inf, solver="newton-cholesky"),
}


def compare(job, family, rows, features):
    random = np.random.default_rng(0)
    x = random.normal(size=(rows, features))
    eta = 0.5 + x @ random.normal(0, 0.7 / features**0.5, features)
    y = {"poisson": glm.Poisson(), "gamma": glm.Gamma(dispersion=0.5), "bernoulli": glm.Bernoulli()}[family].sample(
        eta, random
    )
    exact = PEERS[family]().set_params(tol=1e-12).fit(x, y).coef_.ravel()
    race(
        f"{job} {family} {rows:,} x {features}",
        lambda: glm.fit(x, y, family).coefficients,
        "scikit-learn",
        lambda: PEERS[family]().fit(x, y).coef_.ravel(),
        rounds=5,
        accuracy=lambda coefficients: f"error {np.abs(coefficients - exact).max():.0e}",
    )


if __name__ == "__main__":
    header()
    if "G1" in OPTIONS.jobs:
        compare("G1", "poisson", 500_000, 20)
    if "untuned" in OPTIONS.jobs:
        for size in [("poisson", 500, 5), ("poisson", 20_000, 10), ("bernoulli", 200_000, 40), ("gamma", 100_000, 100)]:
            compare("Fit", *size)
