"""Label blocks in the input's own units, through a clusterer or a pipeline that ends in one."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dkmeans.engine.block import Block
from dkmeans.engine.blocks import Blocks, Recipe
from dkmeans.engine.rows import Rows
from dkmeans.estimators.base import Estimator
from dkmeans.io.inputs import as_blocks, is_instance

Assign = Callable[[Block], tuple[np.ndarray, np.ndarray]]


def steps_of(model: Any) -> list[Any]:
    """A model's estimators in order, the last of them a dkmeans clusterer."""
    steps = _flattened(model)
    if not steps or not hasattr(steps[-1], "_assigner"):
        raise TypeError(
            f"Expected a dkmeans clusterer, or a Pipeline that ends in one, not {model!r}."
        )
    return steps


def _flattened(model: Any) -> list[Any]:
    if is_instance(model, "sklearn.pipeline", "Pipeline"):
        return [inner for _, step in model.steps for inner in _flattened(step)]
    return [] if model is None or isinstance(model, str) else [model]


def assigner(model: Any, X: Any, sample_weight: Any = None) -> tuple[Blocks, Assign]:
    """Open `X` for a fitted model. Returns its blocks, and what gives a block's labels and distances.

    Rows with NaN are already left out of the blocks if the model skips them. Any other row that
    the model skips gets the label -1 and the distance NaN.
    """
    steps = steps_of(model)
    first, last = steps[0], steps[-1]
    columns = getattr(first, "feature_names_in_", None)
    blocks = as_blocks(X, sample_weight, columns, getattr(first, "_numeric", True))
    if isinstance(first, Estimator):
        opened = first._fitted_blocks(blocks).recipe
        blocks = blocks.skipping(opened.skip_missing)
        own = opened.steps[len(blocks.recipe.steps) :]
        recipes = [replace(opened, decode=Recipe().decode, steps=own)]
    else:
        blocks = blocks.skipping(getattr(last, "missing", "raise") == "skip")
        recipes = [Recipe()]
    for step in steps[1:]:
        ours = isinstance(step, Estimator)
        like = Blocks.of(np.zeros((1, getattr(step, "n_features_in_", 1))))
        recipes.append(step._fitted_blocks(like).recipe if ours else Recipe())
    functions = [
        step._transformer().compute if hasattr(step, "_transformer") else partial(_foreign, step)
        for step in steps[:-1]
    ]
    return blocks, partial(_assign, recipes, [*functions, last._assigner()])


def _foreign(transformer: Any, block: Block) -> Rows:
    rows = block.X
    if hasattr(transformer, "feature_names_in_"):
        import pandas as pd

        rows = pd.DataFrame(rows, columns=transformer.feature_names_in_)
    rows = transformer.transform(rows)
    return rows.tocsr() if hasattr(type(rows), "tocsr") else np.asarray(rows)


def _assign(
    recipes: Sequence[Recipe], functions: Sequence[Callable[[Block], Any]], block: Block
) -> tuple[np.ndarray, np.ndarray]:
    result, kept = block.X, None
    for number, (recipe, function) in enumerate(zip(recipes, functions, strict=True)):
        stage = recipe.make(result, block.start, {}, check=number > 0)
        if not stage.n_rows:
            result, kept = (-1, np.nan), np.arange(0)
            break
        if stage.offsets is not None:
            kept = stage.offsets if kept is None else kept[stage.offsets]
        result = function(stage)
    if kept is None:
        return np.asarray(result[0], np.int32), np.asarray(result[1], np.float64)
    labels, distances = np.full(block.n_rows, -1, np.int32), np.full(block.n_rows, np.nan)
    labels[kept], distances[kept] = result
    return labels, distances
