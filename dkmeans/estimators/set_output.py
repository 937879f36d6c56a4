"""`transform`, with a `set_output` that keeps lazy inputs lazy."""

from typing import Any

from dask.base import is_dask_collection

from dkmeans.engine import internals
from dkmeans.engine.blocks import Blocks
from dkmeans.engine.rows import is_sparse


class Transforms:
    """Gives an estimator with `_transform(blocks)` its public methods.

    It is no TransformerMixin, whose subclasses have these wrapped in a call that computes the result.
    """

    def transform(self: Any, X: Any) -> Any:
        """Each row's new columns: for a clusterer, its distance to each centre. NaN if it is skipped.

        Returns
        -------
        rows : array of shape (n_samples, n_features_out)
            Lazy if `X` is lazy or a path, and float32 for float32. A Dask frame gives a Dask frame on
            its index, and `set_output` gives frames for other inputs. A scaler or PCA keeps the
            weights of a `read`, in a result like its own.
        """
        blocks = self._fitted_blocks(X)
        rows = self._transform(blocks)
        if not internals.wants_frames(self) or isinstance(rows, Blocks) or blocks.grid:
            return rows
        import pandas as pd

        if not is_dask_collection(rows):
            like = None if blocks.index is None else pd.DataFrame(index=blocks.index)
            return internals.as_set_output(self, rows, like)
        if is_sparse(internals.empty_like(rows)):
            raise ValueError(
                'A frame cannot hold sparse rows. Use set_output(transform="default").'
            )
        from dask.dataframe import from_dask_array

        names = list(self.get_feature_names_out())
        if blocks.frame is None:
            return from_dask_array(rows, names)
        return rows.rename(columns=dict(zip(rows.columns, names, strict=True)))

    def fit_transform(self: Any, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Fit, then `transform`."""
        blocks = self._open(X)
        return self.fit(blocks, sample_weight=sample_weight).transform(blocks)
