"""The report's plots, as images inside the page."""

from __future__ import annotations

import base64
import io
import warnings
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from dkmeans import plots
from dkmeans.estimators.pipelines import steps_of

try:
    from matplotlib.figure import Figure
except ImportError:
    raise ImportError('A report needs matplotlib: pip install "dkmeans[plot]".') from None

if TYPE_CHECKING:
    from dkmeans.analysis.choosing.choice import Choice
    from dkmeans.analysis.evaluation import Evaluation


def figures(model: Any, X: Any, found: Evaluation, choice: Choice | None) -> list[tuple[str, str]]:
    """The caption and data URL of each plot that applies."""
    drawings: dict[str, Callable[[Any], Any]] = {}
    if getattr(steps_of(model)[-1], "_numeric", True):
        caption = "A sample of the rows, with each cluster's mean marked."
        drawings[caption] = partial(plots.scatter, model, X)
    if found.silhouette is not None:
        caption = "Each row's silhouette. Near 0, a row lies between two clusters."
        drawings[caption] = partial(plots.silhouette, found.silhouette)
    if choice is not None:
        drawings["Inertia for each k."] = partial(plots.elbow, choice)
        drawings["The silhouette for each k."] = partial(plots.silhouette, choice)
    return [(caption, _data_url(draw)) for caption, draw in drawings.items()]


def _data_url(draw: Callable[[Any], Any]) -> str:
    figure, image = Figure((5.5, 4.2), layout="constrained"), io.BytesIO()
    axes = figure.add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    draw(axes)
    with warnings.catch_warnings():
        # An axis may be named in a script that the font lacks. The tables spell the name.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(image, format="png", dpi=160)
    return "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()
