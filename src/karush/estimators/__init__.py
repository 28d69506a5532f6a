"""scikit-learn estimators that take raw tables."""

from karush.estimators.constrained import ConstrainedClassifier
from karush.estimators.density import TableDensity
from karush.estimators.diglm import DIGLMClassifier, DIGLMRegressor

__all__ = ["ConstrainedClassifier", "DIGLMClassifier", "DIGLMRegressor", "TableDensity"]
