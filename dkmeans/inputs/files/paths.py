"""Files on any fsspec filesystem: finding them, and naming them when they fail."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from glob import has_magic
from typing import Any, NamedTuple

from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

#: A piece of a file holds at most this many values and bytes, where the format allows.
PIECE_VALUES, PIECE_BYTES = 2**23, 2**25

_TEXT = (".csv", ".tsv", ".tab", ".txt", ".data")
_SUFFIXES = {
    "npy": (".npy",),
    "parquet": (".parquet", ".parq", ".pq"),
    "csv": tuple(text + packed for text in _TEXT for packed in ("", ".gz", ".bz2", ".xz")),
}
ZARR_METADATA = ("zarr.json", ".zarray", ".zgroup")

#: A part of an array: a range along every axis.
Box = tuple[slice, ...]


class File(NamedTuple):
    """A file or a Zarr store, as it was when it was listed."""

    fs: Any
    path: str  # absolute, so that workers find it
    size: int = 0
    version: str = ""  # the time of its last change, or its ETag

    def __str__(self) -> str:
        return self.path if self.is_local else str(self.fs.unstrip_protocol(self.path))

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @classmethod
    def listed(cls, fs: Any, info: Mapping[str, Any]) -> "File":
        stamps = (
            info[key] for key in ("ETag", "etag", "mtime", "updated", "created") if key in info
        )
        return cls(fs, info["name"], info["size"] or 0, str(next(stamps, "")))

    def child(self, name: str) -> "File":
        return File(self.fs, f"{self.path}/{name}")


def locate(url: Any, storage_options: Mapping[str, Any] | None) -> File:
    """The filesystem and absolute path of `url`, which need not exist."""
    fs, path = url_to_fs(os.fspath(url), **(storage_options or {}))
    return File(fs, path.rstrip("/") or path)


def rows_per_piece(n_features: int, itemsize: int) -> int:
    # The engine counts each row as four more values, for its label and distance.
    return max(min(PIECE_VALUES // (n_features + 4), PIECE_BYTES // (n_features * itemsize)), 1)


def even_ranges(n_rows: int, most: int, unit: int = 1) -> list[tuple[int, int]]:
    """Cut rows at multiples of `unit` into like ranges: of `most` rows at most, or of one unit."""
    n_units = -(-n_rows // unit)
    n_ranges = max(-(-n_units // max(most // unit, 1)), 1)
    edges = [min(n_units * i // n_ranges * unit, n_rows) for i in range(n_ranges + 1)]
    return [(edges[i], edges[i + 1]) for i in range(n_ranges)]


def find(urls: Sequence[Any], storage_options: Mapping[str, Any] | None) -> tuple[str, list[File]]:
    """The format and the files of some paths, folders and globs.

    Paths keep their order. The files of a folder or glob come in natural order: 2 before 10.
    """
    found = [pair for url in urls for pair in _expand(locate(url, storage_options))]
    first_format, first = found[0]
    for other_format, other in found:
        if other_format != first_format:
            raise ValueError(
                f"{first} is {first_format}, but {other} is {other_format}. "
                "Give files of one format, with a glob such as '*.parquet'."
            )
    return first_format, [file for _, file in found]


def _expand(place: File) -> list[tuple[str, File]]:
    fs, path = place.fs, place.path
    fs.invalidate_cache()
    if _is_zarr(place):
        return [("zarr", place)]
    if fs.exists(path):
        return _contents(fs, fs.info(path))
    if not has_magic(path):
        raise FileNotFoundError(f"{place} does not exist. Check the path.")
    matches = fs.glob(path, detail=True)
    spelt_out = set(path.split("/"))
    names = [name for name in matches if not any(map(_is_hidden, set(name.split("/")) - spelt_out))]
    names.sort(key=_natural)
    if "**" in path:  # It matches both a folder and what is in it.
        names = [name for name in names if matches[name]["type"] != "directory"] or names
    if not names:
        raise FileNotFoundError(f"No file matches {place}. Check the pattern.")
    return [pair for name in names for pair in _contents(fs, _followed(fs, matches[name]))]


def _contents(fs: Any, info: Mapping[str, Any]) -> list[tuple[str, File]]:
    place = File.listed(fs, info)
    if info["type"] != "directory":
        return [(format_of(place.path) or _format_by_content(place), place)]
    if _is_zarr(place):
        return [("zarr", place)]
    if fs.exists(place.child("_delta_log").path):
        raise ValueError(
            f"{place} is a Delta Lake table, whose folder keeps replaced and deleted rows too. "
            "Give the list of its current files."
        )
    files = sorted(_files_under(place), key=lambda file: _natural(file.path))
    # Notes beside the data are no part of it. Hive and Athena give Parquet files no suffix.
    found = [
        (kind, file)
        for file in files
        if (kind := format_of(file.path)) and not file.path.lower().endswith(".txt")
    ]
    if not found and files and "." not in files[0].path.split("/")[-1] and _is_parquet(files[0]):
        found = [("parquet", file) for file in files]
    if not found:
        raise FileNotFoundError(
            f"The folder {place} is no Zarr store, and holds no .parquet, .npy or .csv file. "
            "Check the path, or name the files with a glob."
        )
    return found


def _files_under(folder: File) -> Iterator[File]:
    for name, listed in folder.fs.find(folder.path, detail=True).items():
        if any(map(_is_hidden, name[len(folder.path) :].split("/"))):
            continue
        info = _followed(folder.fs, listed)
        file = File.listed(folder.fs, info)
        if info["type"] != "directory":
            yield file
        elif info.get("islink"):
            ends = [os.path.realpath(path) for path in (folder.path, name)]
            if os.path.commonpath(ends) not in ends:  # Such a link would repeat the folder's files.
                yield from _files_under(file)


def _followed(fs: Any, info: Mapping[str, Any]) -> Mapping[str, Any]:
    """A listing describes a symbolic link, not what it leads to."""
    if not info.get("islink"):
        return info
    with reading(File(fs, info["name"])):
        return dict(fs.info(info["name"]))


def format_of(path: str) -> str | None:
    """The format that a file's suffix stands for."""
    return next((kind for kind, ends in _SUFFIXES.items() if path.lower().endswith(ends)), None)


