import naive
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import cluster
from sklearn.base import clone

from dkmeans import KMeans, MiniBatchKMeans, load, save


def test_sorted_rows_do_not_bias_a_fit(no_cache):
    X, truth = naive.blobs(300_000, 2, spread=0.2)
    order = np.lexsort((X[:, 0], truth))
    source = naive.Counted(X[order], n_chunks=20)

    model = MiniBatchKMeans(5, random_state=0).fit(source.array)

    means = [X[truth == j].mean(axis=0) for j in reversed(range(5))]
    assert_allclose(model.cluster_centers_, means, atol=0.02)
    assert source.reads == model.n_iter_ + 1 <= 4


def test_a_small_input_is_read_twice_however_many_sweeps(no_cache):
    source = naive.Counted(naive.blobs()[0])
    model = MiniBatchKMeans(5, batch_size=100, max_iter=7, max_no_improvement=None)
    model.fit(source.array)
    assert (model.n_iter_, model.n_steps_, source.reads) == (7, 42, 2)


def test_each_stopping_rule_stops():
    X = naive.blobs()[0]
    for rule in ({"tol": 1e-4, "max_no_improvement": None}, {"max_no_improvement": 3}):
        assert MiniBatchKMeans(5, batch_size=100, random_state=0, **rule).fit(X).n_steps_ < 50


def test_partial_fit_matches_scikit_learn():
    X = naive.blobs(spread=2)[0]
    weights = np.random.default_rng(0).random(len(X))
    options = {"init": X[:5], "n_init": 1, "reassignment_ratio": 0}
    ours, theirs = MiniBatchKMeans(5, **options), cluster.MiniBatchKMeans(5, **options)
    for batch in np.split(np.arange(len(X)), 6):
        for model in (ours, theirs):
            model.partial_fit(X[batch], sample_weight=weights[batch])
        assert_allclose(ours.cluster_centers_, theirs.cluster_centers_)
        assert_array_equal(ours.labels_, theirs.labels_)
        assert ours.inertia_ == pytest.approx(theirs.inertia_)


@pytest.mark.parametrize(("half_life", "center"), [(None, 5.0), (100, 20 / 3), (50, 8.0)])
def test_half_life_forgets_old_rows(half_life, center):
    model = MiniBatchKMeans(1, half_life=half_life).partial_fit(np.zeros((100, 1)))
    assert model.partial_fit(np.full((100, 1), 10.0)).cluster_centers_[0, 0] == pytest.approx(
        center
    )


def test_partial_fit_continues_a_fit_and_never_renumbers():
    model = MiniBatchKMeans(2, random_state=0).fit(pd.DataFrame({"a": [0, 0, 9], "b": [1, 1, 1]}))
    model.partial_fit(pd.DataFrame({"b": [1] * 9, "a": [10] * 9}))
    assert_allclose(model.cluster_centers_, [[0, 1], [9.9, 1]])
    assert model.cluster_sizes_.tolist() == [2, 10]


@pytest.mark.parametrize(("ratio", "center"), [(0, 99), (0.01, 1)])
def test_reassignment_moves_starved_centres(ratio, center):
    model = MiniBatchKMeans(2, init=[[0], [99]], reassignment_ratio=ratio)
    assert model.partial_fit(np.ones((10, 1))).cluster_centers_[1, 0] == center


def test_a_refused_batch_leaves_the_model_as_it_was():
    model = MiniBatchKMeans(1).partial_fit([[1.0]])
    with pytest.raises(ValueError, match="Row 1 has NaN"):
        model.partial_fit([[5.0], [np.nan]])
    assert (model.cluster_centers_[0, 0], model.n_steps_) == (1, 1)


def test_the_first_batch_needs_a_row_for_each_cluster():
    with pytest.raises(ValueError, match="more than the number of rows"):
        MiniBatchKMeans(3).partial_fit([[1.0], [2.0]])


@pytest.mark.parametrize(
    ("batch", "weights", "labels"),
    [(np.empty((0, 1)), None, []), ([[np.nan]], None, [-1]), ([[8.0]], [0], [1])],
)
def test_a_batch_with_nothing_to_learn_from_does_not_end_a_stream(batch, weights, labels):
    model = MiniBatchKMeans(2, missing="skip", reassignment_ratio=0.01, random_state=0)
    model.partial_fit([[0.0], [2.0], [9.0]]).partial_fit(batch, sample_weight=weights)
    assert (model.labels_.tolist(), model.inertia_) == (labels, 0)
    assert model.cluster_centers_.ravel().tolist() == [1, 9]
    assert model.cluster_sizes_.tolist() == [2, 1]


@pytest.mark.parametrize("method", ["partial_fit", "fit"])
def test_it_goes_on_from_a_model_with_its_counts(method, tmp_path):
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(5064, 3)), columns=list("abc"))
    old, batch = KMeans(12, random_state=0).fit(rows[:5000]), rows[5000:]
    centers, labels = old.cluster_centers_.copy(), old.predict(batch)
    model = getattr(clone(MiniBatchKMeans(init=old)), method)(batch[list("cab")])
    sizes = old.cluster_sizes_ + np.bincount(labels, minlength=12)
    sums = centers * old.cluster_sizes_[:, None] + np.eye(12)[labels].T @ batch.to_numpy()
    np.testing.assert_allclose(model.cluster_centers_, sums / sizes[:, None])
    np.testing.assert_array_equal(model.cluster_sizes_, sizes)
    np.testing.assert_array_equal(old.cluster_centers_, centers)
    assert (model.predict(rows) == old.predict(rows)).mean() > 0.98
    save(model, tmp_path / "m.dkm")
    loaded = load(tmp_path / "m.dkm")
    assert loaded.partial_fit(batch).cluster_sizes_.sum() == 5128
    assert loaded.fit(batch).cluster_sizes_.sum() == 5064


def test_a_model_in_init_must_agree():
    rows = naive.blobs()[0]
    old = KMeans(5, metric="cosine").fit(rows)
    assert MiniBatchKMeans(init=old).fit(rows).metric == "cosine"
    with pytest.raises(ValueError, match="n_clusters=3, but the model in init has 5"):
        MiniBatchKMeans(3, init=old).partial_fit(rows)
    with pytest.raises(ValueError, match="not fitted"):
        MiniBatchKMeans(init=KMeans()).partial_fit(rows)
    with pytest.raises(ValueError, match="has 2 features"):
        MiniBatchKMeans(init=old).partial_fit(rows[:, :2])
