"""Race dkmeans against its peers, and report. Linux only, with the `bench` extra.

    python benchmarks/run.py --quick                  # some jobs of every family
    python benchmarks/run.py --list                   # the names that --only searches
    python benchmarks/run.py --only Parquet --again   # time dkmeans anew, and keep the peers' times
    python benchmarks/run.py rows.npy:256 --only "^(default fit|exact Lloyd)"   # your rows, k = 256
    python benchmarks/run.py --report --docs docs     # measure nothing: write the page and the chart

A run adds to its results file, and skips what is there. docs/performance/overview.md has the method.
"""

import argparse
import json
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import groupby
from pathlib import Path

# Workers import this file again, and libraries read the environment once, so the rest comes later.
from suite import report
from suite.job import CLUSTER, US, Job

#: Holds Numba, OpenBLAS, MKL and faiss to AVX2 on a wider CPU.
AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+bmi,+bmi2,+lzcnt,+popcnt",
    "OPENBLAS_CORETYPE": "Haswell",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "FAISS_OPT_LEVEL": "AVX2",
    "FAISS_SIMD_LEVEL": "AVX2",
}


def chosen_jobs(options: argparse.Namespace) -> list[Job]:
    from suite import data, estimators, formats, interfaces, quality, scale

    if options.workloads:
        files = map(data.from_file, options.workloads)
        jobs = [job for w in files for job in (*estimators.on(w), estimators.duplicates(w))]
    else:
        jobs = [*estimators.JOBS, *interfaces.JOBS, *formats.JOBS, *scale.JOBS]
        jobs += quality.jobs(options.data)
    return [
        job
        for job in jobs
        if re.search(options.only, job.title)
        and not (options.skip and re.search(options.skip, job.title))
        and (job.quick or not options.quick)
    ]


def time_limit(job: Job, found: report.Entrants, timeout: float) -> float:
    """How long the next peer is given."""
    limit = max(timeout, 1.5 * found[US].get("seconds", 0))
    rival = report.rival(found)
    if job.every_peer or not rival or "over" in rival:
        return limit
    return min(limit, 1.5 * rival["seconds"] + 0.1)  # A first run is slower than the best of many.


def race(jobs: list[Job], results: report.Results, options: argparse.Namespace) -> Iterator[dict]:
    """Measure what `results` lacks, one size after another."""
    from suite.data import Data
    from suite.measure import machine, measure, shared_cluster

    def lacking(job: Job, n_rows: int) -> list[str]:
        found = results[job.title, n_rows]
        wanted = [who for who in job.entries if who == US or re.search(options.peers, who)]
        return [
            who
            for who in wanted
            if "seconds" not in found.get(who, {}) or (who == US and options.again)
        ]

    due = {(job.title, job.size(n)): job for n in options.rows for job in jobs}
    due = [(job, n_rows) for (_, n_rows), job in due.items() if lacking(job, n_rows)]
    about = {"machine": machine(), "avx2": options.avx2}
    for clustered, group in groupby(due, lambda pair: pair[0].via == CLUSTER):
        with shared_cluster() if clustered else nullcontext() as cluster:
            for job, n_rows in group:
                found, data = results[job.title, n_rows], Data(options.folder, n_rows)
                for who in lacking(job, n_rows):
                    limit = None if who == US else time_limit(job, found, options.timeout)
                    row = {"family": job.family, "job": job.label, "kind": job.kind, "rows": n_rows}
                    found[who] = row | {"who": who} | measure(job, who, data, limit, cluster)
                    yield found[who] | about


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("workloads", nargs="*", metavar="FILE.npy:K", help="in place of the suite's own rows")
    add("--rows", type=int, nargs="+", help="sizes: 100,000 and 1,000,000, or all rows of a file")
    add("--only", default="", metavar="REGEX", help="jobs to run")
    add("--skip", default="", metavar="REGEX", help="jobs to leave out")
    add("--quick", action="store_true", help="some jobs of every family")
    add("--peers", default="", metavar="REGEX", help='peers to run, or "none"')
    add("--timeout", type=float, default=10, help="seconds for a peer (10), or 1.5 times our time")
    add("--seconds", type=float, default=float("inf"), help="start no measurement after this long")
    add("--again", action="store_true", help="time dkmeans anew")
    add("--avx2", action="store_true", help="hold all sides to AVX2; such results are kept apart")
    add("--data", type=Path, help="a folder of public sets: see suite/quality.py")
    add("--folder", type=Path, default=Path(tempfile.gettempdir()) / "dkmeans-benchmarks")
    add("--results", default="results.jsonl", help="a path, or a name in --folder beside the rows")
    add("--list", action="store_true", help="only name the chosen jobs")
    add("--report", action="store_true", help="only report the results so far")
    add("--docs", type=Path, help="write performance/results.md and images/speed.png here")
    options = parser.parse_args()
    options.rows = options.rows or ([sys.maxsize] if options.workloads else [100_000, 1_000_000])
    options.folder = options.folder.absolute()
    return options


def main() -> None:
    options, start = parse(), time.perf_counter()
    os.environ.update(AVX2 if options.avx2 else {})
    file = options.folder / options.results
    jobs = [] if options.report else chosen_jobs(options)
    if options.list:
        return print(*(job.title for job in jobs), sep="\n")
    if not (jobs or options.report):
        sys.exit("No job matches. --list names them.")
    file.parent.mkdir(parents=True, exist_ok=True)
    for row in race(jobs, report.load(file, options.avx2), options) if jobs else ():
        with file.open("a") as stream:
            print(json.dumps(row), file=stream)
        elapsed = time.perf_counter() - start
        line = f"{row['rows']:,} {row['family']}: {row['job']}: {row['who']} {report.cell(row)}"
        print(f"{elapsed:4.0f} s  {line}", file=sys.stderr)
        if elapsed > options.seconds:
            print("Out of time. The same command carries on from here.", file=sys.stderr)
            break
    results = report.load(file, options.avx2)
    titles = {job.title for job in jobs}
    shown = {key: found for key, found in results.items() if options.report or key[0] in titles}
    print(report.page(shown))
    if options.docs:
        page = options.docs / "performance" / "results.md"
        page.write_text(report.page(results), encoding="utf-8")
        report.chart(results, options.docs / "images" / "speed.png")
    sys.exit(any("error" in row for found in shown.values() for row in found.values()))


if __name__ == "__main__":
    main()
