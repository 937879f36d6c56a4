"""A fitted model as plain values that a record can hold, and back.

Whatever is not plain becomes a dict whose `type` is a name from the tables here. These names, with
those of parameters and fitted attributes, are the file format: see docs/models.md before changing one.
"""

import datetime
import decimal
import io
import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from dask import is_dask_collection
from sklearn import config_context
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import Pipeline

from dkmeans.engine.records import read_record, write_record
from dkmeans.engine.rows import is_sparse
from dkmeans.estimators.bisecting import BisectingKMeans
from dkmeans.estimators.kmeans import KMeans
from dkmeans.estimators.kmedoids import KMedoids
from dkmeans.estimators.kmodes import KModes, KPrototypes
from dkmeans.estimators.merged import MergedClusters
from dkmeans.estimators.minibatch import MiniBatchKMeans
from dkmeans.estimators.mixture import GaussianMixture
from dkmeans.estimators.pca import PCA
from dkmeans.estimators.scaler import StandardScaler

ESTIMATORS: dict[str, Any] = {
    "KMeans": KMeans,
    "MiniBatchKMeans": MiniBatchKMeans,
    "BisectingKMeans": BisectingKMeans,
    "MergedClusters": MergedClusters,
    "KMedoids": KMedoids,
    "KModes": KModes,
    "KPrototypes": KPrototypes,
    "GaussianMixture": GaussianMixture,
    "StandardScaler": StandardScaler,
    "PCA": PCA,
}
_NAMES = {kind: name for name, kind in ESTIMATORS.items()}
_BIT_GENERATORS: dict[str, Any] = {
    "MT19937": np.random.MT19937,
    "PCG64": np.random.PCG64,
    "PCG64DXSM": np.random.PCG64DXSM,
    "Philox": np.random.Philox,
    "SFC64": np.random.SFC64,
}
_CELLS = (
    bytes,
    decimal.Decimal,
    datetime.date,
    datetime.time,
    datetime.timedelta,
    pd.Period,
    pd.Interval,
)
_ROUTED = ("fit", "partial_fit", "score")


class UnknownName(Exception):
    """A saved model names something that this release does not have."""


def state_of(model: Any, step: str | None = None) -> dict[str, Any]:
    """All that a model needs to work again. `step` is its name in a pipeline."""
    kind = type(model)
    where = kind.__name__ if step is None else f"the step {step!r}"
    if kind is Pipeline:
        steps = [
            (name, inner if inner is None or isinstance(inner, str) else state_of(inner, name))
            for name, inner in model.steps
        ]
        params = {name: v for name, v in model.get_params(deep=False).items() if name != "steps"}
        return {"type": "Pipeline", "steps": steps, "params": _each_plain(params, where)}
    if kind not in _NAMES:
        raise TypeError(
            f"Cannot save {'the model' if step is None else where}, a {kind.__module__}."
            f"{kind.__qualname__}. Use dkmeans' own {', '.join(ESTIMATORS)}, or a Pipeline of them. "
            "Anything else needs pickle."
        )
    if not hasattr(model, "n_features_in_"):
        raise NotFittedError(f"Cannot save {where}, which is not fitted yet. Call fit first.")
    params = model.get_params(deep=False)
    attributes = {
        name: value
        for name, value in vars(model).items()
        if name not in params and name != "labels_" and not name.startswith("_")
    }
    routing = model.get_metadata_routing()
    requests = {method: getattr(routing, method).requests for method in _ROUTED}
    return {
        "type": _NAMES[kind],
        "params": _each_plain(params, where),
        "attributes": _each_plain(attributes, where),
        # scikit-learn has no method that returns what set_output chose.
        "output": getattr(model, "_sklearn_output_config", {}).get("transform"),
        "requests": {
            method: asked for method, asked in requests.items() if set(asked.values()) - {None}
        },
    }


def model_of(state: dict[str, Any]) -> Any:
    """The model that `state_of` described. Parameters added since then get their defaults."""
    name = state["type"]
    if name == "Pipeline":
        steps = [(step, model_of(s) if isinstance(s, dict) else s) for step, s in state["steps"]]
        return _with_params(Pipeline(steps), state["params"])
    model = _with_params(_named(ESTIMATORS, name)(), state["params"])
    for attribute, value in state["attributes"].items():
        if attribute.startswith("_") or callable(getattr(type(model), attribute, None)):
            raise ValueError(f"{attribute} is no fitted attribute.")
        setattr(model, attribute, _restored(value))
    if state["output"] is not None:
        model.set_output(transform=state["output"])
    for method in _ROUTED:
        if asked := state["requests"].get(method):
            with config_context(enable_metadata_routing=True):
                getattr(model, f"set_{method}_request")(**asked)
    return model


