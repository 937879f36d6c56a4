import io

import naive
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from sklearn.pipeline import make_pipeline

from dkmeans import KMeans, StandardScaler, choose_k, describe, metrics, plots

Figure = pytest.importorskip("matplotlib.figure").Figure
AWKWARD = r"$\cost_^$ <b>"  # Not valid as TeX, and markup in HTML.


@pytest.fixture
def ax():
    """An Axes that must render once the test has drawn on it."""
    figure = Figure(figsize=(3, 2), dpi=40)
    yield figure.add_subplot()
    figure.savefig(io.BytesIO(), format="png")


@pytest.fixture(scope="module")
def frame():
    return pd.DataFrame(naive.blobs(300, 2, k=3)[0], columns=[AWKWARD, "y"])


@pytest.fixture(scope="module")
def choice(frame):
    return choose_k(frame, range(1, 6), random_state=0)


@pytest.mark.parametrize(
    ("plot", "column"),
    [(plots.elbow, "inertia"), (plots.gap, "gap"), (plots.silhouette, "silhouette")],
)
def test_criteria_against_k(ax, choice, plot, column):
    assert plot(choice, ax) is ax
    curve, mark = ax.lines
    assert_allclose(curve.get_xydata(), choice.table[column].reset_index())
    assert mark.get_xdata()[0] == choice.best_k


def test_each_silhouette_shape_has_its_clusters_mean_width(ax, frame, choice):
    labels = np.array([AWKWARD, "b", "c", "d"])[choice.models[4].labels_]
    result = metrics.silhouette(frame, labels)
    assert result.plot(ax) is ax
    shapes = [patch.get_data() for patch in ax.patches[:4]]
    means = [np.average(shape.values, weights=np.diff(shape.edges)) for shape in shapes]
    assert_allclose(means, result.per_cluster, atol=0.005)
    assert "<b>" not in result._repr_html_()


def test_scatter_of_two_features_shows_rows_and_centres(ax, frame, choice):
    assert plots.scatter(choice.best_model, frame, ax, sample_size=50) is ax
    rows, centers = (np.asarray(points.get_offsets()) for points in ax.collections)
    assert len(rows) == 50
    assert np.isin(rows, frame).all()
    assert_allclose(centers, choice.best_model.cluster_centers_)


@pytest.mark.parametrize("kind", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("n_features", [1, 300])
def test_scatter_keeps_the_distances_of_a_plane(ax, frame, kind, n_features):
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(n_features, 2)))[0]
    X = frame.to_numpy()[:, :n_features] @ turn.T
    model = KMeans(3, random_state=0).fit(X)
    plots.scatter(model, kind(X), ax)
    shown = np.asarray(ax.collections[1].get_offsets())[:, :n_features]
    centers = model.cluster_centers_
    assert_allclose(
        naive.squared_distances(shown, shown), naive.squared_distances(centers, centers)
    )


def test_profiles_and_convergence_of_a_pipeline(ax, frame):
    model = make_pipeline(StandardScaler(), KMeans(3, init="random", random_state=0)).fit(frame)
    table = describe(model, frame)
    assert plots.profiles(table, ax) is ax
    expected = (table[list(frame)] - frame.mean()) / frame.std(ddof=0)
    assert_allclose(ax.images[0].get_array(), expected.T)
    history = plots.convergence(model, Figure().add_subplot()).lines[0].get_ydata()
    assert_allclose(history, model[-1].history_)


@pytest.mark.parametrize("n_features", [2, 5])
def test_two_outliers_do_not_squash_the_scatter(ax, n_features):
    X = naive.blobs(400, n_features, k=3)[0]
    X[:2] = 1e4 * np.eye(n_features)[:2]
    plots.scatter(KMeans(5, random_state=0).fit(X), X, ax)
    rows, _, remote = (np.asarray(points.get_offsets()) for points in ax.collections)
    assert (len(rows), len(remote)) == (398, 2)
    assert (np.ptp(rows, axis=0) > 0.7 * np.ptp([ax.get_xlim(), ax.get_ylim()], axis=1)).all()
