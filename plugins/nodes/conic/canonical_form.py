"""A cone program whose data are affine in some parameters, as plain arrays that need no cvxpy."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Self

import attrs
import numpy as np
from scipy import sparse

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError
from karush.core.node_solver import ConeProblem, ConeSizes
from karush.core.storage import Record
from karush.plugins.nodes.kkt.tolerances import DEFINITENESS


class DeclaredParameter(NamedTuple):
    """What cvxpy relied on when it compiled the problem. With other values, the answer would be another problem's."""

    name: str
    shape: tuple[int, ...]
    sign: int
    """The sign of its entries, or 0 if that is free."""
    definiteness: int
    """The sign of its eigenvalues, or 0."""
    zeros: Array | None = None
    """The mask of the entries that `diag` or `sparsity` leaves out."""

    def check(self, values: Array) -> None:
        """Refuse a batch of values that are not as declared."""
        if self.zeros is not None:
            self._refuse(
                np.count_nonzero(values[:, self.zeros], axis=1) > 0, "a nonzero entry outside its diag or sparsity"
            )
        if self.sign:
            signed = self.sign * values.reshape(len(values), -1)
            self._refuse(np.count_nonzero(signed < 0, axis=1) > 0, "an entry against its declared sign")
        if self.definiteness:
            finite = np.nan_to_num(values, posinf=0, neginf=0)
            signed = self.definiteness * np.linalg.eigvalsh(finite + finite.mT).reshape(len(values), -1)
            wrong = signed.min(axis=1) < -DEFINITENESS * np.abs(signed).max(axis=1)
            self._refuse(wrong, "an eigenvalue against its declared sign")

    def _refuse(self, wrong: Array, fault: str) -> None:
        if wrong.any():
            raise InputError(f"In sample {wrong.argmax()}, the parameter {self.name} has {fault}.")


@attrs.frozen(eq=False)
class ConeForm:
    """With z = (x, y), the vector (P x + c + Aᵀy, b - A x) as a sum of terms.

    Term k adds coefficients[k] * (parameters, 1)[sources[k]] * (z, 1)[columns[k]] to the entry rows[k]. The parameters
    are flattened and joined.

    Attributes:
        size: The length of x.
        unknowns: The length of z.
        outputs: For each variable, and in its shape, where its entries stand in (0, x).
    """

    rows: Array
    columns: Array
    sources: Array
    coefficients: Array
    size: int
    unknowns: int
    cones: ConeSizes
    outputs: Sequence[Array]
    parameters: Sequence[DeclaredParameter]

    def to_record(self) -> Record:
        plain = {"cones": attrs.astuple(self.cones, recurse=False), "parameters": list(map(tuple, self.parameters))}
        return attrs.asdict(self, recurse=False) | plain

    @classmethod
    def from_record(cls, record: Record) -> Self:
        parameters = [DeclaredParameter(*declared) for declared in record["parameters"]]
        fields: Record = {**record, "cones": ConeSizes(*record["cones"]), "parameters": parameters}
        return cls(**fields)

    @cached_property
    def output_entries(self) -> Array:
        """The entries of x that some output shows."""
        entries: Array = np.setdiff1d(np.concatenate(self.outputs, axis=None), 0) - 1
        return entries

    @cached_property
    def linear_costs(self) -> list[int]:
        """If this is a linear program, the positions of the parameters that enter its cost and nothing else."""
        in_gradient = self.rows < self.size
        is_quadratic = (in_gradient & (self.columns < self.size)).any()
        if is_quadratic or self.cones.zero + self.cones.nonnegative < self.unknowns - self.size:
            return []
        in_cost = in_gradient & (self.columns == self.unknowns)
        ends = np.cumsum([math.prod(parameter.shape) for parameter in self.parameters])
        owners = np.searchsorted(ends, self.sources, side="right")
        return [int(owner) for owner in np.setdiff1d(owners[in_cost], owners[~in_cost]) if owner < len(ends)]

    def apply(self, z: Tensor, parameters: Tensor) -> Tensor:
        """(P x + c + Aᵀy, b - A x), for rows of z and of (parameters, 1)."""
        z = ops.concat([z, ops.ones_like(z[:, :1])], -1)
        of_parameters = ops.take(ops.matrix_transpose(parameters), self.sources)
        of_z = ops.take(ops.matrix_transpose(z), self.columns)
        terms = ops.multiply(of_parameters, self.coefficients[:, None]) * of_z
        return ops.matrix_transpose(ops.segment_sum(terms, self.rows, self.unknowns))

    def make_problem(self, parameters: Array) -> ConeProblem:
        """The dense data for rows of (parameters, 1)."""
        size = self.size
        table = (self._to_table @ parameters.T).T
        table = np.ascontiguousarray(table).reshape(len(parameters), self.unknowns, size + 1)
        matrix = -table[:, size:, :size]
        limits = table[:, size:, size]
        inequalities = slice(self.cones.zero, self.cones.zero + self.cones.nonnegative)
        off = limits[:, inequalities] == np.inf
        if off.any():  # Such a row becomes 0 <= 1.
            matrix[:, inequalities][off] = 0
            limits[:, inequalities][off] = 1
        return ConeProblem(table[:, :size, :size].copy(), table[:, :size, size], matrix, limits, self.cones)

    @cached_property
    def _to_table(self) -> sparse.coo_array:
        """The linear map from (parameters, 1) to the flattened table [[P, c], [-A, b]]."""
        is_data = (self.columns < self.size) | (self.columns == self.unknowns)
        places = self.rows[is_data] * (self.size + 1) + np.minimum(self.columns[is_data], self.size)
        shape = self.unknowns * (self.size + 1), sum(math.prod(each.shape) for each in self.parameters) + 1
        return sparse.coo_array((self.coefficients[is_data], (places, self.sources[is_data])), shape)
