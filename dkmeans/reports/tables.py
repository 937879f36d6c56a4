"""The report's tables, cut down to a size that a page can show."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dkmeans.analysis.evaluation import Evaluation
from dkmeans.metrics.widths import ratio

MOST_CLUSTERS, MOST_COLUMNS = 100, 30
#: `describe` and `nearest_rows` put this many columns of their own before the input's.
_PROFILE_HEADS, _ROW_HEADS = 4, 2


class View(NamedTuple):
    """The largest clusters, and the columns in which clusters differ most."""

    clusters: pd.DataFrame  # their rows of a `describe` table
    places: np.ndarray  # of the columns, among the input's
    contrasts: np.ndarray  # (clusters, columns), in standard deviations; NaN for categories
    overall: np.ndarray  # each column's mean
    n_clusters: int
    n_columns: int

    @classmethod
    def of(cls, profile: pd.DataFrame) -> View:
        clusters = profile.nlargest(MOST_CLUSTERS, "size").sort_index()
        values, moments = clusters.iloc[:, _PROFILE_HEADS:], profile.attrs["moments"]
        mean, deviation = np.transpose([moments.get(name, (np.nan, np.nan)) for name in values])
        numeric, contrasts = ~np.isnan(mean), np.full(values.shape, np.nan)
        means = values.loc[:, numeric].to_numpy(np.float64)
        contrasts[:, numeric] = ratio(means - mean[numeric], deviation[numeric])
        strengths = np.nan_to_num(clusters["share"].to_numpy() @ contrasts**2, nan=np.inf)
        places = np.sort(np.argsort(-strengths, kind="stable")[:MOST_COLUMNS])
        return cls(clusters, places, contrasts[:, places], mean[places], len(profile), len(mean))

    @property
    def names(self) -> list[Any]:
        return list(self.clusters.columns[_PROFILE_HEADS + self.places])


def overview(view: View, found: Evaluation) -> list[dict[str, Any]]:
    """A row for each cluster."""
    own = view.clusters.iloc[:, :_PROFILE_HEADS]
    table = own.assign(
        cluster=own.index,
        bar=100 * own["share"] / own["share"].max(),
        silhouette=found.silhouette and found.silhouette.per_cluster,
    )
    return list(table.to_dict("records"))


def profiles(view: View) -> list[tuple[Any, float, list[tuple[Any, str]]]]:
    """For each column: its name, its overall mean, and each cluster's value with its colour."""
    return [
        (name, mean, list(zip(view.clusters[name], map(_tint, contrasts), strict=True)))
        for name, mean, contrasts in zip(view.names, view.overall, view.contrasts.T, strict=True)
    ]


def _tint(contrast: float) -> str:
    strength = 0.0 if np.isnan(contrast) else 0.6 * min(abs(contrast) / 2, 1)
    return f"rgba({'214,96,60' if contrast > 0 else '50,125,200'},{strength:.2f})"


def rows(view: View, table: pd.DataFrame) -> dict[str, Any]:
    """A `nearest_rows` table in the view's columns. That of sparse input has none of them."""
    places = view.places if table.shape[1] > _ROW_HEADS else view.places[:0]
    cells = table.iloc[:, [*range(_ROW_HEADS), *(_ROW_HEADS + places)]]
    return {
        "key": table.index.name or "row",
        "names": view.names[: len(places)],
        "rows": list(cells.itertuples(name=None)),
    }
