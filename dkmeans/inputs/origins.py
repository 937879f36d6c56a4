"""Which file each row came from, for outputs that have no id to tell their rows by."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dkmeans.engine.blocks import Blocks


class Origins(NamedTuple):
    files: pa.Array
    starts: np.ndarray  # the position of each file's first row

    @classmethod
    def of(cls, blocks: Blocks) -> "Origins | None":
        """None if the rows have an id, or come from one file."""
        file_rows = getattr(blocks, "file_rows", ())
        n_files = max(len(file_rows), len(getattr(blocks, "files", ())))
        if blocks.has("id") or not file_rows or n_files == 1:
            return None
        files, counts = zip(*file_rows, strict=True)
        return cls(pa.array(map(str, files), pa.large_string()), np.cumsum([0, *counts[:-1]]))

    def at(self, positions: np.ndarray) -> pa.Table:
        """The columns `file` and `row`, which counts from 0 in each file."""
        places = self.starts.searchsorted(positions, side="right") - 1
        return pa.table({"file": self.files.take(places), "row": positions - self.starts[places]})
