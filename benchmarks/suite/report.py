"""Results as a table, as the project's speed targets, and as a chart."""

from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from suite.data import LARGE, MEDIUM, SMALL
from suite.job import US, Job

#: Measurements by job, interface and rows, and then by library.
Results = dict[tuple[str, str, int], dict[str, dict]]


class Race(NamedTuple):
    """Our measurement beside the fastest peer's."""

    job: Job
    n_rows: int
    ours: dict
    peer: str
    theirs: dict

    @property
    def name(self) -> str:
        return f"{self.job.name} ({self.job.via})"

    @property
    def ratio(self) -> float:
        return self.theirs["seconds"] / self.ours["seconds"]

    @property
    def speed(self) -> str:
        return f"{'>' * ('over' in self.theirs)}{self.ratio:.{2 if self.ratio < 1 else 1}f}x"


def fastest_peer(found: dict[str, dict]) -> str | None:
    peers = [who for who in found if who != US and "seconds" in found[who]]
    return min(peers, key=lambda who: ("over" in found[who], found[who]["seconds"]), default=None)


def races(jobs: list[Job], sizes: list[int], results: Results) -> list[Race]:
    """One for each job and size that we have finished, with or without a peer."""
    found = []
    for n_rows in sizes:
        for job in jobs:
            measured = results.get((job.name, job.via, n_rows), {})
            if "seconds" in measured.get(US, {}):
                peer = fastest_peer(measured) or ""
                found.append(Race(job, n_rows, measured[US], peer, measured.get(peer, {})))
    return found


def _time(found: dict) -> str:
    seconds = found["seconds"]
    return ">" * ("over" in found) + (
        f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"
    )


def _megabytes(found: dict) -> str:
    return f"{found['peak'] / 1e6:.0f}" if "peak" in found else ""


def table(races: list[Race]) -> Iterator[str]:
    """Markdown, worst first."""
    rows = [["Job", "Speed", "dkmeans", "Peer", "Its time", "MB", "Its MB", "Cost"]]
    for race in sorted(races, key=lambda race: race.ratio if race.peer else float("inf")):
        ours, theirs = race.ours, race.theirs
        speed, time = (race.speed, _time(theirs)) if race.peer else ("", "")
        cost = f"{ours['cost'] / theirs['cost']:.3f}" if theirs.get("cost") else ""
        memory = _megabytes(ours), _megabytes(theirs)
        rows.append([race.name, speed, _time(ours), race.peer, time, *memory, cost])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    for row in rows:
        yield f"| {' | '.join(map(str.ljust, row, widths))} |"


def mean_speed(races: list[Race]) -> float:
    return geometric_mean(race.ratio for race in races if race.peer)


class Check(NamedTuple):
    """One job against one target."""

    name: str
    figure: str
    met: bool


def _predict_checks(races: list[Race], results: Results) -> Iterator[Check]:
    for race in races:
        found = results[race.job.name, race.job.via, race.n_rows]
        if race.job.name.startswith("KMeans.predict") and race.job.via == "NumPy":
            rivals = {who: found[who] for who in ("faiss", "scikit-learn") if who in found}
            if peer := fastest_peer(rivals):
                race = race._replace(peer=peer, theirs=found[peer])
                yield Check(f"{race.name} at {race.n_rows:,}", race.speed, race.ratio >= 3)


def targets(races: list[Race], results: Results) -> Iterator[str]:
    """For each target, how many jobs meet it, and those that do not."""
    large = [race for race in races if race.n_rows >= 100_000 and race.peer]
    medium = {race.name: race.ours for race in races if race.n_rows == MEDIUM}
    pairs = [(r, medium[r.name]) for r in races if r.n_rows == LARGE and r.name in medium]
    small = [race for race in races if race.n_rows == SMALL]
    checks = {
        "No slower than the peer from 100,000 rows up": [
            Check(f"{r.name} at {r.n_rows:,}", r.speed, r.ratio >= 1) for r in large
        ],
        "A geometric mean of 5x from 100,000 rows up": [
            Check("all jobs", f"{mean:.1f}x", mean >= 5)
            for mean in map(mean_speed, [large] * bool(large))
        ],
        "predict at 3x scikit-learn and faiss": list(_predict_checks(large, results)),
        "predict on one row no slower than scikit-learn": [
            Check(r.name, r.speed, r.ratio >= 1) for r in small if "one row" in r.name and r.peer
        ],
        "A warm fit of 1,000 rows under 10 ms": [
            Check(r.name, _time(r.ours), r.ours["seconds"] < 0.01)
            for r in small
            if ".fit" in r.name
        ],
        "Ten times the rows in at most 11x the time": [
            Check(r.name, f"{growth:.1f}x", growth <= 11)
            for r, before in pairs
            for growth in [r.ours["seconds"] / before["seconds"]]
        ],
        "Ten times the rows in the same memory, within 10%, when streamed": [
            Check(r.name, f"{_megabytes(before)} to {_megabytes(r.ours)} MB", growth <= 1.1)
            for r, before in pairs
            for growth in [r.ours["peak"] / max(before["peak"], 1)]
            if r.job.streamed
        ],
    }
    for target, found in checks.items():
        if found:
            yield f"- {target}: met by {sum(check.met for check in found)} of {len(found)}"
        for check in found:
            if not check.met or len(found) <= 4:
                yield f"  - {check.name}: {check.figure}{'' if check.met else ', short'}"


def chart(races: list[Race], path: Path) -> None:
    """A bar for every job at a million rows."""
    from matplotlib.figure import Figure
    from PIL import Image

    shown = sorted((r for r in races if r.n_rows == MEDIUM and r.peer), key=lambda r: -r.ratio)
    half = -(-len(shown) // 2)
    figure = Figure((9.6, 0.7 + 0.16 * half), layout="constrained")
    for ax, some in zip(figure.subplots(1, 2), (shown[:half], shown[half:]), strict=True):
        colors = ["#2b6cb0" if race.ratio >= 1 else "#c05621" for race in some]
        ax.barh(range(len(some)), [race.ratio - 1 for race in some], 0.7, left=1, color=colors)
        for place, race in enumerate(some):
            label = f" {race.speed} {race.peer}"
            ax.text(max(race.ratio, 1), place, label, va="center", size=7.5)
        names = [race.name.removesuffix(" (NumPy)") for race in some]
        ax.set_yticks(range(len(some)), names, size=7.5)
        ax.set(xscale="log", ylim=(half - 0.4, -0.6))
        ax.set_xticks([1, 10, 100], ["1x", "10x", "100x"], size=7.5)
        ax.set_xlim(min(shown[-1].ratio, 1) * 0.9, shown[0].ratio * 10)
        ax.tick_params(which="both", length=0)
        ax.axvline(1, color="black", linewidth=0.6)
        ax.spines[:].set_visible(False)
    figure.suptitle(
        f"Speed over the fastest peer on a million rows: geometric mean {mean_speed(shown):.1f}x",
        size=10,
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
    Image.open(path).convert("RGB").quantize(32).save(path, optimize=True)
