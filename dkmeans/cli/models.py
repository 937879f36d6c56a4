"""From options to a fitted model, and from a saved model to the input that it needs."""

from typing import Any, NamedTuple

import click

import dkmeans
from dkmeans.cli.running import Options
from dkmeans.cli.text import listed


class Algorithm(NamedTuple):
    estimator: str  # its name in dkmeans, looked up late so that --help stays quick
    metrics: tuple[str, ...] = ()
    numeric: bool = True


_ANGLES_TOO = ("euclidean", "cosine")
ALGORITHMS = {
    "kmeans": Algorithm("KMeans", _ANGLES_TOO),
    "minibatch": Algorithm("MiniBatchKMeans", _ANGLES_TOO),
    "bisecting": Algorithm("BisectingKMeans", _ANGLES_TOO),
    "balanced": Algorithm("BalancedKMeans", _ANGLES_TOO),
    "gmm": Algorithm("GaussianMixture"),
    "kmedoids": Algorithm("KMedoids", (*_ANGLES_TOO, "manhattan")),
    "kmodes": Algorithm("KModes", numeric=False),
    "kprototypes": Algorithm("KPrototypes", numeric=False),
}


def check_method(options: Options) -> None:
    """Refuse an option that the algorithm cannot honour."""
    name, algorithm = options.algorithm, ALGORITHMS[options.algorithm]
    refused = {
        "--standardize": options.standardize and name == "kmodes",
        "--pca": options.pca is not None and not algorithm.numeric,
        f"--metric {options.metric}": options.metric not in (None, *algorithm.metrics),
        "--size-min": options.size_min is not None and name != "balanced",
        "--size-max": options.size_max is not None and name != "balanced",
        "--covariance": options.covariance is not None and name != "gmm",
        "--categorical": options.categorical is not None and name != "kprototypes",
        "--gamma": options.gamma is not None and name != "kprototypes",
        "--missing category": options.missing == "category" and algorithm.numeric,
    }
    for option in filter(refused.get, refused):
        raise click.UsageError(f"{option} does not apply to --algorithm {name}.")


def given(**parameters: Any) -> dict[str, Any]:
    """Those that are not None, so that the library's defaults stand for the others."""
    return {name: value for name, value in parameters.items() if value is not None}


def clusterer(options: Options, k: int, source: Any) -> Any:
    """The estimator that the options describe, not yet fitted."""
    parameters = given(
        metric=options.metric,
        missing=options.missing,
        size_min=options.size_min,
        size_max=options.size_max,
        covariance_type=options.covariance,
        categorical=own_names(options, source, "categorical"),
        gamma=options.gamma,
        standardize=options.standardize if options.algorithm == "kprototypes" else None,
        checkpoint=getattr(options, "checkpoint", None),
    )
    make = getattr(dkmeans, ALGORITHMS[options.algorithm].estimator)
    return make(k, random_state=options.seed, verbose=int(options.progress), **parameters)


def own_names(options: Options, source: Any, option: str) -> list[Any] | None:
    """An option names columns as --columns does, and an estimator needs the input's own spelling."""
    if (wanted := getattr(options, option)) is None:
        return None
    flag = f"--{option.replace('_', '-')}"
    if source.names is not None:
        try:
            return list(dkmeans.read(source, wanted, numeric=False).names or ())
        except ValueError:
            raise ValueError(
                f"{flag} {listed(wanted)}: name each once, from the columns used, "
                f"which are {listed(source.names)}."
            ) from None
    positions = [str(place) for place in column_names(options, source)]
    if not set(positions).issuperset(wanted):
        raise ValueError(f"{flag} must be among the positions {listed(positions)}.")
    return [positions.index(place) for place in wanted]


def column_names(options: Options, source: Any) -> list[Any]:
    """The features' names, or their positions in an array."""
    if source.names is not None:
        return list(source.names)
    return [int(place) for place in options.columns or range(source.n_features)]


def finished(options: Options, steps: list[Any], source: Any) -> Any:
    """Fitted steps as one model, with nothing in it of how this run was made."""
    import numpy as np

    for step in steps:
        step.set_params(verbose=0, checkpoint=None)
    if source.names is None and options.columns:
        # An array's columns were picked by position, and later inputs need the same ones.
        steps[0].feature_names_in_ = np.array(options.columns, object)
    # This run's outputs keep to the limits. Its file has prices alone.
    if hasattr(steps[-1], "pinned"):
        steps = [*steps[:-1], steps[-1].pinned()]
    if len(steps) == 1:
        return steps[0]

    from sklearn.pipeline import make_pipeline

    return make_pipeline(*steps)


def steps_of(model: Any) -> list[Any]:
    from dkmeans.estimators.pipelines import flattened

    return flattened(model)


def is_numeric(model: Any) -> bool:
    from dkmeans.estimators.pipelines import takes_only_numbers

    return takes_only_numbers(model)


def load(options: Options, path: str | None = None) -> Any:
    """The saved model, with the --missing of this run if it has one."""
    model = dkmeans.load(path := path or options.saved)
    last = steps_of(model)[-1]
    if not hasattr(last, "predict"):
        raise ValueError(
            f"{path} holds a {type(last).__name__}, which makes no clusters. "
            "Give a model that dkmeans fit saved."
        )
    if options.missing == "category" and is_numeric(last):
        raise click.UsageError(f"--missing category does not apply to a {type(last).__name__}.")
    for step in steps_of(model) if options.missing else ():
        step.set_params(
            missing="raise"
            if options.missing == "category" and step is not last
            else options.missing
        )
    return model


def means_in(profile: Any, k: int) -> Any:
    """The input's columns of a `describe` table, with a row for every cluster."""
    return profile[profile.attrs["columns"]].astype(object).reindex(range(k)).to_numpy()


def input_centers(model: Any, means: Any) -> Any:
    """The centres in the input's own units and columns."""
    *transformers, last = steps_of(model)
    centers = fitted_centers(last)
    scaled_only = all(isinstance(step, dkmeans.StandardScaler) for step in transformers)
    if transformers and (not scaled_only or getattr(last, "metric", None) == "cosine"):
        return means  # There is no way back from a projection or a direction.
    for step in reversed(transformers):
        centers = step.inverse_transform(centers)
    return centers


def fitted_centers(model: Any) -> Any:
    from dkmeans.estimators.pipelines import centers_of

    return centers_of(model)
