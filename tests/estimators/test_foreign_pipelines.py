"""Pipelines that start with scikit-learn's imputers and encoders."""

import dask.dataframe as dd
import naive
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.metrics import calinski_harabasz_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import dkmeans
from dkmeans import KMeans, describe, evaluate, outliers, write_labels


def with_gaps(n_rows):
    X, truth = naive.blobs(n_rows, 3, k=3, spread=1)
    X[::7, 1] = np.nan
    return X, truth


@pytest.mark.parametrize("missing", ["raise", "skip"])
@pytest.mark.parametrize("before", [[], [StandardScaler]])
def test_imputed_rows_are_labelled_as_predict_labels_them(missing, before, tmp_path):
    X, _ = with_gaps(300)
    steps = [*(make() for make in before), SimpleImputer()]
    model = make_pipeline(*steps, KMeans(3, missing=missing, random_state=0)).fit(X)
    labels, weights = model.predict(X), np.arange(300) % 3
    write_labels(model, X, tmp_path / "labels.parquet")
    assert_array_equal(pd.read_parquet(tmp_path / "labels.parquet")["cluster"], labels)
    table, rows = describe(model, X, sample_weight=weights), np.arange(300).repeat(weights)
    assert_allclose(table.iloc[:, 4:], pd.DataFrame(X[rows]).groupby(labels[rows]).mean())
    assert_allclose(table.attrs["moments"]["x1"], [np.nanmean(X[rows, 1]), np.nanstd(X[rows, 1])])
    assert outliers(model, X, 1).index[0] == model.transform(X).min(axis=1).argmax()
    with pytest.raises(ValueError, match="not negative"):
        describe(model, X, sample_weight=-weights)


@pytest.mark.parametrize("kind", ["pandas", "dask", "parquet", "csv"])
def test_a_column_transformer_gets_text_and_gaps(kind, tmp_path):
    X, truth = with_gaps(10_500)
    frame = pd.DataFrame(X, columns=["a", "b", "c"]).assign(
        town=np.array(["Ayr", "Bath", "Cork"])[truth], no=[f"n{i}" for i in range(len(X))]
    )
    columns = make_column_transformer(
        (SimpleImputer(), ["a", "b", "c"]), (OneHotEncoder(), ["town"])
    )
    model = make_pipeline(columns, dkmeans.StandardScaler(), KMeans(3, random_state=0)).fit(frame)
    labels, source = model.predict(frame), frame
    if kind == "dask":
        source = dd.from_pandas(frame, npartitions=3)
    elif kind != "pandas":
        source = str(tmp_path / f"rows.{kind}")
        getattr(frame, f"to_{kind}")(source, index=False)

    table, groups = describe(model, source), frame.groupby(labels)
    assert_allclose(table[["a", "b", "c"]], groups[["a", "b", "c"]].mean())
    assert table["town"].tolist() == groups["town"].first().tolist()
    assert table["no"].isna().all()
    write_labels(model, source, tmp_path / "labels.parquet", id="no")
    written = pd.read_parquet(tmp_path / "labels.parquet")
    assert written["no"].tolist() == frame["no"].tolist()
    assert_array_equal(written["cluster"], labels)
    assert outliers(model, source, 1)["no"].item() == f"n{written['distance'].idxmax()}"
    found = evaluate(model, source, sample_size=100, random_state=0)
    assert found.inertia == pytest.approx(model[-1].inertia_)
    expected = calinski_harabasz_score(model[:-1].transform(frame), labels)
    assert found.calinski_harabasz == pytest.approx(expected)
    if kind == "csv":
        dkmeans.report(model, source, tmp_path / "report.html", evaluation=found)
        assert "Bath" in (tmp_path / "report.html").read_text()


def test_a_scaler_that_works_in_place_leaves_the_input_alone():
    X, _ = naive.blobs(100, 2, k=2, spread=1)
    model = make_pipeline(StandardScaler(copy=False), KMeans(2, random_state=0)).fit(X.copy())
    before, labels = X.copy(), model.predict(X.copy())
    assert_allclose(describe(model, X).iloc[:, 4:], pd.DataFrame(before).groupby(labels).mean())
    assert_array_equal(X, before)
