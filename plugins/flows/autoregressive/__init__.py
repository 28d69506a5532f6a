"""`AutoregressiveDensity`, the model behind `TableDensity`, which gives each cell of a row given any of the others."""

from karush.plugins.flows.autoregressive.density import AutoregressiveDensity
from karush.plugins.flows.autoregressive.schema import Levels

__all__ = ["AutoregressiveDensity", "Levels"]
