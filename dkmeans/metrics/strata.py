"""The silhouette from a sample stratified by cluster, with the error that sampling leaves.

Some rows are scored (the probes), against a larger sample that includes them (the members). A
delete-a-group jackknife over both gives the variance, and the bias of taking the least of noisy means.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from dkmeans.algorithms.sampling import row_uniforms
from dkmeans.engine.block import Block
from dkmeans.engine.threads import Threads, thread_count
from dkmeans.metrics.labelled import row_weights
from dkmeans.metrics.moments import Moments
from dkmeans.metrics.widths import (
    Members,
    Probes,
    by_cluster,
    cosine_widths,
    ratio,
    wanted_clusters,
    widths,
)

_N_GROUPS = 16
_FEWEST_PROBES = 16  # of a cluster
_MEMBERS_PER_PROBE, _FEWEST_MEMBERS = 4, 8000


class Strata(NamedTuple):
    """A row is drawn with chance `weight * rate`, by its cluster's rate. Probes are members too."""

    probe_rates: np.ndarray
    member_rates: np.ndarray

    @classmethod
    def of(cls, moments: Moments, n_probes: int, metric: str) -> Strata:
        """Share `n_probes` out by weight, then raise the small clusters' shares."""
        weights, counts = moments.weights, moments.counts
        floor = max(n_probes / (4 * len(weights)), _FEWEST_PROBES)
        quotas = np.maximum(n_probes * weights / weights.sum(), floor)
        if n_probes >= counts.sum():
            quotas = counts
        factor = 1 if metric == "cosine" else max(_MEMBERS_PER_PROBE, _FEWEST_MEMBERS / n_probes)
        return cls(*(np.where(n < counts, n / weights, np.inf) for n in (quotas, quotas * factor)))


def row_keys(block: Block, seed: int) -> np.ndarray:
    """A row is drawn if its key is below the rate. Weights must be above zero."""
    keys = row_uniforms(block, seed)
    return keys if block.weights is None else keys / block.weights


class Estimate(NamedTuple):
    """Mean widths with their bias taken out, and the rows that they come from."""

    per_cluster: np.ndarray
    below: float  # how far the 95% interval of the overall mean reaches down
    above: float
    codes: np.ndarray
    widths: np.ndarray
    weights: np.ndarray  # what each probe stands for


def estimate(
    block: Block, codes: np.ndarray, seed: int, strata: Strata, moments: Moments, metric: str
) -> Estimate:
    """Score rows in memory, which include every member that `strata` draws with `seed`."""
    keys, n_clusters = row_keys(block, seed), len(moments.labels)
    drawn = np.flatnonzero(keys < strata.member_rates[codes])
    # Dealing groups out in this order balances them in each cluster, among probes and members alike.
    drawn = drawn[np.lexsort((keys[drawn], codes[drawn]))]
    rows = Probes(block.X, codes, row_weights(block)).take(drawn)
    groups = np.arange(len(drawn)) % _N_GROUPS
    chosen = np.flatnonzero(keys[drawn] < strata.probe_rates[rows.codes])
    probes = rows.take(chosen)
    if metric == "cosine":
        found = cosine_widths(probes, moments)[:, None]
    else:
        found = _Replicates(rows, groups, strata, moments, metric).widths_of(chosen)

    chances = np.minimum(probes.weights * strata.probe_rates[probes.codes], 1)
    weights = np.repeat((probes.weights / chances)[:, None], 1 + _N_GROUPS, axis=1)
    # A row that was sure to be drawn brings no error, so its group's replicate keeps it.
    weights[np.arange(len(chosen)), 1 + groups[chosen]] *= 1 - np.sqrt(1 - chances)
    seen, firsts = np.unique(probes.codes, return_index=True)
    means = np.zeros((n_clusters, 1 + _N_GROUPS))
    means[seen] = ratio(np.add.reduceat(weights * found, firsts), np.add.reduceat(weights, firsts))

    shares, changes = moments.weights / moments.weights.sum(), means[:, 1:] - means[:, :1]
    biases = (_N_GROUPS - 1) * changes.mean(axis=1)
    reach = stdtrit(_N_GROUPS - 1, 0.975) * np.sqrt((_N_GROUPS - 1) * np.var(shares @ changes))
    # Where clusters are equally near, the bias shrinks only as a root, and the jackknife finds half.
    unseen = max(-float(shares @ biases), 0.0)
    per_cluster = np.clip(means[:, 0] - biases, -1, 1)
    return Estimate(per_cluster, reach, reach + unseen, probes.codes, found[:, 0], weights[:, 0])


class _Replicates:
    """Widths against all members, and against the members less each group in turn."""

    def __init__(
        self, rows: Probes, groups: np.ndarray, strata: Strata, moments: Moments, metric: str
    ) -> None:
        self.rows, self.moments, self.metric = rows, moments, metric
        n_clusters = len(moments.labels)
        chances = np.minimum(rows.weights * strata.member_rates[rows.codes], 1)
        weights = rows.weights / chances
        n_groups = _N_GROUPS if chances.min() < 1 else 1
        groups = groups % n_groups
        self.members = Members(
            rows.rows, by_cluster(rows.codes, n_clusters), weights, groups, n_groups
        )
        cells = rows.codes.astype(np.int64) * n_groups + groups
        self.totals = np.bincount(cells, weights, n_clusters * n_groups).reshape(-1, n_groups)
        # The finite population correction of each cluster.
        squares = (weights / moments.weights[rows.codes]) ** 2
        uncertain = np.bincount(rows.codes, squares * (1 - chances), n_clusters)
        self.damping = np.sqrt(ratio(uncertain, np.bincount(rows.codes, squares, n_clusters)))

    def widths_of(self, chosen: np.ndarray) -> np.ndarray:
        """A row for each of the `chosen` members. One column if no member was left to chance."""
        threads = Threads(thread_count())
        size = min(max(2**19 // len(self.totals), 256), 1024)
        n_batches = threads.n_threads * -(-len(chosen) // (size * threads.n_threads))
        batches = np.array_split(chosen, n_batches if len(chosen) > max(256, n_batches) else 1)
        try:
            return np.concatenate(threads.reduce(lambda i: [self._batch(batches[i])], len(batches)))
        finally:
            threads.close()

    def _batch(self, chosen: np.ndarray) -> np.ndarray:
        probes, members = self.rows.take(chosen), self.members
        wanted = wanted_clusters(probes, self.moments, self.metric)
        sums = members.sums(probes.rows, wanted, self.metric)
        clusters, rows = np.nonzero(wanted)
        totals, own = self.totals[clusters], np.flatnonzero(clusters == probes.codes[rows])
        selves = chosen[rows[own]]
        totals[own, members.groups[selves]] -= members.weights[selves]
        total = totals.sum(axis=1, keepdims=True)
        means = ratio(sums.sum(axis=1, keepdims=True), total)
        if members.n_groups > 1:
            changes = ratio(means * totals - sums, total - totals) * self.damping[clusters, None]
            means = np.hstack([means, means + changes])
        return widths(probes, self.moments, wanted, means)
