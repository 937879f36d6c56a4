"""Fitting, predicting and writing labels with KMeans through every interface, and the commands."""

import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import dask
import dask.array as da
import dask_ml.cluster
import joblib
import numpy as np
import pandas as pd
import zarr
from timing import peak_bytes

import dkmeans
from suite import peers, scripts
from suite.data import CHUNK_ROWS, MEDIUM, Data, K
from suite.in_memory import KMEANS, SK
from suite.job import US, Job, distance_cost

CLUSTER, COMMAND = "LocalCluster", "command line"


class Interface(NamedTuple):
    name: str
    rows: str  # the same rows in memory, as an attribute of `Data`
    source: Callable[[Data], Any]
    load: Callable[[Any], Any]  # the usual way to bring the source into memory, for the peers
    on_disk: bool = True


def _as_is(source):
    return source


def _computed(array):
    """intelex refuses an array that is a view of a network buffer."""
    return np.require(array.compute(), requirements="OA")


def _dask_array(data):
    return da.from_array(data.patches, (CHUNK_ROWS, -1), name=False)


NUMPY = Interface("NumPy", "patches", lambda data: data.patches, _as_is, on_disk=False)
ZARR = Interface("Zarr", "patches", lambda data: data.zarr, lambda path: zarr.open_array(path)[:])
PARQUET = Interface("Parquet", "flights", lambda data: data.parquet, pd.read_parquet)
OTHERS = [
    Interface("pandas", "flights", lambda data: data.flights, _as_is, on_disk=False),
    Interface("Dask threads", "patches", _dask_array, _computed, on_disk=False),
    ZARR,
    PARQUET,
    Interface("CSV", "flights", lambda data: data.csv, pd.read_csv),
    Interface(CLUSTER, "patches", lambda data: da.from_zarr(data.zarr), _computed),
]


def _entrants(interface):
    """Each library's estimator, and how the source reaches it."""
    entrants = {
        who: (make, _as_is if who == US else interface.load) for who, make in KMEANS.items()
    }
    if interface.load is _computed:
        entrants["dask-ml"] = partial(dask_ml.cluster.KMeans, K, random_state=0), _as_is
    return entrants


def _fitted(interface, who, make, data):
    sample = getattr(data.sample, interface.rows)
    if who != "dask-ml":
        return make().fit(sample)
    model = make()  # Its fit takes seconds even on a sample.
    model.cluster_centers_ = KMEANS[US]().fit(sample).cluster_centers_.astype(sample.dtype)
    return model


def _fit(interface, who, make, load, data):
    source = interface.source(data)
    return lambda: make().fit(load(source))


def _fit_uncached(*arguments):
    dask.config.set({"dkmeans.cache": 0})
    return _fit(*arguments)


def _predict(interface, who, make, load, data):
    model, source = _fitted(interface, who, make, data), interface.source(data)
    return lambda: np.asarray(model.predict(load(source)))


def _write(interface, who, make, load, data):
    model, source = _fitted(interface, who, make, data), interface.source(data)
    if who == US:
        return partial(dkmeans.write_labels, model, source, data.output, overwrite=True)
    return lambda: peers.assigned(model, load(source)).to_parquet(data.output)


def _through(interface, name, entry, only=None, **options):
    entries = {
        who: partial(entry, interface, who, *entrant)
        for who, entrant in _entrants(interface).items()
        if who in (only or [who])
    }
    fits = name.startswith("KMeans.fit")
    needs = (interface.rows,) if fits or not interface.on_disk else ()
    cost = distance_cost(interface.rows) if fits else None
    return Job(name, interface.name, entries, needs, cost, **options)


def _writing(interface):
    return _through(interface, "write_labels", _write, KMEANS, streamed=interface.on_disk)


def run(*arguments):
    """Run Python, and return the peak memory of its process."""
    peak = 0
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL
    ) as child:
        while child.returncode is None:
            peak = max(peak, peak_bytes(child.pid))
            with suppress(subprocess.TimeoutExpired):
                child.wait(0.01)
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, child.args)
    return peak


def _command(name, data):
    saved = data.folder / "model.dkm"
    saved.unlink(missing_ok=True)
    dkmeans.save(KMEANS[US]().fit(data.sample.flights), saved)
    arguments = {
        "fit": [data.parquet, "-k", K],
        "choose-k": [data.parquet, "-k", "2:10"],
        "label": [saved, data.parquet, "--labels", data.output, "--overwrite"],
    }
    return partial(run, "-m", "dkmeans", name, *arguments.get(name, [saved, data.parquet]))


def _script(name, data):
    saved = data.folder / "model.joblib"
    joblib.dump(KMEANS[SK]().fit(data.sample.flights), saved)
    return partial(run, "-P", scripts.__file__, name, data.parquet, saved, data.output, K)


def _commanding(name, **options):
    entries = {US: partial(_command, name), SK: partial(_script, name)}
    return Job(f"dkmeans {name}", COMMAND, entries, (), **options)


JOBS = [
    _writing(NUMPY),
    *(
        _through(interface, "KMeans.fit, no cache", _fit_uncached, [US], streamed=True)
        for interface in (ZARR, PARQUET)
    ),
    *(
        job
        for interface in OTHERS
        for job in (
            _through(interface, "KMeans.fit", _fit),
            _through(interface, "KMeans.predict", _predict),
            _writing(interface),
        )
    ),
    _commanding("fit"),
    _commanding("label", streamed=True),
    *(_commanding(name, most_rows=MEDIUM) for name in ("choose-k", "score", "describe")),
]
