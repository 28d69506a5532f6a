"""The syntax trees of the rate language, in which a user writes objectives and constraints on a classifier.

Python's operators build them: `recall(by="sex") >= recall() - 0.05` is a `Constraint` with one `Comparison`, of a
`RateTerm` and a `Sum`. The leaves are rates, which count decisions, and criteria, which read scores. The inner nodes
are `Sum`, `Quotient` and `Extreme`. A tree holds no data and computes nothing. It prints as the Python that builds it,
and is saved as that text.
"""

import keyword
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, TypeAlias

import attrs

from karush.core.arrays import Tensor
from karush.core.errors import InputError
from karush.core.rate import Rate
from karush.plugins.rates.language.conditions import Condition, format_number
from karush.toolkit.data import Scalar

MAX_DEPTH = 32


class Expression:
    """A number that depends on a classifier's decisions. Compare it with `<=` or `>=` to get a `Constraint`.

    Expressions can be added, subtracted, scaled by numbers, divided by each other and passed to `abs`.

    Example:
        >>> from karush import rates
        >>> 5 * rates.fnr() + rates.fpr()
        5 * fnr() + fpr()
    """

    __array_ufunc__ = None  # NumPy scalars on the left defer to the methods here.

    @property
    def children(self) -> tuple["Expression", ...]:
        """The expressions directly inside this one."""
        return ()

    def walk(self, depth: int = 0) -> Iterator["Expression"]:
        """This expression, and then all of those inside it."""
        if depth > MAX_DEPTH:
            raise InputError(f"An expression may not be nested more than {MAX_DEPTH} deep.")
        yield self
        for child in self.children:
            yield from child.walk(depth + 1)

    def __add__(self, other: "Operand") -> "Expression":
        return _linear_combination((1.0, self), (1.0, as_expression(other)))

    def __radd__(self, other: "Operand") -> "Expression":
        return as_expression(other) + self

    def __sub__(self, other: "Operand") -> "Expression":
        return _linear_combination((1.0, self), (-1.0, as_expression(other)))

    def __rsub__(self, other: "Operand") -> "Expression":
        return as_expression(other) - self

    def __neg__(self) -> "Expression":
        return self * -1

    def __mul__(self, other: "Operand") -> "Expression":
        operand = as_expression(other)
        for factor, term in ((as_number(operand), self), (as_number(self), operand)):
            if factor is not None:
                return _linear_combination((factor, term))
        raise InputError(f"A rate can be multiplied only by a number, but got {self} times {other}.")

    __rmul__ = __mul__

    def __truediv__(self, other: "Operand") -> "Expression":
        divisor = as_expression(other)
        number = as_number(divisor)
        if number is None:
            return Quotient(self, divisor)
        if number == 0:
            raise InputError(f"Cannot divide {self} by 0.")
        return _linear_combination((1 / number, self))

    def __rtruediv__(self, other: "Operand") -> "Expression":
        return as_expression(other) / self

    def __abs__(self) -> "Expression":
        return Extreme("abs", (self,))

    def __le__(self, other: "Operand") -> "Constraint":
        return _as_constraint(compare(self, "<=", other))

    def __ge__(self, other: "Operand") -> "Constraint":
        return _as_constraint(compare(self, ">=", other))

    def __lt__(self, other: "Operand") -> "Constraint":
        raise InputError(f"Compare {self} with <= or >=. A strict bound cannot be enforced.")

    __gt__ = __lt__


Operand: TypeAlias = Expression | float


@attrs.frozen(repr=False, cache_hash=True, order=False)
class RateTerm(Expression):
    """The rate that is registered as `kind`, over a slice of the rows."""

    kind: str
    definition: Rate = attrs.field(eq=False)
    options: tuple[tuple[str, object], ...] = ()
    """The arguments of `definition` that differ from their defaults."""
    by: tuple[str, ...] = ()
    """Group columns. The term stands for one rate for each combination of their values."""
    where: tuple[tuple[str, tuple[Scalar, ...]], ...] = ()
    """Columns, each with the values that it may have."""
    conditions: tuple[Condition, ...] = ()
    on: str | None = None
    """The name of the data set whose rows it counts, or None for the main one."""
    label: Scalar = None
    """The class that counts as positive. With `per_class`, each does in turn."""
    per_class: bool = False
    weight: str | None = None
    """A numeric column that weighs the rows."""
    part: int | None = None
    """Which one of the definition's ratios is meant, once a rate with several has been written out as their sum."""
    attached: Mapping[str, Any] = attrs.field(factory=dict, eq=False)
    """The arrays and data sets that were given in place of names, under the names that they got."""

    @property
    def baseline(self) -> str | None:
        return self.definition.baseline_column()

    @property
    def group_columns(self) -> tuple[str, ...]:
        """The columns whose values are matched exactly."""
        baseline = () if self.baseline is None else (self.baseline,)
        return (*self.by, *dict(self.where), *baseline)

    @property
    def amount_columns(self) -> tuple[str, ...]:
        """The columns that weigh or price the rows."""
        weight = () if self.weight is None else (self.weight,)
        return (*weight, *self.definition.amount_columns())

    @property
    def numeric_columns(self) -> tuple[str, ...]:
        return (*(condition.column for condition in self.conditions), *self.amount_columns)

    @property
    def columns(self) -> tuple[str, ...]:
        return (*self.group_columns, *self.numeric_columns)

    def __repr__(self) -> str:
        given = {
            "by": _one_or_all(self.by) if self.by else None,
            "where": self._where_argument(),
            "on": self.on,
            "label": self.label,
            "per_class": self.per_class or None,
            "weight": self.weight,
        }
        arguments = [f"{name}={value!r}" for name, value in given.items() if value is not None]
        arguments += [f"{name}={value!r}" for name, value in self.options]
        if is_callable_name(self.kind):
            call = f"{self.kind}({', '.join(arguments)})"
        else:
            call = f"rate({', '.join([repr(self.kind), *arguments])})"
        return call if self.part is None else f"{call}[{self.part}]"

    def _where_argument(self) -> object:
        filters: list[object] = [str(condition) for condition in self.conditions]
        if self.where:
            filters.append({column: _one_or_all(list(values)) for column, values in self.where})
        return _one_or_all(filters) if filters else None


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
    """`constant` plus each term times its factor."""

    terms: tuple[tuple[float, Expression], ...] = ()
    constant: float = 0.0

    @property
    def children(self) -> tuple[Expression, ...]:
        return tuple(term for _, term in self.terms)

    def __repr__(self) -> str:
        summands = [(factor, _format_multiple(abs(factor), term)) for factor, term in self.terms]
        constant = (self.constant, format_number(abs(self.constant)))
        if not summands or (summands[0][0] < 0 < self.constant):
            summands.insert(0, constant)
        elif self.constant:
            summands.append(constant)
        (first_factor, first), *others = summands
        text = f"-{first}" if first_factor < 0 else first
        for factor, summand in others:
            text += f" - {summand}" if factor < 0 else f" + {summand}"
        return text


