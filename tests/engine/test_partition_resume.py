"""KMedoids and KPrototypes resume from a checkpoint."""

import dask.array as da
import naive
import numpy as np
import pytest
from sklearn.base import clone

from dkmeans import KMedoids, KPrototypes


@pytest.mark.parametrize(
    "model",
    [KMedoids(3, random_state=0), KPrototypes(3, categorical=[0], n_init=1, random_state=0)],
)
def test_a_failed_fit_resumes_with_fewer_reads(no_cache, tmp_path, model):
    X = naive.blobs(40_000, 12, spread=4)[0]
    X[:, 0] = np.round(X[:, 0] / 5)
    seen, allowed = [], [np.inf]

    def read(block):
        seen.append(len(block))
        if sum(seen) > allowed[0] * len(X):
            raise OSError("The disk went away.")
        return block

    lazy = da.from_array(X, (10_000, 12)).map_blocks(read, meta=X[:0], name="unreliable")
    expected = clone(model).fit(lazy)
    n_reads = sum(seen) // len(X)
    model = clone(model).set_params(checkpoint=tmp_path / "fit")
    seen[:], allowed[:] = [], [n_reads - 1]
    with pytest.raises(OSError, match="went away"):
        model.fit(lazy)
    seen.clear()
    assert model.fit(lazy).inertia_ == expected.inertia_
    assert sum(seen) == len(X) < n_reads * len(X)
    assert (model.cluster_centers_ == expected.cluster_centers_).all()
