"""What the commands that use a saved model share: opening it, and writing rows."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from karush.core.errors import InputError
from karush.core.storage import load
from karush.estimators.base import TableEstimator
from karush.toolkit.tables import ExtendedChunk, write_chunks
from karush.toolkit.terminal import row_counter


def load_estimator(path: Path, backend: str | None) -> TableEstimator:
    model = load(path, backend=backend)
    if not isinstance(model, TableEstimator):
        raise InputError(
            f"{path} holds a {type(model).__name__}, which reads arrays and not tables. Open it with karush.load."
        )
    return model


def write_rows(chunks: Iterable[ExtendedChunk], output: Path | None) -> int:
    """The number of rows written."""
    rows = 0
    with row_counter(enabled=output is not None) as show_count:

        def count_rows() -> Iterator[ExtendedChunk]:
            nonlocal rows
            for chunk, added in chunks:
                yield chunk, added
                rows += chunk.table.rows
                show_count(rows)

        write_chunks(count_rows(), output)
    return rows
