"""scikit-learn estimators that take raw tables."""

from karush.estimators.constrained import ConstrainedClassifier
from karush.estimators.diglm import DIGLMClassifier, DIGLMRegressor

__all__ = ["ConstrainedClassifier", "DIGLMClassifier", "DIGLMRegressor"]
