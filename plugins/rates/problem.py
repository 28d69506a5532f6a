"""What to minimise and what must hold, before there is a model or any data."""

from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import Any

import attrs
import numpy as np

from karush.core import registry
from karush.core.arrays import Array, Tensor
from karush.core.backend import Backend
from karush.core.errors import InputError, unknown
from karush.core.storage import Record
from karush.core.surrogate import Surrogate
from karush.plugins.rates.compile.arithmetic import possible_range
from karush.plugins.rates.compile.compiled_problem import CompiledProblem
from karush.plugins.rates.compile.grouping import KnownGroups
from karush.plugins.rates.compile.rows import CodedRows, Reader, find_classes, read_rows
from karush.plugins.rates.language.expressions import (
    Comparison,
    Constraint,
    Expression,
    Extreme,
    Quotient,
    RateTerm,
    as_number,
    criteria_of,
    rates_of,
    terms_of,
)
from karush.plugins.rates.language.parser import FUNCTIONS, parse
from karush.plugins.rates.language.score_terms import loss
from karush.plugins.rates.train.bound_problem import BoundProblem, bind_model
from karush.plugins.rates.train.logits_problem import LogitsProblem
from karush.toolkit.data import Dataset, as_vector, group_column, named_columns
from karush.toolkit.training import gather_dataset

_LARGEST_PLAUSIBLE = {"<=": 1, ">=": 2}
"""A larger bound on a share must be a percentage. A floor a little above 1, as in a sweep, is merely infeasible."""


def _read_objective(given: Any) -> Expression | None:
    if given is None:
        return None
    if any(given is function for function in FUNCTIONS.values()):
        raise InputError(f"Write {given.__name__}() with its brackets.")
    found = given
    if isinstance(given, str):
        found = parse(given)
    elif callable(given):
        found = loss(given)
    if not isinstance(found, Expression) or not terms_of(found):
        raise InputError(f"The objective must be an expression such as rates.error(), but got {given!r}.")
    for node in found.walk():
        if isinstance(node, Extreme | Quotient) and criteria_of(node):
            raise InputError(f"{criteria_of(node)[0]} can only be added to the objective, but it is inside {node}.")
    return found


def _read_constraints(given: Any) -> dict[str, Constraint]:
    if given is None:
        return {}
    if isinstance(given, Mapping):
        return {str(name): _read_constraint(each) for name, each in given.items()}
    listed = given if isinstance(given, list | tuple) else [given]
    return {each.text: each for each in map(_read_constraint, listed)}


def _read_constraint(given: object) -> Constraint:
    found = parse(given) if isinstance(given, str) else given
    if not isinstance(found, Constraint):
        hint = " For an equality, use between(rate, low, high)." if isinstance(found, bool) else ""
        raise InputError(f"A constraint compares a rate with <= or >=, but got {given!r}.{hint}")
    criteria = criteria_of(*_sides(found))
    if criteria:
        raise InputError(f"{criteria[0]} can only be an objective, but it is in the constraint {found}.")
    if not rates_of(*_sides(found)):
        raise InputError(f"The constraint {found} has no rate in it.")
    for _, comparison in found.parts:
        _check_range(found, comparison)
    return found


def _check_range(constraint: Constraint, comparison: Comparison) -> None:
    """Refuse a divisor that may be negative, and a percentage in place of a share."""
    left = comparison.left
    if isinstance(left, Quotient) and possible_range(left.divisor)[0] < 0:
        raise InputError(f"The denominator of {left} could be negative.")
    bound = as_number(comparison.right) or 0
    if bound > _LARGEST_PLAUSIBLE[comparison.sense] and possible_range(left)[1] <= 1:
        raise InputError(f"In {constraint}, the left side is never above 1. For {bound:g}%, write {bound / 100:g}.")


def _sides(constraint: Constraint) -> list[Expression]:
    return [side for _, comparison in constraint.parts for side in (comparison.left, comparison.right)]


def _distinct(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))


