"""What `read` returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dkmeans.engine.blocks import Blocks
from dkmeans.inputs.files.paths import File


@dataclass(frozen=True, repr=False)
class Source(Blocks):
    """`Blocks` that remember where they came from."""

    id_names: Sequence[Any] = ()  # the columns of the extra "id"
    kept_names: Sequence[Any] = ()  # the columns of the extra "kept"
    files: Sequence[File] = ()
    id_files: Sequence[File] = ()  # where the ids of an array came from
    file_rows: Sequence[tuple[File, int]] = ()  # each file that gave rows, with how many

    @classmethod
    def described(cls, blocks: Blocks, **facts: Any) -> "Source":
        return cls(**vars(blocks) | facts)

    @property
    def id_name(self) -> Any:
        """The name of the id column, or None unless there is just one."""
        return self.id_names[0] if len(self.id_names) == 1 else None
