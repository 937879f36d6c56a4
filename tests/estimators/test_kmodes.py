import itertools
import pickle
from pathlib import Path

import dask
import dask.array as da
import dask.dataframe as dd
import naive
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score
from sklearn.utils.estimator_checks import check_estimator

from dkmeans import KModes, KPrototypes, read

SOYBEAN = Path(__file__).parents[3] / "shared/data/uci/soybean-small.csv.gz"


def codes(n_rows=400, n_columns=6, k=4, noise=0.4, seed=0):
    rng = np.random.default_rng(seed)
    typical = rng.integers(5, size=(k, n_columns))[rng.integers(k, size=n_rows)]
    return np.where(rng.random(typical.shape) < noise, rng.integers(5, size=typical.shape), typical)


def table(n_rows=400, seed=0):
    """Sorted by its text, so that partitions differ in their categories."""
    X, rng = codes(n_rows, 4, seed=seed), np.random.default_rng(seed)
    columns = {
        "word": np.array(["ant", "bee", "cat", "dog", None])[X[:, 0]],
        "x": X[:, 1] + rng.normal(size=n_rows),
        "flag": X[:, 2] > 1,
        "size": pd.Categorical(X[:, 3]),
        "n": X[:, 0] + rng.integers(3, size=n_rows),
    }
    return pd.DataFrame(columns).sort_values("word", kind="stable", ignore_index=True)


def in_partitions(parts):
    with dask.config.set({"dataframe.convert-string": False}):
        return dd.from_map(lambda i: parts[i], range(len(parts)), enforce_metadata=False)


def distances(model, X):
    cells = pd.DataFrame(X).astype(object)
    cells = cells.where(cells.notna(), None).to_numpy()
    words = getattr(model, "is_categorical_", np.ones(cells.shape[1], bool))
    numbers, gamma = cells[:, ~words].astype(float), getattr(model, "gamma_", 1)
    return np.transpose(
        [
            gamma * (cells[:, words] != center[words]).sum(axis=1)
            + ((numbers - center[~words].astype(float)) ** 2).sum(axis=1)
            for center in model.cluster_centers_
        ]
    )


def assert_promises(model, X, weights=None):
    """The first of the nearest labels, the true cost, and true sizes in falling order."""
    weights = np.ones(len(X)) if weights is None else weights
    expected, labels = distances(model, X), np.asarray(model.labels_)
    assert_array_equal(labels, expected.argmin(axis=1))
    assert_array_equal(labels, model.predict(X))
    assert model.inertia_ == pytest.approx(expected.min(axis=1) @ weights)
    assert_allclose(model.cluster_sizes_, np.bincount(labels, weights, model.n_clusters))
    assert (np.diff(model.cluster_sizes_) <= 0).all()


def assert_same_fit(first, second):
    assert_array_equal(np.asarray(first.labels_), np.asarray(second.labels_))
    assert first.inertia_ == pytest.approx(second.inertia_, rel=1e-12)


def test_check_estimator():
    check_estimator(KPrototypes(3, n_init=1, random_state=0))
    continuous = {"check_clustering": "Its blobs share no value, so they have no categories."}
    check_estimator(KModes(3, n_init=1, random_state=0), expected_failed_checks=continuous)


@pytest.mark.skipif(not SOYBEAN.exists(), reason="needs the UCI soybean data")
@pytest.mark.parametrize("seed", range(5))
def test_soybean_reaches_the_best_known_cost(seed):
    data = pd.read_csv(SOYBEAN).drop(columns="label")
    model = KModes(4, random_state=seed).fit(data)
    assert model.inertia_ == 199
    assert_promises(model, data)


def test_finds_the_best_modes_of_a_tiny_input():
    X = np.random.default_rng(0).integers(3, size=(40, 3))
    misses = (X[:, None] != np.array(list(itertools.product(range(3), repeat=3)))).sum(axis=2)
    best = min(misses[:, c].min(axis=1).sum() for c in itertools.combinations(range(27), 3))
    assert KModes(3, random_state=0).fit(X).inertia_ == best


