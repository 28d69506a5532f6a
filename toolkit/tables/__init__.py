"""Files and frames to typed columns, and the encoder that turns those into a model's inputs.

A column is read by its own cells, and by the format that the fit saved. No other column changes it. A cell that is left
with two meanings is an `InputError` that names its place, and a row that is left out gets a warning.

Example:
    >>> import numpy as np
    >>> training = Table.of({"price": np.array(["1.250,50 €", "980,00 €"], object)})
    >>> encoder = TableEncoder.fit(training)
    >>> encoder.matrix(Table.of({"PRICE": np.array(["5.300 €"], object)})).tolist()
    [[5300.0]]
"""

from karush.toolkit.data.privacy import MIN_ROWS_TO_STORE
from karush.toolkit.tables.cells import fold, spelling
from karush.toolkit.tables.coded import CodedText, TableColumn
from karush.toolkit.tables.encoding.category import Category
from karush.toolkit.tables.encoding.encoder import OrdinalColumn, TableEncoder
from karush.toolkit.tables.encoding.quantity import Quantity
from karush.toolkit.tables.encoding.survey import Survey
from karush.toolkit.tables.files.chunk import Chunk
from karush.toolkit.tables.files.parquet import is_parquet
from karush.toolkit.tables.files.reading import TableFile, read_chunks
from karush.toolkit.tables.files.writing import ExtendedChunk, fill_cells, is_table, write_chunks
from karush.toolkit.tables.frames import as_column, as_table, without_columns
from karush.toolkit.tables.labels import distinct_values, plain_values
from karush.toolkit.tables.parsing.dates import DateFormat
from karush.toolkit.tables.parsing.kinds import kind_of
from karush.toolkit.tables.parsing.numbers import NumberFormat
from karush.toolkit.tables.table import Notation, Table

__all__ = [
    "MIN_ROWS_TO_STORE",
    "Category",
    "Chunk",
    "CodedText",
    "DateFormat",
    "ExtendedChunk",
    "Notation",
    "NumberFormat",
    "OrdinalColumn",
    "Quantity",
    "Survey",
    "Table",
    "TableColumn",
    "TableEncoder",
    "TableFile",
    "as_column",
    "as_table",
    "distinct_values",
    "fill_cells",
    "fold",
    "is_parquet",
    "is_table",
    "kind_of",
    "plain_values",
    "read_chunks",
    "spelling",
    "without_columns",
    "write_chunks",
]
