"""A cone program whose data are affine in some parameters, as plain arrays that need no cvxpy.

The program is to minimise xᵀP x / 2 + cᵀx with the slack s = b - A x in a product of cones. With the multipliers y, its
answer has P x + c + Aᵀy = 0, and s complementary to y. Both P x + c + Aᵀy and s are linear in the unknowns z = (x, y)
and in the parameters, once a 1 is appended to each for the constants. So one list of terms, each a number times a
parameter times an unknown, gives the data for a solver, the conditions, and their derivative in the parameters.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Self

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.cone_problem import ConeProblem, ConeSizes, SparseMatrices
from karush.core.errors import InputError
from karush.core.storage import Record
from karush.plugins.nodes.conic.products import ONE, BilinearMap
from karush.plugins.nodes.kkt.tolerances import DEFINITENESS

MAX_CONE_UNKNOWNS = 10_000_000
"""The factors of one sample of this size take gigabytes, however sparse it is."""
MAX_SEMIDEFINITE_SIDE = 128
"""A semidefinite cone's factors are dense, and take memory as the fourth power of its side."""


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
    logarithm_of: int | None = None
    """In a geometric program, the position of the parameter whose logarithm this is. A call does not give it."""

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

    Let θ be the flattened parameters followed by a 1, and let v be z followed by a 1. Then term k adds
    coefficients[k] * θ[sources[k]] * v[columns[k]] to the entry rows[k].

    Attributes:
        size: The length of x.
        unknowns: The length of z.
        outputs: For each variable, and in its shape, where its entries stand in (0, z).
        output_scales: For each variable, what those entries are multiplied by, or None.
        logarithmic_outputs: The positions of the variables of a geometric program, for which z has the logarithm.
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
    output_scales: Sequence[Array | None] = ()
    logarithmic_outputs: Sequence[int] = ()

    def to_record(self) -> Record:
        plain = {"cones": attrs.astuple(self.cones, recurse=False), "parameters": list(map(tuple, self.parameters))}
        return attrs.asdict(self, recurse=False) | plain

    @classmethod
    def from_record(cls, record: Record) -> Self:
        parameters = [DeclaredParameter(*declared) for declared in record["parameters"]]
        fields: Record = {**record, "cones": ConeSizes(*record["cones"]), "parameters": parameters}
        form = cls(**fields)
        check_size(form.unknowns, form.cones)
        if not form._is_consistent():
            raise InputError("The saved cone program is damaged: its terms do not fit its sizes.")
        return form

    def _is_consistent(self) -> bool:
        """The compiled kernels check no index."""
        cones = self.cones
        counts = [cones.zero, cones.nonnegative, cones.exponential, *cones.second_order, *cones.semidefinite]
        counts += [length for parameter in self.parameters for length in parameter.shape]
        if min(counts) < 0 or self.size < 1 or self.size + cones.rows != self.unknowns:
            return False
        if self.coefficients.ndim != 1 or self.coefficients.dtype != float:
            return False
        limits = [
            (self.rows, self.unknowns - 1),
            (self.columns, self.unknowns),
            (self.sources, self._parameter_starts[-1]),
        ]
        for indices, most in limits:
            if indices.shape != self.coefficients.shape or indices.dtype != np.int64:
                return False
            if indices.min(initial=0) < 0 or indices.max(initial=0) > most:
                return False
        return True

    @cached_property
    def output_entries(self) -> Array:
        """The entries of z that some output shows."""
        entries: Array = np.setdiff1d(np.concatenate(self.outputs, axis=None), 0) - 1
        return entries

    @cached_property
    def linear_costs(self) -> list[int]:
        """If this is a linear program, the positions of the parameters that enter its cost and nothing else."""
        in_gradient = self.rows < self.size
        is_quadratic = (in_gradient & (self.columns < self.size)).any()
        if is_quadratic or not self.is_polyhedral:
            return []
        in_cost = in_gradient & (self.columns == self.unknowns)
        only_in_cost = set(self._owners[in_cost].tolist()) - set(self._owners[~in_cost].tolist())
        return [position for position in range(len(self.parameters)) if position in only_in_cost]

    @property
    def is_polyhedral(self) -> bool:
        return self.cones.linear == self.cones.rows

    def apply(self, z: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        """(P x + c + Aᵀy, b - A x). A parameter has a row for each row of z, or one that they share."""
        ones = ops.ones_like(z[:, :1])
        flat = [ops.reshape(x, (ops.shape(x)[0], math.prod(x.shape[1:]))) * ones for x in parameters]
        theta = ops.concat([*flat, ones], -1)
        # An infinite limit turns its row off. That row's value is never used, but would make NaN of a derivative.
        theta = ops.where(theta == np.inf, 0.0, ops.where(theta == -np.inf, 0.0, theta))
        coefficients = np.nan_to_num(self.coefficients, posinf=0, neginf=0)
        of_parameters = ops.take(ops.matrix_transpose(theta), self.sources)
        of_z = ops.take(ops.matrix_transpose(ops.concat([z, ones], -1)), self.columns)
        terms = ops.multiply(of_parameters, coefficients[:, None]) * of_z
        return ops.matrix_transpose(ops.segment_sum(terms, self.rows, self.unknowns))

    def read_outputs(self, z: Tensor) -> list[Tensor]:
        """The value of each variable."""
        values = []
        for position, (places, entries) in enumerate(zip(self.outputs, self._output_selections, strict=True)):
            if isinstance(entries, slice):
                value = z[:, entries]
            else:
                value = ops.take(ops.concat([ops.zeros_like(z[:, :1]), z], -1), entries, -1)
            if places.ndim != 1:
                value = ops.reshape(value, (ops.shape(z)[0], *places.shape))
            if self.output_scales and self.output_scales[position] is not None:
                value = ops.multiply(value, self.output_scales[position])
            values.append(ops.exp(value) if position in self.logarithmic_outputs else value)
        return values

    def guess_point(self, parts: Sequence[Array]) -> Array:
        """x from the flat values of the variables, with zeros for the rest. If multipliers follow those, z."""
        padded = np.zeros((len(parts[0]), 1 + self.unknowns))
        for position, (places, part) in enumerate(zip(self.outputs, parts, strict=False)):
            padded[:, places.ravel()] = np.log(part) if position in self.logarithmic_outputs else part
        point = padded[:, 1 : 1 + self.size]
        if len(parts) > len(self.outputs):
            point = np.concatenate([point, parts[-1]], axis=1)
        return np.nan_to_num(point, posinf=0, neginf=0)

    @cached_property
    def _output_selections(self) -> list[slice | Array]:
        """For each variable, its slice of z if it has one, which costs a framework less than its places in (0, z)."""
        selections: list[slice | Array] = []
        for places in map(np.ravel, self.outputs):
            is_slice = len(places) > 0 and places[0] > 0 and (np.diff(places) == 1).all()
            selections.append(slice(int(places[0]) - 1, int(places[-1])) if is_slice else places)
        return selections

    @cached_property
    def pullbacks(self) -> list[BilinearMap]:
        """For each parameter, the map from a cotangent of `apply` and from (z, 1) to its gradient."""
        maps = []
        for position, first in enumerate(self._parameter_starts[:-1]):
            own = self._owners == position
            maps.append(
                BilinearMap(self.sources[own] - first, self.rows[own], self.columns[own], self.coefficients[own])
            )
        return maps

    def make_problem(self, parameters: Sequence[Array], samples: int) -> ConeProblem:
        """A matrix that depends only on parameters with one row has one row too."""
        flat = [x.reshape(len(x), -1) for x in parameters]
        data = self._data
        P = self.pattern.hessian.with_values(data.P.evaluate(flat))
        A = self.pattern.matrix.with_values(data.A.evaluate(flat))
        b = data.b.evaluate(flat)
        if b.max(initial=0) < np.inf:
            return ConeProblem(P, data.c.evaluate(flat, samples), A, _repeat(b, samples), self.cones)
        off = b == np.inf  # Such an inequality becomes 0 <= 1.
        off[:, : self.cones.zero] = False
        off[:, self.cones.linear :] = False
        A = A.with_values(np.where(off[:, A.rows], 0, A.values))
        return ConeProblem(P, data.c.evaluate(flat, samples), A, _repeat(np.where(off, 1, b), samples), self.cones)

    @property
    def pattern(self) -> ConeProblem:
        """One problem on the patterns that all share. An entry of a matrix is NaN if it depends on a parameter."""
        return self._data.pattern

    @cached_property
    def _parameter_starts(self) -> Array:
        """Where each parameter begins in θ, and where the 1 stands."""
        return np.cumsum([0, *(math.prod(parameter.shape) for parameter in self.parameters)])

    @cached_property
    def _owners(self) -> Array:
        """For each term, the position of its parameter. That of a constant is one past the last."""
        return np.searchsorted(self._parameter_starts, self.sources, side="right") - 1

    @cached_property
    def _data(self) -> "_DataMaps":
        size = self.size
        in_gradient = self.rows < size
        has_x = self.columns < size
        is_constant = self.columns == self.unknowns
        hessian, P = self._matrix_map(in_gradient & has_x, 0, size, 1.0)
        matrix, A = self._matrix_map(~in_gradient & has_x, size, self.cones.rows, -1.0)
        in_c = in_gradient & is_constant
        in_b = ~in_gradient & is_constant
        c = self._affine_map(in_c, self.rows[in_c], size, 1.0)
        b = self._affine_map(in_b, self.rows[in_b] - size, self.cones.rows, 1.0)
        return _DataMaps(P, c, A, b, ConeProblem(hessian, c.constant, matrix, b.constant, self.cones))

    def _matrix_map(self, terms: Array, first: int, height: int, sign: float) -> tuple[SparseMatrices, "_AffineMap"]:
        entries, places = np.unique(self.columns[terms] * height + self.rows[terms] - first, return_inverse=True)
        columns, rows = np.divmod(entries, max(height, 1))
        affine = self._affine_map(terms, places, len(entries), sign)
        values = affine.constant.copy()
        for _, linear in affine.parts:
            values[0, linear.places] = np.nan
        return SparseMatrices(rows, columns, (height, self.size), values), affine

    def _affine_map(self, terms: Array, places: Array, length: int, sign: float) -> "_AffineMap":
        """The map to a vector of `length`, in which the terms in the mask go to `places`."""
        owners = self._owners[terms]
        sources = self.sources[terms] - self._parameter_starts[owners]
        coefficients = sign * self.coefficients[terms]
        affine = _AffineMap(np.zeros((1, length)), [])
        for position in np.unique(owners):
            own = owners == position
            linear = BilinearMap(places[own], sources[own], np.zeros_like(places[own]), coefficients[own])
            if position < len(self.parameters):
                affine.parts.append((position, linear))
            else:
                linear.add_to(affine.constant, ONE, ONE)
        return affine


class _AffineMap(NamedTuple):
    """From the flattened parameters to a vector."""

    constant: Array
    parts: list[tuple[int, BilinearMap]]
    """The position of each parameter that enters, and its terms."""

    def evaluate(self, parameters: Sequence[Array], samples: int = 1) -> Array:
        for position, _ in self.parts:
            samples = max(samples, len(parameters[position]))
        result = self.constant.repeat(samples, axis=0)
        for position, linear in self.parts:
            linear.add_to(result, parameters[position], ONE)
        return result


class _DataMaps(NamedTuple):
    """The maps from the parameters to the data of a problem."""

    P: _AffineMap
    c: _AffineMap
    A: _AffineMap
    b: _AffineMap
    pattern: ConeProblem


def check_size(unknowns: int, cones: ConeSizes) -> None:
    if unknowns > MAX_CONE_UNKNOWNS:
        raise InputError(
            f"Convex takes up to {MAX_CONE_UNKNOWNS:,} variables and cone rows, but this has {unknowns:,}."
        )
    side = max(cones.semidefinite, default=0)
    if side > MAX_SEMIDEFINITE_SIDE:
        raise InputError(f"Convex takes semidefinite matrices of up to {MAX_SEMIDEFINITE_SIDE} rows, but has {side}.")


def _repeat(rows: Array, samples: int) -> Array:
    return rows if len(rows) == samples else rows.repeat(samples, axis=0)
