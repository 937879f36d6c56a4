"""Values and scores as people read them, on a terminal and in a report."""

import math
from numbers import Integral, Real
from typing import Any


def printable(value: Any) -> str:
    r"""`value` as one line of text, with control characters spelt out.

    >>> printable("red\x1b[31m")
    'red\\x1b[31m'
    """
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


def written(value: Any, longest: int = 200) -> str:
    """A number to four digits or its whole part, other values as text, and "-" for none.

    >>> [written(value) for value in (1234567, 12345.6, 0.012345, 2.0, float("nan"), "007")]
    ['1,234,567', '12,346', '0.01235', '2', '-', '007']
    """
    if value is None or (isinstance(value, Real) and math.isnan(value)):
        return "-"
    if isinstance(value, Integral) and not isinstance(value, bool):
        return f"{int(value):,}"
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value) + 0.0
        return f"{number:,.0f}" if 999.5 <= abs(number) < 1e15 else f"{number:.4g}"
    text = printable(str(value)[: longest + 1])
    return text if len(text) <= longest else text[: longest - 3] + "..."


def score_lines(found: Any) -> list[tuple[str, str]]:
    """The name and value of each figure that an `Evaluation` has."""
    skipped = f" ({found.n_skipped:,} skipped)" if found.n_skipped else ""
    lines = [("Rows", f"{found.n_rows:,}{skipped}"), ("Inertia", written(found.inertia))]
    if (silhouette := found.silhouette) is not None:
        how = (
            "exact"
            if silhouette.n_scored == silhouette.n_rows
            else f"95% interval {silhouette.low:.3f} to {silhouette.high:.3f}, "
            f"from {silhouette.n_scored:,} rows"
        )
        lines += [
            ("Silhouette", f"{silhouette.score:.3f} ({how})"),
            ("Calinski-Harabasz", written(found.calinski_harabasz)),
            ("Davies-Bouldin", written(found.davies_bouldin)),
        ]
    return lines
