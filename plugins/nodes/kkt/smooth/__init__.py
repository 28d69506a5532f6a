"""Solves and verifies dense smooth problems, of which QPs are a special case. Begin with `solve.py`."""

from karush.plugins.nodes.kkt.smooth.inverse import kkt_outputs
from karush.plugins.nodes.kkt.smooth.solve import solve_smooth, verify_answers

__all__ = ["kkt_outputs", "solve_smooth", "verify_answers"]
