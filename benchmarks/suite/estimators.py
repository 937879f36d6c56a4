"""Every estimator, score and analysis, on rows in memory."""

from functools import partial
from importlib.util import find_spec

import dask
import numpy as np
import scipy.sparse
import sklearnex.cluster
import sklearnex.decomposition
from kmodes.kmodes import KModes
from sklearn import cluster, decomposition, metrics, mixture, preprocessing
from threadpoolctl import threadpool_limits

import dkmeans
from suite import peers, scripts
from suite.data import (
    DIRECTIONS,
    HELD_OUT,
    MIXED,
    ONE_HOT,
    PATCHES,
    TEXT,
    WIDE,
    WORDS,
    Data,
    Workload,
)  # fmt: skip
from suite.job import FIT, LABEL, SCORE, SK, US, Job

#: Steps in a race from the same centres.
N_STEPS = 20
#: A cost is measured on the rows that this many multiplications allow, and on no fewer than these.
COST_PRODUCTS, COST_ROWS = 3 * 10**9, 20_000

KMEANS = {
    US: dkmeans.KMeans,
    "faiss": peers.Faiss,
    "intelex": sklearnex.cluster.KMeans,
    SK: cluster.KMeans,
}
DEFAULT = {US: dkmeans.KMeans, "faiss": peers.Faiss, "e-means": peers.Emeans} | KMEANS
FULL = {who: make for who, make in KMEANS.items() if who != "faiss"}
PLAIN = {who: KMEANS[who] for who in (US, SK)}
WITH_FAISS = {who: KMEANS[who] for who in (US, "faiss")}
MINIBATCH = {US: dkmeans.MiniBatchKMeans, SK: cluster.MiniBatchKMeans}
BISECTING = {US: dkmeans.BisectingKMeans, SK: cluster.BisectingKMeans}
MEDOIDS = {US: dkmeans.KMedoids, "FasterPAM": peers.SampledPam}
BALANCED = {US: dkmeans.BalancedKMeans, "e-means": peers.BalancedEmeans}
#: k-means-constrained is no part of the `bench` extra. It joins one small race if it is installed.
CONSTRAINED = {"k-means-constrained": peers.Constrained} if find_spec("k_means_constrained") else {}
MODES = {US: dkmeans.KModes, "kmodes": KModes}
GAMMA = 0.5  # The weight of a differing word, beside standardised numbers.


def _with(classes, **options):
    return {who: partial(make, **options) for who, make in classes.items()}


PROTOTYPES = _with({US: dkmeans.KPrototypes, "kmodes": peers.Prototypes}, gamma=GAMMA)
# With the default reg_covar, scikit-learn finds some covariances singular in float32.
MIXTURES = _with({US: dkmeans.GaussianMixture, SK: mixture.GaussianMixture}, reg_covar=0.1)
PCAS = {US: dkmeans.PCA, "intelex": sklearnex.decomposition.PCA, SK: decomposition.PCA}
SCALERS = {
    US: lambda *_, **__: dkmeans.StandardScaler(),
    SK: lambda *_, **__: preprocessing.StandardScaler(),
}


def _some(X, n_rows):
    """The same random rows for every library."""
    n_all = X.shape[0]
    return X if n_all <= n_rows else X[np.random.default_rng(0).choice(n_all, n_rows, False)]


