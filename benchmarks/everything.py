"""Time every estimator, score and command beside its fastest peer. Linux only.

    python benchmarks/everything.py                        # everything, or what an earlier run left
    python benchmarks/everything.py --again --only Parquet # time dkmeans anew, and keep the peers'
    python benchmarks/everything.py --chart docs/images/speed.png

Data and results stay in --folder. Delete results.jsonl there to start afresh.
docs/performance/overview.md describes the method.
"""

import argparse
import json
import re
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import groupby
from pathlib import Path

from suite import in_memory, interfaces, report
from suite.data import LARGE, MEDIUM, SMALL, Data
from suite.job import US, Job
from suite.measure import apart, local_cluster, measure

import dkmeans


def load(file: Path) -> report.Results:
    """A later line replaces an earlier one."""
    results: report.Results = defaultdict(dict)
    for line in file.read_text().splitlines() if file.exists() else ():
        row = json.loads(line)
        results[row["job"], row["via"], row["rows"]][row["who"]] = row
    return results


def entrants(job: Job, n_rows: int, results: report.Results) -> list[str]:
    """Above a million rows, only the peer that won there, if one finished."""
    medium = results[job.name, job.via, MEDIUM]
    if n_rows <= MEDIUM or job.every_peer or not (winner := report.fastest_peer(medium)):
        return list(job.entries)
    return [US] if "over" in medium[winner] else [US, winner]


def time_limit(found: dict[str, dict], timeout: float) -> float:
    """How long the next peer is given."""
    ours = found[US].get("seconds", timeout)
    limit = max(min(timeout, max(100 * ours, 1)), 1.5 * ours)
    if best := report.fastest_peer(found):
        # A first run is slower than the best of several, so leave it some room.
        return min(limit, 1.5 * found[best]["seconds"] + 0.1)
    return limit


def run(jobs: list[Job], results: report.Results, options: argparse.Namespace) -> Iterator[dict]:
    """Measure what `results` lacks, and add it."""

    def lacking(job: Job, n_rows: int) -> list[str]:
        found = results[job.name, job.via, n_rows]
        wanted = [US] if options.alone else entrants(job, n_rows, results)
        return [
            who
            for who in wanted
            if n_rows <= job.most_rows and (who not in found or (who == US and options.again))
        ]

    for n_rows in options.rows:
        data = Data(options.folder, n_rows)
        due = [job for job in jobs if lacking(job, n_rows)]
        for needed in (Data(options.folder, SMALL), data.sample, data) if due else ():
            apart(needed.write)
        for clustered, group in groupby(due, lambda job: job.via == interfaces.CLUSTER):
            with local_cluster() if clustered else nullcontext() as cluster:
                for job in group:
                    found = results[job.name, job.via, n_rows]
                    for attribute in job.needs:
                        getattr(data, attribute)  # Loaded once, for all the forks.
                    for who in lacking(job, n_rows):
                        limit = None if who == US else time_limit(found, options.timeout)
                        row = {"job": job.name, "via": job.via, "rows": n_rows, "who": who}
                        found[who] = row | measure(job, who, data, limit, cluster)
                        yield found[who]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--folder", type=Path, default=Path(tempfile.gettempdir()) / "dkmeans-benchmarks")
    add("--results", default="results.jsonl", help="a file in the folder")
    add("--rows", type=int, nargs="+", default=[SMALL, MEDIUM, LARGE])
    add("--only", default="", metavar="REGEX", help='to search for in "job (interface)"')
    add("--again", action="store_true", help="time dkmeans anew")
    add("--alone", action="store_true", help="time no peer")
    add("--timeout", type=float, default=10, help="seconds for a peer")
    add("--seconds", type=float, default=float("inf"), help="start no measurement after this long")
    add("--chart", type=Path, metavar="FILE.png")
    return parser.parse_args()


def main() -> None:
    options, start = parse(), time.perf_counter()
    everything = in_memory.JOBS + interfaces.JOBS
    jobs = [job for job in everything if re.search(options.only, f"{job.name} ({job.via})")]
    options.folder = options.folder.absolute()
    options.folder.mkdir(parents=True, exist_ok=True)
    file = options.folder / options.results
    results = load(file)
    dkmeans.KMeans(2).fit([[0.0], [1.0], [3.0]])  # Starts Numba once, for all the forks.
    for row in run(jobs, results, options) if options.seconds else ():
        with file.open("a") as stream:
            print(json.dumps(row), file=stream)
        print(f"{row['rows']:,} {row['job']} ({row['via']}): {row['who']}", file=sys.stderr)
        if time.perf_counter() - start > options.seconds:
            print("Out of time. The same command carries on from here.", file=sys.stderr)
            break

    races = report.races(jobs, options.rows, results)
    for n_rows, group in groupby(races, lambda race: race.n_rows):
        some = list(group)
        print(f"\n## {n_rows:,} rows\n", *report.table(some), sep="\n")
        if any(race.peer for race in some):
            print(f"\nGeometric mean: {report.mean_speed(some):.1f}x")
    print("\n## Targets\n", *report.targets(races, results), sep="\n")
    if options.chart:
        report.chart(races, options.chart)
    failed = [row for found in results.values() for row in found.values() if "error" in row]
    for row in failed:
        print(f"Failed: {row['who']} on {row['job']} ({row['via']}), {row['rows']:,} rows")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
