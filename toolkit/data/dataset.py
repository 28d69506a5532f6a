"""`Dataset`: the one place where the rows of a fit are checked, aligned, weighted, split, hashed and streamed."""

import hashlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, Self

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError, check_count
from karush.toolkit.data import checks, splits
from karush.toolkit.data.categorical import ABSENT, CodedColumn
from karush.toolkit.data.copies import Copies
from karush.toolkit.data.foreign import check_aligned, column_names, named_columns, take_rows
from karush.toolkit.data.hashing import key_hashes, row_hashes
from karush.toolkit.data.layout import InputLayout
from karush.toolkit.data.lazy import (
    Values,
    concatenate,
    full_column,
    is_large,
    is_lazy,
    row_blocks,
    rows_in_memory,
    sample_positions,
)
from karush.toolkit.data.privacy import is_repeat
from karush.toolkit.data.sampling import representative_positions
from karush.toolkit.data.spool import as_lazy, map_once, true_positions
from karush.toolkit.data.streams import read_stream

STREAM_FIELDS = ("x", "y", "groups", "weights", "counts", "key", "individuals")
"""What a stream's batches hold, unless a fit says otherwise."""

_PER_ROW_FIELDS = ("x", "y", "weights", "counts", "key", "offset", "context", "individuals", "hashes", "derived")
_MAX_EXPANDED_ROWS = 50_000
_MAX_INDEPENDENT_ROWS = 200_000


