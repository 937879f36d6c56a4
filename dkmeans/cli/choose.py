"""`dkmeans choose-k`."""

import os
import re
from typing import Any

import click

import dkmeans
from dkmeans.cli import files, models, preparing, profiles
from dkmeans.cli import options as shared
from dkmeans.cli.running import Options, Result, on_cluster, runs
from dkmeans.cli.text import table, with_flags
from dkmeans.formatting import printable

MOST_KS = 1000


def _ks(text: str) -> list[int]:
    ks: set[int] = set()
    for part in text.split(","):
        if not (found := re.fullmatch(r"\s*(\d+)(?:[:-](\d+)(?::([1-9]\d*))?)?\s*", part)):
            raise ValueError("write a range such as 2:20 or 10:100:10, or a list such as 3,5,8.")
        first, last, step = int(found[1]), int(found[2] or found[1]), int(found[3] or 1)
        if not 1 <= first <= last:
            raise ValueError("k starts at 1, and a range must rise.")
        ks.update(range(first, last + 1, step)[: MOST_KS + 1])
    if len(ks) > MOST_KS:
        raise ValueError(f"that is more than {MOST_KS:,} fits. Add a step, as in 10:2000:100.")
    return sorted(ks)


@click.command("choose-k", short_help="Compare values of k, and recommend one.")
@shared.inputs
@click.option(
    "-k",
    "ks",
    type=_ks,
    default="2:10",
    metavar="RANGE",
    help="2:20 (both ends count), 10:100:10 or 3,5,8.  [default: 2:10]",
)
@shared.together(shared.columns, shared.id, shared.weight, preparing.options, shared.method)
@shared.together(shared.outputs, profiles.by)
@shared.together(shared.checkpoint, shared.running, shared.formats)
@runs
def choose_k(options: Options) -> Result:
    """Fit and score each k, and recommend one. Outputs are those of the recommended fit.

    With kmeans, all fits share their reads. Other algorithms fit one k after another.
    """
    models.check_method(options)
    preparing.check(options)
    if options.by and options.report is None:
        raise click.UsageError("--by adds columns to the report here. Give --report too.")
    numeric = models.ALGORITHMS[options.algorithm].numeric
    wanted = any(path is not None for path in (options.model, options.labels, options.report))
    if wanted and not numeric:
        raise click.UsageError(
            f"--algorithm {options.algorithm} has no score by which to pick k. Leave the outputs out, "
            "look for the k past which the inertia falls slowly, and give that to dkmeans fit."
        )
    files.check_outputs(options)
    best_k: int | None
    with on_cluster(options):
        source = files.read(options, numeric)
        steps, rows = preparing.fit_transformers(options, source)
        if options.algorithm == "kmeans":
            settings = models.given(
                metric=options.metric, missing=options.missing, checkpoint=options.checkpoint
            )
            # Its advice names the input's columns.
            if steps and options.pca is None and source.names is not None:
                rows = rows.renamed(list(steps[-1].get_feature_names_out()))
            choice = dkmeans.choose_k(
                rows, options.ks, options.seed, verbose=int(options.progress), **settings
            )
            scores, fits, best_k, reason = (
                choice.table,
                choice.models,
                choice.best_k,
                with_flags(choice.reason),
            )
        else:
            choice, (scores, fits) = None, _one_by_one(options, source, rows)
            best_k, reason = _best(scores, fits, source.n_rows)
        advice = _dominant_column(options, steps, fits[options.ks[0]], source)
        if wanted:
            if best_k is None:
                raise ValueError(f"{reason} Nothing was written.")
            model = models.finished(options, [*steps, fits[best_k]], source)
            files.write_model_and_labels(options, model, source)
            files.write_report(options, model, source, choice=choice)

    scores = scores.reset_index()
    fields = {
        "best_k": best_k,
        "reason": reason,
        "n_rows": source.n_rows,
        "columns": models.column_names(options, source),
        "left_out": source.left_out,
        "table": scores.to_dict("records"),
    }
    fields |= {"warning": advice} if advice else {}
    notes = [reason, "", f"Warning: {advice}"] if advice else [reason]
    shown = scores.drop(columns=["silhouette_low", "silhouette_high", "gap_se"], errors="ignore")
    marked = [(*row, "<-" if row[0] == best_k else "") for row in shown.itertuples(False, None)]
    return Result(fields, [*table([*shown.columns, ""], marked), "", *map(printable, notes)])


def _dominant_column(options: Options, steps: list[Any], clusterer: Any, source: Any) -> str | None:
    """The warning of `fit`, at the cost of one read unless the columns are scaled."""
    from sklearn.pipeline import make_pipeline

    from dkmeans.analysis.advice import dominant_in

    if options.standardize or options.algorithm == "kmodes":
        return None
    model = make_pipeline(*steps, clusterer)
    if options.pca is not None or options.algorithm == "kprototypes":
        advice = dominant_in(model, None, dkmeans.describe(model, source))
    else:
        advice = dominant_in(model, dkmeans.evaluate(model, source, sample_size=0).variances, None)
    return advice and with_flags(advice)


def _one_by_one(options: Options, source: Any, rows: Any) -> tuple[Any, dict[int, Any]]:
    import pandas as pd

    scores, fits = {}, {}
    for k in reversed(options.ks):  # So that a k above the number of rows is refused at once.
        folder = options.checkpoint and os.path.join(options.checkpoint, f"k{k}")
        model = models.clusterer(options, k, source).set_params(checkpoint=folder)
        fits[k] = model.fit(rows)
        found = dkmeans.evaluate(
            model.pinned() if hasattr(model, "pinned") else model,
            rows,
            random_state=options.seed,
            verbose=options.progress,
        )
        scores[k] = {
            "inertia": found.inertia,
            "silhouette": found.silhouette and found.silhouette.score,
            "calinski_harabasz": found.calinski_harabasz,
            "davies_bouldin": found.davies_bouldin,
            "smallest": found.sizes.min(),
            "bic": model.bic(rows) if options.algorithm == "gmm" else None,
        }
    frame = pd.DataFrame.from_dict(scores, orient="index", dtype=float)
    return frame.dropna(axis=1, how="all").sort_index().rename_axis("k"), fits


def _best(scores: Any, fits: dict[int, Any], n_rows: int | None) -> tuple[int | None, str]:
    from dkmeans.analysis.tiny import tiny_clusters

    sound = [k for k in scores.index if not tiny_clusters(fits[k], n_rows).any()]
    among = ""
    if set(sound) - {1} and len(sound) < len(scores):
        scores, among = scores.loc[sound], ", of those without a cluster of only a few rows"
    if "bic" in scores:
        k = int(scores["bic"].idxmin())
        return k, f"k = {k} has the lowest Bayesian information criterion{among}."
    if "silhouette" in scores and scores["silhouette"].notna().any():
        k = int(scores["silhouette"].idxmax())
        return k, f"k = {k} has the highest silhouette{among}."
    return None, "No k has a silhouette. Look for the k past which the inertia falls slowly."
