"""Semi-supervised learning with a DIGLM, on two moons with 10 labels.

The flow learns the moons' shape from 1,000 unlabelled rows, and the decision boundary follows it.
"""

import numpy as np

import karush as ks
from karush import flows


def moons(rows, random):
    y = np.arange(rows) % 2
    angle = random.uniform(0, np.pi, rows)
    upper = np.c_[np.cos(angle), np.sin(angle)]
    return np.where(y[:, None], [1, 0.5] - upper, upper) + random.normal(0, 0.1, (rows, 2)), y


def accuracies(seed):
    """On fresh rows: from the labels alone, and with the unlabelled rows as well."""
    random = np.random.default_rng(seed)
    x, y = moons(1010, random)
    test_x, test_y = moons(2000, random)
    y = np.where(np.arange(1010) < 10, y, np.nan)  # NaN marks an unlabelled row.
    models = [ks.DIGLM(flows.SplineFlow(features=2)).fit(x[:rows], y[:rows], seed=seed) for rows in (10, 1010)]
    return [((model.predict(test_x) > 0.5) == test_y).mean() for model in models]


if __name__ == "__main__":
    alone, helped = np.mean([accuracies(seed) for seed in range(5)], axis=0)
    print(f"Mean accuracy over five seeds: {alone:.3f} from 10 labels, {helped:.3f} with 1,000 unlabelled rows too.")
