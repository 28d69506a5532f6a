"""A user's recorded problem, with the batched derivatives that solving and differentiating it need.

The recording `terms` gives one vector: the objective, and then the constraints. The Lagrangian is its product with the
weights (1, multipliers). So one gradient in (u, weights) holds every first-order quantity, and that gradient's
Jacobian in u holds the Hessian of the Lagrangian, the gradient of the objective and the constraints' Jacobian.
A large problem gets only the non-zero entries of that matrix, from a few of its products, as `sparsity.py` explains.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from typing import Self

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.errors import InputError
from karush.core.node_solver import Expansion, NodeProblem, Pattern, SparseExpansion, take_rows
from karush.plugins.nodes.declarative.sparsity import Compression, find_pattern, merge_patterns
from karush.plugins.nodes.kkt.solver_node import MAX_UNKNOWNS
from karush.plugins.nodes.kkt.tolerances import MIN_SIZE
from karush.toolkit.nodes import Equation, LinearSolve, Recording, Shape

_NEARBY = 1e-3
"""A pattern is looked for this far from a point, as a share of each variable. That seldom leaves the domain."""
_RECORDINGS_KEPT = 128


def _lagrangian(terms: Recording, inputs: Sequence[Tensor], u: Tensor, weights: Tensor) -> Tensor:
    return ops.sum(weights * terms.run(*inputs, u)[0])


def _derivatives(terms: Recording, u: Tensor, weights: Tensor, *inputs: Tensor) -> list[Tensor]:
    """The gradient of the Lagrangian, the objective and the constraints in one vector, and its Jacobian."""
    return list(terms.backend.linearize(lambda u: _gradient(terms, inputs, u, weights), u))


def _products(terms: Recording, u: Tensor, weights: Tensor, seeds: Tensor, *inputs: Tensor) -> list[Tensor]:
    """The objective and the constraints, and each seed times the Hessian of the Lagrangian in (u, weights)."""

    def product(seed: Tensor) -> Tensor:
        return ops.concat(terms.backend.vjp(partial(_gradient, terms, inputs), [u, weights], seed))

    return [terms.run(*inputs, u)[0], terms.backend.vmap(product)(seeds)]


def _gradient(terms: Recording, inputs: Sequence[Tensor], u: Tensor, weights: Tensor) -> Tensor:
    return ops.concat(terms.backend.vjp(partial(_lagrangian, terms, inputs), [u, weights], ops.ones((), u)))


@lru_cache(_RECORDINGS_KEPT)
def kkt_equation(terms: Recording, size: int, shared: tuple[bool, ...], solve: LinearSolve) -> Equation:
    """The gradient of the Lagrangian in z, which is u and the multipliers, is zero. It is kept to be traced once."""

    def lagrangian(z: Tensor, *inputs: Tensor) -> Tensor:
        weights = ops.concat([ops.ones((1,), z), z[size:]])
        return _lagrangian(terms, inputs, z[:size], weights)

    def residual(z: Tensor, *inputs: Tensor) -> Tensor:
        def total(z: Tensor) -> Tensor:
            return ops.sum(terms.map_samples(lagrangian, (False, *shared), z, *inputs))

        return terms.backend.vjp(total, [z], ops.ones((), z))[0]

    return Equation(terms.backend, residual, solve).with_traced_vjp()


@attrs.frozen(eq=False)
class _Sparsity:
    """The pattern of the whole matrix of derivatives, and its parts."""

    compression: Compression
    hessian: Pattern
    gradient_columns: Array
    jacobian: Pattern

    @classmethod
    def of(cls, pattern: Pattern) -> Self | None:
        compression = Compression.of(pattern)
        if compression is None:
            return None
        height, size = pattern.shape
        first, last = np.searchsorted(pattern.rows, [size, size + 1])
        hessian = Pattern(pattern.rows[:first], pattern.columns[:first], (size, size))
        jacobian = Pattern(pattern.rows[last:] - size - 1, pattern.columns[last:], (height - size - 1, size))
        return cls(compression, hessian, pattern.columns[first:last], jacobian)

    def to_expansion(self, values: Array, entries: Array) -> SparseExpansion:
        first = len(self.hessian)
        hessian, slopes, jacobian = np.split(entries, [first, first + len(self.gradient_columns)], axis=1)
        gradient = np.zeros((len(values), self.hessian.shape[0]))
        gradient[:, self.gradient_columns] = slopes
        return SparseExpansion(values[:, 0], gradient, values[:, 1:], jacobian, hessian, self.jacobian, self.hessian)


@attrs.define(eq=False)
class _Findings:
    """What is known of a recording's derivatives. It outlives the call, so the pattern is found once."""

    sparsity: _Sparsity | None = None
    is_dense: bool = False


@lru_cache(_RECORDINGS_KEPT)
def _findings_for(terms: Recording) -> _Findings:
    return _Findings()


