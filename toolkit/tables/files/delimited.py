"""Reads text in which a comma, semicolon, tab or bar separates the cells.

Nothing about the file is declared. Its encoding is found from its bytes. The separator and the header are the pair
under which one of the first lines names most of the expected columns, so that any title above the table is skipped.
"""

import codecs
import csv
import io
import re
import warnings
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

import charset_normalizer
import pyarrow as pa

from karush.core.errors import InputError
from karush.toolkit.tables.files.chunk import Chunk
from karush.toolkit.tables.files.layout import (
    MAX_TITLE_LINES,
    HeaderScore,
    NumberedRow,
    chunks_of_rows,
    find_header,
    fold_names,
)
from karush.toolkit.tables.table import Notation, TableSource

_SEPARATORS = ",;\t|"
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
"""What spreadsheets write, in order of preference. Among more code pages, a few accents would be a coin toss."""
_BLOCK_BYTES = 2**18
_MAX_SHARE_OF_STRAY_BYTES = 0.5
"""Text is UTF-8 if fewer than this share of its characters beyond ASCII are invalid. In other encodings most are."""
_MIN_SEPARATORS_IN_STRAY_QUOTES = 6
"""Lines in quotes that each look like a row, and have this many separators in all, are rows and not one cell."""

_SIGNATURE_BYTES = 1024
_OTHER_FORMATS = {
    rb"\xff\xfe\0\0|\0\0\xfe\xff|([^\0]\0\0\0){2}|(\0\0\0[^\0]){2}": "its text is UTF-32. Save it as CSV UTF-8.",
    rb"\x1f\x8b\x08": "it is compressed with gzip. Unpack it, or end its name in .gz.",
    rb"BZh[1-9]1AY&SY": "it is compressed with bzip2. Unpack it, or end its name in .bz2.",
    rb"\x28\xb5\x2f\xfd": "it is compressed with Zstandard. Unpack it, or end its name in .zst.",
    rb"\xfd7zXZ\0": "it is compressed with xz. Unpack it.",
    rb"PK\x03\x04": "it is a zip archive. Unpack it, or if it is a workbook, end its name in .xlsx.",
    rb"PAR1\x15": "it is a Parquet file. End its name in .parquet.",
    rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"[^"]*"\s*:': "it holds JSON or JSON lines. Save it as CSV or Parquet.",
}
"""A pattern for the first bytes of each kind of file that gets mistaken for CSV, and what to tell the user."""


def read_delimited(path: Path, expected: Collection[str], notation: Notation) -> Iterator[Chunk]:
    _refuse_other_formats(path)
    # Arrow decompresses by the file's extension.
    with io.TextIOWrapper(pa.input_stream(path.resolve()), _encoding_of(path), newline="") as file:
        top = [line.removeprefix("\ufeff") for line in islice(file, MAX_TITLE_LINES)]
        titles, separator = _find_layout(top, expected)
        has_spaced_quotes = any(f'{separator} "' in line for line in top)
        rows = _RowSplitter(chain(top[titles:], file), separator, has_spaced_quotes, path.name).rows(titles + 1)
        yield from chunks_of_rows(rows, TableSource(path.name, notation, separator, row_word="Line"))


def _refuse_other_formats(path: Path) -> None:
    """Read as text, these would be refused for a missing column or a bad encoding, which is not the cause."""
    with pa.input_stream(path.resolve()) as stream:
        start = stream.read(_SIGNATURE_BYTES)
    for signature, problem in _OTHER_FORMATS.items():
        if re.match(signature, start):
            raise InputError(problem)


def _encoding_of(path: Path) -> str:
    """Only bytes beyond ASCII tell encodings apart, so the first block with any is the one to look at."""
    with pa.input_stream(path.resolve()) as stream:
        block = stream.read(_BLOCK_BYTES)
        while block and block.isascii():
            block = stream.read(_BLOCK_BYTES)
        # Two bytes at a time up to an ASCII one, so that no character is cut in half.
        for _ in range(_BLOCK_BYTES):
            pair = b"" if block[-1:].isascii() else stream.read(2)
            if not pair:
                break
            block += pair
    if not block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) and _is_mostly_utf_8(block):
        return "utf_8"
    matches = charset_normalizer.from_bytes(block, cp_isolation=_ENCODINGS, threshold=float("inf"))
    possible = {encoding for match in matches for encoding in match.could_be_from_charset}
    return next((encoding for encoding in _ENCODINGS if encoding in possible), _ENCODINGS[0])


