"""The base of clusterers whose measure is not the squared Euclidean distance."""

from functools import partial
from typing import Any

import numpy as np

from dkmeans.engine.block import Block
from dkmeans.engine.outputs import RowFunction
from dkmeans.engine.runner import Runner
from dkmeans.estimators.base import Assign, CenterClusterer, Measurer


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

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Minus the weighted sum of the distances from the rows to their centres. One read."""
        with Runner(self._fitted_blocks(X, sample_weight).without_ids(), keep=False) as runner:
            return -runner.reduce(partial(_cost, self._assigner()))
