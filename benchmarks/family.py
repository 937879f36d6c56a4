"""Time MiniBatchKMeans, BisectingKMeans and sparse KMeans beside scikit-learn, on the same rows.

    python benchmarks/family.py minibatch [FILE.npy:K ...] [--rows N] [--seeds N]
    python benchmarks/family.py bisecting [FILE.npy:K ...] [--rows N] [--seeds N]
    python benchmarks/family.py sparse [FILE.csv:K ...]

Without files, the data is drawn from a seed. A CSV needs a `text` column, which becomes TF-IDF;
with a `label` column, the NMI of cosine k-means is printed too. Times and inertias are means over
the seeds, with default parameters. Inertia is recomputed here from each model's labels and centres.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse
from sklearn import cluster
from sklearn.feature_extraction.text import TfidfTransformer, TfidfVectorizer
from sklearn.metrics import normalized_mutual_info_score
from timing import timed

import dkmeans


def blobs(n_rows, n_features, k):
    rng = np.random.default_rng(0)
    centers = rng.normal(scale=1.5, size=(k, n_features))
    members = rng.choice(k, n_rows, p=rng.dirichlet(np.full(k, 2.0)))
    return (centers[members] + rng.standard_normal((n_rows, n_features))).astype(np.float32)


def documents(n_rows=50_000, n_words=50_000, length=100, n_topics=20):
    """TF-IDF of words drawn by Zipf's law, half of them in an order that depends on the topic."""
    rng = np.random.default_rng(0)
    words = (n_words ** rng.random((n_rows, length))).astype(np.int32)
    words[:, ::2] += rng.integers(n_topics, size=(n_rows, 1)) * (n_words // n_topics)
    places = np.arange(n_rows, dtype=np.int32).repeat(length), words.ravel() % n_words
    counts = scipy.sparse.csr_matrix((np.ones(words.size), places), (n_rows, n_words))
    return TfidfTransformer().fit_transform(counts)


def inertia(X, model):
    centers = np.asarray(model.cluster_centers_, np.float64)
    slabs = (slice(start, start + 1024) for start in range(0, len(X), 1024))
    return sum(np.sum((X[slab] - centers[model.labels_[slab]]) ** 2) for slab in slabs)


def race_fits(estimator, name, X, k, n_seeds):
    results = []
    for library in (dkmeans, cluster):
        make = getattr(library, estimator)
        make(4, random_state=0).fit(X[:: len(X) // 1000 + 1].copy())
        if library is dkmeans:
            make(k, random_state=0).fit(X)  # Loads every kernel.
        models = [make(k, random_state=seed) for seed in range(n_seeds)]
        results.append(
            np.mean([(timed(model.fit, X).seconds, inertia(X, model)) for model in models], axis=0)
        )
    (ours, our_inertia), (theirs, their_inertia) = results
    print(
        f"{name} {X.shape} k={k}: {ours:.3f} s against {theirs:.3f} s, {theirs / ours:.1f}x, "
        f"inertia ratio {our_inertia / their_inertia:.4f}",
        flush=True,
    )


def race_sparse(name, X, k):
    init = X[np.random.default_rng(0).choice(X.shape[0], k, replace=False)].toarray()
    models = [
        library.KMeans(k, init=init, n_init=1, max_iter=10, tol=0) for library in (dkmeans, cluster)
    ]
    ours, theirs = (timed(m.fit, X, repeats=3).seconds / m.n_iter_ * 1e3 for m in models)
    print(
        f"{name} {X.shape} nnz={X.nnz} k={k}: {ours:.1f} ms per iteration against {theirs:.1f}, "
        f"{theirs / ours:.1f}x, inertia ratio {models[0].inertia_ / models[1].inertia_:.6f}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("race", choices=["minibatch", "bisecting", "sparse"])
    parser.add_argument("workloads", nargs="*", metavar="FILE:K")
    parser.add_argument("--rows", type=int, help="use this many rows, evenly spaced")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    files = [(Path(file), int(k)) for file, k in (w.rsplit(":", 1) for w in args.workloads)]

    if args.race == "sparse":
        if not files:
            race_sparse("documents", documents(), 20)
        for file, k in files:
            table = pd.read_csv(file)
            X = TfidfVectorizer(stop_words="english").fit_transform(table["text"])
            race_sparse(file.name, X, k)
            if "label" in table and table["label"].nunique() == k:
                models = (
                    dkmeans.KMeans(k, metric="cosine", random_state=s) for s in range(args.seeds)
                )
                scores = [
                    normalized_mutual_info_score(table["label"], m.fit_predict(X)) for m in models
                ]
                print("  NMI by seed:", np.round(scores, 3))
        return
    estimator = {"minibatch": "MiniBatchKMeans", "bisecting": "BisectingKMeans"}[args.race]
    if not files:
        race_fits(estimator, "blobs", blobs(args.rows or 100_000, 16, 32), 32, args.seeds)
    for file, k in files:
        X = np.load(file, mmap_mode="r")
        X = X[np.linspace(0, len(X) - 1, min(args.rows or len(X), len(X))).astype(int)]
        race_fits(estimator, file.stem, np.asarray(X), k, args.seeds)


if __name__ == "__main__":
    main()
