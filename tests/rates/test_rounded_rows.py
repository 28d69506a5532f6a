import numpy as np
import pytest

import karush as ks
from karush import rates


@pytest.mark.parametrize("decimals", [0, 1, 2, 3, 4, 5])
def test_rows_of_the_fit_do_not_pass_as_new_however_they_are_rounded(decimals, tmp_path):
    random = np.random.default_rng(0)
    x, fresh = random.normal(size=(2, 2000, 4))
    y = x[:, 0] + random.normal(size=2000) > 0
    problem = rates.RateProblem("error()", ["recall() >= 0.8"])
    fitted = rates.fit("linear", problem, x, y)
    fitted.save(tmp_path / "model.karush")
    for classifier in (fitted, ks.load(tmp_path / "model.karush")):
        with pytest.raises(ks.InputError, match=r"used in the fit|had more at the fit"):
            classifier.certify(x.round(decimals), y)
        assert classifier.certify(fresh.round(6), y).rows > 1000
    assert rates.fit("linear", problem, x.round(2), y).certify(fresh.round(2), y).rows > 1000
