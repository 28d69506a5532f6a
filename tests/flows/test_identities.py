"""Relations among a table's numbers, on columns that are far from the usual."""

import numpy as np
import pandas as pd

from karush.estimators import TableDensity


def test_samples_keep_a_power_of_a_column_that_is_nearly_always_zero():
    random = np.random.default_rng(0)
    side = random.lognormal(size=10_000) * (random.random(10_000) < 0.03)
    model = TableDensity(hidden=(8, 8), steps=5).fit(pd.DataFrame({"side": side, "area": side**2}))
    drawn = model.sample(2000, random_state=0)
    assert 0.01 < (drawn["side"] > 0).mean() < 0.1
    np.testing.assert_allclose(drawn["area"], drawn["side"] ** 2, rtol=1e-3, atol=1e-4)
