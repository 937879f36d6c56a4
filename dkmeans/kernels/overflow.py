"""The error for rows or weights whose squares do not fit in float64."""

import math

import numpy as np


def check_overflow(*sums: float | np.ndarray) -> None:
    """Refuse sums over finite rows that came out infinite or NaN."""
    for value in sums:
        if not (math.isfinite(value) if isinstance(value, float) else np.isfinite(value).all()):
            raise ValueError("Squared distances overflow float64. Scale the data or weights down.")
