"""Users' arrays, as a step or a slope reads them."""

import numpy as np


def with_gaps(values: object) -> np.ndarray:
    """A copy as a plain array, with NaN where an entry is masked. NumPy alone would give what lies under the mask."""
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        return np.ma.filled(values.astype(np.float64), np.nan)
    return np.array(values)
