"""The commands that pick rows: `dedup` and `sample`."""

from typing import Any

import click

import dkmeans
from dkmeans.cli import files, models
from dkmeans.cli import options as shared
from dkmeans.cli.apply import read_for
from dkmeans.cli.running import Options, Result, on_cluster, runs
from dkmeans.cli.text import MOST_CLUSTERS, facts, log, table

_out = shared.together(
    click.option(
        "-o",
        "--out",
        metavar="OUT",
        required=True,
        help="Write the rows, with all their columns, to .parquet, .csv, .csv.gz or a folder/.",
    ),
    shared.id,
    shared.overwrite,
    shared.escape_formulas,
)


def _writing(options: Options) -> dict[str, Any]:
    return {
        "escape_formulas": options.escape_formulas,
        "overwrite": options.overwrite,
        "verbose": options.progress,
    }


@click.command(short_help="Write the rows that repeat no earlier one.")
@shared.model_and_input
@click.option(
    "--min-similarity",
    type=click.FloatRange(0, 1, min_open=True),
    default=0.95,
    metavar="S",
    help="The cosine from which a row is a duplicate.  [default: 0.95]",
)
@shared.together(_out, shared.reading)
@runs
def dedup(options: Options) -> Result:
    """Write each row that has no earlier row at a cosine of --min-similarity or more.

    The model brings its columns, their scaling and its rule for missing values. Duplicates are
    found within its clusters and across their borders alike.
    """
    files.check_outputs(options)
    model = models.load(options)
    with on_cluster(options):
        n_kept, n_duplicates = dkmeans.write_deduplicated(
            model,
            read_for(options, model, whole=True),
            options.out,
            options.min_similarity,
            **_writing(options),
        )
    log(f"Wrote {n_kept:,} rows to {options.out}")
    n_rows = n_kept + n_duplicates
    lines = [
        ("Rows", f"{n_rows:,}"),
        ("Duplicates", f"{n_duplicates:,} ({n_duplicates / n_rows:.1%})"),
        ("Kept", f"{n_kept:,}"),
    ]
    fields = {"n_rows": n_rows, "n_duplicates": n_duplicates, "n_kept": n_kept, "out": options.out}
    return Result(fields, facts(lines))


@click.command(short_help="Write equally many rows from each cluster.")
@shared.model_and_input
@click.option(
    "-n", "--n", type=click.IntRange(1), required=True, metavar="N", help="How many rows."
)
@shared.together(shared.seed, _out, shared.reading)
@runs
def sample(options: Options) -> Result:
    """Write N random rows with their clusters: equally many from each, and small clusters whole."""
    files.check_outputs(options)
    model = models.load(options)
    with on_cluster(options):
        source = read_for(options, model, whole=True)
        sizes = dkmeans.write_sample(
            model, source, options.out, options.n, options.seed, **_writing(options)
        )
    log(f"Wrote {options.n:,} rows to {options.out}")
    lines = table(["cluster", "rows"], enumerate(sizes[:MOST_CLUSTERS]))
    if len(sizes) > MOST_CLUSTERS:
        lines += ["", f"--json has all {len(sizes):,} clusters."]
    return Result({"n_kept": options.n, "sizes": sizes, "out": options.out}, lines)
