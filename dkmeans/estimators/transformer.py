"""Estimators that map rows to rows: lazily, as frames if asked, or as the next step's input."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.base import TransformerMixin

from dkmeans.engine.block import Block
from dkmeans.engine.blocks import Blocks
from dkmeans.engine.outputs import RowFunction, map_rows
from dkmeans.estimators.base import Estimator, result_dtype
from dkmeans.estimators.set_output import Transforms


def transformed(transformer: Any, X: Any) -> Blocks:
    """As `transformer.transform(X)`, but the result is like that of `read`.

    It keeps the weights, ids, index and raster shape of `X`, and is computed inside each later read.

    Parameters
    ----------
    transformer : a fitted StandardScaler or PCA
    X : array, frame, path or the result of `read`

    Examples
    --------
    >>> import pandas as pd
    >>> from dkmeans import KMeans, StandardScaler, read
    >>> X = read(pd.DataFrame({"kg": [1.0, 2.0, 90.0], "n": [5, 5, 1]}), weight="n")
    >>> KMeans(2).fit(transformed(StandardScaler().fit(X), X)).cluster_sizes_.tolist()
    [10.0, 1.0]
    """
    blocks = transformer._fitted_blocks(X)
    return _mapped(blocks, transformer._suited(blocks, transformer._transformer()))


def _mapped(blocks: Blocks, function: RowFunction) -> Blocks:
    return blocks.map(function.compute, len(function.name), function.dtype, function.sparse)


def room(block: Block, n_columns: int, out: np.ndarray | None) -> np.ndarray:
    """`out` if there is one, or else a new array for a block's transformed rows."""
    return np.empty((block.n_rows, n_columns), result_dtype(block.X.dtype)) if out is None else out


class Transformer(Transforms, TransformerMixin, Estimator):
    """An estimator whose result for a row is another row."""

    def _transformer(self) -> RowFunction:
        """The fitted transform of one block, in the precision of that block."""
        raise NotImplementedError

    def _inverter(self) -> RowFunction:
        """The way back from a transformed block."""
        raise NotImplementedError

    def _suited(self, blocks: Blocks, function: RowFunction) -> RowFunction:
        """`function`, with the result dtype that suits these rows."""
        return function._replace(dtype=result_dtype(blocks.dtype))

    def _map(self, blocks: Blocks, function: RowFunction) -> Any:
        function = self._suited(blocks, function)
        # An input with weights from `read` stays `Blocks`, since an array could not carry them.
        return (_mapped if blocks.weighted else map_rows)(blocks, function)

    def _transform(self, blocks: Blocks) -> Any:
        return self._map(blocks, self._transformer())

    def _input_names(self) -> Sequence[Any]:
        return list(getattr(self, "feature_names_in_", range(self.n_features_in_)))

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
