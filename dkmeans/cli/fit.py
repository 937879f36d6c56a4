"""`dkmeans fit`."""

import click

import dkmeans
from dkmeans.cli import files, models, preparing, profiles, summary
from dkmeans.cli import options as shared
from dkmeans.cli.running import Options, Result, on_cluster, runs


@click.command(short_help="Find k clusters.")
@shared.inputs
@click.option(
    "-k", "k", type=click.IntRange(1), required=True, metavar="K", help="How many clusters."
)
@shared.together(shared.columns, shared.id, shared.weight, preparing.options, shared.method)
@shared.together(shared.outputs, profiles.by)
@shared.together(shared.checkpoint, shared.sample_size, shared.running, shared.formats)
@runs
def fit(options: Options) -> Result:
    """Find k clusters, and print their sizes, means, inertia and silhouette.

    INPUT is a file, folder, glob or URL of a table, an array or a raster. Without --columns, every
    numeric column counts but the id and the weight.
    """
    models.check_method(options)
    preparing.check(options)
    files.check_outputs(options)
    with on_cluster(options):
        source = files.read(options, models.ALGORITHMS[options.algorithm].numeric)
        steps, rows = preparing.fit_transformers(options, source)
        steps.append(models.clusterer(options, options.k, source).fit(rows))
        model = models.finished(options, steps, source)
        files.write_model_and_labels(options, model, source)
        found = summary.evaluate(options, model, source)
        # The scores have the means too, unless they saw transformed rows or categories.
        plain = len(steps) == 1 and options.metric != "cosine" and found.means is not None
        profile = None
        if options.by or not plain:
            profile = dkmeans.describe(model, source, by=options.by, own_units=True)
        files.write_report(options, model, source, evaluation=found, profile=profile)
        result = summary.summarize(options, model, source, found, profile, means=True)
    beside = profiles.of_other_columns(profile) if options.by else Result({}, [])
    return Result(result.fields | beside.fields, result.lines + beside.lines)