@attrs.frozen(eq=False, slots=False, repr=False)
class Dataset:
    """Rows of data, from any library and of any size.

    It keeps its arguments as they are given. `check` returns one whose columns are NumPy arrays or, for a large table,
    lazy ones that index and compute alike. The other methods need a checked data set, and return checked ones.

    Args:
        x: The features, (n, ...): an array, a tensor, a data frame, a sparse matrix, a dict or a tuple of a
            model's inputs, or a stream of batches.
        y: The labels, (n,) or (n, k), or None for unlabelled rows.
        groups: Named columns that are not features, as a dict or a data frame.
        weights: How much each row matters, (n,), as survey weights or money do. They are never evidence.
        key: A value for each row that gives identical rows different `hashes`.
        counts: How many independent rows each line stands for, (n,) in whole numbers. They are evidence.
        offset: A term to add to a linear predictor: (n,), (n, k), or one number.
        context: What a conditional density is conditioned on: (n, c), or one row for all.
        individuals: For panel data, whose each row is, (n,). An individual's rows are one piece of evidence,
            and stay on one side of every split.

    Example:
        >>> data = Dataset([[0.0], [1.0]], ["no", "yes"], weights=[1.0, 0.5], counts=[30, 20]).check()
        >>> data.total_weights.tolist(), data.row_count
        ([30.0, 10.0], 50.0)
    """

    x: Any
    y: Any = None
    groups: Any = None
    weights: Any = None
    key: Any = None
    counts: Any = attrs.field(default=None, kw_only=True)
    offset: Any = attrs.field(default=None, kw_only=True)
    context: Any = attrs.field(default=None, kw_only=True)
    individuals: Any = attrs.field(default=None, kw_only=True)
    amounts: Mapping[str, Values] = attrs.field(factory=dict, kw_only=True)
    """The group columns that `check` read as numbers. Those that it read as categories are in `groups`."""
    hashes: Values | None = attrs.field(default=None, kw_only=True)
    """A hash of each row's features and key, from `with_hashes`."""
    derived: Values = attrs.field(default=None, kw_only=True)
    """What an algorithm keeps with each row, (n, ...), such as a model's scores. It does not tell rows apart."""
    feature_names: tuple[str, ...] = attrs.field(default=(), kw_only=True)
    """The names of the columns of x, if `check` found a data frame with distinct ones."""
    layout: InputLayout | None = attrs.field(default=None, kw_only=True)
    """How x packs several inputs, if `read` found a dict or a tuple of them."""
    is_streamed: bool = attrs.field(default=False, kw_only=True)
    """Whether the rows came from a stream or from shards, so that no outside array lines up with them."""

    def __len__(self) -> int:
        return int(np.shape(self.x)[0])

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        given = [name for name in (*_PER_ROW_FIELDS, "groups") if getattr(self, name) is not None]
        return f"<Dataset of {', '.join(given)}>"

    def replace(self, **fields: Any) -> Self:
        """A copy with other values for some fields. They are not checked."""
        return attrs.evolve(self, **fields)

    def read(self, fields: Sequence[str] | None = None) -> Self:
        """Read a stream once, into temporary files. Any other data set is returned as it is.

        Args:
            fields: The keys that a batch may have. A tuple holds the first two, and then any groups. The default is
                a classifier's, whose x may also be a dict or a tuple of inputs. Those are packed into one matrix.
        """
        packs_inputs = fields is None
        if packs_inputs and InputLayout.applies_to(self.x):
            layout, packed = InputLayout.pack(self.x)
            return self.replace(x=packed, layout=layout)
        arguments = {name: getattr(self, name) for name in fields or STREAM_FIELDS}
        found = read_stream(packs_inputs, **arguments)
        return self if found["x"] is self.x else self.replace(**found, is_streamed=True)

    def check(
        self,
        *,
        features: Literal["finite", "gaps", "as given"] = "finite",
        names: Sequence[str] = (),
        categories: Collection[str] = (),
        amounts: Collection[str] = (),
        signed: bool = False,
    ) -> Self:
        """Check that the columns are valid and line up, and bring them to one form.

        Args:
            features: x must hold "finite" numbers, may also have "gaps" as NaN, or is left "as given".
            names: The features of an earlier fit. A data frame with as many columns is put in this order.
            categories: The group columns to keep in `groups`, each as a `CodedColumn`.
            amounts: The group columns to keep in `amounts`, as finite floats.
            signed: Whether weights may be negative, as those of simulated particle collisions are.

        Raises:
            InputError: It names the argument, and the row and column where there is one.
        """
        data = self.read()
        given = {name: getattr(data, name) for name in _PER_ROW_FIELDS}
        check_aligned(**given, groups=data.groups)
        x = checks.order_columns(data.x, names)
        found_names = tuple(names or column_names(x) or ())
        if features != "as given":
            x = checks.check_features(x, found_names, allow_gaps=features == "gaps")
        columns = checks.check_row_columns(x, given, signed)
        groups = named_columns(data.groups)
        return data.replace(
            **columns,
            groups={name: checks.check_categories(name, groups, x) for name in categories},
            amounts={name: checks.check_amounts(name, {**groups, **data.amounts}, x) for name in amounts},
            feature_names=found_names if len(set(found_names)) == len(found_names) else (),
        )

    @cached_property
    def total_weights(self) -> Values:
        """Each line's weight in an objective or a rate: `weights` times `counts`, (n,) in float64."""
        if self.counts is None:
            return full_column(self.x, 1.0) if self.weights is None else self.weights
        return self.counts if self.weights is None else self.weights * self.counts

    @property
    def row_count(self) -> float:
        """How many rows the lines stand for."""
        return float(len(self) if self.counts is None else self.counts.sum())

    @cached_property
    def unit_weights(self) -> Values:
        """For each line, the weight of one independent unit of it: a row with its copies, or an individual, (n,).

        With w = `total_weights`, a weighted mean over some rows has the precision of
        sum(w)² / sum(w · unit_weights) independent rows, which is Kish's effective sample size. For individuals
        that is a lower bound, which is reached if the rows of each are all alike.
        """
        if self.individuals is not None:
            return Copies([self.individuals], None).total_over_equal_rows(self.total_weights)
        return self.copies.total_over_copies(full_column(self.x, 1.0) if self.weights is None else self.weights)

    @cached_property
    def copies(self) -> Copies:
        """Which rows are equal in everything but their weight and key."""
        others = [self.context, self.offset, *self.amounts.values(), *(each.codes for each in self.groups.values())]
        features = [checks.comparable_numbers(self.x), *(column for column in others if column is not None)]
        labels = None if self.y is None else checks.comparable_numbers(self.y)
        # Where scores have replaced the features, the hashes still tell the rows apart.
        tags = [self.hashes] if self.hashes is not None and self.key is None else []
        return Copies(features, labels, tags)

    def with_hashes(self, features: Values = None) -> Self:
        """Add `hashes`: of x, or of other `features` for the same rows, and of the key."""
        features = self.x if features is None else features
        if self.key is None or np.isscalar(self.key):
            hashes = map_once(lambda block: row_hashes(block, key_hashes(self.key, len(block))), features)
        else:
            hashes = map_once(lambda block, keys: row_hashes(block, key_hashes(keys, len(block))), features, self.key)
        return self.replace(hashes=checks.match_storage(hashes, self.x))

    def digest(self) -> str:
        """A digest of the `hashes` in their order, by which the same rows are known again."""
        hashes: Values = self.with_hashes().hashes if self.hashes is None else self.hashes
        digest = hashlib.sha256()
        for block in row_blocks(hashes):
            digest.update(hashes[block].tobytes())
        return digest.hexdigest()

    def take(self, rows: Values | slice) -> Self:
        """The rows at a slice or at some positions. They are lazy if the positions are."""
        return self._map_columns(lambda column: take_rows(column, rows))

    def filter(self, mask: Values) -> Self:
        """The rows at which `mask`, (n,), is not zero."""
        if mask.all():
            return self
        return self.take(true_positions(checks.match_storage(mask, self.x)))

    def drop_weightless(self) -> Self:
        """Without the rows whose weight or count is 0."""
        return self if self.weights is None and self.counts is None else self.filter(self.total_weights)

    def blocks(self) -> Iterator[tuple[slice, Self]]:
        """The rows in pieces that fit in memory, each with its slice."""
        sized = [self.x] if self.hashes is None else [self.x, self.hashes]
        return ((block, self.take(block)) for block in row_blocks(*sized))

    def sample(self) -> Self:
        """As many rows as fit in memory: all of them, or an even sample of a large table."""
        return self.take(sample_positions(self.x))

    def representative(self) -> Self:
        """`sample`, and with it the rows that hold the extremes and rare levels of x, y and the context."""
        columns = [column for column in (self.x, self.y, self.context) if column is not None]
        if is_large(self.x):
            return self.take(representative_positions(*map(as_lazy, columns)))
        return self._map_columns(np.asarray)

    def distinct(self) -> Self:
        """One of each set of copies."""
        if self.copies.exist:
            return self.filter(np.asarray(self.copies.first_copy()) == np.arange(len(self)))
        if self.copies.times_pasted == 1:
            return self
        equal_rows_together = np.argsort(np.asarray(self.copies.hashes), kind="stable")
        return self.take(np.sort(equal_rows_together[:: self.copies.times_pasted]))

    def without_repeats(self, values: Array) -> Array:
        """`values`, (n,) or (n, k), with NaN where an earlier row of the same individual has the same in that column.

        What is left of a column has each value once for each individual, and so shows which values may be stored.
        """
        if self.individuals is None:
            return values
        repeats = np.apply_along_axis(is_repeat, 0, values, np.asarray(self.individuals))
        return np.where(repeats, np.nan, values)

    def canonical(self) -> Self:
        """Sorted, and with counts written out as repeats, so that a fit depends on neither the order nor the form.

        If the rows would not fit in memory, each line is cut into pieces of about equal `counts` instead, so that a
        minibatch of lines is still a fair sample. Whole weights are written out likewise if they total at most 50,000,
        or if the table lists each combination of a few values once. A large table is returned as it is.
        """
        if is_lazy(self.x):
            return self
        data = self.drop_weightless()
        if data.weights is not None and not (data.total_weights % 1).any() and (data.weights > 0).all():
            is_small = data.total_weights.sum() <= _MAX_EXPANDED_ROWS
            if is_small or (data.copies.is_coarse and not len(data.copies.repeated.hashes)):
                data = data.replace(weights=None, counts=data.total_weights)
        columns = [each for each in (data.weights, data.x, data.context, data.y, data.offset) if each is not None]
        data = data.take(np.lexsort(np.column_stack(columns).T))
        return data._spread_counts(rows_in_memory(data.x))

    def in_memory(self) -> Self:
        """With every lazy column read."""
        return self._map_columns(lambda column: np.asarray(column) if is_lazy(column) else column)

    def independent_rows(self) -> Self:
        """One line for each independent row, sorted by value, so that a fit depends on neither the order nor the form.

        Copies of a row become one line with their total weight. In a coarse table equal rows are independent, so its
        counts are written out instead, as far as memory allows. It reads the rows into memory.
        """
        data = self.in_memory()
        copies = data.copies
        _, first_rows, line_of_row = np.unique(copies.hashes, return_index=True, return_inverse=True)
        line_order = splits.lexicographic_order(copies.columns, first_rows)
        has_repeats = len(first_rows) < len(data) or data.counts is not None
        if not has_repeats:
            return data.take(first_rows[line_order])
        if not copies.is_coarse:
            weights = np.bincount(line_of_row, data.total_weights)[line_order]
            return data.take(first_rows[line_order]).replace(weights=weights, counts=None)
        tie_breakers = [] if data.weights is None else [data.weights]
        data = data.take(np.lexsort([*tie_breakers, np.argsort(line_order)[line_of_row]]))
        return data._spread_counts(max(_MAX_INDEPENDENT_ROWS, len(data)))

    def split(self, share: float, random: np.random.Generator) -> tuple[Self, Self]:
        """Hold out each independent row with the probability `share`, so that the two parts are independent samples.

        Copies of a row stay on one side, as do the rows of an individual. Otherwise the rows that a line's `counts`
        stand for are drawn one by one.

        Returns:
            The rest, and the rows that are held out.
        """
        counts = full_column(self.x, 1.0) if self.counts is None else self.counts
        if self.individuals is None:
            held = splits.draw_held_counts(self._copies_with_counts(), counts, share, random)
        else:
            held = counts * splits.draw_held_individuals(self.individuals, share, random)
        if not held.any() or (held == counts).all():
            raise InputError(f"Cannot set aside {share:.0%} of {len(self)} rows.")
        return self._with_counts(counts - held), self._with_counts(held)

    def hold_out(self, size: int, eligible: Values | None = None) -> tuple[Self, Self | None]:
        """Hold out about `size` rows for early stopping: the same ones at every call, and of a large table 32,768.

        Copies of a row stay on one side, as do the rows of an individual. A weighted table of all the combinations of
        a few values has no line to spare, so each line gives up the share `size / row_count` of its weight.

        Args:
            size: How many rows to hold out.
            eligible: A mask of the rows that may be held out, (n,).

        Returns:
            The rest, and the rows that are held out, or None if there are none.
        """
        if size == 0:
            return self, None
        is_weighted = self.weights is not None or self.counts is not None
        if (
            is_weighted
            and self.individuals is None
            and not is_lazy(self.x)
            and self.copies.is_coarse
            and (self.total_weights >= 0).all()
        ):
            field = "weights" if self.counts is None else "counts"
            whole = getattr(self, field)
            held = splits.draw_held_weights(whole, size / self.row_count, eligible)
            if not held.any():
                return self, None
            rest = self.replace(**{field: whole - held})
            return rest.drop_weightless(), self.replace(**{field: held}).drop_weightless()
        lines = max(1, round(size * len(self) / self.row_count))
        if self.individuals is None:
            rest_rows, held_rows = splits.choose_held_rows(self.copies, lines, eligible)
        else:
            rest_rows, held_rows = splits.choose_held_individuals(self.individuals, lines, eligible)
        return (self.take(rest_rows), self.take(held_rows)) if len(held_rows) else (self, None)

    def folds(self, count: int, random: np.random.Generator, strata: Array | None = None) -> tuple[Self, Array]:
        """Deal the rows into folds for cross-fitting. It reads them into memory.

        Copies of a row share a fold, as do the rows of an individual. The folds depend on neither the order of the rows
        nor the units of a column.

        Args:
            count: The number of folds.
            random: The source of the deal.
            strata: A code for each row, (n,), such as its label. Each stratum is spread evenly over the folds.

        Returns:
            The data set, and each of its lines' fold. With `counts`, a line is repeated for each fold that has some of
            its rows. Without, the lines are the same and in the same order.
        """
        check_count("The number of folds", count, least=2)
        data = self.in_memory()
        if data.individuals is not None:
            return data, splits.assign_individuals(data.individuals, strata, count, random)
        lines, folds, counts = splits.assign_folds(data.copies, data.counts, strata, count, random)
        if data.counts is None:
            return data, folds
        return data.take(lines).replace(counts=counts.astype(float)), folds

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """The rows of one data set after those of another. A group column that a part lacks is ABSENT or 0 there."""
        if len(parts) == 1:
            return parts[0]
        shapes = {part.x.shape[1:] for part in parts}
        if len(shapes) > 1:
            raise InputError(f"Every data set needs rows of one shape, but got {sorted(shapes)}.")
        fields: dict[str, Any] = {}
        for name in _PER_ROW_FIELDS:
            columns = [getattr(part, name) for part in parts]
            if name in ("weights", "counts") and any(column is not None for column in columns):
                ones = (full_column(part.x, 1.0) for part in parts)
                columns = [one if column is None else column for column, one in zip(columns, ones, strict=True)]
            if name == "individuals" and any(column is not None for column in columns):
                columns = [part.copies.hashes if part.individuals is None else part.individuals for part in parts]
            is_complete = not any(column is None or np.isscalar(column) for column in columns)
            fields[name] = concatenate(columns) if is_complete else None
        groups = {
            name: CodedColumn.concatenate([part._group_or_absent(name) for part in parts])
            for name in dict.fromkeys(name for part in parts for name in part.groups)
        }
        amounts = {
            name: concatenate([part.amounts.get(name, full_column(part.x, 0.0)) for part in parts])
            for name in dict.fromkeys(name for part in parts for name in part.amounts)
        }
        return parts[0].replace(**fields, groups=groups, amounts=amounts)

    def _group_or_absent(self, name: str) -> CodedColumn:
        column: CodedColumn = self.groups.get(name) or CodedColumn(full_column(self.x, ABSENT), ())
        return column

    def _copies_with_counts(self) -> Copies:
        """Equal lines can share one draw only if they stand for equally many rows."""
        if self.counts is None:
            return self.copies
        return attrs.evolve(self.copies, tags=[*self.copies.tags, self.counts])

    def _spread_counts(self, max_lines: int) -> Self:
        """With each line repeated as often as its count says, or in fewer and heavier repeats if there is no room."""
        if self.counts is None:
            return self
        lines, counts = splits.spread_counts(self.counts.astype(np.int64), max_lines)
        return self.take(lines).replace(counts=None if (counts == 1).all() else counts.astype(float))

    def _with_counts(self, counts: Values) -> Self:
        counted = self if self.counts is None else self.replace(counts=counts.astype(float))
        return counted.filter(counts)

    def _map_columns(self, function: Callable[[Values], Values]) -> Self:
        given = {name: getattr(self, name) for name in _PER_ROW_FIELDS}
        fields = {name: function(each) for name, each in given.items() if each is not None and not np.isscalar(each)}
        groups = {name: CodedColumn(function(each.codes), each.values) for name, each in self.groups.items()}
        amounts = {name: function(column) for name, column in self.amounts.items()}
        return self.replace(**fields, groups=groups, amounts=amounts)
