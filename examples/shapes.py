"""Blobs, rings and moons: where k-means fails, and what to use instead.

k-means draws straight borders halfway between centres. A Gaussian mixture also learns each
cluster's shape, and merging many small clusters by single linkage follows any chain of rows.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
from sklearn.datasets import make_blobs, make_circles, make_moons

from dkmeans import GaussianMixture, KMeans, merge_clusters, metrics

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, default=5000)
parser.add_argument("--out", type=Path, default=Path("out"))
args = parser.parse_args()
args.out.mkdir(parents=True, exist_ok=True)

blobs, kinds = make_blobs(args.rows, centers=[[0, 0], [7, 0], [3, 6]], random_state=0)
shapes = {
    "blobs": (blobs, kinds),
    "long blobs": (blobs @ [[0.6, -0.6], [-0.35, 0.8]], kinds),
    "rings": make_circles(args.rows, noise=0.04, factor=0.4, random_state=0),
    "moons": make_moons(args.rows, noise=0.05, random_state=0),
}
methods = {
    "k-means": lambda X, k: KMeans(k, random_state=0).fit(X),
    "mixture": lambda X, k: GaussianMixture(k, n_init=5, random_state=0).fit(X),
    "merged": lambda X, k: merge_clusters(KMeans(50, random_state=0).fit(X), k, linkage="single"),
}

scores = pd.DataFrame(index=list(shapes), columns=list(methods), dtype=float)
figure, axes = plt.subplots(len(methods), len(shapes), figsize=(12, 8), layout="constrained")
for column, (shape, (X, truth)) in zip(axes.T, shapes.items(), strict=True):
    for ax, (method, fit) in zip(column, methods.items(), strict=True):
        labels = fit(X, truth.max() + 1).labels_
        score = scores.loc[shape, method] = metrics.adjusted_rand_score(truth, labels)
        ax.scatter(*X.T, c=labels, s=3, cmap="tab10", vmax=10)
        ax.set(title=f"{shape}, {method}: {score:.2f}", xticks=[], yticks=[])
figure.savefig(args.out / "shapes.png")
print("Adjusted Rand index against the true groups (1 is perfect, 0 is chance):")
print(scores.round(2))
print(f"The plots are in {args.out / 'shapes.png'}.")
