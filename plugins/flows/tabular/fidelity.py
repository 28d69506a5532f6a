"""Two measures of synthetic data: whether a classifier can tell it from real rows, and whether it copies them.

The first is the classifier two-sample test of Lopez-Paz and Oquab (2017), with boosted trees, since a linear detector
is too easy to pass. The second is the distance to the closest record. Both take float matrices of the shape
(rows, columns), with NaN for a missing number and with codes from 0 for categories.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import attrs
import numpy as np

from karush.core.arrays import Array
from karush.core.errors import InputError

_FOLDS = 3
_MAX_DETECTOR_ROWS = 20_000
_TREES = 100
"""With these and its other defaults, the detector is LightGBM as it comes."""
_MAX_ROWS_MEASURED = 2000
_MAX_CELLS_COMPARED = 2**22


@attrs.frozen
class Nearness:
    """How near samples lie to the training rows, beside the same for real rows that the model never saw.

    Attributes:
        sample_copies: The share of samples that equal a training row.
        held_out_copies: The same share of the held-out rows.
        sample_distance: The median distance from a sample to its closest training row.
        held_out_distance: The same for the held-out rows. A model that memorises has a smaller distance than this.
    """

    sample_copies: float
    held_out_copies: float
    sample_distance: float
    held_out_distance: float


def detector_auc(real: Array, samples: Array, is_categorical: Sequence[bool], seed: int = 0) -> float:
    """The cross-validated AUC of LightGBM at telling `samples` from `real` rows. 0.5 is perfect, and 1 the worst.

    Args:
        real: Rows that the model was not fitted on, (n, columns).
        samples: Synthetic rows, (m, columns). As many of each kind are used, up to 20,000.
        is_categorical: For each column, whether it holds codes.
        seed: Fixes the choice of rows and folds.

    Example:
        >>> import numpy as np
        >>> from karush import flows
        >>> real, samples = np.random.default_rng(0).normal(size=(2, 100, 1))
        >>> flows.diagnostics.detector_auc(real, samples + 10, [False]) > 0.95
        True
    """
    import lightgbm
    from sklearn.metrics import roc_auc_score

    random = np.random.default_rng(seed)
    count = min(len(real), len(samples), _MAX_DETECTOR_ROWS)
    if count < _FOLDS:
        raise InputError(f"The detector needs {_FOLDS} real rows and {_FOLDS} samples, but one kind has {count}.")
    x = np.concatenate([rows[random.permutation(len(rows))[:count]] for rows in (real, samples)])
    is_sample = np.repeat([0, 1], count)
    folds = np.tile(np.arange(count) % _FOLDS, 2)
    options = {"objective": "binary", "verbose": -1, "deterministic": True, "force_col_wise": True, "num_threads": 1}
    categories = np.flatnonzero(is_categorical).tolist()

    def score_fold(fold: int) -> Array:
        rows = lightgbm.Dataset(x[folds != fold], is_sample[folds != fold], categorical_feature=categories)
        return np.asarray(lightgbm.train(options, rows, _TREES).predict(x[folds == fold], num_threads=1))

    scores = np.empty(len(x))
    # LightGBM's level of logging belongs to the thread, and the caller's must stay as it is.
    with ThreadPoolExecutor(1) as thread:
        for fold in range(_FOLDS):
            scores[folds == fold] = thread.submit(score_fold, fold).result()
    return float(roc_auc_score(is_sample, scores))


def nearness(training: Array, held_out: Array, samples: Array, is_categorical: Sequence[bool]) -> Nearness:
    """Whether `samples` lie nearer to the `training` rows than the `held_out` rows do.

    The distance is Gower's, on ranks: the mean over the columns of how far two numbers are apart as shares of the
    training rows, or of whether two categories differ. Its medians are over up to 2,000 rows of each kind.

    Args:
        training: The rows that the model was fitted on, (n, columns).
        held_out: Real rows that it never saw, (m, columns).
        samples: Synthetic rows, (k, columns).
        is_categorical: For each column, whether it holds codes.

    Example:
        >>> import numpy as np
        >>> from karush import flows
        >>> training, held_out = np.random.default_rng(0).normal(size=(2, 100, 3))
        >>> found = flows.diagnostics.nearness(training, held_out, training[:50], [False] * 3)
        >>> found.sample_copies, found.held_out_copies
        (1.0, 0.0)
    """
    known = set(_row_keys(training))
    sample_copies, held_out_copies = (
        np.mean([key in known for key in _row_keys(rows)]) for rows in (samples, held_out)
    )
    places = _places(training, training, is_categorical)
    sample_distance, held_out_distance = (
        _median_distance(_places(rows[:: len(rows) // _MAX_ROWS_MEASURED + 1], training, is_categorical), places)
        for rows in (samples, held_out)
    )
    return Nearness(float(sample_copies), float(held_out_copies), sample_distance, held_out_distance)


def _row_keys(rows: Array) -> list[bytes]:
    """Equal for equal rows. NaN and zero each have several forms in bytes, so they are brought to one."""
    return [row.tobytes() for row in np.where(np.isnan(rows), np.inf, rows + 0.0)]


def _places(rows: Array, training: Array, is_categorical: Sequence[bool]) -> Array:
    """Shape (columns, rows). Numbers become ranks from 0 to 1. Codes, and missing values, are 1 or more from others."""
    places = rows.T.astype(np.float32)
    for column in np.flatnonzero(np.logical_not(is_categorical)):
        ordered = np.sort(training[:, column])
        places[column] = np.searchsorted(ordered, rows[:, column]) / len(ordered)
    places[np.isnan(rows.T)] = -1
    return places


def _median_distance(places: Array, training_places: Array) -> float:
    block = max(_MAX_CELLS_COMPARED // training_places.size, 1)
    closest = []
    for start in range(0, places.shape[1], block):
        differences = np.abs(places[:, start : start + block, None] - training_places[:, None])
        closest.append(np.minimum(differences, 1, out=differences).mean(0).min(1))
    return float(np.median(np.concatenate(closest)))