@pytest.mark.parametrize("seed", range(6))
def test_centres_are_their_clusters_modes(seed):
    X, weights = codes(600, seed=seed), np.random.default_rng(seed).integers(4, size=600) / 4
    model = KModes(1 + 2 * seed, random_state=seed).fit(X, sample_weight=weights)
    assert_promises(model, X, weights)
    for (j, t), mode in np.ndenumerate(model.cluster_centers_):
        counts = np.bincount(X[:, t], weights * (model.labels_ == j))
        assert counts[mode] == counts.max()


def test_prototypes_hold_means_and_gamma_follows_the_spread():
    frame = table()
    model = KPrototypes(5, random_state=0).fit(frame)
    assert_promises(model, frame)
    assert model.is_categorical_.tolist() == [True, False, True, True, False]
    assert model.gamma_ == pytest.approx(frame[["x", "n"]].std(ddof=0).mean() / 2)
    means = frame[["x", "n"]].groupby(model.labels_).mean()
    assert_allclose(model.cluster_centers_[:, [1, 4]].astype(float), means)
    assert_allclose(model.transform(frame), distances(model, frame))
    assert model.score(frame[frame.columns[::-1]]) == pytest.approx(-model.inertia_)


def test_gamma_trades_numbers_against_categories():
    frame = pd.DataFrame({"word": list("aabbaabb"), "x": [0, 0, 0, 0, 1, 1, 1, 1]})
    for gamma, column in (0.01, "x"), (100, "word"):
        labels = KPrototypes(2, gamma=gamma, random_state=0).fit_predict(frame)
        assert adjusted_rand_score(frame[column], labels) == 1


@pytest.mark.parametrize(
    "convert",
    [
        lambda X: X.astype(str),
        lambda X: X.astype("S1"),
        lambda X: X.astype(object),
        lambda X: X.astype(np.float32),
        lambda X: X.astype(str).tolist(),
        lambda X: da.from_array(X, (77, 4)),
        lambda X: da.from_array(X.astype(str), (77, 4)),
        lambda X: da.from_array(X.astype(str).astype(object), (150, 6)),
        lambda X: pd.DataFrame(X).astype("Int64"),
        lambda X: dd.from_pandas(pd.DataFrame(X).astype(str), npartitions=3),
    ],
)
def test_every_spelling_of_the_codes_gives_one_fit(convert):
    X = codes()
    expected, model = KModes(4, random_state=0).fit(X), KModes(4, random_state=0)
    assert_array_equal(np.asarray(model.fit_predict(convert(X))), expected.labels_)
    assert_same_fit(model, expected)
    assert_array_equal(model.predict(X), expected.labels_)


