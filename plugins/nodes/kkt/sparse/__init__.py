"""QPs whose cost follows their non-zero entries and the fill of one sparse factor.

`matrix.py` lays a problem out as one symmetric matrix, and `system.py` solves with the part of it that an active set
selects. `polish.py` turns a solver's attempt into a verified answer by such solves, and `adjoint.py` uses them for the
derivative. `solve.py` has the order of solvers, and `certificates.py` the proofs that a problem has no answer.
"""
