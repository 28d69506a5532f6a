"""Compares a node's derivative with finite differences, and says what a difference means.

Each input moves along random directions in which every entry changes in proportion to its size, so that units do not
matter. That leaves zeros and tiny entries where they are, so they get a direction of their own.
"""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import attrs
import numpy as np
from scipy import sparse

from karush.core import ops
from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.core.dispatch import get_backend, use_backend
from karush.core.errors import InputError, check_positive
from karush.core.node import Node, Solution, Status, is_ok
from karush.toolkit.nodes import ADVICE

_STEPS = (1e-4, 1e-6, 1e-8)
_STEPS_FROM_ZERO = (1e-4, 1e-6, 1e-8, 1e-10, 1e-12)
"""Nothing says on what scale an entry of zero acts, so more steps are tried."""
_SMALL_ENTRY = 1e-3
"""Relative to the input's largest entry, or to 1 if that is more."""
_DIRECTIONS = 2
_KINK = 0.1
"""Two slopes that differ by this share are on different pieces of the function."""
_CLEAR_AGREEMENT = 0.01
"""At this share of the tolerance, no shorter step is tried."""
_CLEAR_CONTRADICTION = 10
"""A one-sided difference contradicts the derivative only if it is off by this many times its own bend."""
_LEAST_SLOPE = 1e-4
"""As a share of the value. Where the slopes vanish, the rounding of the value is all that the differences hold."""
_MAX_FINDINGS = 10
_ONLY_DEGENERATE = "Every sample is degenerate, where a derivative need not exist, so check at other inputs too."


@attrs.frozen
class Check:
    """The result of `check`. It is true if the check passed, and prints as its findings.

    Attributes:
        ok: Whether every sample was solved, and the derivative agrees with finite differences.
        error: The largest relative difference at a sample that has a derivative.
        findings: What is wrong, and what was left out, in sentences.
    """

    ok: bool
    error: float
    findings: tuple[str, ...]

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        verdict = "passed" if self.ok else "failed"
        lines = [f"The check {verdict}. The derivative and finite differences differ by at most {self.error:.1e}."]
        lines += self.findings[:_MAX_FINDINGS]
        if len(self.findings) > _MAX_FINDINGS:
            lines.append(f"... and {len(self.findings) - _MAX_FINDINGS} more.")
        return "\n".join(lines)


def check(node: Node, *inputs: Any, tolerance: float = 1e-5, seed: int = 0, **keywords: Any) -> Check:
    """Solve in float64, and test the backward pass against finite differences along random directions in each input.

    Args:
        node: The node to check.
        *inputs: As for a call of the node, with or without batch axes.
        tolerance: The largest relative difference that passes.
        seed: That of the directions.
        **keywords: As for a call of the node. A warm `start` and SciPy's sparse matrices are held fixed.

    Returns:
        The verdict, with an explanation of each difference.

    Example:
        >>> from karush import nodes
        >>> nodes.check(nodes.Sparsemax(), [0.5, 0.0, -2.0]).ok
        True
    """
    check_positive("tolerance", tolerance)
    if not isinstance(node, Node):
        raise InputError(f"check needs an instance of Node, but got {node!r}.")
    backend = get_backend(node, *inputs, *keywords.values())
    arguments = {f"input {index}": x for index, x in enumerate(inputs)} | keywords
    with use_backend(backend):
        return _Checker(node, backend, arguments, len(inputs), tolerance, seed).run()


class _Comparison(NamedTuple):
    """Two differences, each relative to the size of the slopes."""

    error: float
    """Between the derivative and the finite difference."""
    bend: float
    """Between the slopes of the two steps that make up the finite difference."""


