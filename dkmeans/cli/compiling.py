"""`dkmeans compile`."""

import click

import dkmeans
from dkmeans.cli import options as shared
from dkmeans.cli.running import Options, Result, on_cluster, runs


@click.command("compile", short_help="Compile the kernels ahead of the first job.")
@click.option(
    "--all",
    "everything",
    is_flag=True,
    help="Also for the other algorithms, sparse rows and thousands of clusters.",
)
@shared.running
@runs
def compile_kernels(options: Options) -> Result:
    """Compile the kernels of k-means for this CPU, and with --cluster for each worker's.

    They are kept beside the package, or in NUMBA_CACHE_DIR. Run it as the user who will run the jobs.
    """
    with on_cluster(options):
        dkmeans.compile_kernels(options.everything)
    return Result({"all": options.everything}, ["The kernels are compiled."])
