"""What turns rows and one candidate's values into decisions.

A fit has one scorer and many candidates. A candidate is only a list of arrays, such as a network's parameters or a
threshold for each group, and the scorer knows what they mean. Each strategy brings its own sort of scorer, and
selection, prediction and saving use nothing but this interface.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, Self

import numpy as np

from karush.core import registry
from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.solver import Snapshot
from karush.core.storage import Record
from karush.plugins.rates.compile.cells import Group
from karush.plugins.rates.compile.rows import CodedRows
from karush.plugins.rates.language.expressions import Criterion
from karush.toolkit.data import Dataset, Values


class Scorer(ABC):
    classes: Array
    """The labels. Of two, the positive one is second."""
    columns: tuple[str, ...] = ()
    """The group columns that a decision needs."""
    groups: tuple[Group, ...] = ()
    """The combinations of those that it treats apart."""

    @abstractmethod
    def read(self, data: Dataset, columns: Collection[str]) -> CodedRows:
        """Checked rows with these group `columns`, in the form that the other methods take."""

    @abstractmethod
    def scores(self, values: Snapshot, rows: CodedRows) -> Values:
        """One candidate's scores: (n,) and positive where the decision is, or else (n, classes)."""

    @abstractmethod
    def decide(self, values: Snapshot, rows: CodedRows, chosen: Array | None = None) -> Array:
        """The class that one candidate gives to each row, or to the `chosen` ones."""

    def label_probabilities(self, rows: CodedRows) -> Values:
        """The probability of each label, (n, classes), which no candidate changes."""
        raise InputError("Only a model that fits itself, such as 'trees', keeps the labels' probabilities apart.")

    def contributions(self, values: Snapshot, rows: CodedRows) -> Array:
        """What each column, and last an intercept, adds to one candidate's `scores`, along a new last axis."""
        raise InputError("Only a model that fits itself, such as 'trees', says what each column contributes.")

    def group_effects(self, values: Snapshot, rows: CodedRows) -> Values:
        """What each row's group adds to one candidate's `scores`, beside the average group, (n,)."""
        return np.zeros(len(rows))

    @abstractmethod
    def criteria(self, values: Snapshot, rows: CodedRows, criteria: Sequence[Criterion]) -> list[float]:
        """One candidate's value of each AUC or loss."""

    @abstractmethod
    def add_shift(self, values: Snapshot, shift: float | Array) -> Snapshot:
        """A candidate whose scores are higher by `shift`. With more than two classes, that has an entry for each."""

    @property
    def absorbs_shifts(self) -> bool:
        """Whether `add_shift` changes a candidate's `model`, so that there is no `shift` to add to its scores."""
        return True

    @property
    def is_outside_model(self) -> bool:
        """Whether the model may have been trained before this fit, on rows that Karush never saw."""
        return True

    def shift(self, values: Snapshot) -> float | Array:
        """What a candidate adds to the scores of its `model`."""
        return 0.0

    @abstractmethod
    def model(self, values: Snapshot, is_only_member: bool) -> Any:
        """What a candidate stands for. For a classifier's only member, this may be the model that was passed in."""

    @property
    @abstractmethod
    def scoring_model(self) -> Any:
        """The one model that all candidates share."""

    @property
    def can_store_model(self) -> bool:
        """Whether a file can hold the `scoring_model`, which takes registered components."""
        try:
            registry.name_of(type(self.scoring_model))
        except InputError:
            return False
        return True

    @abstractmethod
    def to_record(self, values: Snapshot) -> Record:
        """With one candidate's `values`. "kind" names the sort of scorer, as `records.py` lists them.

        "model" is the `scoring_model`, which the caller drops if it cannot be stored. If "needs_model", the user must
        then give it again to load the file.
        """

    @classmethod
    @abstractmethod
    def from_record(cls, record: Record, model: Any, classes: Array, values: Snapshot) -> Self:
        """The inverse of `to_record`. `model` is the stored one, or the one that the user gave in its place."""


def require_row_shape(rows: CodedRows, shape: tuple[int, ...], given: Any) -> None:
    """`shape` is that of a training row, and `given` is x as the user passed it."""
    if rows.x.shape[1:] != shape:
        raise InputError(f"The classifier takes rows of the shape {shape}, but x has the shape {np.shape(given)}.")
