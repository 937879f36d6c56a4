"""One pass over each file format, and writing labels, beside the usual Dask way to do it.

    python benchmarks/reading.py make FOLDER [DATA.npy]
    python benchmarks/reading.py zarr|npy|parquet|csv|text|labels FOLDER
    python benchmarks/reading.py formats|growth FOLDER [NAME...]
    python benchmarks/reading.py memory FILE [NAME]

`make` saves the first 2**20 rows of DATA.npy, or seeded data, in every format. Times are the best
of a few runs, with the files in the page cache. `formats` races each format of formats.py against its
own library, and `growth` compares its peak memory at two sizes. Both save their own files.
"""

import shutil
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import zarr
from formats import FORMATS
from timing import peak_bytes, reset_peak, timed

from dkmeans import KMeans, read, write_labels
from dkmeans.engine.runner import Runner

N_ROWS = 2**20
STORES = {
    "uncompressed": {"chunks": (2**16, -1), "compressors": None},
    "zstd": {"chunks": (2**16, -1)},
    "small-chunks": {"chunks": (2**11, -1)},
    "sharded": {"chunks": (2**11, -1), "shards": (2**16, -1)},
    "v2-blosc": {"chunks": (2**16, -1), "zarr_format": 2, "compressors": {"id": "blosc"}},
}


@cache
def seeded(n_rows):
    return np.random.default_rng(0).standard_normal((n_rows, 64), np.float32).round(2)


def make(folder, data=None):
    folder.mkdir(parents=True, exist_ok=True)
    X = np.array(np.load(data, mmap_mode="r")[:N_ROWS]) if data else seeded(N_ROWS)
    np.save(folder / "x.npy", X)
    for name, options in STORES.items():
        shapes = {
            key: (options[key][0], X.shape[1]) for key in ("chunks", "shards") if key in options
        }
        zarr.create_array(folder / f"{name}.zarr", data=X, overwrite=True, **options | shapes)
    table = pa.table({f"x{i}": column for i, column in enumerate(X.T)})
    pq.write_table(table, folder / "row-groups.parquet", row_group_size=2**16)
    pq.write_table(table, folder / "one-row-group.parquet", row_group_size=N_ROWS)
    narrow = table.select(range(min(8, X.shape[1])))
    narrow = narrow.append_column("id", pa.array([f"{i:08}" for i in range(len(X))]))
    pyarrow.csv.write_csv(narrow, folder / "x.csv")
    pq.write_table(pa.concat_tables([narrow] * 8), folder / "ids.parquet", row_group_size=2**19)


def n_rows(block):
    return block.n_rows


def one_pass(path):
    """Open, read and check every value."""
    with Runner(read(path), keep=False) as runner:
        return runner.reduce(n_rows)


def dask_pass(array):
    """Open and read. The peer is spared the check."""
    return dask.compute(*map(dask.delayed(len), array.to_delayed().ravel()))


def frame_pass(frame):
    return dask_pass(frame.select_dtypes("number").to_dask_array())


def report(name, ours, **peers):
    seconds = timed(ours, repeats=3).seconds
    others = {peer: timed(action, repeats=3).seconds for peer, action in peers.items()}
    ratios = [f"{peer} {other:.2f} s ({other / seconds:.1f}x)" for peer, other in others.items()]
    print(f"{name:24} dkmeans {seconds:.2f} s", *ratios, sep="   ", flush=True)


def race_zarr(folder):
    def through(pipeline, path):
        with zarr.config.set({"codec_pipeline.path": pipeline}):
            dask_pass(da.from_zarr(zarr.open_array(path, mode="r"), chunks=(2**16, -1)))

    default = zarr.config.get("codec_pipeline.path")
    for name in STORES:
        path = folder / f"{name}.zarr"
        report(
            name,
            lambda path=path: one_pass(path),
            default=lambda path=path: through(default, path),
            zarrs=lambda path=path: through("zarrs.ZarrsCodecPipeline", path),
        )


def race_npy(folder):
    path = folder / "x.npy"
    report(
        ".npy",
        lambda: one_pass(path),
        from_array=lambda: dask_pass(da.from_array(np.load(path, "r"), (2**16, -1), name=False)),
    )


