"""`describe`: what the rows of each cluster are like, in the input's own units."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dkmeans.analysis.assigned import assigned, column_names, some
from dkmeans.engine.block import Block
from dkmeans.engine.runner import Runner
from dkmeans.estimators.pipelines import Assign, assigner, steps_of
from dkmeans.metrics.labelled import row_weights
from dkmeans.metrics.moments import Moments, block_moments
from dkmeans.metrics.widths import ratio

_OWN_COLUMNS = ("size", "share", "spread", "distinctive")
_MOST_DISTINCTIVE, _LEAST_CONTRAST = 3, 0.25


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
        `attrs["moments"]` maps each numeric column to its overall mean and standard deviation.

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
    with Runner(blocks, keep=False) as runner:
        spreads, numbers, counts = some(
            runner.reduce(partial(_summarize, assign, np.flatnonzero(categorical)), "Describing")
        )
    index, sizes = pd.Index(spreads.labels, name="cluster"), spreads.weights
    shape = len(index), len(names)
    means, contrasts = np.full(shape, np.nan), np.zeros(shape)
    numeric = np.flatnonzero(~np.asarray(categorical))
    overall: dict[Any, tuple[float, float]] = {}
    if numbers is not None:
        whole = numbers.overall()
        mean, deviation = whole.means[0], np.sqrt(whole.squares[0] / whole.weights[0])
        means[:, numeric], contrasts[:, numeric] = (
            numbers.means,
            ratio(numbers.means - mean, deviation),
        )
        overall = {names[c]: (float(mean[i]), float(deviation[i])) for i, c in enumerate(numeric)}

    values, marks = pd.DataFrame(means, index, names), {}
    for column, found in zip(np.flatnonzero(categorical), counts, strict=True):
        values[names[column]], marks[column], contrasts[:, column] = found.profile(index, sizes)
    table = pd.DataFrame(
        {
            "size": sizes if "weights" in blocks.extras else spreads.counts,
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
    return table


class _Counts(NamedTuple):
    """The weight of each (cluster, value) in one column of categories."""

    weights: pd.Series

    def merge(self, other: _Counts) -> _Counts:
        both = pd.concat([self.weights, other.weights])
        return _Counts(both.groupby(level=[0, 1], sort=False, dropna=False).sum())

    def profile(self, clusters: pd.Index, sizes: np.ndarray) -> tuple[Any, list[str], np.ndarray]:
        """Each cluster's most common value, and its most telling one with that one's contrast."""
        cells = self.weights.rename_axis(["cluster", "value"]).reset_index(name="weight")
        cells["share"] = cells["weight"] / sizes[clusters.get_indexer(cells["cluster"])]
        usual = (
            cells.groupby("value", dropna=False, sort=False)["weight"].transform("sum")
            / sizes.sum()
        )
        deviations = np.sqrt(np.maximum(usual * (1 - usual), 1e-12))
        cells["contrast"] = (cells["share"] - usual) / deviations
        common, telling = (
            cells.loc[cells.groupby("cluster")[by].idxmax()].set_index("cluster")
            for by in ("share", "contrast")
        )
        marks = [
            f"= {value} ({share:.0%})"
            for value, share in zip(telling["value"], telling["share"], strict=True)
        ]
        return common["value"], marks, telling["contrast"].to_numpy()


def _summarize(
    assign: Assign, categorical: np.ndarray, block: Block
) -> tuple[Moments, Moments | None, tuple[_Counts, ...]] | None:
    """The moments of the distances, those of the numeric columns, and counts of the others."""
    block = assigned(assign, block)
    if not block.n_rows:
        return None
    spreads = block_moments(block._replace(X=block.extras["distances"][:, None]))
    if not len(categorical) and not hasattr(block.X, "iloc"):
        return spreads, block_moments(block), ()
    frame, weights = pd.DataFrame(block.X), pd.Series(row_weights(block))
    counts = tuple(
        _Counts(
            weights.groupby(
                [block.extras["labels"], frame.iloc[:, column].to_numpy(object)],
                sort=False,
                dropna=False,
            ).sum()
        )
        for column in categorical
    )
    numbers = frame.iloc[:, np.delete(np.arange(frame.shape[1]), categorical)].to_numpy(np.float64)
    return spreads, block_moments(block._replace(X=numbers)) if numbers.size else None, counts


def _in_words(contrasts: np.ndarray, names: Sequence[Any], marks: dict[int, str]) -> str:
    columns = np.argsort(-np.abs(contrasts), kind="stable")[:_MOST_DISTINCTIVE]
    return ", ".join(
        f"{names[column]} "
        + marks.get(column, f"{'high' if contrast > 0 else 'low'} ({contrast:+.1f} sd)")
        for column, contrast in zip(columns, contrasts[columns], strict=True)
        if abs(contrast) >= _LEAST_CONTRAST
    )
