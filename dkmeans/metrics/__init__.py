"""Scores of a clustering, with scikit-learn's names and values, for inputs of any size."""

from dkmeans.metrics.agreement import (
    Contingency,
    adjusted_mutual_info_score,
    adjusted_rand_score,
    completeness_score,
    fowlkes_mallows_score,
    homogeneity_score,
    mutual_info_score,
    normalized_mutual_info_score,
    rand_score,
    v_measure_score,
)
from dkmeans.metrics.dispersion import calinski_harabasz_score, davies_bouldin_score
from dkmeans.metrics.silhouettes import Silhouette, silhouette, silhouette_samples, silhouette_score

__all__ = [
    "Contingency",
    "Silhouette",
    "adjusted_mutual_info_score",
    "adjusted_rand_score",
    "calinski_harabasz_score",
    "completeness_score",
    "davies_bouldin_score",
    "fowlkes_mallows_score",
    "homogeneity_score",
    "mutual_info_score",
    "normalized_mutual_info_score",
    "rand_score",
    "silhouette",
    "silhouette_samples",
    "silhouette_score",
    "v_measure_score",
]
