"""scikit-learn's own checks. They fit many times, so the models are small."""

import pytest
from sklearn.utils.estimator_checks import check_estimator

from karush.estimators import ConstrainedClassifier, DIGLMClassifier, DIGLMRegressor

SMALL = {"steps": 60, "layers": 1, "hidden": (8,)}


@pytest.mark.parametrize(
    "estimator",
    [
        ConstrainedClassifier(model="linear"),
        ConstrainedClassifier(steps=60),
        DIGLMClassifier(**SMALL),
        DIGLMRegressor(**SMALL),
    ],
    ids=repr,
)
def test_every_check_passes(estimator):
    results = check_estimator(estimator, on_fail=None, on_skip=None)
    assert len(results) > 40
    assert {result["check_name"]: result["exception"] for result in results if result["status"] == "failed"} == {}
