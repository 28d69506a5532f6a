"""What a classifier remembers of the rows of its fit, and the certificate that takes account of them."""

from collections.abc import Collection, Sequence
from typing import Self

import attrs

from karush.core.storage import Record
from karush.plugins.rates.compile.compiled_problem import CompiledProblem
from karush.plugins.rates.compile.grouping import KnownGroups
from karush.plugins.rates.compile.rows import CodedRows, Reader
from karush.plugins.rates.evaluate.certificate import Certificate, certify
from karush.plugins.rates.evaluate.evidence import Evidence
from karush.plugins.rates.evaluate.overlap import NoisyFilter, SeenRows
from karush.toolkit.data import Dataset, Values

_MATCHES = "<matches a row of the fit>"
"""The amount column that carries the result of the screening through a reader."""


@attrs.frozen(eq=False)
class Provenance:
    """The groups, the rows and the column names of a fit.

    Attributes:
        groups: The groups of each expression.
        large_groups: Those with enough rows to be named in a file.
        seen: The rows.
        features: The names of the columns of x, if it was a data frame.
        digest: Of the rows in order, by which arrays that describe them are matched to them. It is never saved.
    """

    groups: KnownGroups
    large_groups: KnownGroups
    seen: SeenRows
    features: Sequence[str]
    digest: str = ""

    @classmethod
    def from_record(cls, record: Record) -> Self:
        return cls(record["groups"], record["groups"], NoisyFilter.from_record(record["filter"]), record["features"])

    def to_record(self) -> Record:
        return {"groups": self.large_groups, "filter": self.seen.to_filter().to_record(), "features": self.features}

    def screening(self, reader: Reader) -> Reader:
        """`reader`, after a check of each data set against the rows of the fit. `certify` needs rows from it."""

        def read(data: Dataset, columns: Collection[str]) -> CodedRows:
            return reader(data.replace(amounts={**data.amounts, _MATCHES: self.seen.screen(data)}), columns)

        return read

    def certify(self, compiled: CompiledProblem, decisions: Values, confidence: float) -> Certificate:
        """The certificate from screened rows, in which those of the fit count for nothing."""
        all_rows = Evidence.from_decisions(compiled, decisions)
        matches = compiled.rows.data.amounts[_MATCHES]
        if not self.seen.coverage.identifies_rows:
            return certify(all_rows, confidence).resting_on(
                "It assumes that none of these rows was in the fit. They were checked as a whole, not one by one."
            )
        if not matches.any():
            return certify(all_rows, confidence)
        # A match is either a row of the fit, or a new row that equals one by chance. The bounds cover both readings.
        new_rows = Evidence.from_decisions(compiled, decisions, self.seen.newness(matches))
        return certify(new_rows, confidence, all_rows).resting_on(self.seen.describe(matches))


def recording(reader: Reader, seen: list[Dataset]) -> Reader:
    """`reader`, which also appends each data set to `seen`."""

    def read(data: Dataset, columns: Collection[str]) -> CodedRows:
        seen.append(data)
        return reader(data, columns)

    return read
