"""`QP` on the problems of Maros and Mészáros (1999), given as sparse matrices, with default settings.

The folder `maros-meszaros` holds `.mat` files of https://github.com/qpsolvers/maros_meszaros_qpbenchmark. Each answer
that is called ok is checked here against the KKT conditions, in the problem's own units and without Karush.
"""

import time
from pathlib import Path

import numpy as np
from scipy import io, sparse

from benchmarks.harness import Row
from karush import nodes

GOAL = 0.9
INFINITY = 1e19
SECONDS = 15.0
TOLERANCE = 1e-6


def load(path: Path) -> dict:
    """The inputs of `QP` for a file that states l <= A u <= u."""
    data = io.loadmat(path)
    rows = sparse.csr_array(data["A"], dtype=float)
    low, high, q = (data[name].ravel().astype(float) for name in "luq")
    is_equality = low == high
    has_low = (low > -INFINITY) & ~is_equality
    has_high = (high < INFINITY) & ~is_equality
    return {
        "Q": sparse.csr_array(data["P"], dtype=float),
        "q": q,
        "G": sparse.vstack([rows[has_high], -rows[has_low]]),
        "h": np.concatenate([high[has_high], -low[has_low]]),
        "A": rows[is_equality],
        "b": high[is_equality],
    }


def kkt_error(problem: dict, u: np.ndarray, multipliers: np.ndarray) -> float:
    """The worst of infeasibility, stationarity, a negative multiplier and the duality gap, each relative."""
    Q, q, G, h, A, b = problem.values()
    of_a, of_g = np.split(multipliers, [len(b)])

    def relative(errors: np.ndarray, *terms: np.ndarray) -> float:
        return np.max(errors, initial=0) / (1 + max(np.abs(term).max(initial=0) for term in terms))

    gradient_terms = Q @ u, q, A.T @ of_a, G.T @ of_g
    gap_terms = np.array([u @ (Q @ u), q @ u, b @ of_a, h @ of_g])
    return max(
        relative(np.abs(A @ u - b) / (1 + abs(A) @ np.abs(u)), np.zeros(1)),
        relative((G @ u - h) / (1 + abs(G) @ np.abs(u)), np.zeros(1)),
        relative(np.abs(sum(gradient_terms)), *gradient_terms),
        relative(-of_g, of_g),
        relative(np.abs(gap_terms.sum()), gap_terms),
    )


def solved_problems(run):
    paths = sorted(run.file("maros-meszaros").glob("*.mat"))
    node = nodes.QP(on_failure="mask")
    unsolved = []
    wrong = []
    for path in paths:
        problem = load(path)
        start = time.process_time()
        solution = node.solve(**problem, time_limit=SECONDS)
        seconds = time.process_time() - start
        is_right = solution.ok and kkt_error(problem, solution.value, solution.multipliers) <= TOLERANCE
        if not is_right or seconds > SECONDS:
            unsolved.append(path.stem)
        if (solution.ok and not is_right) or solution.status in ("infeasible", "unbounded"):
            wrong.append(path.stem)
    solved = len(paths) - len(unsolved)
    yield Row(
        f"Solved within {SECONDS:.0f} s each",
        f"{solved} of {len(paths)}" + (f"; not {', '.join(unsolved)}" if unsolved else ""),
        goal=f"{GOAL:.0%}",
        misses=solved < GOAL * len(paths),
        tuned=True,
    )
    yield Row("Wrong, or called infeasible or unbounded", ", ".join(wrong) or "None", goal="None", misses=bool(wrong))
