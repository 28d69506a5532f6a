"""All that Karush asks of a node solver: the problems that it is given, and the attempt that it returns.

A solver gets a whole batch at once, in NumPy and float64, with a row for each sample. There are two kinds of problem:
a smooth `NodeProblem`, from a `DeclarativeNode` or a `QP`, and a `ConeProblem`, from `Convex`. A solver only proposes
an answer. The node polishes it and tests the optimality conditions, so a solver can fail but cannot mislead.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, Generic, Self, TypeVar

import attrs
import numpy as np

from karush.core.arrays import Array

Evaluated = TypeVar("Evaluated")

NO_BOUNDS = np.full((1, 1), -np.inf), np.full((1, 1), np.inf)
"""The `lower` and `upper` of a problem that has none."""


def take_rows(array: Array, samples: Array) -> Array:
    """Some samples' rows. An array with a single row is shared by all samples, and stays as it is."""
    return array if len(array) == 1 else array[samples]


@attrs.frozen(eq=False)
class Expansion:
    """The values and derivatives of a batch of problems at a point. A matrix may have one row that all samples share.

    Attributes:
        objective: f(u), of the shape (samples,).
        gradient: The gradient of f, of the shape (samples, variables).
        constraints: c(u), of the shape (samples, constraints).
        jacobian: The Jacobian of c, of the shape (samples, constraints, variables).
        hessian: The Hessian of the Lagrangian f + multipliers · c, of the shape (samples, variables, variables).
    """

    objective: Array
    gradient: Array
    constraints: Array
    jacobian: Array
    hessian: Array

    @property
    def arrays(self) -> tuple[Array, ...]:
        """The five attributes, in order."""
        return self.objective, self.gradient, self.constraints, self.jacobian, self.hessian

    def take(self, samples: Array) -> "Expansion":
        """The rows of the samples with these indices."""
        return Expansion(*(take_rows(array, samples) for array in self.arrays))


def _as_indices(indices: Array) -> Array:
    return np.array(indices, np.int64)


_BY_CONTENT = attrs.cmp_using(eq=np.array_equal)


@attrs.frozen(hash=False)
class Pattern:
    """Where the stored entries of a sparse matrix stand. Equal patterns hash alike, so an analysis can be cached.

    Attributes:
        rows: The row of each entry.
        columns: The column of each entry.
        shape: The numbers of rows and columns of the matrix.
    """

    rows: Array = attrs.field(converter=_as_indices, eq=_BY_CONTENT)
    columns: Array = attrs.field(converter=_as_indices, eq=_BY_CONTENT)
    shape: tuple[int, int]

    def __len__(self) -> int:
        return len(self.rows)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.rows.tobytes(), self.columns.tobytes(), self.shape))


@attrs.frozen(eq=False)
class SparseExpansion:
    """An `Expansion` with only the stored entries of its matrices, on patterns that all samples share.

    The patterns may differ from one point to the next. Every array has a row for each sample.

    Attributes:
        objective: f(u).
        gradient: The gradient of f.
        constraints: c(u).
        jacobian: The entries of the Jacobian of c.
        hessian: The entries of the Hessian of the Lagrangian, in both triangles.
        jacobian_pattern: Where those of the Jacobian stand.
        hessian_pattern: Where those of the Hessian stand.
    """

    objective: Array
    gradient: Array
    constraints: Array
    jacobian: Array
    hessian: Array
    jacobian_pattern: Pattern
    hessian_pattern: Pattern


def _stored_entries(matrices: Array, samples: int) -> tuple[Array, Pattern]:
    rows, columns = np.nonzero(matrices.any(axis=0))
    entries = np.broadcast_to(matrices[:, rows, columns], (samples, len(rows)))
    return entries, Pattern(rows, columns, matrices.shape[1:])


@attrs.define(eq=False)
class _LastEvaluation(Generic[Evaluated]):
    point: tuple[bytes, ...] = ()
    result: Evaluated | None = None

    def reuse_or(self, evaluate: Callable[[Array, Array], Evaluated], u: Array, multipliers: Array) -> Evaluated:
        point = u.tobytes(), multipliers.tobytes()
        if self.result is None or self.point != point:
            self.result = evaluate(np.ascontiguousarray(u, float), np.ascontiguousarray(multipliers, float))
            self.point = point
        return self.result


