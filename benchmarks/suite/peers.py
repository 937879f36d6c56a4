"""Peers that need a few lines to do a whole job."""

import faiss
import kmedoids
import numpy as np
import pandas as pd
from sklearn import cluster, metrics


class Faiss:
    """faiss' default k-means, which trains on 256 rows for each centre, and then labels all rows."""

    def __init__(self, n_clusters, random_state):
        self.n_clusters, self.seed = n_clusters, random_state

    def fit(self, X):
        X = np.ascontiguousarray(X, np.float32)
        self.model = faiss.Kmeans(
            X.shape[1], self.n_clusters, seed=self.seed, min_points_per_centroid=1
        )
        self.model.train(X)
        self.cluster_centers_, self.labels_ = self.model.centroids, self.predict(X)
        return self

    def assign(self, X):
        return self.model.assign(np.ascontiguousarray(X, np.float32))

    def predict(self, X):
        return self.assign(X)[1]


class SampledPam:
    """FasterPAM on at most 10,000 rows, since it needs every distance, and then labels for all."""

    def __init__(self, n_clusters, random_state):
        self.n_clusters, self.seed = n_clusters, random_state

    def fit(self, X):
        rows = X[np.random.default_rng(self.seed).choice(len(X), min(len(X), 10_000), False)]
        matrix = metrics.pairwise_distances(rows)
        found = kmedoids.fasterpam(matrix, self.n_clusters, random_state=self.seed)
        self.cluster_centers_ = rows[found.medoids]
        self.labels_ = self.predict(X)
        return self

    def predict(self, X):
        return metrics.pairwise_distances_argmin(X, self.cluster_centers_)


def assigned(model, X):
    """Each row's cluster and distance, as a frame."""
    if isinstance(model, Faiss):
        squares, labels = model.assign(X)
    else:
        labels = np.asarray(model.predict(X))
        offsets = np.asarray(X) - model.cluster_centers_[labels]
        squares = np.einsum("ij,ij->i", offsets, offsets)
    return pd.DataFrame({"cluster": labels, "distance": np.sqrt(squares)}, copy=False)


def profiles(model, X):
    found = assigned(model, X)
    spreads = (found.distance**2).groupby(found.cluster).agg(["size", "mean"])
    return spreads, pd.DataFrame(X, copy=False).groupby(found.cluster).mean()


def nearest_rows(model, X):
    return X[assigned(model, X).groupby("cluster").distance.nsmallest(5).index.get_level_values(1)]


def outliers(model, X):
    return X[assigned(model, X).distance.nlargest(20).index]


def merged_labels(model, X, n_clusters):
    groups = cluster.AgglomerativeClustering(n_clusters).fit_predict(model.cluster_centers_)
    return groups[model.predict(X)]