def _is_mostly_utf_8(block: bytes) -> bool:
    """Windows-1252 accepts nearly any bytes, so a few stray ones would otherwise garble every accent in the file."""
    text = block.decode("utf_8", "replace")
    stray = text.count("\N{REPLACEMENT CHARACTER}")
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return stray < _MAX_SHARE_OF_STRAY_BYTES * beyond_ascii


def _find_layout(lines: list[str], expected: Collection[str]) -> tuple[int, str]:
    """The number of lines above the header, and the separator."""
    names = fold_names(expected)
    scores = {
        separator: [HeaderScore.of(_split_loosely(line, separator), names) for line in lines]
        for separator in _SEPARATORS
    }
    separator = max(scores, key=lambda separator: max(scores[separator], default=()))
    return find_header(scores[separator]), separator


def _split_loosely(line: str, separator: str) -> list[str]:
    if separator not in line:
        return [line.strip().strip('"')]
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return []


class _RowSplitter:
    """Splits lines into rows as the `csv` module does, but does not let a stray quote swallow the rows below it.

    Files with tabs are often written with no quoting, so that a cell may begin with a quote, as in `"big" box`.
    """

    def __init__(self, lines: Iterable[str], separator: str, has_spaced_quotes: bool, file_name: str) -> None:
        self._lines = iter(lines)
        self._put_back: deque[str] = deque()
        self._separator = separator
        self._file_name = file_name
        self._taken: list[str] = []
        self._reader = csv.reader(
            iter(self._take_line, ""), delimiter=separator, strict=True, skipinitialspace=has_spaced_quotes
        )
        self._has_spaced_quotes = has_spaced_quotes

    def rows(self, first_line: int) -> Iterator[NumberedRow]:
        place = first_line
        width = 0
        while True:
            line = self._next_line()
            if not line:
                return
            if '"' in line or self._has_spaced_quotes:
                cells, lines_used = self._split_quoted(line, place, width)
            else:
                cells = self._split(line)
                lines_used = 1
            yield place, cells
            place += lines_used
            width = width or len(cells)

    def _next_line(self) -> str:
        return self._put_back.popleft() if self._put_back else next(self._lines, "")

    def _take_line(self) -> str:
        self._taken.append(self._next_line())
        if not self._taken[-1]:
            # Running out would end the reader for good.
            raise csv.Error("unexpected end of data")
        return self._taken[-1]

    def _split(self, line: str) -> list[str]:
        return line.rstrip("\r\n").split(self._separator)

    def _split_quoted(self, line: str, place: int, width: int) -> tuple[list[str], int]:
        """The cells of the row that starts with `line`, and the number of its lines."""
        self._put_back.appendleft(line)
        self._taken = []
        may_be_unquoted = self._separator == "\t" and len(self._split(line)) == width
        try:
            cells = next(self._reader) or [""]
        except csv.Error as error:
            if may_be_unquoted:
                return self._split_first_taken()
            raise InputError(
                f"the row that starts on line {place} has a stray quote or a huge field ({error})."
            ) from error
        if len(self._taken) == 1:
            return self._split_first_taken() if may_be_unquoted and len(cells) < width else (cells, 1)
        if width > 1 and all(len(self._split(taken)) == width for taken in self._taken if taken.strip()):
            where = f"Lines {place} to {place + len(self._taken) - 1} of {self._file_name}"
            if may_be_unquoted or len(self._taken) * (width - 1) >= _MIN_SEPARATORS_IN_STRAY_QUOTES:
                warnings.warn(f"{where} are read as rows, and the quotes around them as text.", stacklevel=2)
                return self._split_first_taken()
            warnings.warn(f"{where} are read as one row, as they are in quotes.", stacklevel=2)
        return cells, len(self._taken)

    def _split_first_taken(self) -> tuple[list[str], int]:
        first, *rest = self._taken
        self._put_back.extendleft(reversed(rest))
        return self._split(first), 1
