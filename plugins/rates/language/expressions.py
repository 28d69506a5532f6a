"""The rate language's trees. Each prints as the Python that builds it."""

import math
from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from typing import Any, TypeAlias

import attrs

from karush.core.arrays import Tensor
from karush.core.errors import InputError

MAX_DEPTH = 32

Value: TypeAlias = str | int | float | bool | None
"""A label, or an entry of a group column. None stands for a missing one."""


class Expression:
    """A number that depends on a classifier's decisions. Compare it with `<=` or `>=` to get a `Constraint`."""

    __array_ufunc__ = None  # NumPy scalars on the left defer to the methods here.

    @property
    def children(self) -> tuple["Expression", ...]:
        return ()

    def walk(self, depth: int = 0) -> Iterator["Expression"]:
        if depth > MAX_DEPTH:
            raise InputError(f"An expression may not be nested more than {MAX_DEPTH} deep.")
        yield self
        for child in self.children:
            yield from child.walk(depth + 1)

    def __add__(self, other: "Operand") -> "Expression":
        return _combine((1.0, self), (1.0, expression(other)))

    def __radd__(self, other: "Operand") -> "Expression":
        return expression(other) + self

    def __sub__(self, other: "Operand") -> "Expression":
        return _combine((1.0, self), (-1.0, expression(other)))

    def __rsub__(self, other: "Operand") -> "Expression":
        return expression(other) - self

    def __neg__(self) -> "Expression":
        return self * -1

    def __mul__(self, other: "Operand") -> "Expression":
        for factor, term in ((expression(other), self), (self, expression(other))):
            if (number := as_number(factor)) is not None:
                return _combine((number, term))
        raise InputError(f"A rate can be multiplied only by a number, but got {self} times {other}.")

    __rmul__ = __mul__

    def __truediv__(self, other: "Operand") -> "Expression":
        if (number := as_number(expression(other))) == 0:
            raise InputError(f"Cannot divide {self} by 0.")
        return Quotient(self, expression(other)) if number is None else self * (1 / number)

    def __rtruediv__(self, other: "Operand") -> "Expression":
        return expression(other) / self

    def __abs__(self) -> "Expression":
        return Extreme("abs", (self,))

    def __le__(self, other: "Operand") -> "Constraint":
        return _compare(self, "<=", expression(other))

    def __ge__(self, other: "Operand") -> "Constraint":
        return _compare(self, ">=", expression(other))

    def __lt__(self, other: "Operand") -> "Constraint":
        raise InputError(f"Compare {self} with <= or >=. A strict bound cannot be enforced.")

    __gt__ = __lt__


Operand: TypeAlias = Expression | float


@attrs.frozen(repr=False, cache_hash=True, order=False)
class Rate(Expression):
    """A ratio of two counts over a slice of the rows. `attached` holds arrays given in place of names."""

    kind: str
    by: tuple[str, ...] = ()
    where: tuple[tuple[str, tuple[Value, ...]], ...] = ()
    on: str | None = None
    label: Value = None
    per_class: bool = False
    baseline: str | None = None
    beta: float = 1.0
    attached: Mapping[str, Any] = attrs.field(factory=dict, eq=False)

    @property
    def columns(self) -> tuple[str, ...]:
        return (*self.by, *(column for column, _ in self.where), *([self.baseline] if self.baseline else []))

    def __repr__(self) -> str:
        shown = attrs.asdict(self, recurse=False, filter=lambda field, value: field.eq and value != field.default)
        shown["by"] = self.by[0] if len(self.by) == 1 else self.by
        shown["where"] = {column: values[0] if len(values) == 1 else list(values) for column, values in self.where}
        options = [f"{name}={value!r}" for name, value in shown.items() if name != "kind" and value not in ((), {})]
        return f"{self.kind}({', '.join(options)})"


@attrs.frozen(repr=False, order=False)
class Criterion(Expression):
    """An objective term that depends on the scores themselves, such as an AUC or a loss."""

    kind: str
    name: str | None = None
    function: Callable[[Tensor, Tensor], Tensor] | None = None

    def __repr__(self) -> str:
        return f"{self.kind}({self.name!r})" if self.name else f"{self.kind}()"


