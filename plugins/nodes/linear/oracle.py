"""The base of the nodes that learn through an oracle: any function from linear costs to a minimiser."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import attrs
import numpy as np
from numpy.typing import ArrayLike

from karush.core import ops
from karush.core.arrays import Array
from karush.core.dispatch import backend_in_block
from karush.core.errors import InputError
from karush.core.node import Solution, Status, is_ok
from karush.toolkit.nodes import ClosedFormNode, NodeBatch, Plan

Oracle: TypeAlias = Callable[[Array], ArrayLike | Solution]

_SAME_OBJECTIVE = 1e-6
"""Two minimisers' objectives agree to this share of their terms, even if the oracle works in float32."""


class Decisions(NamedTuple):
    """The oracle's minimiser and `Status` for each row of costs. A failed row has zeros."""

    value: Array
    code: Array


class OracleNode(ClosedFormNode):
    """Calls the oracle on the host, and checks what it gives."""

    def __init__(self, oracle: Oracle, batched: bool, on_failure: str) -> None:
        super().__init__(on_failure=on_failure)
        if not callable(oracle):
            raise InputError(f"oracle must be a function from costs to a minimiser, but got {oracle!r}.")
        self.oracle = oracle
        self.batched = batched
        # A set, because each call works on a shallow copy of the node.
        self._passed_checks: set[str] = set()

    def plan(self, batch: NodeBatch) -> Plan:
        """A node that the oracle calls on NumPy arrays stays on this call's backend, in whatever thread it runs."""
        plan = super().plan(batch)

        def search(*inputs: Array) -> Sequence[Array]:
            with backend_in_block(batch.backend):
                return plan.search(*inputs)

        return attrs.evolve(plan, search=search)

    def decide(self, costs: Array) -> Decisions:
        """The oracle's answers to costs of the shape (rows, n). It is not asked about costs that are not finite."""
        value = np.zeros(costs.shape)
        code = np.full(len(costs), Status.NOT_FINITE)
        rows = np.flatnonzero(np.isfinite(costs).all(axis=1))
        if self.batched and len(rows):
            value[rows], code[rows] = self._ask(costs[rows])
        else:
            for row in rows:
                value[row], code[row] = self._ask(costs[row].copy())
        is_finite = np.isfinite(value).all(axis=1)
        code = np.where(is_ok(code), np.where(is_finite, Status.OPTIMAL, Status.NOT_FINITE), code)
        value[code != Status.OPTIMAL] = 0
        solved = np.flatnonzero(code == Status.OPTIMAL)
        if self.batched and len(solved) > 1 and "batching" not in self._passed_checks:
            self._check_batching(costs[solved[[0, -1]]], value[solved[[0, -1]]])
            self._passed_checks.add("batching")
        return Decisions(value, code)

    def _ask(self, costs: Array) -> Decisions:
        answer = self.oracle(costs)
        code = np.array(Status.OPTIMAL)
        if isinstance(answer, Solution):
            code = ops.to_numpy(answer.code)
            answer = answer.value
        if isinstance(answer, tuple) and any(map(np.ndim, answer)):
            raise InputError("The oracle must give only a minimiser, but gave a tuple. Leave out the objective.")
        value = np.asarray(ops.to_numpy(answer))
        if value.shape != costs.shape or value.dtype.kind not in "biuf":
            advice = " If it takes one vector at a time, pass batched=False." if self.batched else ""
            raise InputError(
                f"The oracle must give a minimiser, in the shape {costs.shape} of its costs, but gave "
                f"{type(answer).__name__} of the shape {value.shape}.{advice}"
            )
        return Decisions(value, code)

    def _check_batching(self, costs: Array, in_batch: Array) -> None:
        """A function written for one vector may run on a batch, and give nonsense of the right shape."""
        for cost, decision in zip(costs, in_batch, strict=True):
            alone = self._ask(cost[None].copy()).value[0]
            terms = np.abs(cost) @ (np.abs(alone) + np.abs(decision))
            if abs(cost @ (alone - decision)) > _SAME_OBJECTIVE * terms:
                raise InputError(
                    "The oracle gives a row of costs another answer in a batch than alone. It gets an array of the "
                    "shape (rows, n). If it takes one vector at a time, or is a random heuristic, pass batched=False."
                )
