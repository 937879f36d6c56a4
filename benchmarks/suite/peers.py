"""Peers that need a few lines to do a whole job."""

import faiss
import kmedoids
import numpy as np
import pandas as pd
from faiss.contrib import e_means
from kmodes.kprototypes import KPrototypes
from sklearn import cluster, metrics


class Faiss:
    """faiss's k-means, then a label for every row. By default it trains on 256 rows a centre."""

    def __init__(self, n_clusters, random_state, init=None, max_iter=25, **_):
        self.n_clusters, self.seed, self.init, self.n_steps = (
            n_clusters,
            random_state,
            init,
            max_iter,
        )

    def train(self, X):
        options = {"niter": self.n_steps, "seed": self.seed, "min_points_per_centroid": 1}
        if self.init is not None:
            options["max_points_per_centroid"] = len(X)
        self.model = faiss.Kmeans(X.shape[1], self.n_clusters, **options)
        self.model.train(X, init_centroids=None if self.init is None else np.float32(self.init))

    def fit(self, X):
        self.train(X := np.ascontiguousarray(X, np.float32))
        self.cluster_centers_, self.labels_ = self.model.centroids, self.predict(X)
        return self

    def assign(self, X):
        return self.model.assign(np.ascontiguousarray(X, np.float32))

    def predict(self, X):
        return self.assign(X)[1]


class Emeans(Faiss):
    """faiss's e-means (Bessa et al.). Its own labels predate its last move, so it labels again."""

    algorithm = e_means.NumpyEmeans

    def train(self, X):
        self.model = self.algorithm(X.shape[1], self.n_clusters, seed=self.seed)
        self.model.train(X)


class BalancedEmeans(Emeans):
    algorithm = e_means.NumpyEmeansBalanced

    def assign(self, X):
        return self.model.assign(np.ascontiguousarray(X, np.float32), biased=True)


class Constrained:
    """k-means-constrained, with sizes that differ by at most one row."""

    def __init__(self, n_clusters, random_state):
        self.n_clusters, self.seed = n_clusters, random_state

    def fit(self, X):
        from k_means_constrained import KMeansConstrained

        k = self.n_clusters
        return KMeansConstrained(k, len(X) // k, -(-len(X) // k), random_state=self.seed).fit(X)


class Prototypes(KPrototypes):
    """For a table whose last four columns are text."""

    def fit(self, X):
        return super().fit(X, categorical=[3, 4, 5, 6])

    def predict(self, X):
        return super().predict(X, categorical=[3, 4, 5, 6])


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


def nearest_centers(model, X):
    return model.model.index.search(X, 5)


def duplicates(model, X, min_similarity=0.95, step=1024):
    """Unit rows with a near twin earlier in their own cluster, as SemDeDup looks for them."""
    found = []
    for members in pd.DataFrame({"c": model.predict(X)}).groupby("c").indices.values():
        rows = X[members]
        for first in range(0, len(rows), step):
            products = np.tril(rows[first : first + step] @ rows[: first + step].T, first - 1)
            found.append(members[first : first + step][products.max(axis=1) >= min_similarity])
    return np.concatenate(found)


def balanced_sample(model, X, n):
    shuffled = pd.DataFrame({"cluster": model.predict(X)}).sample(frac=1, random_state=0)
    return shuffled.loc[shuffled.groupby("cluster").cumcount().nsmallest(n).index]
