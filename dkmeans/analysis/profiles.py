"""`describe`: what the rows of each cluster are like, in the input's own units."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from dkmeans.analysis.assigned import assigned, column_names, some
from dkmeans.analysis.category_counts import CategoryCounts
from dkmeans.analysis.gappy_moments import GappyMoments, holds_numbers
from dkmeans.analysis.tiny import tiny_clusters
from dkmeans.engine.block import Block
from dkmeans.engine.runner import Runner
from dkmeans.estimators.base import Assign
from dkmeans.estimators.pipelines import assigner, is_opaque, steps_of
from dkmeans.metrics.cluster_moments import ClusterMoments, cluster_moments
from dkmeans.metrics.labelled import row_weights
from dkmeans.metrics.widths import ratio

_OWN_COLUMNS = ("size", "share", "spread", "distinctive")
_MOST_DISTINCTIVE, _LEAST_CONTRAST = 3, 0.25
#: A column of text with more values than this, such as an id, is not profiled.
_MOST_VALUES = 10_000


def describe(model: Any, X: Any, *, sample_weight: Any = None) -> pd.DataFrame:
    """Profile each cluster that has rows in `X`. One read.

    Parameters
    ----------
    model : a fitted dkmeans clusterer, or a Pipeline that ends in one
    X : array, frame or path, of shape (n_samples, n_features)
    sample_weight : array of shape (n_samples,), optional

    Returns
    -------
    pandas.DataFrame
        Indexed by cluster. `size` is its rows or their weight, and `share` its part of all.
        `spread` is the root mean squared distance to its centre, in the model's own measure.
        `distinctive` names up to three columns that set it apart, with the distance of its mean
        from the overall mean in standard deviations. Then come the input's columns, each with its
        mean in the input's own units, or its most common value if it holds categories.
        Where a pipeline fills gaps, a mean is that of the values present.
        `attrs["moments"]` maps each numeric column to its overall mean and standard deviation.
        `attrs["tiny"]` lists the clusters that had too few rows in the fit to be a pattern.

    Examples
    --------
    >>> from dkmeans import KMeans
    >>> X = pd.DataFrame({"age": [20, 22, 24, 60, 62], "visits": [2, 4, 3, 4, 2]})
    >>> profile = describe(KMeans(2, random_state=0).fit(X), X)
    >>> profile.loc[1, ["size", "age", "distinctive"]].to_dict()
    {'size': 2, 'age': 61.0, 'distinctive': 'age high (+1.2 sd)'}
    """
    blocks, assign = assigner(model, X, sample_weight)
    names = column_names(blocks, _OWN_COLUMNS)
    first = steps_of(model)[0]
    categorical = (
        np.zeros(len(names), bool)
        if getattr(first, "_numeric", True)
        else first._fitted_measure()[0]
    )
    job: Any = partial(_summarize, assign, np.flatnonzero(categorical))
    if is_opaque(model) and not blocks.sparse:
        job = partial(_summarize_raw, assign)
    with Runner(blocks, keep=False) as runner:
        spreads, numbers, counts = some(runner.reduce(job, "Describing"))
    index, sizes = pd.Index(spreads.labels, name="cluster"), spreads.weights
    shape = len(index), len(names)
    means, contrasts = np.full(shape, np.nan), np.zeros(shape)
    numeric = np.flatnonzero(~np.asarray(categorical))
    counted = dict(zip(np.flatnonzero(categorical), counts, strict=False))
    overall: dict[Any, tuple[float, float]] = {}
    if isinstance(numbers, GappyMoments):
        seen = np.asarray(numbers.weights.any(axis=0))
        numeric = np.flatnonzero(seen)
        counted = {c: n for c, n in enumerate(counts) if not seen[c] and n and not n.too_many}
        numbers = GappyMoments(numbers.labels, *(field[:, seen] for field in numbers[1:]))
    if numbers is not None:
        whole = numbers.overall()
        mean, deviation = whole.means[0], np.sqrt(whole.squares[0] / whole.weights[0])
        present = numbers.weights.reshape(len(index), -1 if len(numeric) else 0) > 0
        means[:, numeric] = np.where(present, numbers.means, np.nan)
        contrasts[:, numeric] = ratio(numbers.means - mean, deviation) * present
        overall = {names[c]: (float(mean[i]), float(deviation[i])) for i, c in enumerate(numeric)}

    values, marks = pd.DataFrame(means, index, names), {}
    for column, found in counted.items():
        values[names[column]], marks[column], contrasts[:, column] = _common_and_telling(
            found, index
        )
    table = pd.DataFrame(
        {
            "size": sizes if blocks.weighted else spreads.counts,
            "share": sizes / sizes.sum(),
            "spread": np.sqrt(spreads.means[:, 0] ** 2 + spreads.variances),
            "distinctive": [
                _in_words(row, names, {int(c): found[i] for c, found in marks.items()})
                for i, row in enumerate(contrasts)
            ],
        },
        index,
    )
    table = pd.concat([table, values], axis=1)
    table.attrs["moments"] = overall
    tiny = tiny_clusters(steps_of(model)[-1], blocks.n_rows)
    table.attrs["tiny"] = index[tiny[index]].tolist()
    return table


def _common_and_telling(
    counts: CategoryCounts, clusters: pd.Index
) -> tuple[pd.Series, list[str], np.ndarray]:
    """Each cluster's most common value, and its most telling one with that one's contrast."""
    cells = counts.table()
    deviations = np.sqrt(np.maximum(cells["overall"] * (1 - cells["overall"]), 1e-12))
    cells["contrast"] = (cells["share"] - cells["overall"]) / deviations
    common, telling = (
        cells.loc[cells.groupby("cluster")[by].idxmax()].set_axis(clusters)
        for by in ("share", "contrast")
    )
    marks = [
        f"= {value} ({share:.0%})"
        for value, share in zip(telling["value"], telling["share"], strict=True)
    ]
    values = common["value"]
    alike = len(set(map(type, values))) == 1  # Otherwise whole numbers would become floats.
    return values.infer_objects() if alike else values, marks, telling["contrast"].to_numpy()


def _summarize(
    assign: Assign, categorical: np.ndarray, block: Block
) -> tuple[ClusterMoments, ClusterMoments | None, tuple[CategoryCounts, ...]] | None:
    """The moments of the distances, those of the numeric columns, and counts of the others."""
    block = assigned(assign, block)
    if not block.n_rows:
        return None
    spreads = cluster_moments(block._replace(X=block.extras["distances"][:, None]))
    if not len(categorical) and not hasattr(block.X, "iloc"):
        return spreads, cluster_moments(block), ()
    frame = pd.DataFrame(block.X)
    counts = tuple(CategoryCounts.of(block, frame.iloc[:, column]) for column in categorical)
    numbers = frame.iloc[:, np.delete(np.arange(frame.shape[1]), categorical)].to_numpy(np.float64)
    return spreads, cluster_moments(block._replace(X=numbers)) if numbers.size else None, counts


def _summarize_raw(
    assign: Assign, block: Block
) -> tuple[ClusterMoments, GappyMoments, tuple[CategoryCounts | None, ...]] | None:
    """As `_summarize`, for columns of any type and with gaps. Every column has a place in both."""
    block = assigned(assign, block)
    if not block.n_rows:
        return None
    spreads = cluster_moments(block._replace(X=block.extras["distances"][:, None]))
    numbers = np.full(block.X.shape, np.nan)
    counts: list[CategoryCounts | None] = [None] * numbers.shape[1]
    for place, (_, column) in enumerate(pd.DataFrame(block.X, copy=False).items()):
        if holds_numbers(column):
            numbers[:, place] = column.to_numpy(np.float64, na_value=np.nan)
        else:
            counts[place] = CategoryCounts.of(block, column, _MOST_VALUES)
    moments = GappyMoments.of(numbers, block.extras["labels"], row_weights(block))
    return spreads, moments, tuple(counts)


def _in_words(contrasts: np.ndarray, names: Sequence[Any], marks: dict[int, str]) -> str:
    columns = np.argsort(-np.abs(contrasts), kind="stable")[:_MOST_DISTINCTIVE]
    return ", ".join(
        f"{names[column]} "
        + marks.get(column, f"{'high' if contrast > 0 else 'low'} ({contrast:+.1f} sd)")
        for column, contrast in zip(columns, contrasts[columns], strict=True)
        if abs(contrast) >= _LEAST_CONTRAST
    )
