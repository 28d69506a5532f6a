"""Finds out whether having a label depends on the decision, as when only approved loans can default.

The labelled rows then give a recall near 1 for any model. See Lakkaraju, Kleinberg, Leskovec, Ludwig and Mullainathan,
"The selective labels problem" (2017).
"""

import numpy as np

from karush.plugins.rates.audit.count_table import DECISION, PERIOD, CountTable

_STANDARD_ERRORS = 4.0
_MIN_RELATIVE_DIFFERENCE = 0.05
"""A decision whose rows are labelled this little more or less often moves no rate by much more than 0.02."""
_SPARE_ROWS = 2
"""The normal approximation fails for so few, as when the one missing label is in a rare decision."""


def has_selective_labels(table: CountTable) -> bool:
    """By the Cochran-Mantel-Haenszel test. Each period is a stratum, since the latest ones still wait for labels."""
    decisions = table.columns[DECISION].codes
    periods = table.columns[PERIOD].codes if PERIOD in table.columns else np.zeros_like(decisions)
    rows = np.zeros((periods.max() + 1, decisions.max() + 1))
    labelled = np.zeros_like(rows)
    np.add.at(rows, (periods, decisions), table.rows)
    np.add.at(labelled, (periods, decisions), table.rows * table.is_labelled)

    period_rows = np.maximum(rows.sum(1, keepdims=True), 1)
    labelled_share = labelled.sum(1, keepdims=True) / period_rows
    expected = (rows * labelled_share).sum(0)
    variance = (rows * (1 - rows / period_rows) * labelled_share * (1 - labelled_share)).sum(0)
    allowed = np.maximum(_STANDARD_ERRORS * np.sqrt(variance), _MIN_RELATIVE_DIFFERENCE * expected) + _SPARE_ROWS
    return bool((np.abs(labelled.sum(0) - expected) > allowed).any())