def _with_params(model: Any, params: dict[str, Any]) -> Any:
    known = model.get_params(deep=False)
    if unknown := sorted(params.keys() - known.keys()):
        raise UnknownName(f"the parameter {unknown[0]} of {type(model).__name__}")
    return model.set_params(**{name: _restored(value) for name, value in params.items()})


def _named(table: dict[str, Any], name: str) -> Any:
    if name not in table:
        raise UnknownName(f"the type {name!r}")
    return table[name]


def _each_plain(values: dict[str, Any], where: str) -> dict[str, Any]:
    plain = {}
    for name, value in values.items():
        try:
            plain[name] = _plain(value)
        except TypeError as error:
            raise TypeError(
                f"Cannot save {name} of {where}: {error}. Use numbers, text, dates or arrays of "
                "them in its place."
            ) from None
    return plain


def _plain(value: Any) -> Any:
    kind = type(value)
    if value is None or value is pd.NA or value is pd.NaT or kind in (bool, int, float, str):
        return value
    if kind in (list, tuple):
        return kind(map(_plain, value))
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "OT":
        return _each_cell(_plain, value)
    if isinstance(value, _CELLS):
        return _checked_cell(value)
    if is_sparse(value):
        return value
    if kind is dict:
        return {"type": "dict", "items": _plain(list(value.items()))}
    if kind is range:
        return {"type": "range", "bounds": (value.start, value.stop, value.step)}
    if isinstance(value, os.PathLike):
        return {"type": "Path", "path": os.fsdecode(value)}
    if kind is np.random.RandomState:
        return _generator("RandomState", value.get_state(legacy=False))
    if kind is np.random.Generator:
        return _generator("Generator", value.bit_generator.state)
    if is_dask_collection(value):  # Starting centres, whose graph would need the training data.
        return _plain(value.compute())
    if isinstance(value, pd.Index):
        return {"type": "Index", "values": _plain(value.to_numpy())}
    if kind in (pd.DataFrame, pd.Series):
        return {
            "type": kind.__name__,
            "values": _plain(value.to_numpy()),
            "axes": _plain(value.axes),
        }
    raise TypeError(f"a file cannot hold a {kind.__name__}")


def _restored(value: Any) -> Any:
    match value:
        case list() | tuple():
            return type(value)(map(_restored, value))
        case np.ndarray() if value.dtype == object:
            return _each_cell(_restored, value)
        case {"type": "dict", "items": items}:
            return dict(_restored(items))
        case {"type": "range", "bounds": bounds}:
            return range(*bounds)
        case {"type": "Path", "path": path}:
            return Path(path)
        case {"type": "RandomState", "state": state}:
            legacy = np.random.RandomState(_named(_BIT_GENERATORS, state["bit_generator"])())
            legacy.set_state(state)
            return legacy
        case {"type": "Generator", "state": state}:
            bits = _named(_BIT_GENERATORS, state["bit_generator"])()
            bits.state = state
            return np.random.Generator(bits)
        case {"type": "Index", "values": values}:
            return pd.Index(list(_restored(values)))
        case {"type": "DataFrame", "values": values, "axes": axes}:
            return pd.DataFrame(_restored(values), *_restored(axes))
        case {"type": "Series", "values": values, "axes": axes}:
            return pd.Series(_restored(values), *_restored(axes))
        case {"type": name}:
            raise UnknownName(f"the type {name!r}")
    return value


def _each_cell(function: Any, array: np.ndarray) -> np.ndarray:
    return np.fromiter(map(function, array.flat), object, array.size).reshape(array.shape)


def _generator(name: str, state: Any) -> dict[str, Any]:
    if state["bit_generator"] not in _BIT_GENERATORS:
        raise TypeError(f"a file cannot hold a {state['bit_generator']}")
    return {"type": name, "state": state}


def _checked_cell(value: Any) -> Any:
    """Arrow stores these, and has narrower types than Python's: no time of day with a zone, say."""
    record = io.BytesIO()
    try:
        write_record(record, value)
        survives = read_record(io.BytesIO(record.getvalue())) == value
    except (ValueError, TypeError, ArithmeticError, NotImplementedError):
        survives = False
    if not survives:
        raise TypeError(f"a file cannot hold {value!r} exactly")
    return value
