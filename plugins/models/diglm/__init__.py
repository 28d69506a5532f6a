"""A flow with a GLM on its latent space."""

from karush.plugins.models.diglm.augmented.model import AugmentedDIGLM
from karush.plugins.models.diglm.base import BaseDIGLM
from karush.plugins.models.diglm.mixture import DIGLMMixture
from karush.plugins.models.diglm.model import DIGLM

__all__ = ["DIGLM", "AugmentedDIGLM", "BaseDIGLM", "DIGLMMixture"]
