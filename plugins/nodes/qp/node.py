"""Dense quadratic and linear programs as a layer: Amos and Kolter, "OptNet" (2017)."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError
from karush.plugins.nodes.kkt.solver_node import MAX_UNKNOWNS, SolverNode
from karush.plugins.nodes.qp.derivative import CONSTRAINT_PAIRS
from karush.plugins.nodes.qp.layout import QPLayout
from karush.plugins.nodes.qp.program import QuadraticProgram
from karush.toolkit.nodes import Attached, Inputs, NodeBatch, Plan


class QP(SolverNode):
    """argmin over u of uᵀQ u / 2 + qᵀu, with G u <= h and A u = b.

    Call it as `QP()(Q, q, G=G, h=h, A=A, b=b)`, with the shapes (n, n), (n,), (m, n), (m,), (p, n) and (p,) after any
    batch axes, and n up to 4,096. It gives u, of the shape (*batch, n), which is differentiable in all six.

    Either pair may be left out, or be empty. Q may be singular, or None for an LP, and only its symmetric part counts.
    If it is not convex, a verified answer has the status `local_minimum`. An infinite entry of h turns its row off.
    An active row of G or A with one nonzero entry holds exactly. The multipliers are those of A, and then those of G.

    Args:
        solver: A node solver or its name. The default chooses one, and retries failed samples with others.
        on_failure: "raise", or "mask" to give zeros for a sample that has no verified answer.

    Example:
        >>> import numpy as np
        >>> from karush import nodes
        >>> simplex = {"G": -np.eye(3), "h": np.zeros(3), "A": np.ones((1, 3)), "b": np.ones(1)}
        >>> nodes.QP()(np.eye(3), [-0.9, -0.5, 0.4], **simplex).round(6)
        array([0.7, 0.3, 0. ])
    """

    def arguments(
        self, Q: Any, q: Any, G: Any = None, h: Any = None, A: Any = None, b: Any = None
    ) -> tuple[Inputs, dict[str, Any]]:
        """The inputs that were given, each with its rank for one sample."""
        inputs = {"Q": (Q, 2), "q": (q, 1), "G": (G, 2), "h": (h, 1), "A": (A, 2), "b": (b, 1)}
        given = {name: (x, rank) for name, (x, rank) in inputs.items() if x is not None or name == "q"}
        for matrix, limits in CONSTRAINT_PAIRS:
            if (matrix in given) != (limits in given):
                raise InputError(f"{matrix} and {limits} go together, but only one of them was given.")
            # qpth writes "no constraints" as two tensors of the shape (0,).
            if matrix in given and _is_empty_vector(given[matrix][0]) and _is_empty_vector(given[limits][0]):
                del given[matrix], given[limits]
        return given, {}

    def plan(self, batch: NodeBatch) -> Plan:
        """Solve on the host, and attach the answer as a root of the KKT equations."""
        names = batch.names
        layout = QPLayout(names, *_check_shapes(dict(zip(names, batch.sample_shapes, strict=True))))
        program = QuadraticProgram(layout, self.solver, batch.low_precision)
        # Inside a trace, `find` runs later than `attach`, so a Q of zeros goes unnoticed there.
        is_linear = "Q" not in names

        def find(*arrays: Array) -> list[Array]:
            nonlocal is_linear
            data = dict(zip(names, arrays, strict=True))
            is_linear = "Q" not in data or (data["Q"].item(0) == 0 and not data["Q"].any())
            return program.search(arrays)

        def attach(inputs: Sequence[Tensor], found: Sequence[Tensor]) -> Attached:
            inputs = list(inputs)
            if is_linear:
                cost = names.index("q")
                inputs[cost] = self.watch_linear_cost(batch.backend, inputs[cost])
            z = program.root(batch.backend, inputs, found)
            return z[:, : layout.variables], lambda: z[:, layout.variables :]

        return Plan(batch.inputs, find, program.outputs, attach)


def _is_empty_vector(x: object) -> bool:
    if isinstance(x, list | tuple):
        return not x
    array: Tensor = x
    return (isinstance(x, np.ndarray) or ops.is_tensor(x)) and tuple(array.shape) == (0,)


def _check_shapes(shapes: Mapping[str, tuple[int, ...]]) -> tuple[int, int, int]:
    """The numbers of variables, equalities and inequalities, from the shapes of one sample's inputs."""
    (size,) = shapes["q"]
    (equalities,) = shapes.get("b", (0,))
    (inequalities,) = shapes.get("h", (0,))
    if not size:
        raise InputError("q must have at least one entry.")
    if size > MAX_UNKNOWNS:
        raise InputError(f"QP works on dense matrices and takes up to {MAX_UNKNOWNS:,} variables, but q has {size:,}.")
    if equalities > MAX_UNKNOWNS:
        raise InputError(f"QP takes up to {MAX_UNKNOWNS:,} equalities, but b has {equalities:,}.")
    for name, rows, source in (("Q", size, "q"), ("A", equalities, "b and q"), ("G", inequalities, "h and q")):
        if shapes.get(name, (rows, size)) != (rows, size):
            raise InputError(f"To match {source}, {name} must end in the shape {(rows, size)}, but has {shapes[name]}.")
    return size, equalities, inequalities