@attrs.frozen
class RateProblem:
    """An objective to `minimize` or to `maximize`, `subject_to` some constraints.

    Args:
        minimize: An expression, or text that `rates.parse` reads. A function means `rates.loss(function)`.
        subject_to: Constraints or their text, as a list or as a dict by name.
        maximize: In place of `minimize`.

    Example:
        >>> from karush import rates
        >>> problem = rates.RateProblem("cost(fp=1, fn='balance')", ["recall(by='sex') >= 0.8"])
        >>> problem.goal, problem.columns
        ("minimize cost(fp=1, fn='balance')", ('balance', 'sex'))
    """

    minimize: Expression | None = attrs.field(default=None, converter=_read_objective)
    subject_to: Mapping[str, Constraint] = attrs.field(default=None, converter=_read_constraints)
    maximize: Expression | None = attrs.field(default=None, converter=_read_objective, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if (self.minimize is None) == (self.maximize is None):
            raise InputError("A RateProblem takes exactly one of minimize= and maximize=.")

    @property
    def objective(self) -> Expression:
        """What is minimised."""
        if self.maximize is not None:
            return -self.maximize
        assert self.minimize is not None
        return self.minimize

    @property
    def goal(self) -> str:
        """The objective as text, such as "minimize error()"."""
        return f"minimize {self.minimize}" if self.maximize is None else f"maximize {self.maximize}"

    @property
    def rates(self) -> list[RateTerm]:
        """The distinct rates in the objective and the constraints."""
        sides = [side for constraint in self.subject_to.values() for side in _sides(constraint)]
        return rates_of(self.objective, *sides)

    @property
    def columns(self) -> tuple[str, ...]:
        """All of the columns that it needs in `groups=`."""
        return _distinct(column for rate in self.rates for column in rate.columns)

    @property
    def group_columns(self) -> tuple[str, ...]:
        """The columns whose values are matched exactly: those in `by` and `where`, and baselines."""
        return _distinct(column for rate in self.rates for column in rate.group_columns)

    @property
    def numeric_columns(self) -> tuple[str, ...]:
        """The columns that are read as numbers: costs, weights, and those in comparisons."""
        return _distinct(column for rate in self.rates for column in rate.numeric_columns)

    @property
    def sliced_by(self) -> tuple[str, ...]:
        """The named columns in its `by` and `where` options, with a comparison such as "age >= 62" as one more."""
        return _distinct(
            name
            for rate in self.rates
            for name in (*rate.by, *dict(rate.where), *map(str, rate.conditions))
            if name not in rate.attached
        )

    @property
    def attached(self) -> dict[str, Any]:
        """The masks, baselines and data sets that were given in place of names, under the names that they got."""
        return {name: value for rate in self.rates for name, value in rate.attached.items()}

    def source_columns(self, names: Iterable[str]) -> tuple[str, ...]:
        """`names`, with each of the problem's comparisons replaced by the column that it reads."""
        sources = {str(condition): condition.column for rate in self.rates for condition in rate.conditions}
        return _distinct(sources.get(name, name) for name in names)

    def to_record(self) -> Record:
        """Text that `RateProblem(**record)` reads back."""
        objective = {"minimize": str(self.minimize)} if self.maximize is None else {"maximize": str(self.maximize)}
        return {**objective, "subject_to": {name: each.text for name, each in self.subject_to.items()}}

    def read(
        self,
        reader: Reader,
        data: Dataset,
        datasets: Mapping[str, Dataset] | None,
        columns: Collection[str] = (),
        use_attached: bool = True,
    ) -> CodedRows:
        """The rows of `data`, then those of each data set that a rate is `on`. All of them must have `columns`."""
        attached = self.attached
        names = _distinct(rate.on for rate in self.rates if rate.on is not None)
        others = {name: (datasets or {}).get(name, attached.get(name)) for name in names}
        parts = [self._read_one(reader, None, data, columns, attached if use_attached else {})]
        for name, other in others.items():
            if not isinstance(other, Dataset):
                raise InputError(f"{unknown('data set', name, datasets or ())} Pass datasets={{{name!r}: Dataset(x)}}.")
            arrays = attached if use_attached or other is attached.get(name) else {}
            parts.append(self._read_one(reader, name, gather_dataset(other), columns, arrays).from_source(name))
        return CodedRows.concatenate(parts)

    def compile(
        self, rows: CodedRows, classes: Array, known: KnownGroups | None = None, admit: bool = True
    ) -> CompiledProblem:
        """Write the problem out for the groups of `rows`, with the `known` ones first, and no others unless `admit`."""
        return CompiledProblem(self.objective, self.subject_to, rows, classes, known, admit)

    def bind(
        self,
        model: Any,
        x: Any,
        y: Any = None,
        *,
        groups: Any = None,
        weights: Any = None,
        counts: Any = None,
        positive: Any = None,
        datasets: Mapping[str, Dataset] | None = None,
        surrogate: str | Surrogate = "logistic",
        seed: int = 0,
        backend: str | Backend | None = None,
    ) -> BoundProblem:
        """A `Problem` for a solver's `init` and `step`, or for its `solve`. The arguments are as in `rates.fit`."""
        data = gather_dataset(Dataset(x, y, groups, weights, counts=counts))
        classes = find_classes(data.y, positive)
        compiled = self._compile_for_training(data, datasets, classes)
        return bind_model(model, compiled, classes, data.x, surrogate, seed, backend)

    def bind_labels(
        self,
        y: Any,
        *,
        groups: Any = None,
        weights: Any = None,
        counts: Any = None,
        positive: Any = None,
        surrogate: str | Surrogate = "logistic",
        like: Tensor = None,
    ) -> LogitsProblem:
        """A `Problem` for a loop that runs the model itself, and hands over the logits that it already has.

        Args:
            y: The labels of all training rows, (n,).
            like: A tensor of the model, whose framework, device and dtype the problem follows.

        The other arguments are as in `rates.fit`.
        """
        # Each row's position stands in for its features, so that it is known again once weightless rows are dropped.
        positions = np.arange(len(as_vector("y", y)), dtype=float)
        data = Dataset(positions, y, groups, weights, counts=counts)
        compiled = self._compile_for_training(data, None, find_classes(y, positive))
        return LogitsProblem(compiled, len(positions), registry.resolve("surrogate", surrogate, Surrogate), like)

    def _compile_for_training(
        self, data: Dataset, datasets: Mapping[str, Dataset] | None, classes: Array
    ) -> CompiledProblem:
        compiled = self.compile(self.read(partial(read_rows, classes), data, datasets), classes)
        compiled.require_values()
        compiled.require_rows("training rows")
        return compiled

    def _read_one(
        self, reader: Reader, name: str | None, data: Dataset, columns: Collection[str], arrays: Mapping[str, Any]
    ) -> CodedRows:
        """One data set, with the columns that the rates on it need. `arrays` may stand in for some of those."""
        rates = [rate for rate in self.rates if rate.on == name]
        categories = [*columns]
        for rate in rates:
            categories += [*rate.group_columns, *map(str, rate.conditions)]
        stand_ins = {column: arrays[column] for column in categories if column in arrays}
        if stand_ins and data.is_streamed:
            raise InputError(
                "A mask or a baseline that is an array cannot be matched to the rows of a stream or of shards. "
                "Put it among the groups, and name it: where='name' or baseline='name'."
            )
        groups = {**stand_ins, **named_columns(data.groups)}
        amounts = {column: group_column(groups, column) for rate in rates for column in rate.amount_columns}
        all_rows = reader(data.replace(groups=groups, amounts=amounts), _distinct(categories))
        rows = CodedRows(all_rows.data.drop_weightless())
        if not len(rows):
            source = "x" if name is None else f"The data set {name!r}"
            raise InputError(f"{source} has no row with a weight above 0.")
        return rows
