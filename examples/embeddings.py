"""Embeddings: over-cluster at k = 80, merge the clusters, and show typical rows.

The vectors are scikit-learn's 1,797 handwritten digits of 64 pixels (E. Alpaydin and C. Kaynak, UCI
Machine Learning Repository). The vectors of a text or image model go through the same steps.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits

import dkmeans

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--groups", type=int, default=12)
parser.add_argument("--out", type=Path, default=Path("out"))
args = parser.parse_args()
args.out.mkdir(parents=True, exist_ok=True)
X, digits = load_digits(return_X_y=True)

# Many small clusters follow shapes that a few round ones cannot. Merging them reads no data.
parts = dkmeans.KMeans(80, metric="cosine", random_state=0).fit(X)
merged = dkmeans.merge_clusters(parts, args.groups)
direct = dkmeans.KMeans(args.groups, metric="cosine", random_state=0).fit(X)
for name, model in ((f"80 merged to {args.groups}", merged), (f"k = {args.groups}", direct)):
    agreement = dkmeans.metrics.adjusted_rand_score(digits, model.labels_)
    print(f"{name}: adjusted Rand index {agreement:.2f} against the true digits")

typical = dkmeans.nearest_rows(merged, X, 8)
figure, axes = plt.subplots(args.groups, squeeze=False, figsize=(5, 0.6 * args.groups))
for (group, rows), ax in zip(typical.groupby("cluster"), axes.flat, strict=True):
    size = merged.cluster_sizes_[group]
    print(f"group {group:>2}, {size:>3} rows. Its typical rows are the digits", *digits[rows.index])
    ax.imshow(np.hstack(X[rows.index].reshape(-1, 8, 8)), cmap="gray_r")
    ax.set(xticks=[], yticks=[], ylabel=group)
figure.savefig(args.out / "typical_rows.png")
print(f"Their pictures are in {args.out / 'typical_rows.png'}.")
