"""Karush beside its peers: the jobs behind every measured figure in the manual. Run `python -m benchmarks --help`."""
