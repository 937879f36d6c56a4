"""The base of clusterers whose measure is not the squared Euclidean distance."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from dkmeans.engine.block import Block
from dkmeans.engine.blocks import Blocks
from dkmeans.engine.outputs import RowFunction
from dkmeans.engine.runner import Runner
from dkmeans.estimators.base import CenterClusterer, Measurer
from dkmeans.estimators.kmeans import warn_of_empty_clusters

Assign = Callable[[Block], tuple[np.ndarray, np.ndarray]]


def _labels(assign: Assign, block: Block) -> np.ndarray:
    return assign(block)[0]


def _cost(assign: Assign, block: Block) -> float:
    return float(block.weigh(assign(block)[1]).sum())


class MeasuredClusterer(CenterClusterer):
    """A clusterer that minimises the sum of the distances that its `_assigner` gives."""

    def _measurer(self) -> Measurer:
        """The distance from each row to each centre."""
        raise NotImplementedError

    def _labeller(self) -> RowFunction:
        return RowFunction(partial(_labels, self._assigner()), np.int32, "cluster")

    def _room_for_labels(self, blocks: Blocks) -> np.ndarray | None:
        """An array for the fit's last pass to fill, unless the rows are lazy or it may be replayed."""
        direct = blocks.in_memory and getattr(self, "checkpoint", None) is None
        return np.full(blocks.n_rows or 0, -1, np.int32) if direct else None

    def _set_clusters(
        self, blocks: Blocks, weights: np.ndarray, inertia: float, labels: np.ndarray | None
    ) -> None:
        self.cluster_sizes_ = weights if "weights" in blocks.extras else weights.astype(np.int64)
        self.inertia_ = inertia
        if labels is None:
            self._set_labels(blocks)
        else:
            self.labels_ = labels
        warn_of_empty_clusters(weights)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Minus the weighted sum of the distances from the rows to their centres. One read."""
        with Runner(self._fitted_blocks(X, sample_weight), keep=False) as runner:
            return -runner.reduce(partial(_cost, self._assigner()))
