"""What a job is."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

US, SK = "dkmeans", "scikit-learn"
CLUSTER, COMMAND = "LocalCluster", "command line"
#: The kinds of job. Each has a geometric mean of its own, so that cheap ones lift no other.
FIT, LABEL, SCORE, READ = "fits", "labelling", "scores and analysis", "reading"


class Job(NamedTuple):
    family: str  # its table in the report
    name: str
    #: By library, ours first. Each takes the `Data`, does what is not timed, such as fitting a
    #: model to apply, and returns the call that is.
    entries: dict[str, Callable[[Any], Callable[[], Any]]]
    kind: str = ""  # none, for a job that counts in no mean
    via: str = ""  # the interface, if not NumPy
    cost: Callable[[Any, Any], float] | None = None  # of the data and a result; lower is better
    note: Callable[[Any, Any], str] | None = None  # any other figure of them
    least_rows: int = 0
    most_rows: int = sys.maxsize
    quick: bool = False
    every_peer: bool = False  # let a peer finish even if another has beaten it
    once: bool = False  # no warm-up and no repeat

    @property
    def label(self) -> str:
        return f"{self.name} ({self.via})" if self.via else self.name

    @property
    def title(self) -> str:
        return f"{self.family}: {self.label}"

    def size(self, n_rows: int) -> int:
        return min(max(n_rows, self.least_rows), self.most_rows)


def only_at(n_rows: int) -> dict[str, int]:
    return {"least_rows": n_rows, "most_rows": n_rows}
