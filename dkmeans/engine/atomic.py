"""Local files that appear whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO


@contextmanager
def replacing(path: Path, prefix: str = ".dkmeans-unfinished-") -> Iterator[IO[bytes]]:
    """A file that takes the name `path` once it is on the disk. Until then it starts with `prefix`.

    As when a file is written in place, a link is followed, and an earlier file's permissions stay.
    """
    path = Path(os.path.realpath(path))
    unfinished = path.with_name(f"{prefix}{uuid.uuid4().hex}.tmp")
    try:
        with unfinished.open("xb") as file:
            with suppress(OSError):  # There is no earlier file, or the filesystem has no modes.
                shutil.copymode(path, unfinished)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(unfinished, path)
    finally:
        with suppress(OSError):
            unfinished.unlink()
