"""Label blocks in the input's own units, through a clusterer or a pipeline that ends in one."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import OneToOneFeatureMixin
from sklearn.utils import get_tags

from dkmeans.engine.block import Block, checked_weights
from dkmeans.engine.blocks import Blocks, Recipe
from dkmeans.engine.rows import Rows
from dkmeans.estimators.base import Assign, Estimator
from dkmeans.inputs.dispatch import as_blocks, is_instance

#: For a step of another library, which judges the values itself.
_UNCHECKED = Recipe(check=checked_weights)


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


def is_opaque(model: Any) -> bool:
    """Whether a step of another library may fill gaps in the input, or take text from it.

    Such a pipeline gets the rows as they are, just as its `predict` would give them.
    """
    steps = steps_of(model)
    return not isinstance(steps[0], Estimator) and not all(
        isinstance(step, Estimator)
        or (isinstance(step, OneToOneFeatureMixin) and not get_tags(step).input_tags.categorical)
        for step in steps
    )


def takes_only_numbers(model: Any) -> bool:
    """False if a table must reach the model with each column in its own type."""
    first = steps_of(model)[0]
    if is_opaque(model):
        return not hasattr(first, "feature_names_in_")
    return bool(getattr(first, "_numeric", True))


def assigner(model: Any, X: Any, sample_weight: Any = None) -> tuple[Blocks, Assign]:
    """Open `X` for a fitted model. Returns its blocks, and what gives a block's labels and distances.

    Rows with NaN are already left out of the blocks if the model skips them, unless it `is_opaque`.
    Any other row that the model skips gets the label -1 and the distance NaN.
    """
    blocks, stages = _opened(model, X, sample_weight)
    return blocks, partial(_assign, stages)


def inner_assigner(model: Any, X: Any, sample_weight: Any = None) -> tuple[Blocks, Assign]:
    """As `assigner`, but each block holds the rows that reach the clusterer, and in its space."""
    blocks, stages = _opened(model, X, sample_weight)
    return blocks.then(partial(_transform, stages)), stages[-1].compute


class _Stage(NamedTuple):
    recipe: Recipe
    compute: Callable[[Block], Any]


def _opened(model: Any, X: Any, sample_weight: Any) -> tuple[Blocks, list[_Stage]]:
    steps, opaque = steps_of(model), is_opaque(model)
    first, last = steps[0], steps[-1]
    text = opaque and getattr(getattr(X, "dtype", None), "kind", "f") in "OUS"
    columns = getattr(first, "feature_names_in_", None)
    blocks = as_blocks(X, sample_weight, columns, takes_only_numbers(model) and not text)
    recipes: list[Recipe] = [_UNCHECKED]
    if isinstance(first, Estimator):
        opened = first._fitted_blocks(blocks).recipe
        blocks = blocks.skipping(opened.skip_missing)
        own = opened.steps[len(blocks.recipe.steps) :]
        recipes = [replace(opened, decode=Recipe().decode, steps=own)]
    elif opaque:
        blocks = replace(blocks, recipe=replace(blocks.recipe, check=checked_weights))
    else:
        blocks = blocks.skipping(getattr(last, "missing", "raise") == "skip")
    for step in steps[1:]:
        ours = isinstance(step, Estimator)
        like = Blocks.of(np.zeros((1, getattr(step, "n_features_in_", 1))))
        recipes.append(step._fitted_blocks(like).recipe if ours else _UNCHECKED)
    functions = [
        step._transformer().compute
        if hasattr(step, "_transformer")
        else partial(_foreign, step, getattr(following, "_numeric", False))
        for step, following in pairwise(steps)
    ]
    return blocks, list(map(_Stage, recipes, [*functions, last._assigner()]))


def _foreign(transformer: Any, to_numbers: bool, block: Block) -> Rows:
    import pandas as pd

    rows = block.X
    if hasattr(transformer, "feature_names_in_"):
        rows = pd.DataFrame(rows, copy=True).set_axis(transformer.feature_names_in_, axis=1)
    elif getattr(transformer, "copy", True) is False:
        rows = rows.copy()  # It would write into the user's input.
    rows = transformer.transform(rows)
    if hasattr(type(rows), "tocsr"):
        return rows.tocsr()
    if hasattr(rows, "iloc") and not to_numbers:
        return rows
    rows = np.asarray(rows)
    if to_numbers and rows.dtype == object:
        return np.where(pd.isna(rows), np.nan, rows).astype(np.float64)
    return rows


def _reaching(stages: Sequence[_Stage], block: Block) -> tuple[Block, np.ndarray | None]:
    """The last stage's input, and the rows of `block` that it comes from unless it is all."""
    rows, kept = block.X, None
    for number, (recipe, compute) in enumerate(stages):
        stage = recipe.make(rows, block.start, {}, check=number > 0)
        if not stage.n_rows:
            return stage, np.arange(0)
        if stage.offsets is not None:
            kept = stage.offsets if kept is None else kept[stage.offsets]
        if number < len(stages) - 1:
            rows = compute(stage)
    return stage, kept


def _transform(stages: Sequence[_Stage], block: Block) -> Block:
    stage, kept = _reaching(stages, block)
    return (block if kept is None else block.take(kept))._replace(X=stage.X)


def _assign(stages: Sequence[_Stage], block: Block) -> tuple[np.ndarray, np.ndarray]:
    return spread_out(stages[-1].compute, *_reaching(stages, block), block.n_rows)


def spread_out(
    assign: Assign, block: Block, kept: np.ndarray | None, n_rows: int
) -> tuple[np.ndarray, np.ndarray]:
    """Labels and distances for `n_rows`, of which `block` has those `kept`, or else all."""
    result = assign(block) if block.n_rows else (-1, np.nan)
    if kept is None:
        return np.asarray(result[0], np.int32), np.asarray(result[1], np.float64)
    labels, distances = np.full(n_rows, -1, np.int32), np.full(n_rows, np.nan)
    labels[kept], distances[kept] = result
    return labels, distances
