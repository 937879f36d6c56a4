"""The commands' jobs, as scripts with pandas and scikit-learn would do them.

python scripts.py fit|label|choose-k|score|describe INPUT.parquet MODEL.joblib OUTPUT.parquet K
"""

import sys

import joblib
import numpy as np
import pandas as pd
from sklearn import cluster, metrics


def silhouette(X, labels, sample_size=8_000):
    """The default is as many rows as dkmeans scores."""
    return metrics.silhouette_score(X, labels, sample_size=min(sample_size, len(X)), random_state=0)


def scores(X, labels, **options):
    dispersions = metrics.calinski_harabasz_score, metrics.davies_bouldin_score
    return [silhouette(X, labels, **options), *(score(X, labels) for score in dispersions)]


def choose_k(X, ks, estimator=cluster.KMeans):
    models = (estimator(k, random_state=0).fit(X) for k in ks)
    return [scores(X, model.labels_, sample_size=2_000) for model in models]


def main(command, source, saved, output, k):
    X = pd.read_parquet(source)
    if command == "choose-k":
        return choose_k(X, range(2, 11))
    if command == "fit":
        return scores(X, cluster.KMeans(int(k), random_state=0).fit(X).labels_)
    model = joblib.load(saved)
    labels = model.predict(X)
    if command == "score":
        return scores(X, labels)
    distances = np.linalg.norm(X.to_numpy() - model.cluster_centers_[labels], axis=1)
    if command == "describe":
        return X.assign(spread=distances**2).groupby(labels).mean(), np.bincount(labels)
    return pd.DataFrame({"cluster": labels, "distance": distances}).to_parquet(output)


if __name__ == "__main__":
    print(main(*sys.argv[1:]))