@attrs.frozen(eq=False)
class NodeProblem(ABC):
    """For each sample, minimise f(u) with c(u) = 0 in the first `equalities` rows and c(u) <= 0 in the others.

    Attributes:
        start: The first guess, of the shape (samples, variables).
        lower: Lower bounds that broadcast to `start`. They are among the constraints too, so a solver may ignore them.
        upper: Upper bounds, likewise.
        constraints: The number of rows of c.
        equalities: How many of those are equalities.
    """

    start: Array
    lower: Array
    upper: Array
    constraints: int
    equalities: int
    _last: _LastEvaluation[Expansion] = attrs.field(factory=_LastEvaluation, init=False, repr=False)
    _last_sparse: _LastEvaluation[SparseExpansion] = attrs.field(factory=_LastEvaluation, init=False, repr=False)

    @property
    def quadratic(self) -> bool:
        """Whether f is known to be quadratic and c linear, so that one `Expansion` holds everywhere."""
        return False

    def expand(self, u: Array, multipliers: Array) -> Expansion:
        """The values and derivatives at a point. Asking again for the last point costs nothing.

        Args:
            u: The shape is (samples, variables).
            multipliers: The weights of the constraints in the Hessian, of the shape (samples, constraints).
        """
        return self._last.reuse_or(self.evaluate, u, multipliers)

    def expand_sparse(self, u: Array, multipliers: Array) -> SparseExpansion:
        """The same with sparse matrices. For a `DeclarativeNode` it costs in proportion to their non-zero entries."""
        return self._last_sparse.reuse_or(self.evaluate_sparse, u, multipliers)

    @abstractmethod
    def evaluate(self, u: Array, multipliers: Array) -> Expansion:
        """What a kind of problem implements for `expand`, which is the one that a solver calls."""

    def evaluate_sparse(self, u: Array, multipliers: Array) -> SparseExpansion:
        """Likewise for `expand_sparse`. The default leaves the zeros out of the dense matrices."""
        local = self.expand(u, multipliers)
        jacobian, jacobian_pattern = _stored_entries(local.jacobian, len(u))
        hessian, hessian_pattern = _stored_entries(local.hessian, len(u))
        return SparseExpansion(
            local.objective, local.gradient, local.constraints, jacobian, hessian, jacobian_pattern, hessian_pattern
        )

    def take(self, samples: Array) -> Self:
        """The problems of the samples with these indices, which may repeat."""
        return self.narrow(samples)

    def narrow(self, samples: Array, **changes: Any) -> Self:
        """For a subclass's `take`: a copy with some samples' start and bounds, and with its own fields changed."""
        lower = take_rows(self.lower, samples)
        upper = take_rows(self.upper, samples)
        return attrs.evolve(self, start=self.start[samples], lower=lower, upper=upper, **changes)

    def no_multipliers(self) -> Array:
        """Zeros of the shape (samples, constraints)."""
        return np.zeros((len(self.start), self.constraints))


@attrs.frozen(eq=False)
class SparseProblem:
    """For each sample, minimise uᵀQ u / 2 + qᵀu with J u = limits in the first `equalities` rows, and <= in the others.

    All samples have the same patterns. A solver is given both triangles of Q, no entry twice, and no NaN.

    Attributes:
        hessian_pattern: That of Q.
        hessian: The entries of Q, with a row for each sample or one row that they share.
        linear: q, of the shape (samples, variables).
        jacobian_pattern: That of J.
        jacobian: The entries of J, with a row for each sample or one row that they share.
        limits: The shape is (samples, constraints). Infinity turns an inequality off.
        equalities: How many of the constraints are equalities.
        deadline: The value of `time.monotonic()` at which a solver should give up.
    """

    hessian_pattern: Pattern
    hessian: Array
    linear: Array
    jacobian_pattern: Pattern
    jacobian: Array
    limits: Array
    equalities: int
    deadline: float = np.inf

    def take(self, samples: Array) -> Self:
        """The problems of the samples with these indices."""
        return attrs.evolve(
            self,
            hessian=take_rows(self.hessian, samples),
            linear=self.linear[samples],
            jacobian=take_rows(self.jacobian, samples),
            limits=self.limits[samples],
        )


@attrs.frozen(eq=False)
class Attempt:
    """Where a solver stopped. It claims nothing: the node polishes it and judges it.

    Attributes:
        value: The shape is (samples, variables). A sample that failed has its last point, or NaN.
        multipliers: The shape is (samples, constraints). A `NodeProblem` needs none, but a `ConeProblem` does.
        causes: For each sample of a `ConeProblem`, `Status.NOT_CONVERGED` if its value is worth polishing, or else the
            `Status` that the solver blames. The node tests that claim against the data.
    """

    value: Array
    multipliers: Array | None = None
    causes: Array | None = None


class NodeSolver(ABC):
    """Proposes a minimiser for each sample of a batch. Its answer need only be close.

    It must not raise because one sample is infeasible, unbounded or NaN, and must not change the problem's arrays.

    Example:
        >>> import numpy as np
        >>> from karush import nodes
        >>> class Unconstrained(nodes.NodeSolver):
        ...     def supports(self, problem):
        ...         return isinstance(problem, nodes.NodeProblem) and problem.quadratic and not problem.constraints
        ...
        ...     def solve(self, problem):
        ...         local = problem.expand(problem.start, problem.no_multipliers())
        ...         step = np.linalg.solve(local.hessian, local.gradient[..., None])[..., 0]
        ...         return nodes.Attempt(problem.start - step)
        >>> nodes.QP(solver=Unconstrained())(2 * np.eye(2), [-2.0, 4.0]).round(6)
        array([ 1., -2.])
    """

    takes_sparse: bool = False
    """Whether it is to be given every QP as a `SparseProblem`. Its `Attempt` must then have the multipliers."""
    expands_sparsely: bool = False
    """Whether it calls only `expand_sparse`. A `DeclarativeNode` of any size is then verified on sparse matrices."""

    def supports(self, problem: object) -> bool:
        """Whether `solve` takes this problem. By default it takes any `NodeProblem`, and no `ConeProblem`."""
        return isinstance(problem, NodeProblem)

    @abstractmethod
    def solve(self, problem: Any) -> Attempt:
        """An attempt at each sample of `problem`, which is a `NodeProblem` or `ConeProblem` that `supports` took."""
