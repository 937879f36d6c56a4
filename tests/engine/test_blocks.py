"""Every kind of array and frame gives the same fit, and outputs of its own kind."""

import multiprocessing
import os
import threading

import dask
import dask.array as da
import dask.dataframe as dd
import naive
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from waiting import PATIENCE

from dkmeans import KMeans
from dkmeans.engine.executors.threads import reduce_on_threads
from dkmeans.engine.plan import MOST_VALUES, Piece, make_parts
from dkmeans.engine.rows import stack

X, _ = naive.blobs(30_000, spread=3)
FRAME = pd.DataFrame(X, columns=list("abcd"), index=np.arange(len(X))[::-1] // 3)


def fit(rows, **options):
    weights = options.pop("sample_weight", None)
    return KMeans(5, init=X[:5], max_iter=3, **options).fit(rows, sample_weight=weights)


def unknown(values, chunk=7000):
    lazy = da.from_array(values, (chunk, -1)[: values.ndim])
    chunks = ((np.nan,) * lazy.numblocks[0], *lazy.chunks[1:])
    return lazy.map_blocks(np.copy, chunks=chunks, meta=values[:0])


def read_only(values):
    values = values.copy()
    values.flags.writeable = False
    return values


KINDS = {
    "fortran": np.asfortranarray,
    "strided": lambda X: np.repeat(X, 2, axis=1)[:, ::2],
    "read-only": read_only,
    "lists": np.ndarray.tolist,
    "one chunk": lambda X: da.from_array(X, -1) + 0,
    "tiny chunks": lambda X: da.from_array(X, (50, -1)) + 0,
    "empty chunks": lambda X: da.from_array(X, ((0, 10_000, 0, 20_000, 0), -1)),
    "split by column": lambda X: da.from_array(X, (8000, 3)),
    "rechunked": lambda X: da.from_array(X, (8000, 3)).map_blocks(np.copy).rechunk((7000, 2)),
    "unknown lengths": unknown,
    "pandas": lambda X: pd.DataFrame(X, columns=list("abcd")),
    "nullable": lambda X: pd.DataFrame(X, columns=list("abcd")).astype({"b": "Float64"}),
    "dask frame": lambda X: dd.from_pandas(pd.DataFrame(X, columns=list("abcd")), npartitions=4),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_gives_the_same_fit(kind):
    before, expected = X.copy(), fit(X)
    rows = KINDS[kind](X)
    model = fit(rows)
    assert_allclose(model.cluster_centers_, expected.cluster_centers_, rtol=1e-10)
    assert_array_equal(np.asarray(model.labels_), expected.labels_)
    assert_array_equal(np.asarray(model.predict(rows)), expected.labels_)
    assert_allclose(np.asarray(model.transform(rows)), expected.transform(X), rtol=1e-9)
    assert dask.is_dask_collection(model.predict(rows)) == dask.is_dask_collection(rows)
    assert_array_equal(X, before)


@pytest.mark.parametrize("kind", ["fortran", "split by column", "unknown lengths", "dask frame"])
@pytest.mark.parametrize("as_weights", [list, lambda w: da.from_array(w, 4321), unknown, pd.Series])
def test_weights_line_up_however_they_are_chunked(kind, as_weights):
    weights = np.random.default_rng(0).exponential(size=len(X))
    model = fit(KINDS[kind](X), sample_weight=as_weights(weights))
    assert_allclose(model.cluster_centers_, naive.lloyd(X, X[:5], 3, weights))


@pytest.mark.parametrize(
    "kind", ["fortran", "tiny chunks", "unknown lengths", "nullable", "dask frame"]
)
def test_missing_rows_are_skipped_or_named(kind):
    holed = X.copy()
    holed[[21_234, 29_999], 1] = np.nan
    rows, clean = KINDS[kind](holed), ~np.isnan(holed).any(axis=1)
    column = "'b'" if hasattr(rows, "columns") else "1"
    with pytest.raises(ValueError, match=f"Row 21234 has NaN .* column {column}"):
        fit(rows)
    model, expected = fit(rows, missing="skip"), fit(X[clean])
    assert_allclose(model.inertia_, expected.inertia_)
    for labels in model.labels_, model.predict(rows), model.fit_predict(rows):
        assert_array_equal(np.asarray(labels)[clean], expected.labels_)
        assert np.asarray(labels)[~clean].tolist() == [-1, -1]
    assert_array_equal(np.isnan(np.asarray(model.transform(rows))).all(axis=1), ~clean)
    holed[25_000, 3] = -np.inf
    with pytest.raises(ValueError, match="Row 25000 has infinity"):
        fit(KINDS[kind](holed), missing="skip")


def test_masked_values_are_missing():
    masked = np.ma.masked_array(X, mask=np.arange(X.size).reshape(X.shape) == 9)
    objects = X.astype(object)
    objects[2, 1] = pd.NA
    for rows in masked, da.from_array(masked, (9000, 3), asarray=False), objects:
        assert np.flatnonzero(np.asarray(fit(rows, missing="skip").labels_) < 0).tolist() == [2]


def test_numbered_columns_and_arrow_tables_are_matched_too():
    numbered, expected = pd.DataFrame(X), fit(X).labels_
    assert_array_equal(fit(numbered).predict(numbered[[3, 1, 2, 0]]), expected)
    assert_array_equal(fit(numbered[[3, 1, 2, 0]]).predict(numbered), expected)
    assert_array_equal(
        fit(FRAME).predict(pa.table({name: FRAME[name] for name in "dbca"})), expected
    )


def test_a_frame_is_matched_by_name_and_a_dask_frame_keeps_its_index():
    model = fit(FRAME)
    assert isinstance(model.labels_, np.ndarray)
    expected = pd.Series(model.labels_, FRAME.index, name="cluster")
    shuffled = FRAME[list("dbca")].assign(note="text")
    for labels in model.predict(shuffled), model.fit_predict(FRAME):
        assert_array_equal(labels, model.labels_, strict=True)
    lazy = dd.from_pandas(shuffled, npartitions=3, sort=False).clear_divisions()
    pd.testing.assert_series_equal(
        lazy.assign(cluster=model.predict(lazy)).compute().cluster, expected
    )
    with pytest.raises(ValueError, match=r"lacks the columns \['c'\]"):
        model.predict(FRAME.drop(columns="c"))


def test_what_every_block_needs_is_computed_once(no_cache):
    counted = naive.Counted(X)
    model = fit(counted.array - counted.array.mean(axis=0), tol=0)
    assert counted.reads == 1 + len(model.history_)


@pytest.mark.parametrize(
    ("rows", "weights", "message"),
    [
        (FRAME.assign(name="x"), None, r"\['name'\] hold text"),
        (np.array([["a", "b"]] * 9), None, "not numbers"),
        (X[:0], None, "no rows"),
        (dd.from_pandas(FRAME, npartitions=2).query("a > 1e9"), None, "no rows"),
        (dd.from_pandas(FRAME[:3], npartitions=2), None, "n_clusters=5 is more than"),
        (X[:, 0], None, "Reshape your data"),
        (X, -np.ones(len(X)), "Row 0 has the weight -1.0"),
        (X, np.zeros(len(X)), "Every weight is zero"),
        (X, np.ones(7), "7 values, but X has 30,000 rows"),
    ],
)
def test_bad_input_gets_a_plain_error(rows, weights, message):
    with pytest.raises(ValueError, match=message):
        KMeans(5).fit(rows, sample_weight=weights)


def test_successive_rows_are_stacked_without_a_copy():
    for cuts, shared in [
        ([(0, 1), (1, 9), (9, 20)], True),
        ([(0, 5), (6, 9)], False),
        ([(5, 9), (0, 5)], False),
    ]:
        parts = [X[first:last] for first, last in cuts]
        assert_array_equal(stack(parts), np.concatenate(parts))
        assert np.shares_memory(stack(parts), X) == shared


def test_pieces_of_a_bad_size_are_joined_or_split():
    tiny = [Piece(i, 0, [("read", None)], [], []) for i in range(100_000)]
    parts = make_parts(tiny, [100] * len(tiny), n_threads=4)
    assert 4 <= len(parts) <= 20
    assert [piece for part in parts for piece in part.pieces] == tiny
    assert len(make_parts([Piece(0, 0, [], [], [])], [100 * MOST_VALUES], n_threads=4)) == 100


def _sum_on_threads(n_tasks):
    return reduce_on_threads(lambda number: number, n_tasks, n_threads=3)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="Needs fork.")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_threads_work_in_a_forked_process_and_inside_each_other():
    assert reduce_on_threads(lambda _: _sum_on_threads(10), 20, n_threads=8) == 900
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(_sum_on_threads, [10]).get(PATIENCE) == 45


def test_passes_do_not_pile_up_threads():
    before = threading.active_count()
    with dask.config.set(num_workers=8):
        for _ in range(300):
            assert reduce_on_threads(lambda number: number, 16, n_threads=8) == 120
    assert threading.active_count() <= before + 16
