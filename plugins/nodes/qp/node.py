"""Quadratic and linear programs as a layer: Amos and Kolter, "OptNet" (2017)."""

import warnings
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError, check_choice, check_positive
from karush.core.node import Solution
from karush.core.node_solver import NodeSolver, Pattern
from karush.plugins.nodes.kkt.solver_node import SolverNode, column_advice
from karush.plugins.nodes.kkt.sparse.matrix import PATTERNS_KEPT
from karush.plugins.nodes.qp.derivative import CONSTRAINT_PAIRS, QuadraticKKT
from karush.plugins.nodes.qp.layout import BOUND_SIGNS, QPLayout
from karush.plugins.nodes.qp.least_violation import LeastViolationProgram
from karush.plugins.nodes.qp.program import QuadraticProgram
from karush.toolkit.nodes import Attached, NodeBatch, NodeInputs, Plan, as_array, split_sparse


class QP(SolverNode):
    """argmin over u of uᵀQ u / 2 + qᵀu, with G u <= h, A u = b and lower <= u <= upper.

    Call it as `QP()(Q, q, G=G, h=h, A=A, b=b, lower=0.0, upper=None)`, with the shapes (n, n), (n,), (m, n), (m,),
    (p, n) and (p,) after any batch axes. A bound is a number or has the shape (n,). It gives u, of the shape
    (*batch, n), which is differentiable in all eight.

    A matrix may be a sparse one of SciPy, torch or TensorFlow, and then has a gradient in its stored entries. Zeros in
    a dense one are found. The cost follows the non-zeros and their factor, and only memory limits the size, except
    that a problem with no sparsity to use may have up to 4,096 variables.

    Any constraint may be left out, or be empty. Q may be singular, or None for an LP, and only its symmetric part
    (Q + Qᵀ) / 2 counts, so give the whole matrix and not one triangle as for OSQP. If it is not convex, a verified
    answer has the status `local_minimum`. An infinite bound or entry of h turns its row off. An active bound, or row
    with one nonzero entry, holds exactly. The multipliers are those of A, G, `lower` and `upper`, in that order.
    `solve` also gives the objective.

    A call may also have `start=`, an earlier `Solution` or value, from whose active set a sparse solve begins, and
    `time_limit=`, the seconds after which the samples that are left fail as `not_converged`.

    Args:
        solver: A node solver or its name. The default chooses one, and retries failed samples with others.
        on_failure: "raise", or "mask" to give zeros for a sample that has no verified answer.
        on_infeasible: "fail", or "least_violation" to give an infeasible sample that status and the best of the points
            within the bounds that break G u <= h and A u = b least, in the sum of squares.

    Example:
        >>> import numpy as np
        >>> from karush import nodes
        >>> nodes.QP()(np.eye(3), [-0.9, -0.5, 0.4], A=np.ones((1, 3)), b=[1.0], lower=0.0).round(6)
        array([0.7, 0.3, 0. ])
    """

    on_infeasible = "fail"

    def __init__(
        self, *, solver: str | NodeSolver | None = None, on_failure: str = "raise", on_infeasible: str = "fail"
    ) -> None:
        super().__init__(solver=solver, on_failure=on_failure)
        check_choice("on_infeasible", on_infeasible, ("fail", "least_violation"))
        self.on_infeasible = on_infeasible

    def arguments(  # type: ignore[override]
        self,
        Q: Any,
        q: Any,
        G: Any = None,
        h: Any = None,
        A: Any = None,
        b: Any = None,
        *,
        lower: Any = None,
        upper: Any = None,
        start: Any = None,
        time_limit: float | None = None,
    ) -> tuple[NodeInputs, dict[str, Any]]:
        """The inputs that were given, each with its rank for one sample, and the settings for `plan`."""
        inputs = {"Q": (Q, 2), "q": (q, 1), "G": (G, 2), "h": (h, 1), "A": (A, 2), "b": (b, 1)}
        given = {name: (x, rank) for name, (x, rank) in inputs.items() if x is not None or name == "q"}
        for matrix, limits in CONSTRAINT_PAIRS:
            if (matrix in given) != (limits in given):
                raise InputError(f"{matrix} and {limits} go together, but only one of them was given.")
            # qpth writes "no constraints" as two tensors of the shape (0,).
            if matrix in given and _is_empty_vector(given[matrix][0]) and _is_empty_vector(given[limits][0]):
                del given[matrix], given[limits]
        patterns = {}
        for name, (x, rank) in given.items():
            if rank == 2:
                pattern, entries = split_sparse(name, x)
                given[name] = entries, 2 if pattern is None else 1
                if pattern is not None:
                    patterns[name] = pattern
        # A Python number has no say in the dtype of the result, so it is kept apart from the inputs.
        fixed_bounds = {}
        for name, bound in (("lower", lower), ("upper", upper)):
            if isinstance(bound, int | float):
                fixed_bounds[name] = bound
            elif bound is not None:
                bound = as_array(name, bound)
                given[name] = bound, min(len(bound.shape), 1)
        if start is not None:
            given["start"] = _start_point(start), 1
        if time_limit is not None:
            check_positive("time_limit", time_limit)
        return given, {"patterns": patterns, "fixed_bounds": fixed_bounds, "time_limit": time_limit}

    def plan(self, batch: NodeBatch, **settings: Any) -> Plan:
        """Solve on the host, and attach the answer as a root of the KKT equations."""
        shapes = dict(zip(batch.names, batch.sample_shapes, strict=True))
        size, equalities, inequalities = _check_shapes(shapes, settings["patterns"])
        if "Q" in settings["patterns"]:
            _warn_if_triangular(settings["patterns"]["Q"])
        data = dict(zip(batch.names, batch.inputs, strict=True))
        starts = [data.pop("start")] if "start" in data else []
        for name in BOUND_SIGNS:
            if name in settings["fixed_bounds"]:
                data[name] = ops.asarray(np.full((1, size), settings["fixed_bounds"][name]), batch.like, "float64")
            elif name in data and shapes[name] != (size,):
                data[name] = ops.reshape(data[name], (-1, 1)) * ops.ones((1, size), data[name])
        layout = QPLayout(list(data), size, equalities, inequalities, settings["patterns"])
        if starts and shapes["start"] not in ((size,), (size + layout.constraints,)):
            raise InputError(f"start must be a value of {size} variables, or a Solution of a QP of the same shape.")

        program: QuadraticProgram | LeastViolationProgram
        program = QuadraticProgram(layout, self.solver, batch.low_precision - {"start"}, settings["time_limit"])
        if self.on_infeasible == "least_violation":
            program = LeastViolationProgram(program)
        count = len(data)
        # Inside a trace, `find` runs later than `attach`, so a Q of zeros goes unnoticed there.
        is_linear = "Q" not in data

        def find(*arrays: Array) -> list[Array]:
            nonlocal is_linear
            if "Q" in data:
                hessian = arrays[0]
                is_linear = not hessian.size or (hessian.item(0) == 0 and not hessian.any())
            return program.search(arrays[:count], *arrays[count:])

        def attach(inputs: Sequence[Tensor], found: Sequence[Tensor]) -> Attached:
            inputs = list(inputs[:count])
            if is_linear:
                cost = layout.names.index("q")
                inputs[cost] = self.watch_linear_cost(batch.backend, inputs[cost])
            z = program.root(batch.backend, inputs, found)
            return z[:, :size], lambda: z[:, size:]

        objective = QuadraticKKT(layout).objective
        return Plan([*data.values(), *starts], find, program.outputs, attach, objective, layout.names)


