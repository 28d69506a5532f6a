"""`QP` on the problems of Maros and Mészáros (1999), given as sparse matrices, with default settings.

    python benchmarks/nodes_maros_meszaros.py FOLDER [NAME ...]

The folder holds the `.mat` files of https://github.com/qpsolvers/maros_meszaros_qpbenchmark. Each answer that is
called ok is checked here against the KKT conditions, in the problem's own units and without Karush.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from scipy import io, sparse

from karush import nodes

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    paths = [arguments.folder / f"{name}.mat" for name in arguments.names] or sorted(arguments.folder.glob("*.mat"))
    node = nodes.QP(on_failure="mask")
    solved = wrong = 0
    for path in paths:
        problem = load(path)
        began = time.process_time()
        solution = node.solve(**problem, time_limit=SECONDS)
        seconds = time.process_time() - began
        error = kkt_error(problem, solution.value, solution.multipliers) if solution.ok else np.nan
        solved += bool(error <= TOLERANCE and seconds <= SECONDS)
        wrong += bool(error > TOLERANCE or solution.status in ("infeasible", "unbounded"))
        print(f"{path.stem:10}{len(problem['q']):7} variables {solution.status:14}{seconds:6.2f} s  error {error:.0e}")
    print(f"{solved} of {len(paths)} solved within {SECONDS:.0f} s of CPU time, and {wrong} wrong")


if __name__ == "__main__":
    main()
