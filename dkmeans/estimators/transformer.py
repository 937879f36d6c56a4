"""What `StandardScaler` and `PCA` share: lazy maps from rows to rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.base import TransformerMixin

from dkmeans.engine.block import Block
from dkmeans.engine.blocks import Blocks
from dkmeans.engine.outputs import RowFunction, map_rows
from dkmeans.estimators.base import Estimator, result_dtype
from dkmeans.estimators.chained import chained
from dkmeans.inputs.dispatch import as_blocks


def room(block: Block, n_columns: int, out: np.ndarray | None) -> np.ndarray:
    """`out` if there is one, or else a new array for a block's transformed rows."""
    return np.empty((block.n_rows, n_columns), result_dtype(block.X.dtype)) if out is None else out


class Transformer(TransformerMixin, Estimator):
    """An estimator whose result for a row is another row."""

    def _transformer(self) -> RowFunction:
        """The fitted transform of one block, in the precision of that block."""
        raise NotImplementedError

    def _inverter(self) -> RowFunction:
        """The way back from a transformed block."""
        raise NotImplementedError

    def _map(self, blocks: Blocks, function: RowFunction) -> Any:
        if blocks.weighted:  # They came from `read`, and an array would lose them.
            return chained(blocks, function)
        return map_rows(blocks, function._replace(dtype=result_dtype(blocks.dtype)))

    def _input_names(self) -> Sequence[Any]:
        return list(getattr(self, "feature_names_in_", range(self.n_features_in_)))

    def transform(self, X: Any) -> Any:
        """Transform each row. A skipped row becomes NaN.

        Returns
        -------
        rows : array or frame
            Lazy if `X` is lazy or a path, and then computed inside each later read. A frame keeps
            its index. float32 stays float32. A `read` with weights gives a result like its own,
            which keeps them.
        """
        return self._map(self._fitted_blocks(X), self._transformer())

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Fit, then `transform`."""
        blocks = as_blocks(X)
        return self.fit(blocks, sample_weight=sample_weight).transform(blocks)

    def inverse_transform(self, X: Any) -> Any:
        """Take transformed rows back to the input's units and columns, as lazily as `transform`."""
        self.get_feature_names_out()  # Refuses a model that is not fitted.
        names = list(self._transformer().name)
        blocks = self._blocks(X, columns=None if names == list(range(len(names))) else names)
        if blocks.n_features != len(names):
            raise ValueError(
                f"X has {blocks.n_features} features, but this {type(self).__name__} gives "
                f"{len(names)}. Pass rows like those that transform returns."
            )
        return self._map(blocks, self._inverter())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