def race_parquet(folder):
    for name in ("row-groups", "one-row-group"):
        path = folder / f"{name}.parquet"
        report(
            name,
            lambda path=path: one_pass(path),
            read_parquet=lambda path=path: frame_pass(dd.read_parquet(path)),
        )


def race_csv(folder):
    path = folder / "x.csv"
    report(
        f"CSV, {path.stat().st_size / 1e6:.0f} MB",
        lambda: one_pass(path),
        read_csv=lambda: frame_pass(dd.read_csv(path, blocksize="16 MB", assume_missing=True)),
    )


def race_text(folder):
    """Wide CSV files, and a table with its clusters."""
    for width in 2000, 20_000:
        values, path = np.random.default_rng(0).normal(size=(200, width)), folder / "wide.csv"
        pd.DataFrame(values.round(2)).add_prefix("g").to_csv(path, index=False)
        report(f"{width:,} columns", lambda: read(path), pandas=lambda: pd.read_csv(path))  # noqa: B023
    path, output = folder / "x.csv", folder / "rows.csv"
    sample = pd.read_csv(path, nrows=2**17)
    sample.to_csv(path := folder / "some.csv", index=False)
    model = KMeans(8, init="random", random_state=0).fit(sample.drop(columns="id"))

    def by_hand():
        table = pd.read_csv(path)
        table.assign(cluster=model.predict(table)).to_csv(output, index=False)

    ours = partial(write_labels, model, path, output, keep="all", overwrite=True)
    report("keep, CSV to CSV", ours, pandas=by_hand)


def race_labels(folder):
    path = folder / "ids.parquet"
    sample = pd.read_csv(folder / "x.csv", nrows=10_000).drop(columns="id")
    model = KMeans(8, init="random", random_state=0).fit(sample)

    def by_hand(output):
        frame = dd.read_parquet(path, split_row_groups=True)
        labels = {"cluster": model.predict(frame), "distance": model.transform(frame).min(axis=1)}
        shutil.rmtree(output, ignore_errors=True)
        frame[["id"]].assign(**labels).to_parquet(output, write_index=False)

    def ours(suffix):
        write_labels(model, path, folder / f"labels{suffix}", id="id", overwrite=True)

    report("labels, Parquet", lambda: ours(".parquet"), to_parquet=lambda: by_hand(folder / "hand"))
    for suffix in (".csv", ".zarr"):
        report(f"labels, {suffix}", lambda suffix=suffix: ours(suffix))


def saved(folder, form, n_rows):
    path = folder / str(n_rows) / form.name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        form.save(path, seeded(n_rows))
    return path


def race_formats(folder, *names):
    """Both sides open the file, read it and look at every value."""
    for name in names or FORMATS:
        form = FORMATS[name]
        path = saved(folder, form, N_ROWS)
        ours = timed(lambda: one_pass(form.open(path)), repeats=3).seconds  # noqa: B023
        own = timed(lambda: sum(map(total, form.stream(path))), repeats=3).seconds  # noqa: B023
        print(
            f"{name:24} dkmeans {ours:.2f} s   its library {own:.2f} s   {ours / own:.2f} of its time",
            flush=True,
        )


def total(values):
    return np.einsum(values, range(values.ndim), [])


def growth(folder, *names):
    for name in names or FORMATS:
        for n_rows in (N_ROWS, 4 * N_ROWS):
            path = saved(folder, FORMATS[name], n_rows)
            subprocess.run([sys.executable, __file__, "memory", path, name], check=True)
        shutil.rmtree(path.parent)


def memory(path, name=None):
    """Run in a process of its own, on any file. Linux only."""
    before = reset_peak()
    n_rows = one_pass(FORMATS[name].open(path) if name else path)
    print(
        f"{name or path.name}: {n_rows:,} rows, peak {(peak_bytes() - before) / 1e6:.0f} MB above the imports"
    )


if __name__ == "__main__":
    races = {"zarr": race_zarr, "npy": race_npy, "parquet": race_parquet, "csv": race_csv}
    commands = {
        **races,
        "labels": race_labels,
        "text": race_text,
        "memory": memory,
        "formats": race_formats,
        "growth": growth,
        "make": make,
    }
    if len(sys.argv) < 3 or sys.argv[1] not in commands:
        sys.exit(__doc__)
    commands[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
