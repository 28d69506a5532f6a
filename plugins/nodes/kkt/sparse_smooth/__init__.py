"""Solves and verifies smooth problems with sparse derivatives, as a sequence of the QPs of `kkt.sparse`.

Begin with `solving.py`. `verifier.py` polishes and judges, `factors.py` serves the derivative, and `searching.py` and
`least_violation.py` have what solvers and the diagnosis of a failure share.
"""

from karush.plugins.nodes.kkt.sparse_smooth.factors import FACTOR_OUTPUTS, pack_factors, solve_by_factors
from karush.plugins.nodes.kkt.sparse_smooth.solving import solve, verify

__all__ = ["FACTOR_OUTPUTS", "pack_factors", "solve", "solve_by_factors", "verify"]