@pytest.mark.parametrize("estimator", [KModes, KPrototypes])
@pytest.mark.parametrize("n_parts", [3, 30])
def test_partitions_with_their_own_categories(estimator, n_parts):
    frame = table(300).round(0 if estimator is KModes else 9).sort_values("size", kind="stable")
    parts = [frame[i : i + 300 // n_parts] for i in range(0, 300, 300 // n_parts)]
    parts = [part.astype({"size": int}).astype({"size": "category"}) for part in parts]
    model = estimator(4, random_state=0).fit(in_partitions([parts[0], frame[:0], *parts[1:]]))
    assert_same_fit(model, estimator(4, random_state=0).fit(frame))
    assert_promises(model, frame)


def test_sampled_fits_do_not_depend_on_chunks_or_threads():
    X = np.column_stack([codes(50_000, 4), naive.blobs(50_000, 1, spread=1)[0]])
    X[[7, 30_000], 4] = 1e5  # Too few for a uniform sample to be sure of.
    model = KPrototypes(5, categorical=range(4), gamma=1, n_init=2, random_state=0).fit(X)
    assert_promises(model, X)
    assert model.cluster_sizes_[-1] == 2
    other = KPrototypes(**model.get_params())
    with dask.config.set(num_workers=3):
        assert_same_fit(other.fit(da.from_array(X, (7000, 5))), model)


def test_rows_that_the_sample_lacks_fill_empty_clusters():
    X, weights = np.zeros((40_000, 2), int), np.ones(40_000)
    X[[10, 20]], weights[[10, 20]] = [[1, 1], [2, 2]], 1e-9
    model = KModes(3, random_state=0).fit(X, sample_weight=weights)
    assert model.inertia_ == 0
    assert_promises(model, X, weights)


def test_a_column_with_text_in_only_some_chunks_is_categorical():
    X = np.column_stack([codes(90_000, 1), np.arange(90_000) % 7 / 2]).astype(object)
    X[-1, 0] = "unknown"
    model = KPrototypes(3, n_init=1, random_state=0).fit(da.from_array(X, (30_000, 2)))
    assert model.is_categorical_.tolist() == [True, False]
    assert_promises(model, X)


def test_missing_is_one_category_however_it_is_written():
    X = np.array([[None, 1], [np.nan, 1.0], [pd.NA, 1], ["a", np.nan], ["a", None]], object)
    model = KModes(2, random_state=0).fit(X)
    assert model.cluster_centers_.tolist() == [[None, 1], ["a", None]]
    assert model.inertia_ == 0
    floats = KModes(2, random_state=0).fit(np.array([[np.nan], [np.nan], [2.0]]))
    assert floats.cluster_centers_.tolist() == [[None], [2]]


def test_skipping_and_refusing_missing_values():
    frame = table()
    frame.loc[3, "x"] = np.nan
    complete = frame.notna().all(axis=1)
    model = KPrototypes(3, missing="skip", random_state=0)
    labels = model.fit_predict(frame)
    assert_array_equal(labels == -1, ~complete)
    assert_array_equal(labels[complete], model.fit_predict(frame[complete]))
    lazy = dd.from_pandas(frame, npartitions=4)
    with pytest.raises(ValueError, match=r"Row 3 has NaN .* 'x'"):
        KPrototypes(3).fit(lazy)
    with pytest.raises(ValueError, match=rf"Row {frame.word.isna().idxmax()} has NaN .* 'word'"):
        KModes(3, missing="raise").fit(lazy[["size", "word"]])


def test_a_new_category_differs_from_every_centre():
    model = KModes(2, random_state=0).fit([["a", "x"], ["a", "x"], ["b", "y"]])
    new = [["new", "y"], ["new", None], ["a", 3.5]]
    assert model.transform(new).tolist() == [[2, 1], [2, 2], [1, 2]]
    assert model.predict(new).tolist() == [1, 0, 0]


@pytest.mark.parametrize("categorical", [["word", "n"], [0, -1], np.array([True, False, True])])
def test_naming_the_categorical_columns(categorical):
    frame = table()[["word", "x", "n"]]
    model = KPrototypes(3, categorical=categorical, random_state=0).fit(frame)
    assert model.is_categorical_.tolist() == [True, False, True]
    assert_promises(model, frame)
    assert_array_equal(model.predict(frame.to_numpy()), model.labels_)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_paths(tmp_path, suffix):
    frame = table()[["word", "x", "n"]]
    for number in range(4):
        part = frame[number * 100 : number * 100 + 100]
        getattr(part, f"to_{suffix}")(tmp_path / f"{number}.{suffix}", index=False)
    model = KPrototypes(3, random_state=0).fit(tmp_path / f"*.{suffix}")
    assert_same_fit(model, KPrototypes(3, random_state=0).fit(frame))


def test_no_data_cells_of_a_raster_are_skipped(tmp_path):
    raster = np.ones((4, 5, 2))
    raster[0], raster[1:3] = 2, np.nan
    np.save(tmp_path / "raster.npy", raster)
    cells = read(tmp_path / "raster.npy", feature_dim=2, numeric=False)
    model = KModes(2, random_state=0).fit(cells)
    assert sorted(model.cluster_centers_.tolist()) == [[1, 1], [2, 2]]
    assert model.cluster_sizes_.tolist() == [5, 5]


def test_too_few_distinct_rows():
    with pytest.warns(ConvergenceWarning, match="only 2 distinct"):
        model = KModes(3, random_state=0).fit([["a"], ["b"], ["b"], ["b"]])
    assert model.cluster_sizes_.tolist() == [3, 1, 0]


def test_reads(no_cache):
    counted = naive.Counted(codes(50_000, noise=0.2))
    KModes(4, n_init=1, random_state=0).fit(counted.array)
    assert counted.reads == 2


def test_an_id_is_refused_before_all_rows_are_read(no_cache):
    counted = naive.Counted(np.arange(400_000).reshape(-1, 1), n_chunks=20)
    with dask.config.set(num_workers=2), pytest.raises(ValueError, match="Column 0 has more than"):
        KModes(2).fit(counted.array)
    assert counted.reads < 0.5


def test_on_a_cluster(client):
    frame = table()
    model = KPrototypes(4, random_state=0).fit(dd.from_pandas(frame, npartitions=4))
    assert_same_fit(model, KPrototypes(4, random_state=0).fit(frame))
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(frame), model.labels_.compute())


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (KModes(2, max_categories=50), "Column 'x' has more than 50 categories"),
        (KModes(401), "more than the number of rows"),
        (KModes(missing="drop"), "missing must be one of"),
        (KPrototypes(categorical=["size"]), "Row 0 has 'ant' in column 'word'"),
        (KPrototypes(categorical=["colour"]), r"lacks the columns \['colour'\]"),
        (KPrototypes(categorical=[True]), "mask of 1 values"),
        (KPrototypes(gamma=-1), "gamma must be"),
    ],
)
def test_refusals(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(table())


@pytest.mark.parametrize("n_categories", [254, 255, 256, 600])
def test_many_categories(n_categories):
    last = n_categories - 1
    X = np.column_stack([np.arange(2000) % n_categories, np.arange(2000) % 2])
    X[1000:, 0] = np.where(X[1000:, 1], last, 99)
    model = KModes(2, random_state=0).fit(X)
    assert sorted(model.cluster_centers_.tolist()) == [[99, 0], [last, 1]]
    assert_promises(model, X)


def test_more_columns_than_a_byte_can_count():
    X = np.repeat([[0], [0], [1]], 256, axis=1)
    assert KModes(2, random_state=0).fit(X).transform(X)[2].tolist() == [256, 0]


def test_standardize_is_the_fit_of_scaled_numbers_in_the_inputs_units():
    rng, kinds = np.random.default_rng(0), np.arange(300) % 3
    numbers = pd.DataFrame({"pay": rng.normal(5e4, 1e4, 300), "rate": rng.normal(kinds, 0.05)})
    scaled = (numbers / numbers.std(ddof=0)).assign(plan=kinds, same=1.0)
    options = {"categorical": ["plan"], "random_state": 0}
    frame = numbers.assign(plan=kinds, same=1.0)
    model = KPrototypes(3, standardize=True, **options).fit(frame)
    expected = KPrototypes(3, **options).fit(scaled)
    assert model.labels_.tolist() == expected.labels_.tolist() == model.predict(frame).tolist()
    assert model.inertia_ == pytest.approx(expected.inertia_) == -model.score(frame)
    means = numbers.groupby(model.labels_).mean().to_numpy()
    assert model.cluster_centers_[:, :2] == pytest.approx(means)
    assert not hasattr(model.set_params(standardize=False).fit(frame), "scale_")
