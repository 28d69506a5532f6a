"""A `Problem` written as plain functions."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import attrs

from karush.core import ops
from karush.core.arrays import Tensor
from karush.core.dispatch import get_backend
from karush.core.errors import InputError
from karush.core.problem import Batch, Evaluation, Problem

Function: TypeAlias = Callable[[Batch], Tensor]


@attrs.frozen
class Proxied:
    """A term whose true `value` has no useful derivative, with a `proxy` for the variables to descend."""

    value: Function
    proxy: Function


class FunctionProblem(Problem):
    """Each term is a scalar function of a batch, which reads `variables` by itself, or a `Proxied` pair."""

    def __init__(
        self,
        variables: Sequence[Tensor],
        objective: Function | Proxied,
        *,
        inequalities: Mapping[str, Function | Proxied] | None = None,
        equalities: Mapping[str, Function | Proxied] | None = None,
        data: Batch | None = None,
    ) -> None:
        inequalities, equalities, data = inequalities or {}, equalities or {}, data or {}
        if shared := inequalities.keys() & equalities.keys():
            raise InputError(f"{min(shared)!r} names both an inequality and an equality.")
        self.variables = list(variables)
        self.inequalities, self.equalities = tuple(inequalities), tuple(equalities)
        backend = get_backend(*self.variables, *data.values())
        self.data = {name: self._beside_variables(backend.tensor(column)) for name, column in data.items()}
        self._terms = [("objective", objective), *inequalities.items(), *equalities.items()]

    def evaluate(self, batch: Batch, training: bool = True) -> Evaluation:
        values, proxies = [], []
        for name, term in self._terms:
            values.append(self._scalar(name, term.value if isinstance(term, Proxied) else term, batch))
            proxies.append(self._scalar(name, term.proxy, batch) if isinstance(term, Proxied) else values[-1])
        true = ops.stop_gradient(ops.stack(values))
        return Evaluation(true[0], true[1:], lambda weights: ops.vecdot(weights, ops.stack(proxies)))

    def _beside_variables(self, column: Tensor) -> Tensor:
        return ops.asarray(column, self.variables[0], ops.dtype(column)) if self.variables else column

    def _scalar(self, name: str, function: Function, batch: Batch) -> Tensor:
        value = ops.asarray(function(batch), self.variables[0])
        if any(length != 1 for length in value.shape):
            raise InputError(f"{name!r} must give one number, but gave the shape {tuple(value.shape)}.")
        return ops.reshape(value, ())
