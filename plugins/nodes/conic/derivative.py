"""The implicit derivative of a cone program's answer in its parameters.

The factors that verified an answer serve its derivative too. They are Python objects, which no framework can hold, so
they stay on the host, and each sample carries a ticket by which its backward pass finds them. Only a tiny problem
on an accelerator takes its inverse along, since waiting for the device would cost more than all the rest.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.plugins.nodes.conic.canonical_form import ConeForm
from karush.plugins.nodes.conic.cones import cone_blocks
from karush.plugins.nodes.conic.factors import BatchFactors, ConeFactors
from karush.plugins.nodes.kkt.verified import Verified
from karush.toolkit.nodes import Equation, solve_by_inverse

_TICKETS_PER_SOLVE = 2**32
_MAX_INVERTED_UNKNOWNS = 32


class ConeDerivative:
    """Runs the solves of one call of a node, and differentiates them. Only a traced call runs more than one.

    `solve` takes the values of the parameters, and then any warm start. `like` is on the device of the results.
    """

    def __init__(
        self, backend: Backend, form: ConeForm, solve: Callable[..., Verified[ConeFactors]], like: Tensor
    ) -> None:
        self._backend = backend
        self._form = form
        self._solve = solve
        self._sends_inverse = form.unknowns <= _MAX_INVERTED_UNKNOWNS and not backend.on_host(like)
        self._first_tickets = itertools.count(0, _TICKETS_PER_SOLVE)
        self._latest: tuple[int, Verified[ConeFactors]] | None = None

    @property
    def outputs(self) -> list[tuple[Sequence[int], str]]:
        """For a `Plan`: z, the cones' cases, and the ticket or the inverse."""
        unknowns = self._form.unknowns
        factors = ((unknowns, unknowns), "float64") if self._sends_inverse else ((), "int64")
        return [((unknowns,), "float64"), ((self._form.cones.rows,), "float64"), factors]

    def search(self, *inputs: Array) -> list[Array]:
        found = self._solve(*inputs)
        if self._sends_inverse:
            return [*found.to_arrays(), _invert(found)]
        first = next(self._first_tickets)
        self._latest = first, found
        return [*found.to_arrays(), np.arange(first, first + len(found.code))]

    def root(self, found: Sequence[Tensor], parameters: Sequence[Tensor], inputs: Sequence[Tensor]) -> Tensor:
        """z as a function of the form's `parameters`. `inputs` are those of the search."""
        z, cases, factors = found
        equation = _conditions_of(self._backend, self._form)
        if self._sends_inverse:
            return equation.root(z, [factors], [cases, *parameters])
        equation = attrs.evolve(equation, solve=self._solve_on_tensors, on_host=self._backward_on_host)
        return equation.root(z, [factors, *map(ops.stop_gradient, inputs)], [cases, *parameters])

    def _solve_on_tensors(self, factors: Sequence[Tensor], right: Tensor, transpose: bool) -> Tensor:
        def solve(right: Array, tickets: Array, *inputs: Array) -> list[Array]:
            return [self._apply(partial(_solve, transpose=transpose), right, tickets, inputs)]

        (solution,) = self._backend.host_call(solve, [right, *factors], [(right.shape, "float64")])
        return solution

    def _backward_on_host(
        self, z: Array, cotangent: Array, saved: Sequence[Array], wanted: Sequence[int]
    ) -> list[Array]:
        count = 1 + len(self._form.parameters)
        tickets, *inputs = saved[count:]
        weights = self._apply(lambda each, rows: each.adjoint(rows), cotangent, tickets, inputs)
        z = np.concatenate([z, np.ones((len(z), 1))], axis=1)
        gradients = [np.zeros(saved[index].shape) for index in wanted]
        for index, gradient in zip(wanted, gradients, strict=True):
            if index > 0:  # The cases come first, and have no gradient.
                self._form.pullbacks[index - 1].add_to(gradient.reshape(len(gradient), -1), weights, z)
        return gradients

    def _apply(
        self, action: Callable[[BatchFactors, Array], Array], right: Array, tickets: Array, inputs: Sequence[Array]
    ) -> Array:
        """Apply each sample's factors to its rows of `right`. Under `vmap` it has several."""
        assert self._latest is not None
        first, found = self._latest
        samples = tickets - first
        with np.errstate(all="ignore"):
            if samples.min(initial=0) < 0 or samples.max(initial=0) >= len(found.code):
                # A trace has run again since, and its factors took the place of these.
                found = self._solve(*(np.array(x, float) for x in inputs))
                samples = np.arange(len(found.code))
            if len(samples) != len(right):
                samples = np.broadcast_to(samples, len(right))
            return found.factorization.apply(action, right, found.ok, samples)


def _invert(found: Verified[ConeFactors]) -> Array:
    samples, unknowns = found.point.shape
    rows = []
    for unit in np.eye(unknowns):
        right = np.tile(unit, (samples, 1))
        rows.append(found.factorization.apply(partial(_solve, transpose=True), right, found.ok))
    return np.stack(rows, axis=1)


def _solve(factors: BatchFactors, right: Array, transpose: bool) -> Array:
    return factors.solve(right, transpose)


@lru_cache(32)
def _conditions_of(backend: Backend, form: ConeForm) -> Equation:
    """Kept, so that its backward pass is traced once."""
    return Equation(backend, partial(_conditions, form), solve_by_inverse).with_traced_vjp()


def _conditions(form: ConeForm, z: Tensor, cases: Tensor, *parameters: Tensor) -> Tensor:
    """The equations of `ConeConditions`, on tensors and as functions of the parameters."""
    size = form.size
    samples = ops.shape(z)[0]
    gradient_and_slacks = form.apply(z, parameters)
    parts = [gradient_and_slacks[:, :size]]
    places = [np.arange(size)]
    for cone, rows in cone_blocks(form.cones):
        block = size + rows.ravel()
        s = ops.reshape(ops.take(gradient_and_slacks, block, -1), (samples, *rows.shape))
        y = ops.reshape(ops.take(z, block, -1), (samples, *rows.shape))
        equations = cone.equations(s, y, ops.expand_dims(ops.take(cases, rows[:, 0], -1)))
        parts.append(ops.reshape(equations, (samples, rows.size)))
        places.append(block)
    return ops.take(ops.concat(parts, -1), np.argsort(np.concatenate(places)), -1)
