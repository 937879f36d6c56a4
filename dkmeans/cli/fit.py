"""`dkmeans fit`."""

import click

from dkmeans.cli import files, models, summary
from dkmeans.cli import options as shared
from dkmeans.cli.running import Options, Result, on_cluster, runs


@click.command(short_help="Find k clusters.")
@shared.inputs
@click.option(
    "-k", "k", type=click.IntRange(1), required=True, metavar="K", help="How many clusters."
)
@shared.together(shared.columns, shared.id, shared.weight, shared.method, shared.outputs)
@shared.together(shared.checkpoint, shared.sample_size, shared.running, shared.formats)
@runs
def fit(options: Options) -> Result:
    """Find k clusters, and print their sizes, centres, inertia and silhouette.

    INPUT is a file, folder, glob or URL of Parquet, CSV, Zarr or .npy data. Without --columns, every
    numeric column counts but the id and the weight.
    """
    models.check_method(options)
    files.check_outputs(options)
    with on_cluster(options):
        source = files.read(options, models.ALGORITHMS[options.algorithm].numeric)
        steps, rows = models.fit_transformers(options, source)
        steps.append(models.clusterer(options, options.k, source).fit(rows))
        model = models.finished(options, steps, source)
        files.write_model_and_labels(options, model, source)
        found = summary.evaluate(options, model, source)
        files.write_report(options, model, source, evaluation=found)
        return summary.summarize(options, model, source, found, models.input_centers(model, source))
