"""Scores and `choose_k`, beside scikit-learn.

    python benchmarks/scores.py exact [DATA.npy] [--rows 30000]
    python benchmarks/scores.py others [DATA.npy]
    python benchmarks/scores.py choose [DATA.npy] [--sample 2000]
    python benchmarks/scores.py coverage [DATA.npy] [--rows 40000] [-k 8] [--sample 2000] [--seeds 200]
    python benchmarks/scores.py true-k FOLDER [--seeds 5]

Without a file, the data is 1,000,000 x 16 seeded blobs. FOLDER holds NAME.data.gz and
NAME.labels.gz for each of Fränti and Sieranoja's sets.
"""

import argparse
from pathlib import Path

import numpy as np
from sklearn import cluster as peer_cluster
from sklearn import metrics as peer
from sklearn.datasets import make_blobs
from timing import timed

from dkmeans import KMeans, choose_k, metrics


def load(options):
    if options.data:
        X = np.load(options.data, mmap_mode="r")
    else:
        X = make_blobs(1_000_000, 16, centers=12, cluster_std=4, random_state=0)[0]
    if options.rows:
        X = X[np.sort(np.random.default_rng(0).choice(len(X), options.rows, replace=False))]
    return np.array(X, np.float32)


def labelled(options):
    X = load(options)
    return X, KMeans(options.k, random_state=0).fit(X).labels_


def race(name, *arguments, **options):
    ours, value = timed(getattr(metrics, name), *arguments, repeats=3, **options)
    theirs, expected = timed(getattr(peer, name), *arguments, **options)
    print(f"{name:28} {ours:.3f} s against {theirs:.3f} s, {theirs / ours:.1f}x", end="; ")
    print(f"{value:.7g} against {expected:.7g}")


def exact(options):
    race("silhouette_score", *labelled(options), sample_size=None)


def others(options):
    X, labels = labelled(options)
    for name in ("calinski_harabasz_score", "davies_bouldin_score"):
        race(name, X, labels)
    for name in ("adjusted_rand_score", "adjusted_mutual_info_score"):
        race(name, labels, KMeans(20, random_state=0).fit(X).labels_)
    print("{:.3f} s: {}".format(*timed(metrics.silhouette, X, labels, random_state=0, repeats=3)))


def choose(options):
    X, ks = load(options), range(2, 21)
    ours, choice = timed(choose_k, X, ks, random_state=0, repeats=3)
    fitting, models = timed(lambda: [peer_cluster.KMeans(k, random_state=0).fit(X) for k in ks])
    scoring, ratios = 0, []
    for k, model in zip(ks, models, strict=True):
        scoring += timed(peer.silhouette_score, X, model.labels_, sample_size=options.sample)[0]
        theirs = ((X - model.cluster_centers_[model.labels_]) ** 2).sum(dtype=np.float64)
        ratios.append(choice.models[k].inertia_ / theirs)
    print(
        f"{X.shape}: {ours:.2f} s against {fitting:.2f} s of fits and {scoring:.2f} s of", end=" "
    )
    print(f"silhouettes, {(fitting + scoring) / ours:.1f}x")
    print(f"inertia over scikit-learn's: mean {np.mean(ratios):.4f}, worst {max(ratios):.4f}")


def coverage(options):
    X, labels = labelled(options)
    truth = metrics.silhouette_score(X, labels, sample_size=None)
    results = [metrics.silhouette(X, labels, options.sample, seed) for seed in range(options.seeds)]
    hits = sum(result.low <= truth <= result.high for result in results)
    width = np.mean([result.high - result.low for result in results])
    bias = np.mean([result.score for result in results]) - truth
    print(f"exact {truth:.4f}: in {hits} of {len(results)} intervals, {width=:.4f}, {bias=:+.4f}")


def true_k(options):
    for name in ("s1", "s2", "s3", "s4", "a1", "a2", "a3", "unbalance"):
        X = np.loadtxt(options.data / f"{name}.data.gz")
        k = len(set(np.loadtxt(options.data / f"{name}.labels.gz")))
        ranges = [range(1, k + 6), range(2, max(k + 11, 26)), range(max(k - 5, 2), k + 4)]
        found = [choose_k(X, ks, seed).best_k for ks in ranges for seed in range(options.seeds)]
        print(f"{name:10} k={k} in {found.count(k)} of {len(found)}, others {set(found) - {k}}")


def main():
    parts = {
        "exact": exact,
        "others": others,
        "choose": choose,
        "coverage": coverage,
        "true-k": true_k,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--rows", type=int, help="use this many rows, drawn at random")
    parser.add_argument("-k", type=int, default=8)
    parser.add_argument("--sample", type=int, default=2000, help="rows in a sampled silhouette")
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    parts[options.part](options)


if __name__ == "__main__":
    main()
