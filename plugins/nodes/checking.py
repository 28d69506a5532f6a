"""Compares a node's derivative with finite differences, and says what a difference means."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import numpy as np

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.core.dispatch import get_backend, use_backend
from karush.core.errors import InputError, check_positive
from karush.core.node import Node, Status
from karush.toolkit.nodes.host_node import ADVICE

_STEPS = (1e-4, 1e-6, 1e-8)
_DIRECTIONS = 2
_MAX_FINDINGS = 10
_ONLY_DEGENERATE = "Every sample is degenerate, where a derivative need not exist, so check at other inputs too."


@attrs.frozen
class Check:
    """`error` is the largest relative difference at a sample that has a derivative. Print it for the findings."""

    ok: bool
    error: float
    findings: tuple[str, ...]

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        verdict = "passed" if self.ok else "failed"
        more = [f"... and {len(self.findings) - _MAX_FINDINGS} more."] * (len(self.findings) > _MAX_FINDINGS)
        headline = f"The check {verdict}. The derivative and finite differences differ by at most {self.error:.1e}."
        return "\n".join([headline, *self.findings[:_MAX_FINDINGS], *more])


def check(node: Node, *inputs: Any, tolerance: float = 1e-5, seed: int = 0, **keywords: Any) -> Check:
    """Solve in float64, and test the backward pass along random directions in each input."""
    check_positive("tolerance", tolerance)
    if not isinstance(node, Node):
        raise InputError(f"check needs an instance of Node, but got {node!r}.")
    backend = get_backend(node, *inputs, *keywords.values())
    given = {f"input {index}": x for index, x in enumerate(inputs)} | keywords
    arrays = {name: x if x is None or name == "start" else ops.to_numpy(x).astype(float) for name, x in given.items()}
    with use_backend(backend):
        return _Checker(node, backend, arrays, len(inputs), seed).run(tolerance)


class _Checker:
    def __init__(self, node: Node, backend: Backend, arrays: dict[str, Any], positional: int, seed: int) -> None:
        self._node, self._backend, self._arrays, self._positional = copy.copy(node), backend, arrays, positional
        vars(self._node)["on_failure"] = "mask"
        self._random = np.random.default_rng(seed)
        self._codes = np.ravel(self._solve({}).code)

    def run(self, tolerance: float) -> Check:
        failed = np.flatnonzero(self._codes > Status.DEGENERATE)
        faults = [f"For sample {sample}, {ADVICE[Status(self._codes[sample])]}." for sample in failed]
        worst, regular, degenerate = 0.0, self._codes == Status.OPTIMAL, self._codes == Status.DEGENERATE
        # With no regular sample the degenerate ones are compared, or else the check could not fail.
        compared = regular if regular.any() else degenerate
        notes = [
            f"Sample {sample} is degenerate, so it was left out: its derivative is one-sided or of least norm."
            for sample in np.flatnonzero(degenerate & ~compared)
        ]
        for name in (name for name, x in self._arrays.items() if x is not None and name != "start"):
            for error, bend in self._compare(name, compared, tolerance):
                worst = max(worst, error)
                if not error <= tolerance:
                    cause = _explain(error, bend) if regular.any() else _ONLY_DEGENERATE
                    faults.append(f"The derivative in {name} is off by {error:.1e}. {cause}")
                    break
        return Check(not faults, worst, (*faults, *notes))

    def _solve(self, changes: dict[str, Any]) -> Any:
        arguments = list((self._arrays | changes).items())
        return self._node.solve(*(x for _, x in arguments[: self._positional]), **dict(arguments[self._positional :]))

    def _value(self, name: str, x: Tensor) -> Tensor:
        value = self._solve({name: x}).value
        return ops.concat(
            [ops.reshape(y, (len(self._codes), -1)) for y in (value if isinstance(value, tuple) else [value])], 1
        )

    def _compare(self, name: str, samples: Array, tolerance: float) -> Iterator[tuple[float, float]]:
        """The error at the best step, and how much the slopes on the two sides differ there."""
        x = self._arrays[name]
        value = self._value(name, x)
        weights = self._random.normal(size=value.shape) * samples[:, None]
        (gradient,) = self._backend.vjp(lambda x: self._value(name, x), *self._tensors(x, weights))
        sizes = np.where(np.isfinite(x), np.abs(x) + (not np.any(x)), 0)
        for _ in range(_DIRECTIONS):
            direction = self._random.normal(size=x.shape) * sizes
            claimed = float(np.sum(ops.to_numpy(gradient) * direction))
            yield _best_step(lambda t, d=direction: weights * self._value(name, x + t * d), claimed, tolerance)  # type: ignore[misc]

    def _tensors(self, x: Array, weights: Array) -> tuple[list[Tensor], Tensor]:
        return [self._backend.tensor(x)], self._backend.tensor(weights)


def _best_step(along: Callable[[float], Array], claimed: float, tolerance: float) -> tuple[float, float]:
    here, results = along(0.0), []
    for step in _STEPS:
        ahead, behind = (along(step) - here) / step, (here - along(-step)) / step
        scale = max(np.linalg.norm(ahead), np.linalg.norm(behind), 1e-4 * np.linalg.norm(here), 1e-300)
        results.append(
            (float(abs((ahead + behind).sum() / 2 - claimed) / scale), float(np.linalg.norm(ahead - behind) / scale))
        )
        if not results[-1][0] > tolerance / 100:
            break
    return min(results)


def _explain(error: float, bend: float) -> str:
    if np.isnan(error):
        return "It is NaN: look for sqrt, a norm or a power at zero, or a NaN in the unused branch of a where."
    if bend > 0.1:
        return "The two sides have different slopes, so the value has a kink, or jumps to another minimum, right here."
    return "The value is smooth here, so look for stop_gradient or detach in the node, or a wrong custom derivative."