def _is_zarr(place: File) -> bool:
    return format_of(place.path) is None and any(
        place.fs.exists(place.child(name).path) for name in ZARR_METADATA
    )


def _is_parquet(file: File) -> bool:
    return bool(file.size >= 4 and file.fs.cat_file(file.path, start=0, end=4) == b"PAR1")


def _format_by_content(file: File) -> str:
    if _is_parquet(file):
        return "parquet"
    raise ValueError(
        f"The format of {file} is not known. Give Parquet, Zarr, .npy, or a text table whose name "
        f"ends in one of {', '.join(_TEXT)}, with or without .gz, .bz2 or .xz."
    )


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "_"))


def _natural(path: str) -> list[Any]:
    parts = re.split(r"(\d+)", path)
    return [[int(part) if place % 2 else part for place, part in enumerate(parts)], path]


def each_file(function: Any, files: Sequence[File]) -> list[Any]:
    """`function` of every file. Requests to remote stores overlap."""
    if files[0].is_local or len(files) == 1:
        return [function(file) for file in files]
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(function, files))


@contextmanager
def reading(file: File) -> Iterator[None]:
    """Name `file` in whatever a library raises while reading it."""
    try:
        yield
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"{file} is missing. Restore it, or on a cluster use a path that every worker can see."
        ) from error
    except (MemoryError, PermissionError):
        raise
    except Exception as error:
        raise OSError(
            f"Cannot read {file}: {str(error).strip().rstrip('.') or type(error).__name__}. "
            "If it is truncated or damaged, restore it or leave it out."
        ) from error


@contextmanager
def writing(file: File) -> Iterator[None]:
    """Name `file` when the disk is full, or writing fails in some other way."""
    try:
        yield
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else str(error).rstrip(".")
        raise OSError(
            f"Cannot write {file}: {reason}. Make room, or choose another place."
        ) from error


@dataclass(frozen=True)
class Probe:
    """Raises an error in any process that cannot see some files."""

    files: Sequence[File]
    remedy: str = "Put the input on storage that all workers share, under the same path."

    def __call__(self) -> None:
        for file in self.files:
            if not file.fs.exists(file.path):
                raise FileNotFoundError(f"{file} cannot be seen from here. {self.remedy}")
