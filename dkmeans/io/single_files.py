"""Outputs of one file, on any fsspec filesystem. Each appears whole or not at all."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dkmeans.engine.atomic import replacing
from dkmeans.inputs.files.paths import File, locate, writing
from dkmeans.messages import Message, Option


def check_name(output: File, overwrite: bool) -> None:
    """Refuse a name that is taken, or is in a folder that does not exist."""
    output.fs.invalidate_cache()
    if output.is_local and not os.path.isdir(parent := os.path.dirname(output.path)):
        raise FileNotFoundError(
            f"The folder {parent} does not exist. Create it, or check the path."
        )
    if not overwrite and output.fs.exists(output.path):
        raise FileExistsError(
            Message(
                f"{output} exists. Choose another name, or replace it with ",
                Option("overwrite", True),
                ".",
            )
        )


def check_place(
    path: Any, overwrite: bool, storage_options: Mapping[str, Any] | None = None
) -> File:
    """Raise now what `write_file` would raise about `path`, before any long work."""
    output = locate(path, storage_options)
    check_name(output, overwrite)
    exists = output.fs.exists(output.path)
    if exists and not output.fs.isfile(output.path):
        raise FileExistsError(f"{output} is a folder or a device. Give the name of a file.")
    if output.is_local:
        if exists and not os.access(output.path, os.W_OK):  # A rename would ignore this.
            raise PermissionError(f"{output} is read-only. Choose another name, or remove it.")
        with writing(output):
            tempfile.TemporaryFile(dir=Path(output.path).resolve().parent).close()
    return output


def write_file(
    path: Any, content: bytes, overwrite: bool, storage_options: Mapping[str, Any] | None = None
) -> None:
    """Write `content` at a path or URL. If that fails, an earlier file stays as it was."""
    output = check_place(path, overwrite, storage_options)
    with writing(output):
        if output.is_local:
            with replacing(Path(output.path)) as file:
                file.write(content)
        else:  # An object store shows an upload only once it is complete.
            output.fs.pipe_file(output.path, content)
