"""A `Problem` written as plain functions."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.dispatch import get_backend
from karush.core.errors import InputError, check_choice, check_positive
from karush.core.problem import Batch, Evaluation, Problem
from karush.toolkit.training.scaling import estimate_units

BatchFunction: TypeAlias = Callable[[Batch], Tensor]


@attrs.frozen
class Proxied:
    """A term whose true value has no useful derivative, such as a count.

    Attributes:
        value: The true function, which the multipliers follow and by which snapshots are judged.
        proxy: A smooth stand-in, which the variables descend.

    Example:
        >>> import numpy as np
        >>> from karush import ops
        >>> share = Proxied(lambda batch: ops.mean(batch["s"] > 0), lambda batch: ops.mean(ops.sigmoid(batch["s"])))
        >>> float(share.value({"s": np.array([-1.0, 2.0])}))
        0.5
    """

    value: BatchFunction
    proxy: BatchFunction


class FunctionProblem(Problem):
    """Minimise f(batch), subject to each g(batch) <= 0 and each h(batch) = 0.

    Each term is a function from a batch to a scalar, which reads `variables` by itself, or a `Proxied` pair.

    Args:
        variables: The framework's variables to train, such as `model.parameters()`.
        objective: The term f.
        inequalities: The terms g, by name.
        equalities: The terms h, by name.
        data: Columns with a row each on the first axis. A batch holds some of their rows under the same names.
        units: By how much the "objective", or a named constraint, changes over a typical move of the variables. A term
            that is left out has the unit 1. By default, the units are estimated from gradients near the start.

    Example:
        >>> import numpy as np
        >>> import karush as ks
        >>> u = ks.get_backend().variable(np.zeros(1))
        >>> problem = ks.FunctionProblem([u], lambda _: (u[0] - 2) ** 2, inequalities={"cap": lambda _: u[0] - 1})
        >>> training = ks.Training(steps=300, optimizer=ks.Optimizer("sgd", 0.2))
        >>> run = ks.create("solver", "augmented_lagrangian").solve(problem, training)
        >>> run.snapshots[-1][0].round(2)
        array([1.])
    """

    def __init__(
        self,
        variables: Sequence[Tensor],
        objective: BatchFunction | Proxied,
        *,
        inequalities: Mapping[str, BatchFunction | Proxied] | None = None,
        equalities: Mapping[str, BatchFunction | Proxied] | None = None,
        data: Batch | None = None,
        units: Mapping[str, float] | None = None,
    ) -> None:
        inequalities = inequalities or {}
        equalities = equalities or {}
        data = data or {}
        shared_names = inequalities.keys() & equalities.keys()
        if shared_names:
            raise InputError(f"{min(shared_names)!r} names both an inequality and an equality.")
        for name, unit in (units or {}).items():
            check_choice("term", name, ["objective", *inequalities, *equalities])
            check_positive(f"The unit of {name!r}", unit)

        self.variables = list(variables)
        self.inequalities = tuple(inequalities)
        self.equalities = tuple(equalities)
        backend = get_backend(*self.variables, *data.values())
        self.data = {name: self._beside_variables(backend.tensor(column)) for name, column in data.items()}
        self.description = "" if units is None else repr(sorted(units.items()))
        self._terms = [("objective", objective), *inequalities.items(), *equalities.items()]
        self._given_units = units

    def evaluate(self, batch: Batch, training: bool = True) -> Evaluation:
        values = []
        proxies = []
        for name, term in self._terms:
            if isinstance(term, Proxied):
                values.append(self._call(name, term.value, batch))
                proxies.append(self._call(name, term.proxy, batch))
            else:
                value = self._call(name, term, batch)
                values.append(value)
                proxies.append(value)
        true_values = ops.stop_gradient(ops.stack(values))
        return Evaluation(true_values[0], true_values[1:], lambda weights: ops.vecdot(weights, ops.stack(proxies)))

    def units(self, batch: Batch) -> Array:
        if self._given_units is not None:
            return np.array([self._given_units.get(name, 1.0) for name, _ in self._terms], float)

        def smooth_term(name: str, term: BatchFunction | Proxied) -> Callable[[], Tensor]:
            function = term.proxy if isinstance(term, Proxied) else term
            return lambda: self._call(name, function, batch)

        return estimate_units(self, [smooth_term(name, term) for name, term in self._terms])

    def _beside_variables(self, column: Tensor) -> Tensor:
        """`column` on the variables' device, in its own dtype."""
        return ops.asarray(column, self.variables[0], ops.dtype(column)) if self.variables else column

    def _call(self, name: str, function: BatchFunction, batch: Batch) -> Tensor:
        value = ops.asarray(function(batch), self.variables[0])
        if any(length != 1 for length in value.shape):
            raise InputError(f"{name!r} must give one number, but gave the shape {tuple(value.shape)}.")
        return ops.reshape(value, ())