@attrs.frozen(eq=False)
class RecordedProblem(NodeProblem):
    """The batch of problems that a `DeclarativeNode` hands to its solver."""

    terms: Recording
    inputs: Sequence[Array]
    """The captured values, and then the node's inputs."""
    shared: Sequence[bool]
    padded: bool = False
    """Subsets come in every size, and each size would need a trace of its own, so they are padded to a power of 4."""

    def take(self, samples: Array) -> Self:
        return self.narrow(samples, inputs=[take_rows(x, samples) for x in self.inputs], padded=True)

    def evaluate(self, u: Array, multipliers: Array) -> Expansion:
        size = u.shape[1]
        height = size + 1 + self.constraints
        values, slopes = self._call(_derivatives, u, multipliers, [], [(height,), (height, size)])
        return Expansion(
            objective=values[:, size].copy(),
            gradient=slopes[:, size].copy(),
            constraints=values[:, size + 1 :].copy(),
            jacobian=slopes[:, size + 1 :].copy(),
            hessian=slopes[:, :size].copy(),
        )

    def is_sparse(self) -> bool:
        """Whether the derivatives are, as far as is known. The first call for a recording looks near the start."""
        findings = _findings_for(self.terms)
        if findings.sparsity is None and not findings.is_dense:
            self._extend_pattern(*self._draw_point_near(self.start))
        return not findings.is_dense

    def evaluate_sparse(self, u: Array, multipliers: Array) -> SparseExpansion:
        """A pattern that was found at one point may lack entries at another, so each evaluation checks it."""
        local, is_complete = self._evaluate_on_known_pattern(u, multipliers)
        if not is_complete:
            # A random point nearby also shows the entries that are about to appear.
            self._extend_pattern(*self._draw_point_near(u))
            local, is_complete = self._evaluate_on_known_pattern(u, multipliers)
        if not is_complete:
            self._extend_pattern(u, multipliers)
            local, _ = self._evaluate_on_known_pattern(u, multipliers)
        return local

    def _evaluate_on_known_pattern(self, u: Array, multipliers: Array) -> tuple[SparseExpansion, bool]:
        """The expansion, and whether it passed the check."""
        if not self.is_sparse():
            return super().evaluate_sparse(u, multipliers), True
        sparsity = _findings_for(self.terms).sparsity
        assert sparsity is not None
        values, products = self._multiply(u, multipliers, sparsity.compression.seeds)
        entries, is_incomplete = sparsity.compression.read_entries(products)
        # An entry that is not finite may lie outside the pattern, where only the values can show it.
        values = np.where(np.isfinite(products.sum(axis=(1, 2)))[:, None], values, np.nan)
        return sparsity.to_expansion(values, entries), not is_incomplete.any()

    def _draw_point_near(self, u: Array) -> tuple[Array, Array]:
        """u and multipliers at which no derivative is zero by chance, as many are at a start of zeros."""
        random = np.random.default_rng(0)
        offsets = _NEARBY * (np.abs(u) + MIN_SIZE) * random.uniform(0.5, 1, u.shape[1])
        nearby = np.where(u + offsets < self.upper, u + offsets, u - offsets)
        return nearby, self.no_multipliers() + random.uniform(0.5, 1, self.constraints)

    def _extend_pattern(self, u: Array, multipliers: Array) -> None:
        """Add the entries that are not zero at this point to those that are known, or note that they are too many."""
        findings = _findings_for(self.terms)
        size = u.shape[1]
        shape = size + 1 + self.constraints, size
        pattern = find_pattern(lambda seeds: self._multiply(u, multipliers, seeds)[1], shape)
        sparsity = None
        if pattern is not None:
            if findings.sparsity is not None:
                sparsity = _Sparsity.of(merge_patterns(pattern, findings.sparsity.compression.pattern))
            # The entries of earlier calls, with other data, may be what makes it too full.
            sparsity = sparsity or _Sparsity.of(pattern)
        if sparsity is not None:
            findings.sparsity = sparsity
        elif size <= MAX_UNKNOWNS:
            findings.is_dense = True
        else:
            raise InputError(
                f"u has {size:,} entries, and too many of them meet in one term of the objective or in one constraint. "
                f"Such a dense problem may have up to {MAX_UNKNOWNS:,}. A larger one must be sparse: give a quantity "
                "that many terms share, such as a state or a sum, a variable of its own and an equality."
            )

    def _multiply(self, u: Array, multipliers: Array, seeds: Array) -> list[Array]:
        return self._call(_products, u, multipliers, [seeds[None]], [(1 + self.constraints,), seeds.shape])

    def _call(
        self,
        function: Callable[..., list[Tensor]],
        u: Array,
        multipliers: Array,
        common: Sequence[Array],
        shapes: Sequence[Shape],
    ) -> list[Array]:
        """`function(terms, u, weights, *common, *inputs)` for each sample, whose results have these `shapes`."""
        samples = len(u)
        weights = np.ones((samples, 1 + self.constraints))
        weights[:, 1:] = multipliers
        point = (u[self._padded_rows], weights[self._padded_rows]) if self.padded else (u, weights)
        shared = [*[True] * len(common), *self.shared]
        results = self.terms.on_host(function, shared, [*common, *self._padded_inputs], shapes, varying=2)(*point)
        return [result[:samples] for result in results]

    @cached_property
    def _padded_rows(self) -> Array:
        samples = len(self.start)
        length = 4 ** math.ceil(math.log2(samples) / 2) if self.padded else samples
        return np.arange(length) % samples

    @cached_property
    def _padded_inputs(self) -> list[Array]:
        return [
            x if shared and len(x) == 1 else x[self._padded_rows % len(x)]
            for x, shared in zip(self.inputs, self.shared, strict=True)
        ]
