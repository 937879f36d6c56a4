"""NetCDF files, as xarray decodes them."""

from collections.abc import Sequence
from functools import partial

import xarray

from dkmeans.engine.blocks import Blocks
from dkmeans.inputs.files.arrays import only_raster
from dkmeans.inputs.files.paths import File, Probe, reading
from dkmeans.inputs.options import Options
from dkmeans.inputs.sources import Source
from dkmeans.inputs.xarrays import from_xarray, in_file

#: The library that reads each version, by the file's first bytes. Version 4 is HDF5.
_ENGINES = {b"CDF\x01": "scipy", b"CDF\x02": "scipy", b"CDF\x05": "netcdf4"}


def open_files(files: Sequence[File], options: Options) -> Blocks:
    file = only_raster(files)
    group, _, name = (options.key or "").rpartition("/")
    with reading(file):
        engine = _ENGINES.get(file.fs.cat_file(file.path, start=0, end=4), "h5netcdf")
        dataset = xarray.open_dataset(
            file.path if file.is_local else file.fs.open(file.path),
            engine=engine,
            cache=False,
            decode_coords="all",  # So that the CRS stays with the labels.
            group=group or None,
        )
    blocks = from_xarray(dataset, options._replace(key=name or None), partial(in_file, file))
    return Source.described(blocks, probe=Probe([file]))
