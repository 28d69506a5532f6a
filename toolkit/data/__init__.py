"""Rows of data: checked, aligned, weighted, split, hashed and streamed.

A fit puts its arguments in a `Dataset`. Its columns are `Values`: NumPy arrays or, for a large table, `Lazy` ones.
Code that reads them through `row_blocks`, `map_lazily`, `sum_blocks` and their kin works on both.
"""

from karush.toolkit.data.categorical import ABSENT, CodedColumn, number_combinations, sort_values
from karush.toolkit.data.checks import Names, check_weights, column_label
from karush.toolkit.data.coding import dictionary_codes
from karush.toolkit.data.dataset import STREAM_FIELDS, Dataset
from karush.toolkit.data.foreign import (
    check_aligned,
    column_names,
    group_column,
    is_dict,
    is_frame,
    is_sparse,
    is_stream,
    named_columns,
    select_columns,
    take_rows,
)
from karush.toolkit.data.hashing import key_hashes, row_hashes, scramble
from karush.toolkit.data.host import Scalar, as_values, as_vector, python_value, to_array
from karush.toolkit.data.inputs import (
    CACHE_BLOCK_ROWS,
    as_matrix,
    as_numbers,
    as_row_values,
    check_finite,
    check_labels,
    check_offset,
    is_on_host,
    is_unlabelled,
    map_in_blocks,
    to_float64,
)
from karush.toolkit.data.layout import InputLayout
from karush.toolkit.data.lazy import (
    Lazy,
    Values,
    Where,
    concatenate,
    first_true,
    full_column,
    map_lazily,
    row_blocks,
    row_positions,
    sample_positions,
    sum_blocks,
)
from karush.toolkit.data.privacy import MIN_ROWS_TO_STORE
from karush.toolkit.data.sampling import MAX_LEVELS, representative_rows
from karush.toolkit.data.spool import Spool, as_lazy, collect_pieces, map_once, map_widening, true_positions
from karush.toolkit.data.streams import read_stream

__all__ = [
    "ABSENT",
    "CACHE_BLOCK_ROWS",
    "MAX_LEVELS",
    "MIN_ROWS_TO_STORE",
    "STREAM_FIELDS",
    "CodedColumn",
    "Dataset",
    "InputLayout",
    "Lazy",
    "Names",
    "Scalar",
    "Spool",
    "Values",
    "Where",
    "as_lazy",
    "as_matrix",
    "as_numbers",
    "as_row_values",
    "as_values",
    "as_vector",
    "check_aligned",
    "check_finite",
    "check_labels",
    "check_offset",
    "check_weights",
    "collect_pieces",
    "column_label",
    "column_names",
    "concatenate",
    "dictionary_codes",
    "first_true",
    "full_column",
    "group_column",
    "is_dict",
    "is_frame",
    "is_on_host",
    "is_sparse",
    "is_stream",
    "is_unlabelled",
    "key_hashes",
    "map_in_blocks",
    "map_lazily",
    "map_once",
    "map_widening",
    "named_columns",
    "number_combinations",
    "python_value",
    "read_stream",
    "representative_rows",
    "row_blocks",
    "row_hashes",
    "row_positions",
    "sample_positions",
    "scramble",
    "select_columns",
    "sort_values",
    "sum_blocks",
    "take_rows",
    "to_array",
    "to_float64",
    "true_positions",
]
