"""k-means and its family on Dask, for data larger than RAM."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dkmeans.analysis.changes.comparison import compare as compare
    from dkmeans.analysis.changes.refitting import refit as refit
    from dkmeans.analysis.choosing.choice import choose_k as choose_k
    from dkmeans.analysis.duplicates import near_duplicates as near_duplicates
    from dkmeans.analysis.evaluation import evaluate as evaluate
    from dkmeans.analysis.profiles import describe as describe
    from dkmeans.analysis.rows import nearest_rows as nearest_rows
    from dkmeans.analysis.rows import outliers as outliers
    from dkmeans.analysis.samples import balanced_sample as balanced_sample
    from dkmeans.atomic import check_place as check_place
    from dkmeans.compiling import compile_kernels as compile_kernels
    from dkmeans.estimators.balanced import BalancedKMeans as BalancedKMeans
    from dkmeans.estimators.bisecting import BisectingKMeans as BisectingKMeans
    from dkmeans.estimators.kmeans import KMeans as KMeans
    from dkmeans.estimators.kmedoids import KMedoids as KMedoids
    from dkmeans.estimators.kmodes import KModes as KModes
    from dkmeans.estimators.kmodes import KPrototypes as KPrototypes
    from dkmeans.estimators.merged import merge_clusters as merge_clusters
    from dkmeans.estimators.minibatch import MiniBatchKMeans as MiniBatchKMeans
    from dkmeans.estimators.mixture import GaussianMixture as GaussianMixture
    from dkmeans.estimators.pca import PCA as PCA
    from dkmeans.estimators.preparer import Preparer as Preparer
    from dkmeans.estimators.scaler import StandardScaler as StandardScaler
    from dkmeans.estimators.transformer import transformed as transformed
    from dkmeans.inputs.reading import read as read
    from dkmeans.io.curated import write_deduplicated as write_deduplicated
    from dkmeans.io.curated import write_sample as write_sample
    from dkmeans.io.dask_clusters import connect as connect
    from dkmeans.io.labels import check_output as check_output
    from dkmeans.io.labels import write_labels as write_labels
    from dkmeans.io.models import load as load
    from dkmeans.io.models import save as save
    from dkmeans.reports.page import report as report

__version__ = "0.1.0"

# Names load on first use, so that `dkmeans --help` waits for none of the heavy libraries.
_HOMES = {
    "KMeans": "estimators.kmeans",
    "MiniBatchKMeans": "estimators.minibatch",
    "BalancedKMeans": "estimators.balanced",
    "BisectingKMeans": "estimators.bisecting",
    "merge_clusters": "estimators.merged",
    "KMedoids": "estimators.kmedoids",
    "KModes": "estimators.kmodes",
    "KPrototypes": "estimators.kmodes",
    "GaussianMixture": "estimators.mixture",
    "StandardScaler": "estimators.scaler",
    "Preparer": "estimators.preparer",
    "PCA": "estimators.pca",
    "read": "inputs.reading",
    "write_labels": "io.labels",
    "save": "io.models",
    "load": "io.models",
    "connect": "io.dask_clusters",
    "choose_k": "analysis.choosing.choice",
    "describe": "analysis.profiles",
    "nearest_rows": "analysis.rows",
    "outliers": "analysis.rows",
    "near_duplicates": "analysis.duplicates",
    "balanced_sample": "analysis.samples",
    "write_deduplicated": "io.curated",
    "write_sample": "io.curated",
    "refit": "analysis.changes.refitting",
    "compare": "analysis.changes.comparison",
    "evaluate": "analysis.evaluation",
    "transformed": "estimators.transformer",
    "check_output": "io.labels",
    "report": "reports.page",
    "check_place": "atomic",
    "compile_kernels": "compiling",
}
_SUBMODULES = ("metrics", "plots")

__all__ = [*_HOMES, "metrics"]  # `plots` needs an extra, so `import *` leaves it out.


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, *_SUBMODULES})
