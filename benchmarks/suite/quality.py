"""Jobs with known answers. Most need public sets, and are left out where `--data` lacks them.

franti/NAME.data.gz, NAME.labels.gz   Fränti and Sieranoja's sets
uci/spambase.csv.gz                   Spambase, with a header
text/bbc.csv.gz                       the BBC articles, in the columns `text` and `label`
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist
from sklearn.feature_extraction.text import TfidfVectorizer

import dkmeans
from suite.data import FLIGHTS, fixed
from suite.estimators import PLAIN, fitting, lloyd
from suite.job import US, Job, only_at

N_SEEDS = 20
#: Final costs in the k-means|| paper (Bahmani et al., 2012), by k.
PUBLISHED = {20: 234e5, 50: 66e5, 100: 24e5}


def _seeds(name, X, makers, method, note, n_seeds=N_SEEDS, **options):
    """`method` of each library's model, once for each seed. `note` judges the list of results."""

    def entry(make, _):
        method(make(random_state=0))
        return lambda: [method(make(random_state=seed)) for seed in range(n_seeds)]

    entries = {who: partial(entry, make) for who, make in makers.items()}
    options |= {"every_peer": True, "once": True, **only_at(X.shape[0])}
    name = f"{name}, {n_seeds} seeds"
    return Job("known answers", name, entries, note=lambda _, found: note(found), **options)


def _median_inertia(_, models):
    return float(np.median([model.inertia_ for model in models]))


def _franti(name, X, labels) -> Iterator[Job]:
    true = pd.DataFrame(X).groupby(labels).mean().to_numpy()
    k = len(true)

    def all_found(models):
        """A centroid index of 0: each centre, on either side, is the nearest to one on the other."""
        tables = (cdist(model.cluster_centers_, true) for model in models)
        hits = sum(len(set(t.argmin(0))) == len(set(t.argmin(1))) == k for t in tables)
        return f"every cluster found in {hits}"

    makers = {who: partial(make, k) for who, make in PLAIN.items()}
    quick = name in ("s4", "a3", "unbalance")
    yield _seeds(name, X, makers, lambda m: m.fit(X), all_found, cost=_median_inertia, quick=quick)
    if len(X) < 10_000:
        choose = {US: partial(dkmeans.choose_k, X, range(2, k + 11))}
        yield _seeds(f"{name}, choose_k", X, choose, lambda choice: choice.best_k,
                     lambda ks: f"k={k} chosen in {ks.count(k)}", 5)  # fmt: skip


def _spambase(X, k) -> Job:
    makers = {
        US: partial(dkmeans.KMeans, k),
        "k-means||": partial(dkmeans.KMeans, k, init="k-means||"),
    }

    def note(models):
        return f"{_median_inertia(None, models) / PUBLISHED[k]:.3f} of the published cost"

    return _seeds(f"Spambase, k={k}", X, makers, lambda m: m.fit(X), note, 11, cost=_median_inertia)


def _articles(table) -> Iterator[Job]:
    X = TfidfVectorizer(stop_words="english").fit_transform(table["text"])

    def note(labellings):
        scores = [
            dkmeans.metrics.normalized_mutual_info_score(table["label"], y) for y in labellings
        ]
        return f"NMI {min(scores):.2f} to {max(scores):.2f}"

    makers = {US: partial(dkmeans.KMeans, 5, metric="cosine")}
    yield _seeds("BBC topics, cosine", X, makers, lambda m: m.fit_predict(X), note, 10)
    for k in 5, 50:
        articles = fixed("BBC", k, lambda: X, X.shape[0])
        yield lloyd(articles, PLAIN, via="sparse")
        yield fitting("default fit", "", articles, PLAIN, via="sparse")


def _coverage(data):
    X = FLIGHTS.rows(data)
    labels = dkmeans.KMeans(8, random_state=0).fit_predict(X)
    truth = dkmeans.metrics.silhouette_score(X, labels, sample_size=None)
    sampled = partial(dkmeans.metrics.silhouette, X, labels, 2000)
    return lambda: sum(found.low <= truth <= found.high for found in map(sampled, range(200)))


def jobs(folder: Path | None) -> Iterator[Job]:
    yield Job("known answers", "the silhouette's 95% interval, 200 seeds", {US: _coverage},
              note=lambda _, n: f"covers the exact score in {n}", once=True, **only_at(40_000))  # fmt: skip
    if folder is None:
        return
    for file in sorted(folder.glob("franti/*.data.gz")):
        name = file.name.split(".")[0]
        yield from _franti(name, np.loadtxt(file), np.loadtxt(file.with_name(f"{name}.labels.gz")))
    for file in folder.glob("uci/spambase.csv.gz"):
        yield from map(partial(_spambase, pd.read_csv(file).to_numpy()), PUBLISHED)
    for file in folder.glob("text/bbc.csv.gz"):
        yield from _articles(pd.read_csv(file))
