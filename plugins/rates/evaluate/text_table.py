"""Plain text tables."""

from collections.abc import Sequence


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """The lines of a table whose first and last columns are text, and whose others are numbers."""
    cells = [[_escape(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for first, *numbers, last in cells:
        padded = [first.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), last]
        lines.append("  ".join(padded).rstrip())
    return lines


def _escape(text: str) -> str:
    """A group's value must not be able to move the terminal's cursor."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