@attrs.frozen(repr=False, order=False)
class Sum(Expression):
    terms: tuple[tuple[float, Expression], ...] = ()
    constant: float = 0.0

    @property
    def children(self) -> tuple[Expression, ...]:
        return tuple(term for _, term in self.terms)

    def __repr__(self) -> str:
        parts = [(factor < 0, _scaled(abs(factor), term)) for factor, term in self.terms]
        if self.constant or not parts:
            leads = bool(parts) and parts[0][0] and self.constant > 0
            parts.insert(0 if leads else len(parts), (self.constant < 0, _number(abs(self.constant))))
        text = "".join(f" {'-' if negative else '+'} {part}" for negative, part in parts)
        return "-" * parts[0][0] + text[3:]


@attrs.frozen(repr=False, order=False)
class Quotient(Expression):
    top: Expression
    bottom: Expression

    @property
    def children(self) -> tuple[Expression, ...]:
        return self.top, self.bottom

    def __repr__(self) -> str:
        return f"{_bracketed(self.top)} / {_bracketed(self.bottom)}"


@attrs.frozen(repr=False, order=False)
class Extreme(Expression):
    """A "maximum" or "minimum" over its terms and all of their groups, or the "abs" of one term for each group."""

    kind: str
    terms: tuple[Expression, ...]

    @property
    def children(self) -> tuple[Expression, ...]:
        return self.terms

    def __repr__(self) -> str:
        return f"{self.kind}({', '.join(map(repr, self.terms))})"


@attrs.frozen(repr=False, order=False)
class Comparison:
    left: Expression
    sense: str
    right: Expression

    @property
    def violation(self) -> Expression:
        return self.left - self.right if self.sense == "<=" else self.right - self.left

    def __repr__(self) -> str:
        return f"{self.left} {self.sense} {self.right}"


@attrs.frozen(repr=False, order=False)
class Constraint:
    """Comparisons that must all hold. Where there are several, each has a tag that joins its name."""

    text: str
    parts: tuple[tuple[str, Comparison], ...] = attrs.field(eq=False)

    def __bool__(self) -> bool:
        raise InputError(
            f"The constraint {self} has no truth value. Python would drop one bound of `low <= rate <= high`, "
            "so write between(rate, low, high), and put several constraints in a list."
        )

    def __repr__(self) -> str:
        return self.text


def expression(operand: object) -> Expression:
    if isinstance(operand, Expression):
        return operand
    if isinstance(operand, bool) or not isinstance(operand, Real) or not abs(float(operand)) < math.inf:
        raise InputError(f"Expected a rate or a finite number, but got {operand!r}.")
    return Sum((), float(operand))


def as_number(term: Expression) -> float | None:
    return term.constant if isinstance(term, Sum) and not term.terms else None


def _combine(*scaled: tuple[float, Expression]) -> Expression:
    terms: list[tuple[float, Expression]] = []
    constant = 0.0
    for factor, term in scaled:
        flat = term if isinstance(term, Sum) else Sum(((1.0, term),))
        terms += [(factor * inner, each) for inner, each in flat.terms]
        constant += factor * flat.constant
    if not all(math.isfinite(number) for number in (constant, *(factor for factor, _ in terms))):
        raise InputError("A number in the expression is too large.")
    return terms[0][1] if len(terms) == 1 and terms[0][0] == 1 and not constant else Sum(tuple(terms), constant)


def _compare(left: Expression, sense: str, right: Expression) -> Constraint:
    if as_number(left) is not None:
        left, sense, right = right, "<=" if sense == ">=" else ">=", left
    comparison = Comparison(left, sense, right)
    return Constraint(repr(comparison), (("", comparison),))


def _number(value: float) -> str:
    return repr(value).removesuffix(".0")


def _scaled(factor: float, term: Expression) -> str:
    return _bracketed(term) if factor == 1 else f"{_number(factor)} * {_bracketed(term)}"


def _bracketed(term: Expression) -> str:
    return f"({term})" if isinstance(term, Sum | Quotient) else repr(term)
