"""`karush predict`, `evaluate` and `sample`: the commands that use a saved model."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Self

import attrs
import numpy as np
from sklearn.base import is_regressor

from karush.cli.job import check_outputs, check_page
from karush.core.arrays import Array
from karush.core.errors import InputError
from karush.core.storage import load
from karush.estimators import ConstrainedClassifier, DIGLMClassifier, DIGLMRegressor
from karush.estimators.base import Labelled, TableEstimator, is_missing
from karush.report import Assessment, Report
from karush.toolkit.tables.columns import distinct_values, plain_values
from karush.toolkit.tables.reading import Chunk, TableFile, read_chunks
from karush.toolkit.tables.table import Notation, Table
from karush.toolkit.tables.writing import Extended, is_table, write_chunks
from karush.toolkit.terminal import Exit, counting, show, show_json, tell

_SAMPLE_CHUNK = 100_000


@attrs.frozen
class Source:
    """A saved model, and the file that it is to read."""

    estimator: TableEstimator
    model: Path
    data: Path
    notation: Notation

    @classmethod
    def open(cls, model: Path, backend: str | None, data: Path, decimal: str | None, date_order: str | None) -> Self:
        return cls(_load(model, backend), model, data, Notation(decimal, date_order))


def predict(source: Source, output: Path | None, column: str, details: bool, as_json: bool) -> None:
    _check_output(output, as_json, source.model, source.data)
    estimator, unseen = source.estimator, _Unseen()

    def extend(chunk: Chunk) -> Extended:
        added = {column: estimator.predict(chunk.table), **(estimator.details(chunk.table) if details else {})}
        if taken := added.keys() & chunk.table.columns.keys():
            raise InputError(f"{source.data} already has a column {min(taken)!r}. Rename it, or pass --column.")
        unseen.note(estimator, chunk.table)
        return chunk, added

    rows = _write(map(extend, read_chunks(source.data, estimator.needed_columns, source.notation)), output)
    unseen.tell()
    if as_json:
        show_json({"rows": rows, "output": str(output), "unseen_values": dict(unseen.counts)})


def evaluate(source: Source, target: str | None, page: Path | None, as_json: bool) -> int:
    check_outputs([page], [source.model, source.data])
    check_page(page)
    estimator = source.estimator
    estimator.roles_ |= {"target": target} if target else {}
    if "target" not in estimator.roles_:
        raise InputError(f"{source.model} does not know the name of its label column. Pass --target.")
    file = TableFile(source.data, [*estimator.needed_columns, *estimator.roles_.values()], source.notation)
    assessment = assess(estimator, file, source.data.name)
    if page:
        Report(f"The model {source.model.name}", [assessment], estimator.history_, estimator.constraint_names).save(
            page
        )
    if as_json:
        show_json(assessment.summary())
    else:
        show(assessment)
    return 0 if assessment.passed else Exit.REQUIREMENT_BROKEN


def sample(
    model: Path,
    backend: str | None,
    rows: int,
    output: Path | None,
    seed: int | None,
    offset: float | None,
    as_json: bool,
) -> None:
    _check_output(output, as_json, model)
    estimator = _load(model, backend)
    if not isinstance(estimator, DIGLMClassifier | DIGLMRegressor):
        raise InputError(f"Only a DIGLM can draw rows, and {model} holds a {type(estimator).__name__}.")
    if (offset is None) != (estimator.offset is None):
        raise InputError(f"{model} was fitted {'with an offset, so pass' if estimator.offset else 'without'} --offset.")

    def chunks() -> Iterator[Extended]:
        random = np.random.default_rng(seed)
        for start in range(0, rows, _SAMPLE_CHUNK):
            count = min(_SAMPLE_CHUNK, rows - start)
            columns, y = estimator.sample(count, offset=offset, random_state=int(random.integers(2**31)))
            yield Chunk([], Table({}, np.arange(count))), {**columns, estimator.roles_.get("target", "label"): y}

    _write(chunks(), output)
    if as_json:
        show_json({"rows": rows, "output": str(output)})


def labelled(estimator: TableEstimator, table: Table, roles: Mapping[str, str]) -> Labelled:
    """The features, labels and weights in a table."""
    target = roles["target"]
    y = table.numbers(target) if is_regressor(estimator) else class_labels(table, target)
    if isinstance(estimator, ConstrainedClassifier) and (missing := is_missing(y)).any():
        raise table.error(target, int(missing.argmax()), "is no label. Remove the row if it holds units or totals.")
    return Labelled(table.without(roles.values()), y, weights_in(table, roles))


def weights_in(table: Table, roles: Mapping[str, str]) -> Array | None:
    weights = table.numbers(roles["weights"]) if "weights" in roles else None
    if weights is not None and not (fine := weights >= 0).all():
        raise table.error(roles["weights"], int(fine.argmin()), "is no weight, which is a number of at least 0.")
    return weights


def class_labels(table: Table, target: str) -> Array:
    """Among numbers, a cell such as "?" or "NA" is a missing label and not a class."""
    labels = plain_values(table, target)
    if labels.dtype == object and table.kind(target) == "number":
        with suppress(InputError):
            return plain_values(Table({target: table.numbers(target)}, table.places), target)
    return labels


def assess(estimator: TableEstimator, parts: Iterable[Table], title: str) -> Assessment:
    def checked() -> Iterator[Labelled]:
        unseen, has_weight = _Unseen(), False
        for table in parts:
            unseen.note(estimator, table)
            rows = labelled(estimator, table, estimator.roles_)
            _check_labels(estimator, table, rows.y)
            has_weight |= rows.weights is None or bool(rows.weights.any())
            yield rows
        unseen.tell()
        if not has_weight:
            raise InputError("Every weight is zero, so no row is left.")

    return estimator.assess_parts(checked(), title)


def _check_labels(estimator: TableEstimator, table: Table, y: Array) -> None:
    if hasattr(estimator, "classes_"):
        classes = estimator.classes_.tolist()
        labels, positions = distinct_values(Table({"y": y}, table.places), "y", classes)
        if not (known := np.array([label in {None, *classes} for label in labels.tolist()])).all():
            row = int(known[positions].argmin())
            raise table.error(estimator.roles_["target"], row, f"is not among the labels {classes}.")


@attrs.frozen
class _Unseen:
    """Counts categories and gaps that the fit never saw, which are often a sign of a changed export."""

    counts: Counter[str] = attrs.Factory(Counter)
    examples: dict[str, str] = attrs.Factory(dict)

    def note(self, estimator: TableEstimator, table: Table) -> None:
        for name, rows in estimator.encoder_.unseen(table).items() if estimator.encoder_ else ():
            if rows.any():
                self.counts[name] += int(rows.sum())
                self.examples.setdefault(
                    name, str(table.error(name, int(rows.argmax()), "was not in the training data"))
                )

    def tell(self) -> None:
        for name, count in self.counts.items():
            tell(f"note: {self.examples[name]} ({count:,} such in that column).")


def _load(path: Path, backend: str | None) -> TableEstimator:
    model = load(path, backend=backend)
    if not isinstance(model, TableEstimator):
        raise InputError(
            f"{path} holds a {type(model).__name__}, which reads arrays and not tables. Open it with karush.load."
        )
    return model


def _check_output(output: Path | None, as_json: bool, *inputs: Path) -> None:
    check_outputs([output], inputs)
    if output and (not is_table(output) or output.name == "-"):
        raise InputError(f"--output must be a .csv, .tsv or .parquet file, but got {output}. Leave it out to print.")
    if as_json and not output:
        raise InputError("--json prints a summary in place of the rows, so it needs --output.")


def _write(chunks: Iterator[Extended], output: Path | None) -> int:
    rows = 0
    with counting(enabled=output is not None) as show_count:

        def counted() -> Iterator[Extended]:
            nonlocal rows
            for extended in chunks:
                yield extended
                show_count(rows := rows + extended[0].table.rows)

        write_chunks(counted(), output)
    return rows
