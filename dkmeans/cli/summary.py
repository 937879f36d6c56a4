"""A model's sizes and scores, for people and as JSON."""

from typing import Any

import dkmeans
from dkmeans.cli import models
from dkmeans.cli.running import Options, Result
from dkmeans.cli.text import MOST_CLUSTERS, MOST_COLUMNS, facts, log, table, with_flags
from dkmeans.formatting import printable, score_lines


def evaluate(options: Options, model: Any, source: Any) -> Any:
    return dkmeans.evaluate(
        model,
        source,
        sample_size="auto" if options.sample_size is None else options.sample_size,
        random_state=options.seed,
        verbose=options.progress,
    )


def summarize(
    options: Options,
    model: Any,
    source: Any,
    found: Any,
    profile: Any = None,
    means: bool = False,
    then: bool = False,
) -> Result:
    """The `means` come from `profile`, which a model needs unless `found` saw the input itself.

    With `then`, each cluster's share in the model's own fit is shown too.
    """
    from dkmeans.analysis.advice import dominant_in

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
    if then:
        fields["training_shares"] = found.training_shares
        heads.append("in training")
        columns.append([f"{share:.1%}" for share in found.training_shares])
    if silhouette is not None:
        heads.append("silhouette")
        columns.append(widths.map("{:.3f}".format, na_action="ignore"))
    if means:
        values = found.means if profile is None else models.means_in(profile, len(sizes))
        fields |= {"means": values, "centers": models.input_centers(model, values)}
        shown = _most_telling(values, found, profile)
        heads += [str(names[place]) if source.names else f"[{names[place]}]" for place in shown]
        columns += list(values.T[shown])
        if advice := dominant_in(model, found.variances, profile):
            fields["warning"] = with_flags(advice)
            if options.json:
                log(f"Warning: {fields['warning']}")
        if steps:
            fields["transformed_centers"] = models.fitted_centers(last)
            notes.append("Means are in the input's units.")
        if len(names) > MOST_COLUMNS:
            notes.append(
                f"The clusters differ most in these columns. --json has all {len(names):,}."
            )
    if len(sizes) > MOST_CLUSTERS:
        notes.append(f"--json has all {len(sizes):,} clusters.")
    lines = table(heads, list(zip(*columns, strict=True))[:MOST_CLUSTERS])
    lines += ["", *facts(score_lines(found))]
    lines += ["", " ".join(notes)] if notes else []
    lines += ["", f"Warning: {printable(fields['warning'])}"] if "warning" in fields else []
    return Result(fields, lines)


def _most_telling(means: Any, found: Any, profile: Any) -> list[int]:
    """The places of the columns to print: any categories, then those that the clusters explain best."""
    import numpy as np

    if profile is None:
        variances = found.variances
    else:
        moments = profile.attrs["moments"]
        variances = np.array(
            [moments.get(name, (0, np.nan))[1] ** 2 for name in profile.attrs["columns"]]
        )
    numeric, used = ~np.isnan(variances), found.sizes.to_numpy() > 0
    values, shares = (
        means[used][:, numeric].astype(float),
        found.sizes[used].to_numpy() / found.sizes.sum(),
    )
    explained = np.full(len(variances), np.inf)
    between = np.nansum(shares[:, None] * (values - shares @ np.nan_to_num(values)) ** 2, axis=0)
    explained[numeric] = between / np.where(variances[numeric] > 0, variances[numeric], np.inf)
    return sorted(np.argsort(-explained, kind="stable")[:MOST_COLUMNS].tolist())
