"""From a table of scores to one k, with the reason in words."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from dkmeans.formatting import in_prose

NAMES = {
    "silhouette": "the silhouette",
    "calinski_harabasz": "Calinski-Harabasz",
    "davies_bouldin": "Davies-Bouldin",
    "gap": "the gap statistic",
    "elbow": "the elbow",
}
#: Standard errors by which some gap must exceed that of k = 1: in general, and at a sharp elbow.
#: The highest of many noisy gaps often exceeds it by three or four by chance.
_CLEAR_RISE, _SUPPORTED_RISE = 5.5, 3.5
#: Uniform noise reaches about 2.2, where k cuts its box into equal cubes.
_SHARP_ELBOW = 2.5
#: Steinley (2004) calls an adjusted Rand index below this a poor recovery of the clusters.
_STABLE = 0.65
#: A few resamples cannot tell apart stabilities that are this close.
_AS_STABLE = 0.05
_MOST_NAMED = 10


def elbows(inertias: pd.Series) -> pd.Series:
    """How many times faster the inertia falls just before each k than just after, on log scales."""
    with np.errstate(divide="ignore", invalid="ignore"):
        slopes = -np.log(inertias).diff() / np.log(inertias.index.to_series()).diff()
    # A fit that missed its optimum must not make an elbow of the k before it.
    after = np.maximum(slopes.shift(-1), slopes.shift(-2).fillna(0) / 2)
    return (slopes / after.clip(lower=1e-3)).mask(slopes == np.inf, np.inf)


def recommend(
    table: pd.DataFrame, ks: Sequence[int], with_tiny: Sequence[int]
) -> tuple[int, str, dict[str, int]]:
    """One of `ks`, the reason, and each criterion's pick. `table` also has a row for k = 1.

    The criteria reward a cluster for a few stray rows, so the fits `with_tiny` ones are passed over.
    """
    passed = with_tiny if set(ks) - {1, *with_tiny} else []
    best, reason, picks = _by_criteria(table, ks, passed)
    if passed:
        which = (
            f"k = {in_prose(passed)}"
            if len(passed) <= _MOST_NAMED
            else f"{len(passed)} values of k"
        )
        reason += f" Passed over for a cluster of only a few rows: {which}."
    elif best in with_tiny:
        reason += " Every k offered has a cluster of only a few rows, so try smaller ones too."
    if table["stability"][best] < _STABLE:
        reason += (
            f" Its clusters change with the sample (stability {table['stability'][best]:.2f})."
        )
    return best, reason, picks


def _by_criteria(
    table: pd.DataFrame, ks: Sequence[int], passed: Sequence[int]
) -> tuple[int, str, dict[str, int]]:
    if len(ks) == 1:
        return ks[0], f"k = {ks[0]} is the only value offered.", {}
    merits = _merits(table.drop(index=[1, *passed]))
    if passed and "elbow" in merits and merits["elbow"].max() < _SHARP_ELBOW:
        del merits["elbow"]  # Each tiny cluster puts a kink in the curve, and the seed says where.
    picks = {name: int(merits[name].idxmax()) for name in merits}
    if not picks:
        return ks[0], f"k = {ks[0]}: the rows are too few or too alike to score any k.", {}
    votes, ranks = Counter(picks.values()), merits.rank(ascending=False).mean(axis=1)
    tied = table["stability"][[k for k in votes if votes[k] == max(votes.values())]]
    best = min(tied.index[tied >= tied.max() - _AS_STABLE].tolist(), key=lambda k: (ranks[k], k))
    # The silhouette and Davies-Bouldin both tend to join clusters that are near, though distinct.
    sharp = picks.get("elbow", 0) == picks.get("gap") and merits["elbow"].max() >= _SHARP_ELBOW
    best = picks["elbow"] if sharp else best
    reason = _reason(best, picks, ks, sharp)

    rises = (table["gap"] - table["gap"][1]) / table["gap_se"].median()
    if rises.max() > _CLEAR_RISE or (sharp and rises[best] > _SUPPORTED_RISE):
        return best, reason, picks
    doubt = (
        "by the gap statistic, no k divides these rows clearly better than it divides uniform noise"
    )
    if ks[0] == 1:
        others = "The other criteria cannot judge a single cluster"
        return 1, f"k = 1: {doubt}. {others}, and lean to k = {best}.", picks | {"gap": 1}
    return best, f"{reason} There may be no clusters at all: {doubt}.", picks


def _merits(table: pd.DataFrame) -> pd.DataFrame:
    """The criteria that have values, signed so that each one's pick is its first maximum."""
    merits = table[list(NAMES)].assign(davies_bouldin=-table["davies_bouldin"])
    # scikit-learn's Calinski-Harabasz is 1 for a perfect fit.
    merits.loc[(table["inertia"] == 0) & table["silhouette"].notna(), "calinski_harabasz"] = np.inf
    if table["gap"].notna().any():  # Gaps within a standard error of the highest are as good.
        top = table["gap"].idxmax()
        merits["gap"] = table["gap"].clip(upper=table["gap"][top] - table["gap_se"].fillna(0)[top])
    return merits.dropna(axis=1, how="all")


def _reason(best: int, picks: dict[str, int], ks: Sequence[int], sharp: bool) -> str:
    backers: dict[int, list[str]] = {}
    for name, k in picks.items():
        backers.setdefault(k, []).append(NAMES[name])
    own = backers.pop(best)
    reason = f"k = {best} is the pick of {in_prose(own)}."
    if backers:
        others = "; ".join(
            f"{in_prose(names)} {'prefer' if len(names) > 1 else 'prefers'} {k}"
            for k, names in sorted(backers.items())
        )
        reason += f" The criteria disagree: {others}."
        if max(map(len, backers.values())) >= len(own):
            reason += (
                " A sharp elbow at the highest gap decides."
                if sharp
                else f" Of the picks with most votes, {best} is best by stability, then mean rank."
            )
    if best == ks[-1]:
        reason += " It is the largest k offered, so try larger ones too."
    return reason
