"""A model's sizes and scores, for people and as JSON."""

from typing import Any

import dkmeans
from dkmeans.cli import models
from dkmeans.cli.running import Options, Result
from dkmeans.cli.text import facts, table
from dkmeans.formatting import score_lines

_MOST_COLUMNS, _MOST_CLUSTERS = 8, 100


def evaluate(options: Options, model: Any, source: Any) -> Any:
    return dkmeans.evaluate(
        model,
        source,
        sample_size="auto" if options.sample_size is None else options.sample_size,
        random_state=options.seed,
        verbose=options.progress,
    )


def summarize(options: Options, model: Any, source: Any, found: Any, means: Any = None) -> Result:
    """`means`, if given, are in the input's units."""
    *transformers, last = models.steps_of(model)
    names, steps = models.column_names(options, source), [type(t).__name__ for t in transformers]
    silhouette, sizes = found.silhouette, found.sizes
    widths = silhouette and silhouette.per_cluster.reindex(sizes.index)
    fields = {
        "algorithm": type(last).__name__,
        "transforms": steps,
        "k": len(sizes),
        "n_rows": found.n_rows,
        "n_skipped": found.n_skipped,
        "columns": names,
        "left_out": source.left_out,
        "sizes": sizes,
        "inertia": found.inertia,
        "silhouette": silhouette and silhouette.score,
        "silhouette_interval": silhouette and [silhouette.low, silhouette.high],
        "cluster_silhouettes": widths,
        "calinski_harabasz": found.calinski_harabasz,
        "davies_bouldin": found.davies_bouldin,
    }
    heads = ["cluster", "size", "share"]
    columns = [sizes.index, sizes, [f"{share:.1%}" for share in sizes / sizes.sum()]]
    notes = [f"Scores are measured after {' and '.join(steps)}."] if steps else []
    if silhouette is not None:
        heads.append("silhouette")
        columns.append(widths.map("{:.3f}".format, na_action="ignore"))
    if means is not None:
        fields |= {"means": means, "centers": models.input_centers(model, means)}
        heads += [str(name) if source.names else f"[{name}]" for name in names[:_MOST_COLUMNS]]
        columns += list(means.T[:_MOST_COLUMNS])
        if steps:
            fields["transformed_centers"] = models.fitted_centers(last)
            notes.append("Means are in the input's units.")
        if len(names) > _MOST_COLUMNS:
            notes.append(f"--json has all {len(names):,} columns.")
    if len(sizes) > _MOST_CLUSTERS:
        notes.append(f"--json has all {len(sizes):,} clusters.")
    lines = table(heads, list(zip(*columns, strict=True))[:_MOST_CLUSTERS])
    lines += ["", *facts(score_lines(found))]
    return Result(fields, [*lines, "", " ".join(notes)] if notes else lines)
