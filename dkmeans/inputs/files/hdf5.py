"""HDF5 files and open h5py objects. Each read opens the file afresh, so that any process can."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import h5py
import numpy as np
from fsspec.implementations.local import LocalFileSystem

from dkmeans.engine.blocks import Blocks
from dkmeans.inputs.files import anndata
from dkmeans.inputs.files.arrays import StoredArray, open_arrays
from dkmeans.inputs.files.groups import absent_chunks, chosen_array, with_own_ids
from dkmeans.inputs.files.npy import NpyArray
from dkmeans.inputs.files.packing import Packing
from dkmeans.inputs.files.paths import Box, File, reading
from dkmeans.inputs.options import Options


@contextmanager
def _opened(file: File) -> Iterator[h5py.File]:
    with ExitStack() as stack:
        with reading(file):
            source = file.path if file.is_local else stack.enter_context(file.fs.open(file.path))
            root = stack.enter_context(h5py.File(source, "r"))
        yield root


class _Dataset(NamedTuple):
    file: File
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    chunks: tuple[int, ...] | None
    live: h5py.Dataset | None  # if it is in no file

    def units(self, most_rows: int) -> tuple[int, ...]:
        return self.chunks or (1,) * len(self.shape)

    def read(self, box: Box) -> np.ndarray:
        if self.live:
            return np.asarray(self.live[box], self.dtype)
        with _opened(self.file) as root, reading(self.file):
            return np.asarray(root[self.name][box], self.dtype)


def stored_array(file: File, options: Options, dataset: h5py.Dataset) -> StoredArray:
    packing, shape = Packing.of(dataset.attrs), dataset.shape
    if dataset.chunks:
        n_chunks = math.prod(
            -(-size // unit) for size, unit in zip(shape, dataset.chunks, strict=True)
        )
        is_whole = dataset.id.get_num_chunks() >= n_chunks
    else:
        is_whole = (
            dataset.is_virtual
            or dataset.external
            or dataset.id.get_storage_size()
            or not dataset.size
        )
    fill = dataset.fillvalue
    if not (
        is_whole or options.absent_chunks or fill != fill or fill in (*packing.gaps, options.nodata)
    ):
        raise absent_chunks(f"Parts of {dataset.name} in {file} were never written.", fill)

    on_disk = not file.is_local or (dataset.file.driver in ("sec2", "windows"))
    is_plain = dataset.dtype.kind in "iuf" and dataset.id.get_type() == h5py.h5t.py_create(
        dataset.dtype
    )
    offset = dataset.id.get_offset() if is_plain and on_disk and not dataset.external else None
    # h5py reads on one thread at a time. Plain bytes can go without it, unless they are in a linked file.
    if offset and not dataset.file.userblock_size and _same_file(dataset, file):
        return packing.applied_to(NpyArray(file, shape, dataset.dtype, offset=offset))
    dtype, live = dataset.dtype.newbyteorder("="), None if on_disk else dataset
    if not _same_file(dataset, file) and on_disk:
        file = file_of(dataset)
    return packing.applied_to(_Dataset(file, dataset.name, shape, dtype, dataset.chunks, live))


def _same_file(dataset: h5py.Dataset, file: File) -> bool:
    return not file.is_local or os.path.abspath(dataset.file.filename) == file.path


def file_of(node: h5py.Dataset | h5py.Group) -> File:
    """The file of an open object. If that is open for writing, closing it will change it."""
    fs, path = LocalFileSystem(), os.path.abspath(node.file.filename)
    if node.file.mode == "r" and node.file.driver in ("sec2", "windows"):
        return File.listed(fs, fs.info(path))
    node.file.flush()
    return File(fs, path)


def open_files(files: Sequence[File], options: Options) -> Blocks:
    if len(files) == 1:
        with _opened(files[0]) as root:
            return _open_node(root, files[0], options)
    arrays = []
    for file in files:
        with _opened(file) as root:
            anndata.refuse_among_several(root, file)
            arrays.append(stored_array(file, options, _chosen(root, file, options)))
    return open_arrays(arrays, options)


def open_object(node: h5py.Dataset | h5py.Group, options: Options) -> Blocks:
    if not node:
        raise ValueError("The HDF5 file has been closed. Pass its path, or keep it open.")
    return _open_node(node, file_of(node), options)


def _open_node(node: h5py.Dataset | h5py.Group, file: File, options: Options) -> Blocks:
    stored = partial(stored_array, file, options)
    if isinstance(node, h5py.Dataset):
        return open_arrays([stored(node)], options)
    if anndata.is_anndata(node):
        return anndata.open_group(node, stored, file, options)
    return with_own_ids(open_arrays([stored(_chosen(node, file, options))], options), node, options)


def _chosen(group: h5py.Group, file: File, options: Options) -> h5py.Dataset:
    shapes = {}

    def visit(name: str, node: h5py.Dataset | h5py.Group) -> None:
        if "pandas_type" in node.attrs and options.key in (None, name):
            raise ValueError(
                f"{file} holds a pandas table, whose columns lie in several arrays. Pass the "
                "result of pandas.read_hdf or dask.dataframe.read_hdf."
            )
        if isinstance(node, h5py.Dataset):
            shapes[name] = node.shape or ()

    if isinstance(named := group.get(options.key or "."), h5py.Dataset):
        return named
    group.visititems(visit)
    return group[chosen_array(shapes, options.key, file)]
