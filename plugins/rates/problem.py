"""What to minimise and what must hold, before there is a model or any data."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import attrs
import numpy as np

from karush.core import registry
from karush.core.arrays import Array
from karush.core.backend import Backend
from karush.core.errors import InputError, unknown
from karush.core.storage import Record
from karush.plugins.rates.compile.columns import Column
from karush.plugins.rates.compile.convex_form import interval
from karush.plugins.rates.compile.grouping import KnownGroups
from karush.plugins.rates.compile.program import Program, leaves_of
from karush.plugins.rates.compile.rows import (
    Dataset,
    Reader,
    Rows,
    find_classes,
    named_columns,
    read_rows,
    require_columns,
    stack,
)
from karush.plugins.rates.language.expressions import (
    Comparison,
    Constraint,
    Criterion,
    Expression,
    Extreme,
    Quotient,
    Rate,
    as_number,
)
from karush.plugins.rates.language.parser import parse
from karush.plugins.rates.language.vocabulary import loss
from karush.plugins.rates.scorers import NetworkScorer
from karush.plugins.rates.train.bound_problem import BoundProblem
from karush.plugins.rates.train.surrogates import Surrogate
from karush.toolkit.data.lazy import is_lazy


def _objective(given: Any) -> Expression | None:
    if getattr(given, "__module__", None) == loss.__module__:
        raise InputError(f"Write {given.__name__}() with its brackets.")
    found = parse(given) if isinstance(given, str) else loss(given) if callable(given) else given
    if found is None:
        return None
    if not isinstance(found, Expression) or not leaves_of(found):
        raise InputError(f"The objective must be an expression such as rates.error(), but got {given!r}.")
    for node in found.walk():
        if isinstance(node, Extreme | Quotient) and (inside := _criteria(node)):
            raise InputError(f"{inside[0]} can only be added to the objective, but it is inside {node}.")
    return found


def _constraints(given: Any) -> dict[str, Constraint]:
    if isinstance(given, Mapping):
        return {str(name): _constraint(each) for name, each in given.items()}
    listed = () if given is None else given if isinstance(given, list | tuple) else [given]
    return {each.text: each for each in map(_constraint, listed)}


def _constraint(given: Any) -> Constraint:
    found = parse(given) if isinstance(given, str) else given
    if not isinstance(found, Constraint):
        hint = " For an equality, use between(rate, low, high)." if isinstance(found, bool) else ""
        raise InputError(f"A constraint compares a rate with <= or >=, but got {given!r}.{hint}")
    if inside := _criteria(*_sides(found)):
        raise InputError(f"{inside[0]} can only be an objective, but it is in the constraint {found}.")
    if not leaves_of(*_sides(found)):
        raise InputError(f"The constraint {found} has no rate in it.")
    for _, comparison in found.parts:
        _refuse_percentage(found, comparison)
    return found


def _refuse_percentage(constraint: Constraint, comparison: Comparison) -> None:
    """A floor a little above 1, as at the end of a sweep, is left to come out as infeasible."""
    share, bound = comparison.left, as_number(comparison.right) or 0
    if bound <= (1 if comparison.sense == "<=" else 2) or any(isinstance(node, Quotient) for node in share.walk()):
        return
    if interval(share, dict.fromkeys(leaves_of(share), (np.zeros(()), np.ones(()))))[1] <= 1:
        raise InputError(f"In {constraint}, the left side is never above 1. For {bound:g}%, write {bound / 100:g}.")


def _sides(constraint: Constraint) -> list[Expression]:
    return [side for _, comparison in constraint.parts for side in (comparison.left, comparison.right)]


def _criteria(*trees: Expression) -> list[Expression]:
    return [leaf for leaf in leaves_of(*trees) if isinstance(leaf, Criterion)]


@attrs.frozen
class RateProblem:
    """An objective to `minimize` or to `maximize`, `subject_to` a list or a named dict of constraints.

    Any of them may be text, as `rates.parse` reads it. A function as the objective means `rates.loss(function)`.
    """

    minimize: Expression | None = attrs.field(default=None, converter=_objective)
    subject_to: Mapping[str, Constraint] = attrs.field(default=None, converter=_constraints)
    maximize: Expression | None = attrs.field(default=None, converter=_objective, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if (self.minimize is None) == (self.maximize is None):
            raise InputError("A RateProblem takes exactly one of minimize= and maximize=.")

    @property
    def objective(self) -> Expression:
        """What is minimised."""
        return -self.maximize if self.maximize is not None else self.minimize or Expression()

    @property
    def goal(self) -> str:
        return f"minimize {self.minimize}" if self.maximize is None else f"maximize {self.maximize}"

    @property
    def rates(self) -> list[Rate]:
        sides = [side for constraint in self.subject_to.values() for side in _sides(constraint)]
        return [leaf for leaf in leaves_of(self.objective, *sides) if isinstance(leaf, Rate)]

    @property
    def columns(self) -> tuple[str, ...]:
        """The group columns that it names, baselines included."""
        return tuple(dict.fromkeys(column for rate in self.rates for column in rate.columns))

    @property
    def sliced_by(self) -> tuple[str, ...]:
        """The named columns in its `by` and `where` options."""
        names = (name for rate in self.rates for name in (*rate.by, *dict(rate.where)) if name not in rate.attached)
        return tuple(dict.fromkeys(names))

    @property
    def attached(self) -> dict[str, Any]:
        """The masks, baselines and data sets that were given in place of names, under the names that they got."""
        return {name: value for rate in self.rates for name, value in rate.attached.items()}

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
    ) -> Rows:
        """The rows of `data`, then those of each data set that a rate is `on`. All of them must have `columns`."""
        attached = self.attached
        sets: dict[str | None, Dataset] = {None: data}
        for on in dict.fromkeys(rate.on for rate in self.rates if rate.on is not None):
            if not isinstance(found := (datasets or {}).get(on, attached.get(on)), Dataset):
                raise InputError(f"{unknown('data set', on, datasets or ())} Pass datasets={{{on!r}: Dataset(x)}}.")
            sets[on] = found.pooled()
        parts = []
        for name, each in sets.items():
            needed = [*columns, *(column for rate in self.rates if rate.on == name for column in rate.columns)]
            own = attached if use_attached or each is attached.get(name or "") else {}
            if is_lazy(each.x) and own.keys() & set(needed):
                raise InputError(
                    "A mask or a baseline that is an array cannot be matched to the rows of a stream or of shards. "
                    "Put it among the groups, and name it: where='name' or baseline='name'."
                )
            each = attrs.evolve(
                each, groups={**{key: own[key] for key in needed if key in own}, **named_columns(each.groups)}
            )
            require_columns(needed, each)
            rows = reader(each, set(needed))
            parts.append(attrs.evolve(rows, sources=Column(rows.sources.codes, (name,))).reweighted(rows.weights))
            if not len(parts[-1]):
                raise InputError(
                    f"{'x' if name is None else f'The data set {name!r}'} has no row with a weight above 0."
                )
        return stack(parts)

    def program(self, rows: Rows, classes: Array, known: KnownGroups | None = None, admit: bool = True) -> Program:
        return Program(self.objective, self.subject_to, rows, classes, known, admit)

    def bind(
        self,
        model: Any,
        x: Any,
        y: Any = None,
        *,
        groups: Any = None,
        weights: Any = None,
        positive: Any = None,
        datasets: Mapping[str, Dataset] | None = None,
        surrogate: str | Surrogate = "logistic",
        seed: int = 0,
        backend: str | Backend | None = None,
    ) -> BoundProblem:
        """A `Problem` for a solver's `init` and `step`, or for its `solve`. The arguments are as in `rates.fit`."""
        data = Dataset(x, y, groups, weights).pooled()
        classes = find_classes(data.y, positive)
        program = self.program(self.read(partial(read_rows, classes), data, datasets), classes)
        program.require_rows("training rows")
        scorer = NetworkScorer.of(model, program.rows, classes, data.x, backend, seed)
        return BoundProblem(scorer.network, program, registry.resolve("surrogate", surrogate, Surrogate))
