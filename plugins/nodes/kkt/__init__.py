"""How a solver's attempt becomes a verified answer with a derivative.

`fallback.py` has the one loop, and the interface that a kind of problem implements for it. `verified.py` has its
result, `scaling.py` the units, and `tolerances.py` every threshold. `smooth/` implements the interface for dense smooth
problems and QPs, `sparse/` for sparse QPs, `sparse_smooth/` for sparse nonlinear problems, and `nodes/conic` for cones.
The rest is linear algebra and tests that they share.
"""
