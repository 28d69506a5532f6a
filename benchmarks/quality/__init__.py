"""Jobs that measure how good and how trustworthy results are, on rows that a fit never saw."""