@lru_cache(PATTERNS_KEPT)
def _warn_if_triangular(pattern: Pattern) -> None:
    if (pattern.rows < pattern.columns).any() != (pattern.rows > pattern.columns).any():
        warnings.warn(
            "The sparse Q is triangular. Only its symmetric part counts, which halves the entries off the diagonal. "
            "If it is one triangle of a symmetric matrix, as OSQP takes, pass Q + Q.T with its diagonal halved.",
            stacklevel=1,
        )


def _start_point(start: Any) -> Tensor:
    if isinstance(start, Solution):
        return ops.stop_gradient(ops.concat([start.value, start.multipliers], -1))
    return ops.stop_gradient(as_array("start", start))


def _is_empty_vector(x: object) -> bool:
    if isinstance(x, list | tuple):
        return not x
    array: Tensor = x
    return (isinstance(x, np.ndarray) or ops.is_tensor(x)) and tuple(array.shape) == (0,)


def _check_shapes(shapes: Mapping[str, tuple[int, ...]], patterns: Mapping[str, Pattern]) -> tuple[int, int, int]:
    """The numbers of variables, equalities and inequalities, from the shapes of one sample's inputs."""
    (size,) = shapes["q"]
    (equalities,) = shapes.get("b", (0,))
    (inequalities,) = shapes.get("h", (0,))
    if not size:
        raise InputError("q must have at least one entry.")
    for name, rows, source in (("Q", size, "q"), ("A", equalities, "b and q"), ("G", inequalities, "h and q")):
        shape = patterns[name].shape if name in patterns else shapes.get(name, (rows, size))
        if shape != (rows, size):
            vectors = {vector: shapes[vector] for vector in source.split(" and ") if vector in shapes}
            raise InputError(
                f"To match {source}, {name} must end in the shape {(rows, size)}, but has {shape}."
                + column_advice(vectors)
            )
    for name in BOUND_SIGNS:
        if name in shapes and shapes[name] not in ((), (1,), (size,)):
            raise InputError(f"To match q, {name} must be a number or end in {(size,)}, but has {shapes[name]}.")
    return size, equalities, inequalities