class _Checker:
    def __init__(
        self, node: Node, backend: Backend, arguments: dict[str, Any], positional: int, tolerance: float, seed: int
    ) -> None:
        self._node = copy.copy(node)
        self._node.on_failure = "mask"
        self._backend = backend
        self._moving = {
            name: ops.to_numpy(x).astype(float)
            for name, x in arguments.items()
            if x is not None and name != "start" and not sparse.issparse(x)
        }
        self._arguments = arguments | self._moving
        self._positional = positional
        self._tolerance = tolerance
        self._random = np.random.default_rng(seed)
        self._codes = np.ravel(self._solve({}).code)
        self._notes: list[str] = []

    def run(self) -> Check:
        solved = is_ok(self._codes)
        degenerate = self._codes == Status.DEGENERATE
        regular = solved & ~degenerate
        faults = [f"For sample {sample}, {ADVICE[Status(self._codes[sample])]}." for sample in np.flatnonzero(~solved)]
        # With no regular sample the degenerate ones are compared, or else the check could not fail.
        compared = regular if regular.any() else degenerate
        self._notes += [
            f"Sample {sample} is degenerate, so it was left out: its derivative is one-sided or of least norm."
            for sample in np.flatnonzero(degenerate & ~compared)
        ]
        worst = 0.0
        for name in self._moving:
            for comparison in self._compare(name, compared):
                worst = max(worst, comparison.error)
                if not comparison.error <= self._tolerance:
                    cause = _explain(comparison) if regular.any() else _ONLY_DEGENERATE
                    faults.append(f"The derivative in {name} is off by {comparison.error:.1e}. {cause}")
                    break
        return Check(not faults, worst, (*faults, *self._notes))

    def _compare(self, name: str, samples: Array) -> Iterator[_Comparison]:
        """A comparison for each direction in one input."""
        x = self._moving[name]
        weights = self._random.normal(size=self._value(name, x).shape) * samples[:, None]
        tensor = self._backend.tensor
        (gradient,) = self._backend.vjp(partial(self._value, name), [tensor(x)], tensor(weights))

        def along(direction: Array, length: float) -> Array:
            weighted: Array = weights * self._value(name, x + length * direction)
            return weighted

        def slope(direction: Array) -> float:
            return float(np.sum(ops.to_numpy(gradient) * direction))

        sizes = np.where(np.isfinite(x), np.abs(x), 0)
        for _ in range(_DIRECTIONS):
            direction = self._random.normal(size=x.shape) * sizes
            yield _central_comparison(partial(along, direction), slope(direction), self._tolerance)

        unit = sizes.max(initial=1.0)
        is_small = np.abs(x) < _SMALL_ENTRY * unit
        if is_small.any():
            # Zero is often the edge of a domain, so each entry moves away from it.
            outward = np.where(x < 0, -unit, unit) * self._random.uniform(0.1, 1, x.shape)
            direction = np.where(is_small, outward, 0)
            comparison = _one_sided_comparison(partial(along, direction), slope(direction), self._tolerance)
            if comparison is None:
                self._notes.append(f"The entries of {name} near zero were left out: no step gave a steady slope.")
            else:
                yield comparison

    def _solve(self, changes: dict[str, Tensor]) -> Solution:
        arguments = list((self._arguments | changes).items())
        return self._node.solve(*(x for _, x in arguments[: self._positional]), **dict(arguments[self._positional :]))

    def _value(self, name: str, x: Tensor) -> Tensor:
        """The node's value with one input changed, as a row for each sample."""
        value = self._solve({name: x}).value
        parts = value if isinstance(value, tuple) else [value]
        return ops.concat([ops.reshape(part, (len(self._codes), -1)) for part in parts], 1)


def _central_comparison(along: Callable[[float], Array], claimed: float, tolerance: float) -> _Comparison:
    """At the step that agrees best."""
    here = along(0.0)
    comparisons = []
    for step in _STEPS:
        ahead = (along(step) - here) / step
        behind = (here - along(-step)) / step
        comparisons.append(_comparison(claimed, (ahead + behind).sum() / 2, ahead, behind, here))
        if not comparisons[-1].error > _CLEAR_AGREEMENT * tolerance:
            break
    return min(comparisons)


def _one_sided_comparison(along: Callable[[float], Array], claimed: float, tolerance: float) -> _Comparison | None:
    """None if the node refuses the move, or if no finite difference is steady enough to contradict the derivative."""
    here = along(0.0)
    contradictions = []
    for step in _STEPS_FROM_ZERO:
        try:
            first, second = along(step), along(2 * step)
        except InputError:
            return None
        near = (first - here) / step
        far = (second - first) / step
        comparison = _comparison(claimed, (3 * near - far).sum() / 2, near, far, here)
        is_steady = comparison.bend < _KINK
        if is_steady and not comparison.error > tolerance:
            return comparison
        if is_steady and comparison.error > _CLEAR_CONTRADICTION * comparison.bend:
            contradictions.append(comparison)
    return min(contradictions, default=None)


def _comparison(claimed: float, measured: float, slopes: Array, other_slopes: Array, value: Array) -> _Comparison:
    floor = max(_LEAST_SLOPE * np.linalg.norm(value), np.finfo(float).tiny)
    scale = max(np.linalg.norm(slopes), np.linalg.norm(other_slopes), floor)
    return _Comparison(float(abs(measured - claimed) / scale), float(np.linalg.norm(slopes - other_slopes) / scale))


def _explain(comparison: _Comparison) -> str:
    if np.isnan(comparison.error):
        return "It is NaN: look for sqrt, a norm or a power at zero, or a NaN in the unused branch of a where."
    if comparison.bend > _KINK:
        return "The two sides have different slopes, so the value has a kink, or jumps to another minimum, right here."
    return "The value is smooth here, so look for stop_gradient or detach in the node, or a wrong custom derivative."