def inertia(X, model, power=2):
    """From the returned centres, in float64. With many of them, it is scaled up from a sample."""
    centers = np.asarray(model.cluster_centers_, np.float64)
    X = X if scipy.sparse.issparse(X) else np.asarray(X)
    rows = _some(X, max(COST_PRODUCTS // centers.size, COST_ROWS)).astype(np.float64)
    distances = metrics.pairwise_distances_argmin_min(rows, centers)[1]
    return float(np.mean(distances**power) * X.shape[0])


def _labelled_inertia(X, model):
    offsets = X - np.asarray(model.cluster_centers_, X.dtype)[model.labels_]
    return float(np.einsum("ij,ij->i", offsets, offsets).sum(dtype=np.float64))


def _sizes(_, model):
    sizes = np.bincount(model.labels_)
    return f"sizes {sizes.min():,} to {sizes.max():,}"


def _perplexity(X, model):
    """A likelihood, as a spread per feature, so that its ratios mean something."""
    return float(np.exp(-model.score(_some(X, COST_ROWS)) / X.shape[1]))


def _mixed_cost(table, model):
    rows, n = _some(table.to_numpy(), COST_ROWS), table.shape[1] - len(WORDS)
    centers = model.cluster_centers_ if hasattr(model, "cluster_centers_") else None
    each = [
        (GAMMA if n else 1) * (rows[:, n:] != center[n:]).sum(axis=1)
        + ((rows[:, :n].astype(float) - center[:n].astype(float)) ** 2).sum(axis=1)
        for center in np.asarray(model.cluster_centroids_ if centers is None else centers)
    ]
    return float(np.min(each, axis=0).mean() * len(table))


def _job(family, name, w, entry, makers, kind, cost=None, **options):
    """`entry(make, X, k, data)` for each library. `cost` takes the rows and a result."""
    entries = {
        who: lambda data, make=make: entry(make, w.rows(data), w.clusters(data), data)
        for who, make in makers.items()
    }
    judge = cost and (lambda data, result: cost(w.rows(data), result))
    name = f"{name}, {w.name}, k={w.k}" if name else f"{w.name}, k={w.k}"
    return Job(family, name, entries, kind, cost=judge, **{"most_rows": w.most_rows} | options)


def fitting(family, name, w, makers, cost=inertia, method="fit", kind=FIT, **options):
    def entry(make, X, k, _):
        return lambda: getattr(make(k, random_state=0), method)(X)

    return _job(family, name, w, entry, makers, kind, cost, **options)


def _from_centers(make, centers, n_steps):
    return make(len(centers), init=centers, n_init=1, max_iter=n_steps, tol=0, random_state=0)


def lloyd(w, makers=KMEANS, **options):
    def entry(make, X, k, _):
        rows = _some(X, 20 * k)
        distinct = np.unique(rows.toarray() if scipy.sparse.issparse(X) else rows, axis=0)
        centers = np.random.default_rng(0).permutation(distinct)[:k]
        return lambda: _from_centers(make, centers, N_STEPS).fit(X)

    return _job("exact Lloyd", "", w, entry, makers, FIT, inertia, **options)


def _on_threads(n_threads, k, **options):
    dask.config.set(num_workers=n_threads)
    threadpool_limits(n_threads)
    return dkmeans.KMeans(k, **options)


def threads(w, **options):
    makers = {US: partial(_on_threads, 2), "one thread": partial(_on_threads, 1)}
    options |= {"kind": "", "every_peer": True}
    return fitting("two against one", "default fit", w, makers, None, **options)


def fitted(make, w: Workload, data: Data):
    """A model to apply. Every library's k-means starts from the same centres, to spare a long fit."""
    k = w.clusters(data)
    sample = w.rows(Data(data.home, min(max(data.sample.n_rows, 4 * k), w.most_rows)))
    if make in KMEANS.values():
        centers = dkmeans.KMeans(k, random_state=0).fit(sample).cluster_centers_
        return _from_centers(make, centers, 1).fit(sample)
    # The kmodes package would take many seconds over all of it.
    return make(k, random_state=0).fit(sample[:: 40 if w in (TEXT, MIXED) else 1])


def applying(family, name, w, makers, ours=None, theirs=None, kind=LABEL, **options):
    """Two functions of a model and the rows, or else the method that ends `name`."""

    def method(model, X):
        return getattr(model, name.rpartition(".")[2])(X)

    def entry(pair, X, _, data):
        make, function = pair
        return partial(function or method, fitted(make, w, data), X)

    pairs = {who: (make, ours if who == US else theirs or ours) for who, make in makers.items()}
    return _job(family, name, w, entry, pairs, kind, **options)


def scoring(name, w, theirs=None, agreement=False, **options):
    def entry(function, X, _, data):
        first, second = (
            fitted(dkmeans.KMeans, w._replace(k=k), data).predict(X) for k in (w.k, w.k + 13)
        )
        return partial(function, second if agreement else X, first)

    functions = {US: getattr(dkmeans.metrics, name), SK: theirs or getattr(metrics, name)}
    return _job("scores", name, w, entry, functions, SCORE, **options)


def _choosing(w, **options):
    choosers = {
        US: partial(dkmeans.choose_k, random_state=0),
        "faiss": partial(scripts.choose_k, estimator=peers.Faiss),
        SK: scripts.choose_k,
    }

    def entry(choose, X, k, _):
        return partial(choose, X, range(2, k + 1))

    return _job("scores", "choose_k from 2", w._replace(k=10), entry, choosers, SCORE, **options)


def _one_row(model, X):
    return model.predict(X[:1])


def _merged_labels(model, X):
    return dkmeans.merge_clusters(model, 5).predict(X)


def duplicates(w, **options):
    """For rows of unit length. Recall is measured on 200 rows, against every earlier row."""

    def recall(data, found):
        X = w.rows(data)
        probes = _some(np.arange(len(X)), 200)
        true = [
            row
            for some in np.array_split(probes, 4)
            for row, cosines in zip(some, X[some] @ X.T, strict=True)
            if (cosines[:row] >= 0.95).any()
        ]
        return f"{len(found):,} found, {np.isin(true, found).sum()} of {len(true)} known"

    def ours(model, X):
        return dkmeans.near_duplicates(model, X).index

    options |= {"kind": SCORE, "note": recall}
    return applying("duplicates", "", w, WITH_FAISS, ours, peers.duplicates, **options)


def on(w: Workload) -> list[Job]:
    """The jobs that suit any dense rows."""
    few = w._replace(k=min(w.k, 6))
    quick, family = {"quick": True}, "the family"
    analysing = partial(applying, "scores", w=w, makers=KMEANS, kind=SCORE)
    agreements = [
        "adjusted_rand", "rand", "fowlkes_mallows", "mutual_info", "normalized_mutual_info",
        "adjusted_mutual_info", "homogeneity", "completeness", "v_measure",
    ]  # fmt: skip
    return [
        fitting("default fit", "", w, DEFAULT, every_peer=True, **quick),
        threads(w, **quick),
        lloyd(w, **quick),
        applying("predict", "predict", w, KMEANS, every_peer=True, **quick),
        applying("predict", "one row", w, PLAIN, _one_row, kind="", most_rows=1000),
        applying("predict", "transform", w, FULL),
        applying("predict", "score", w, FULL),
        applying("predict", "5 nearest_centers", w, WITH_FAISS,
                 lambda model, X: model.nearest_centers(X, 5), peers.nearest_centers),
        fitting(family, "MiniBatchKMeans.fit", w, MINIBATCH, **quick),
        fitting(family, "MiniBatchKMeans.partial_fit", w, MINIBATCH, method="partial_fit"),
        fitting(family, "BisectingKMeans.fit", w, BISECTING, **quick),
        applying(family, "BisectingKMeans.predict", w, BISECTING),
        fitting(family, "GaussianMixture.fit", few, MIXTURES, _perplexity, **quick),
        *(
            fitting(family, f"GaussianMixture.fit, {kind}", few,
                    _with(MIXTURES, covariance_type=kind), _perplexity)
            for kind in ("tied", "diag", "spherical")
        ),
        applying(family, "GaussianMixture.predict", few, MIXTURES, **quick),
        applying(family, "GaussianMixture.predict_proba", few, MIXTURES),
        applying(family, "GaussianMixture.score", few, MIXTURES),
        fitting(family, "KMedoids.fit", w, MEDOIDS, partial(inertia, power=1), **quick),
        applying(family, "KMedoids.predict", w, MEDOIDS),
        applying(family, "merge_clusters, predict", w, KMEANS, _merged_labels,
                 partial(peers.merged_labels, n_clusters=5)),
        fitting(family, "StandardScaler.fit", w, SCALERS, None, kind=""),
        applying(family, "StandardScaler.transform", w, SCALERS, kind=""),
        fitting(family, "PCA.fit", w._replace(k=3), PCAS, None, kind=""),
        applying(family, "PCA.transform", w._replace(k=3), PCAS, kind=""),
        fitting("balanced clusters", "", w, BALANCED, _labelled_inertia, note=_sizes, **quick),
        analysing("describe", ours=dkmeans.describe, theirs=peers.profiles, **quick),
        analysing("nearest_rows", ours=dkmeans.nearest_rows, theirs=peers.nearest_rows),
        analysing("outliers", ours=dkmeans.outliers, theirs=peers.outliers),
        analysing("balanced_sample", ours=lambda model, X: dkmeans.balanced_sample(model, X, 500),
                  theirs=partial(peers.balanced_sample, n=500)),
        _choosing(w, **quick),
        scoring("silhouette_score", w, scripts.silhouette, **quick),
        scoring("silhouette_samples", w, most_rows=min(w.most_rows, 20_000)),  # It is quadratic.
        scoring("calinski_harabasz_score", w),
        scoring("davies_bouldin_score", w, **quick),
        *(scoring(f"{name}_score", w, agreement=True, quick=name == "adjusted_rand")
          for name in agreements),
    ]  # fmt: skip


_LARGE = {"least_rows": 100_000, "quick": True}
_MANY = DIRECTIONS._replace(k=4096)

JOBS = [
    *on(PATCHES),
    fitting("default fit", "", WIDE, DEFAULT, every_peer=True),
    *(fitting("default fit", "held out", w, DEFAULT, every_peer=True, quick=True) for w in HELD_OUT),
    fitting("default fit", "", ONE_HOT, PLAIN, via="sparse", quick=True),  # intelex fails on it.
    fitting("balanced clusters", "few rows", PATCHES._replace(k=8, most_rows=20_000),
            BALANCED | CONSTRAINED, _labelled_inertia, note=_sizes, every_peer=True),
    threads(WIDE),
    lloyd(WIDE),
    lloyd(ONE_HOT, PLAIN, via="sparse"),
    applying("predict", "predict", WIDE, KMEANS, every_peer=True),
    fitting("the family", "KModes.fit", TEXT, MODES, _mixed_cost, via="pandas", quick=True),
    applying("the family", "KModes.predict", TEXT, MODES, via="pandas"),
    fitting("the family", "KPrototypes.fit", MIXED, PROTOTYPES, _mixed_cost, via="pandas"),
    applying("the family", "KPrototypes.predict", MIXED, PROTOTYPES, via="pandas"),
    fitting("large k", "default fit", _MANY, {US: dkmeans.KMeans, "e-means": peers.Emeans}, **_LARGE),
    applying("large k", "predict", _MANY, WITH_FAISS, **_LARGE),
    duplicates(DIRECTIONS, quick=True),
]  # fmt: skip
