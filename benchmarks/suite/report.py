"""Results as Markdown tables, and as a chart."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import geometric_mean

from suite.job import FIT, LABEL, READ, SCORE, US

#: The measurements of one job at one size, by library.
Entrants = dict[str, dict]
#: By a job's title and its rows.
Results = dict[tuple[str, int], Entrants]

#: A peer whose cost is at most this many times ours is of equal quality.
EQUAL = 1.01
#: A job with rows of its own counts with the largest of these sizes that it reaches.
SIZES = (1_000, 100_000, 1_000_000, 10_000_000)


def load(file: Path, avx2: bool) -> Results:
    """A later line replaces an earlier one."""
    results: Results = defaultdict(dict)
    for row in map(json.loads, file.read_text().splitlines() if file.exists() else ()):
        if row["avx2"] == avx2:
            results[f"{row['family']}: {row['job']}", row["rows"]][row["who"]] = row
    return results


def _peers(found: Entrants) -> list[dict]:
    timed = [row for who, row in found.items() if who != US and "seconds" in row]
    return timed if "seconds" in found.get(US, {}) else []


def fastest(found: Entrants) -> dict | None:
    return min(_peers(found), key=lambda row: row["seconds"], default=None)


def rival(found: Entrants) -> dict | None:
    """The fastest peer of equal quality, as one that was stopped may be. None if all are worse."""
    equal = [p for p in _peers(found) if p.get("cost", 0) <= EQUAL * found[US].get("cost", 0)]
    return min(equal, key=lambda row: row["seconds"], default=None)


def counted(found: Entrants) -> dict | None:
    """The rival, or failing that the peer that came nearest in quality."""
    return rival(found) or min(_peers(found), key=lambda row: row["cost"], default=None)


def ratio(found: Entrants, choose=counted) -> float:
    return choose(found)["seconds"] / found[US]["seconds"]


def _speed(found: Entrants, choose=counted) -> str:
    if not (peer := choose(found)):
        return ""
    times = ratio(found, choose)
    return f"{'>' * ('over' in peer)}{times:.{2 if times < 2 else 1}f}x {peer['who']}"


def cell(row: dict, ours: dict | None = None) -> str:
    """A time, with the cost beside it: ours as it is, and a peer's over ours."""
    if "error" in row:
        return "failed"
    seconds = row["seconds"]
    parts = [
        ">" * ("over" in row) + (f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms")
    ]
    if "cost" in row:
        base = row is not ours and ours and ours.get("cost")
        parts.append(f"{row['cost'] / base:.3f}" if base else f"{row['cost']:.4g}")
    return " / ".join(parts) + (f", {row['note']}" if "note" in row else "")


def _table(rows: list[dict[str, str]]) -> Iterator[str]:
    names = [name for name in {n: 0 for row in rows for n in row} if any(r.get(name) for r in rows)]
    for cells in names, ["---"] * len(names), *([r.get(name, "") for name in names] for r in rows):
        yield "| " + " | ".join(text.replace("|", r"\|") for text in cells) + " |"


def _line(found: Entrants, peers: Iterable[str]) -> dict[str, str]:
    ours, peer = found[US], counted(found)
    line = {"Job": ours["job"], "Rows": f"{ours['rows']:,}", US: cell(ours)}
    line |= {who: cell(found[who], ours) if who in found else "" for who in peers}
    line["Speed"] = _speed(found)
    line["At any quality"] = _speed(found, fastest) if fastest(found) is not peer else ""
    if ours["family"] == "two against one" and peer and "over" not in peer:
        line["Serial share"] = f"{2 / ratio(found) - 1:.0%}"  # Amdahl's law, for two.
    for name, row in ("MB", ours), ("Peer's MB", peer or {}):
        line[name] = f"{row['peak'] / 1e6:.0f}" if "peak" in row else ""
    return line


def _raced(results: Results, size: int, kind: str) -> list[Entrants]:
    def size_of(n_rows: int) -> int:
        return max((size for size in SIZES if size <= n_rows), default=0)

    return [
        found
        for (_, n_rows), found in results.items()
        if size_of(n_rows) == size and _peers(found) and found[US]["kind"] == kind
    ]


def _means(results: Results) -> list[dict[str, str]]:
    columns = {kind: (kind, counted) for kind in (FIT, LABEL, SCORE, READ)}
    columns = {FIT: columns[FIT], f"{FIT}, at any quality": (FIT, fastest)} | columns
    lines = []
    for size in SIZES:
        line = {
            name.capitalize(): f"{geometric_mean(ratio(f, choose) for f in races):.1f}x ({len(races)})"
            for name, (kind, choose) in columns.items()
            if (races := _raced(results, size, kind))
        }
        lines += [{"Rows, from": f"{size:,}"} | line] if line else []
    return lines


def page(results: Results) -> str:
    rows = [row for found in results.values() for row in found.values()]
    machines = sorted({row["machine"] + ", held to AVX2" * row["avx2"] for row in rows})
    lines = [
        "# Results\n",
        f"Written by `python benchmarks/run.py --report --docs docs`. Measured on {'; '.join(machines)}.",
        "A fit's cell has its time and then its inertia: ours as it is, and a peer's over ours.",
        "[The overview](overview.md) gives the method.",
    ]
    if means := _means(results):
        lines += ["\n## Geometric means of speed, and how many jobs\n", *_table(means)]
    for family in dict.fromkeys(row["family"] for row in rows):
        races = [results[key] for key in sorted(results) if key[0].startswith(f"{family}: ")]
        peers = dict.fromkeys(who for found in races for who in found if who != US)
        lines += [f"\n## {family[0].upper()}{family[1:]}\n"]
        lines += _table([_line(found, peers) for found in races if US in found])
    if failed := [row for row in rows if "error" in row]:
        lines += ["\n## Failed\n", *(f"- {r['who']}, {r['job']}: {r['error']}" for r in failed)]
    return "\n".join(lines) + "\n"


def chart(results: Results, path: Path, size: int = 1_000_000) -> None:
    """A bar for every job of one size, by kind."""
    from matplotlib.figure import Figure
    from PIL import Image

    kinds = {kind: races for kind in (FIT, LABEL, SCORE) if (races := _raced(results, size, kind))}
    if not kinds:
        return
    counts = list(map(len, kinds.values()))
    figure = Figure((8, 0.5 * len(kinds) + 0.17 * sum(counts)), layout="constrained")
    axes = figure.subplots(len(kinds), sharex=True, squeeze=False, height_ratios=counts)[:, 0]
    for ax, (kind, races) in zip(axes, kinds.items(), strict=True):
        races = sorted(races, key=ratio)
        speeds, places = list(map(ratio, races)), range(len(races))
        colors = ["#2b6cb0" if speed >= 1 else "#c05621" for speed in speeds]
        ax.barh(places, [speed - 1 for speed in speeds], 0.7, left=1, color=colors)
        for place, found in enumerate(races):
            ax.text(max(ratio(found), 1), place, f" {_speed(found)}", va="center", size=7.5)
        ax.set_yticks(places, [f"{f[US]['family']}: {f[US]['job']}" for f in races], size=7.5)
        ax.set(xscale="log", ylim=(-0.6, len(races) - 0.4))
        ax.set_xticks([1, 10, 100], ["1x", "10x", "100x"], size=7.5)
        mean = f"geometric mean {geometric_mean(speeds):.1f}x"
        ax.set_title(f"{kind.capitalize()}, {size:,} rows: {mean}", size=9, loc="left")
        ax.tick_params(which="both", length=0)
        ax.spines[:].set_visible(False)
    figure.savefig(path, dpi=110)
    Image.open(path).convert("RGB").quantize(32).save(path, optimize=True)
