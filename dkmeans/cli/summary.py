"""A model's sizes and scores, for people and as JSON."""

from typing import Any

from dkmeans.cli import models
from dkmeans.cli.files import column_names
from dkmeans.cli.running import Options, Result
from dkmeans.cli.text import facts, table
from dkmeans.wording import score_lines

_MOST_COLUMNS, _MOST_CLUSTERS = 8, 100


def evaluate(options: Options, model: Any, source: Any) -> Any:
    from dkmeans.analysis import evaluation

    return evaluation.evaluate(
        model,
        source,
        sample_size="auto" if options.sample_size is None else options.sample_size,
        random_state=options.seed,
        verbose=options.progress,
    )


def summarize(options: Options, model: Any, source: Any, found: Any) -> Result:
    *transformers, last = models.steps_of(model)
    names, centers = column_names(options, source), models.input_centers(model)
    silhouette, sizes = found.silhouette, found.sizes
    widths = None if silhouette is None else silhouette.per_cluster.reindex(sizes.index)
    steps = [type(step).__name__ for step in transformers]
    fields = {
        "algorithm": type(last).__name__,
        "k": len(sizes),
        "n_rows": found.n_rows,
        "n_skipped": found.n_skipped,
        "columns": names,
        "left_out": source.left_out,
        "sizes": sizes,
        "centers": centers,
        "transforms": steps,
        **({"transformed_centers": models.fitted_centers(last)} if steps else {}),
        "inertia": found.inertia,
        "silhouette": silhouette and silhouette.score,
        "silhouette_interval": silhouette and [silhouette.low, silhouette.high],
        "cluster_silhouettes": widths,
        "calinski_harabasz": found.calinski_harabasz,
        "davies_bouldin": found.davies_bouldin,
    }

    columns = {
        "cluster": sizes.index,
        "size": sizes,
        "share": [f"{share:.1%}" for share in sizes / sizes.sum()],
        **({} if widths is None else {"silhouette": [f"{w:.3f}" for w in widths.fillna(0)]}),
    }
    shown = [str(name) if source.names else f"[{name}]" for name in names[:_MOST_COLUMNS]]
    rows = zip(*columns.values(), *centers.T[: len(shown)], strict=True)
    lines = table([*columns, *shown], list(rows)[:_MOST_CLUSTERS])
    notes = []
    if len(names) > _MOST_COLUMNS or len(sizes) > _MOST_CLUSTERS:
        notes.append(f"--json has all {len(sizes):,} centres in all {len(names):,} columns.")
    if steps:
        notes.append(f"Centres are in the input's units. Scores are after {' and '.join(steps)}.")
    return Result(
        fields, [*lines, "", *facts(score_lines(found)), *([""] if notes else []), *notes]
    )
