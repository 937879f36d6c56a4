"""Fitting, predicting and writing with KMeans through every interface, and the commands."""

import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import dask.array as da
import joblib
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import zarr
from sklearn.datasets import load_wine

import dkmeans
from suite import peers, scripts
from suite.data import FLIGHTS, MILLION, PATCHES, Data, Workload
from suite.estimators import DEFAULT, KMEANS, fitted, inertia
from suite.job import CLUSTER, COMMAND, FIT, LABEL, SCORE, SK, US, Job, only_at
from suite.measure import python

CHUNK_ROWS = 250_000


def _as_is(source):
    return source


class Interface(NamedTuple):
    name: str
    workload: Workload  # the same rows in memory
    source: Callable[[Data], Any]
    load: Callable[[Any], Any] = _as_is  # the usual way into memory, for the peers


def _computed(array):
    """intelex refuses an array that is a view of a network buffer."""
    return np.require(array.compute(), requirements="OA")


def _zarr(data):
    def save(path):
        X = PATCHES.rows(data)
        zarr.create_array(path, data=X, chunks=(min(CHUNK_ROWS, len(X)), X.shape[1]))

    return data.file("patches.zarr", save)


def _parquet(data):
    return data.file("flights.parquet", lambda path: FLIGHTS.rows(data).to_parquet(path))


def _csv(data):
    return data.file("flights.csv", lambda p: pa.csv.write_csv(pa.table(FLIGHTS.rows(data)), p))


def _dask_array(data):
    return da.from_array(PATCHES.rows(data), (CHUNK_ROWS, -1), name=False)


PARQUET = Interface("Parquet", FLIGHTS, _parquet, pd.read_parquet)
CSV = Interface("CSV", FLIGHTS, _csv, pd.read_csv)
INTERFACES = [
    Interface("pandas", FLIGHTS, FLIGHTS.rows),
    Interface("Dask threads", PATCHES, _dask_array, _computed),
    Interface("Zarr", PATCHES, _zarr, lambda path: zarr.open_array(path)[:]),
    PARQUET,
    CSV,
    Interface(CLUSTER, PATCHES, lambda data: da.from_zarr(_zarr(data)), _computed),
]


def _fit(interface, make, load, data):
    source = interface.source(data)
    return lambda: make(interface.workload.k, random_state=0).fit(load(source))


def _predict(interface, make, load, data):
    model, source = fitted(make, interface.workload, data), interface.source(data)
    return lambda: np.asarray(model.predict(load(source)))


def _write(name, options, interface, make, load, data):
    model, source = fitted(make, interface.workload, data), interface.source(data)
    if make is dkmeans.KMeans:
        output = data.output(name)
        return partial(dkmeans.write_labels, model, source, output, overwrite=True, **options)

    def by_hand():
        table = peers.assigned(model, rows := load(source))
        table, output = (
            rows.join(table, rsuffix="_") if options else table,
            data.output(f"peer-{name}"),
        )
        if name.endswith(".csv"):
            return table.to_csv(output, index=False)
        folders = {"partition_cols": ["cluster"], "existing_data_behavior": "delete_matching"}
        return table.to_parquet(output, index=False, **folders if "by_cluster" in options else {})

    return by_hand


def _through(family, name, entry, interface, quick=()):
    fits, w = entry is _fit, interface.workload
    entries = {
        who: partial(entry, interface, make, _as_is if who == US else interface.load)
        for who, make in (DEFAULT if fits else KMEANS).items()
        if who != SK  # intelex is its faster twin.
    }
    cost = (lambda data, model: inertia(w.rows(data), model)) if fits else None
    options = {"quick": interface.name in quick, "most_rows": w.most_rows}
    return Job(family, name, entries, FIT if fits else LABEL, interface.name, cost, **options)


def _writing(name, file, interface, quick=(), **options):
    return _through("written rows", name, partial(_write, file, options), interface, quick)


def _command(name, data):
    saved, source = data.output("model.dkm"), _parquet(data)
    dkmeans.save(fitted(KMEANS[US], FLIGHTS, data), saved, overwrite=True)
    arguments = {
        "fit": [source, "-k", FLIGHTS.k],
        "choose-k": [source, "-k", "2:10"],
        "label": [saved, source, "--labels", data.output("labels.parquet"), "--overwrite"],
    }
    return partial(python, "-m", "dkmeans", name, *arguments.get(name, [saved, source]))


def _script(name, data):
    joblib.dump(fitted(KMEANS[SK], FLIGHTS, data), saved := data.output("model.joblib"))
    files = _parquet(data), saved, data.output("peer-labels.parquet")
    return partial(python, "-P", scripts.__file__, name, *files, FLIGHTS.k)


def _commanding(name, kind, **options):
    entries = {US: partial(_command, name), SK: partial(_script, name)}
    return Job("commands", f"dkmeans {name}", entries, kind, COMMAND, **options)


def _start(arguments, cold, data):
    wine = data.file("wine.csv", partial(load_wine(as_frame=True).data.to_csv, index=False))
    run = partial(python, "-m", "dkmeans", *(word.format(wine) for word in arguments.split()))

    def without_kernels():
        with tempfile.TemporaryDirectory() as folder:
            return run(NUMBA_CACHE_DIR=folder)

    if not cold:
        run()
    return without_kernels if cold else run


def _starting(name, arguments, cold=False):
    entries = {US: partial(_start, arguments, cold)}
    return Job("start-up", name, entries, via=COMMAND, quick=True, once=cold, **only_at(178))


JOBS = [
    *(
        job
        for interface in INTERFACES
        for job in (
            _through("interfaces", "fit", _fit, interface, ("Parquet", CLUSTER)),
            _through("interfaces", "predict", _predict, interface, ("pandas", "Zarr", CLUSTER)),
            _writing("labels", "labels.parquet", interface, ("Parquet",)),
        )
    ),
    _writing("all columns", "rows.parquet", PARQUET, keep="all"),
    _writing("all columns, by cluster", "folders", PARQUET, keep="all", by_cluster=True),
    _writing("all columns, as CSV", "rows.csv", CSV, ("CSV",), keep="all"),
    _starting("--help", "--help"),
    _starting("a later fit", "fit {} -k 3 --json"),
    _starting("the first fit, which compiles", "fit {} -k 3 --json", cold=True),
    _commanding("fit", FIT, quick=True),
    _commanding("label", LABEL),
    *(_commanding(name, SCORE, most_rows=MILLION) for name in ("choose-k", "score", "describe")),
]
