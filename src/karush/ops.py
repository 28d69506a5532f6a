"""Array operations with array-API names, for torch, TensorFlow and NumPy alike."""

from karush.core.ops import *
