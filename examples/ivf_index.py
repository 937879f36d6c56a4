"""Train the lists of a faiss IVF index with dkmeans, and measure its recall beside faiss's own.

It needs `pip install faiss-cpu`. The default vectors are patches of scikit-learn's two photographs
(by danielbuechele and vultilion, CC BY 2.0), each centred and scaled to unit length like an embedding.

Compare recall at equal work. Low inertia gives dense regions few, long lists, so on data of very
uneven density, such as unscaled patches, faiss's own centres compare fewer vectors.
"""

import argparse
import time

import faiss
import numpy as np
from sklearn.datasets import load_sample_images

from dkmeans import KMeans

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--vectors", help="your own .npy file, with a vector in each row")
parser.add_argument("--rows", type=int, default=200_000, help="the most vectors to index")
parser.add_argument("--lists", type=int, default=2048)
args = parser.parse_args()

rng = np.random.default_rng(0)
if args.vectors:
    vectors = np.load(args.vectors, mmap_mode="r")
else:
    windows = np.lib.stride_tricks.sliding_window_view(load_sample_images().images, (5, 5), (1, 2))
    vectors = windows.reshape(-1, 75)
chosen = rng.permutation(len(vectors))[: args.rows + 500]
rows = np.asarray(vectors[chosen], np.float32)
if not args.vectors:
    rows -= rows.mean(axis=1, keepdims=True)
    faiss.normalize_L2(rows)
queries, base = np.split(rows, [500])
n_features, truth = base.shape[1], faiss.knn(queries, base, 10)[0]


def with_dkmeans() -> faiss.IndexIVFFlat:
    # For more vectors than fit in memory, pass their path instead.
    centers = KMeans(args.lists, random_state=0).fit(base).cluster_centers_
    quantizer = faiss.IndexFlatL2(n_features)
    quantizer.add(centers.astype(np.float32))
    return faiss.IndexIVFFlat(quantizer, n_features, args.lists)  # It needs no training now.


def with_faiss() -> faiss.IndexIVFFlat:
    index = faiss.IndexIVFFlat(faiss.IndexFlatL2(n_features), n_features, args.lists)
    index.train(base)
    return index


print("Centres from   Seconds   Lists searched   Vectors compared   Recall@10")
for name, build in ("dkmeans", with_dkmeans), ("faiss", with_faiss):
    start = time.perf_counter()
    index = build()
    seconds = time.perf_counter() - start
    index.add(base)
    sizes = np.array([index.invlists.list_size(j) for j in range(args.lists)])
    for index.nprobe in 1, 4, 16:
        found = index.search(queries, 10)[0]
        recall = np.mean(found <= truth[:, -1:] * 1.001)  # By distance, since equal vectors tie.
        compared = sizes[index.quantizer.search(queries, index.nprobe)[1]].sum(axis=1).mean()
        print(f"{name:<12} {seconds:9.1f} {index.nprobe:16} {compared:18,.0f} {recall:11.3f}")