@attrs.frozen(repr=False, order=False)
class Quotient(Expression):
    dividend: Expression
    divisor: Expression

    @property
    def children(self) -> tuple[Expression, ...]:
        return self.dividend, self.divisor

    def __repr__(self) -> str:
        return f"{_format_operand(self.dividend)} / {_format_operand(self.divisor)}"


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
    """Either "<=" or ">="."""
    right: Expression

    @property
    def violation(self) -> Expression:
        """An expression that is at most 0 exactly where the comparison holds."""
        return self.left - self.right if self.sense == "<=" else self.right - self.left

    def __repr__(self) -> str:
        return f"{self.left} {self.sense} {self.right}"


@attrs.frozen(repr=False, order=False)
class Constraint:
    """Comparisons that must all hold. Where there are several, each has a tag that joins its name.

    Attributes:
        text: The constraint as the rate language writes it.
        parts: Pairs of a tag and a comparison.

    Example:
        >>> from karush import rates
        >>> constraint = rates.between(rates.positive_rate(), 0.2, 0.8)
        >>> dict(constraint.parts)
        {'low': positive_rate() >= 0.2, 'high': positive_rate() <= 0.8}
    """

    text: str
    parts: tuple[tuple[str, Comparison], ...] = attrs.field(eq=False)

    def __bool__(self) -> bool:
        raise InputError(
            f"The constraint {self} has no truth value. Python would drop one bound of `low <= rate <= high`, "
            "so write between(rate, low, high), and put several constraints in a list."
        )

    def __repr__(self) -> str:
        return self.text


def as_expression(operand: object) -> Expression:
    if isinstance(operand, Expression):
        return operand
    if isinstance(operand, bool) or not isinstance(operand, Real) or not math.isfinite(operand):
        raise InputError(f"Expected a rate or a finite number, but got {operand!r:.200}.")
    return Sum((), float(operand))


def as_number(term: Expression) -> float | None:
    """The value of a constant expression, or None for any other."""
    return term.constant if isinstance(term, Sum) and not term.terms else None


def compare(left: Expression, sense: str, right: Operand) -> Comparison:
    """The comparison, turned round if that puts a number on the right."""
    other = as_expression(right)
    if as_number(left) is None or as_number(other) is not None:
        return Comparison(left, sense, other)
    return Comparison(other, "<=" if sense == ">=" else ">=", left)


def terms_of(*trees: Expression) -> list[Expression]:
    """The distinct rates and criteria in the trees."""
    nodes = (node for tree in trees for node in tree.walk())
    return list(dict.fromkeys(node for node in nodes if isinstance(node, RateTerm | Criterion)))


def rates_of(*trees: Expression) -> list[RateTerm]:
    return [term for term in terms_of(*trees) if isinstance(term, RateTerm)]


def criteria_of(*trees: Expression) -> list[Criterion]:
    return [term for term in terms_of(*trees) if isinstance(term, Criterion)]


def is_callable_name(kind: str) -> bool:
    """Whether text can call a rate by this name. One such as "provider:name" is written with `rate(...)`."""
    return kind.isascii() and kind.isidentifier() and not keyword.iskeyword(kind)


def _linear_combination(*multiples: tuple[float, Expression]) -> Expression:
    terms: list[tuple[float, Expression]] = []
    constant = 0.0
    for factor, term in multiples:
        as_sum = term if isinstance(term, Sum) else Sum(((1.0, term),))
        terms += [(factor * inner_factor, inner) for inner_factor, inner in as_sum.terms]
        constant += factor * as_sum.constant
    if not math.isfinite(constant) or not all(math.isfinite(factor) for factor, _ in terms):
        raise InputError("A number in the expression is too large.")
    match terms:
        case [(1.0, only)] if not constant:
            return only
    return Sum(tuple(terms), constant)


def _as_constraint(comparison: Comparison) -> Constraint:
    return Constraint(repr(comparison), (("", comparison),))


def _one_or_all(items: Sequence[object]) -> object:
    return items[0] if len(items) == 1 else items


def _format_multiple(factor: float, term: Expression) -> str:
    operand = _format_operand(term)
    return operand if factor == 1 else f"{format_number(factor)} * {operand}"


def _format_operand(term: Expression) -> str:
    return f"({term})" if isinstance(term, Sum | Quotient) else repr(term)
