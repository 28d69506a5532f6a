"""Cells to numbers and dates. A column is read by its own cells and the format that a fit saved, and no other's."""
