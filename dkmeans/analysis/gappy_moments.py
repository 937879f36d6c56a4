"""Each cluster's mean and spread in columns that may have gaps, or hold text."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csc_array

from dkmeans.metrics.labelled import encode
from dkmeans.metrics.widths import ratio

_NUMBERS = ("boolean", "decimal", "floating", "integer", "mixed-integer-float")


def holds_numbers(column: pd.Series) -> bool:
    return column.dtype.kind in "biuf" or pd.api.types.infer_dtype(column) in _NUMBERS


class GappyMoments(NamedTuple):
    """As `ClusterMoments`, over the values that are present: each cell has a weight of its own."""

    labels: np.ndarray
    weights: np.ndarray  # (n_clusters, n_features)
    means: np.ndarray  # 0 where the weight is 0
    squares: np.ndarray

    @classmethod
    def of(cls, numbers: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> GappyMoments:
        present = np.isfinite(numbers)
        values = np.where(present, numbers, 0.0)
        return cls(labels, present * weights[:, None], values, np.zeros(1)).pooled(labels)

    def merge(self, other: GappyMoments) -> GappyMoments:
        both = GappyMoments(*(np.concatenate(pair) for pair in zip(self, other, strict=True)))
        return both.pooled(both.labels)

    def pooled(self, labels: np.ndarray) -> GappyMoments:
        codes, distinct = encode(labels)
        members = csc_array((np.ones(len(codes)), codes, np.arange(len(codes) + 1)))
        weights = members @ self.weights
        means = ratio(members @ (self.weights * self.means), weights)
        squares = members @ (self.squares + self.weights * (self.means - means[codes]) ** 2)
        return GappyMoments(distinct, weights, means, squares)

    def overall(self) -> GappyMoments:
        """All the rows as one cluster."""
        return self.pooled(np.zeros(len(self.labels), np.int64))
