"""Every estimator, score and analysis, on rows in memory."""

from functools import partial

import numpy as np
import sklearnex.cluster
import sklearnex.decomposition
from kmodes.kmodes import KModes
from kmodes.kprototypes import KPrototypes
from sklearn import cluster, decomposition, metrics, mixture, preprocessing

import dkmeans
from suite import peers, scripts
from suite.data import MEDIUM, SMALL, WIDE_K, K
from suite.job import US, Job, distance_cost, some_of

SK = "scikit-learn"


def seeded(k, classes):
    return {who: partial(make, k, random_state=0) for who, make in classes.items()}


class _Prototypes(KPrototypes):
    def fit(self, X):
        return super().fit(X, categorical=[3, 4, 5, 6])

    def predict(self, X):
        return super().predict(X, categorical=[3, 4, 5, 6])


_KMEANS = {
    US: dkmeans.KMeans,
    "faiss": peers.Faiss,
    "intelex": sklearnex.cluster.KMeans,
    SK: cluster.KMeans,
}
KMEANS, WIDE = seeded(K, _KMEANS), seeded(WIDE_K, _KMEANS)
FULL = {who: make for who, make in KMEANS.items() if who != "faiss"}
PLAIN = {who: KMEANS[who] for who in (US, SK)}  # intelex fails on the sparse rows.
MINIBATCH = seeded(K, {US: dkmeans.MiniBatchKMeans, SK: cluster.MiniBatchKMeans})
BISECTING = seeded(K, {US: dkmeans.BisectingKMeans, SK: cluster.BisectingKMeans})
MEDOIDS = seeded(K, {US: dkmeans.KMedoids, "FasterPAM": peers.SampledPam})
MODES = seeded(6, {US: dkmeans.KModes, "kmodes": KModes})
PROTOTYPES = seeded(6, {US: dkmeans.KPrototypes, "kmodes": _Prototypes})
SCALERS = {US: dkmeans.StandardScaler, SK: preprocessing.StandardScaler}
PCAS = seeded(5, {US: dkmeans.PCA, "intelex": sklearnex.decomposition.PCA, SK: decomposition.PCA})
# With the default reg_covar, scikit-learn finds some covariances singular in float32.
MIXTURES = {
    who: partial(make, 6, reg_covar=0.1, random_state=0)
    for who, make in {US: dkmeans.GaussianMixture, SK: mixture.GaussianMixture}.items()
}
_VIA = {"sparse": "SciPy sparse", "words": "pandas", "mixed": "pandas"}


def _job(name, entry, makers, rows, **options):
    entries = {who: partial(entry, make) for who, make in makers.items()}
    return Job(name, _VIA.get(rows, "NumPy"), entries, (rows,), **options)


def fitting(name, makers, rows="patches", method="fit", **options):
    def entry(make, data):
        return lambda: getattr(make(), method)(getattr(data, rows))

    return _job(name, entry, makers, rows, **options)


def applying(name, makers, rows="patches", **options):
    """The method that `name` gives, of a model that was fitted on a sample."""
    method = name.partition(".")[2].partition(",")[0]

    def entry(make, data):
        # The kmodes package would take many seconds over all of it.
        sample = getattr(data.sample, rows)[:: 40 if rows in ("words", "mixed") else 1]
        X = getattr(data, rows)[: 1 if name.endswith("one row") else None]
        return partial(getattr(make().fit(sample), method), X)

    return _job(name, entry, makers, rows, **options)


def analysing(name, ours, theirs):
    def entry(function, make, data):
        return partial(function, make().fit(data.sample.patches), data.patches)

    entries = {who: partial(entry, ours if who == US else theirs, m) for who, m in KMEANS.items()}
    return Job(name, "NumPy", entries)


def scoring(name, arguments, theirs=None, **options):
    functions = {US: getattr(dkmeans.metrics, name), SK: theirs or getattr(metrics, name)}
    entries = {
        who: lambda data, function=function: partial(function, *arguments(data))
        for who, function in functions.items()
    }
    return Job(name, "NumPy", entries, ("patches", "labellings"), **options)


