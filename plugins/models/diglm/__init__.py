"""A flow with a GLM on its latent space."""

from karush.plugins.models.diglm.mixture import DIGLMMixture
from karush.plugins.models.diglm.model import DIGLM

__all__ = ["DIGLM", "DIGLMMixture"]