def _labelled(data):
    return data.patches, data.labellings[0]


def _merged_labels(model, X):
    return dkmeans.merge_clusters(model, 5).predict(X)


def _perplexity(data, model):
    """A likelihood, as a spread per feature, so that its ratios mean something."""
    return float(np.exp(-model.score(some_of(data.patches)) / data.patches.shape[1]))


def _sparse_cost(data, model):
    return -model.score(some_of(data.sparse))


_CHOOSERS = {
    US: partial(dkmeans.choose_k, random_state=0),
    "faiss": partial(scripts.choose_k, estimator=peers.Faiss),
    SK: scripts.choose_k,
}
_INERTIA, _ONE_MILLION = distance_cost("patches"), {"most_rows": MEDIUM}
_AGREEMENTS = [
    "rand", "adjusted_rand", "fowlkes_mallows", "mutual_info", "normalized_mutual_info",
    "adjusted_mutual_info", "homogeneity", "completeness", "v_measure",
]  # fmt: skip

JOBS = [
    fitting("KMeans.fit", KMEANS, cost=_INERTIA),
    applying("KMeans.predict", KMEANS, every_peer=True),
    applying("KMeans.predict, one row", PLAIN, most_rows=SMALL),
    applying("KMeans.transform", FULL),
    applying("KMeans.score", FULL),
    fitting("KMeans.fit, wide", WIDE, "wide", cost=distance_cost("wide"), **_ONE_MILLION),
    applying("KMeans.predict, wide", WIDE, "wide", **_ONE_MILLION),
    fitting("KMeans.fit", PLAIN, "sparse", cost=_sparse_cost, **_ONE_MILLION),
    fitting("MiniBatchKMeans.fit", MINIBATCH, cost=_INERTIA),
    fitting("MiniBatchKMeans.partial_fit", MINIBATCH, method="partial_fit", cost=_INERTIA),
    fitting("BisectingKMeans.fit", BISECTING, cost=_INERTIA),
    applying("BisectingKMeans.predict", BISECTING),
    fitting("GaussianMixture.fit", MIXTURES, cost=_perplexity),
    applying("GaussianMixture.predict", MIXTURES),
    applying("GaussianMixture.predict_proba", MIXTURES),
    applying("GaussianMixture.score", MIXTURES),
    fitting("KMedoids.fit", MEDOIDS, cost=distance_cost("patches", "euclidean")),
    applying("KMedoids.predict", MEDOIDS),
    fitting("KModes.fit", MODES, "words"),
    applying("KModes.predict", MODES, "words"),
    fitting("KPrototypes.fit", PROTOTYPES, "mixed"),
    applying("KPrototypes.predict", PROTOTYPES, "mixed"),
    fitting("StandardScaler.fit", SCALERS),
    applying("StandardScaler.transform", SCALERS),
    fitting("PCA.fit", PCAS),
    applying("PCA.transform", PCAS),
    analysing(
        "merge_clusters, predict", _merged_labels, partial(peers.merged_labels, n_clusters=5)
    ),
    analysing("describe", dkmeans.describe, peers.profiles),
    analysing("nearest_rows", dkmeans.nearest_rows, peers.nearest_rows),
    analysing("outliers", dkmeans.outliers, peers.outliers),
    Job(
        "choose_k",
        "NumPy",
        {
            who: lambda data, choose=choose: partial(choose, data.patches, range(2, 11))
            for who, choose in _CHOOSERS.items()
        },
    ),
    scoring("silhouette_score", _labelled, scripts.silhouette),
    scoring("silhouette_samples", _labelled, most_rows=SMALL),  # Quadratic in the rows.
    scoring("calinski_harabasz_score", _labelled),
    scoring("davies_bouldin_score", _labelled),
    # These nine share one table of counts, so one of them stands for all at the largest size.
    *(
        scoring(f"{name}_score", lambda data: data.labellings, **(_ONE_MILLION if i else {}))
        for i, name in enumerate(_AGREEMENTS)
    ),
]
