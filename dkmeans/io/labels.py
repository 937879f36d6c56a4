"""Write each row's cluster and distance to a file.

One pass labels the rows. Its tasks leave their parts in a hidden folder beside the output, where the
output is then put together. It takes its name last.
"""

import os
import uuid
from collections.abc import Mapping
from functools import partial
from typing import Any

import pyarrow as pa

from dkmeans.atomic import check_name, publish, staging
from dkmeans.engine.block import Block
from dkmeans.engine.blocks import Blocks
from dkmeans.engine.runner import Runner
from dkmeans.estimators.pipelines import ASSIGNED, assigner, steps_of, takes_only_numbers
from dkmeans.inputs.columns import loose
from dkmeans.inputs.dispatch import open_source
from dkmeans.inputs.files.paths import ZARR_METADATA, File, locate, writing
from dkmeans.inputs.options import Options, Request, as_names
from dkmeans.inputs.origins import Origins
from dkmeans.io.label_formats import FORMATS, Format, LabelPart

#: Up to this many rows, parts come back to the driver, and workers need not see the output's folder.
RETURNED_ROWS = 2**22
#: Each part may become a file, so a task joins the labels of small blocks: about 250,000 rows.
JOINED_VALUES = 2**22


def write_labels(
    model: Any,
    X: Any,
    path: str | os.PathLike[str],
    *,
    id: Any = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    verbose: bool = False,
) -> int:
    """Write the id, ``cluster`` and ``distance`` of every row, in the order of ``X``.

    ``X`` is read once. The output appears whole or not at all.

    Parameters
    ----------
    model : fitted clusterer, or a Pipeline that ends in one
        ``distance`` is its own measure from a row to its centre. A skipped row gets -1 and NaN.
    X : array, frame, path or the result of ``read``
    path : path or fsspec URL
        It ends in .parquet, .csv, .csv.gz or .zarr, or .tif for a raster.
    id : str, list of str, array or path, optional
        As for ``read``, whose own is the default. Without one, the labels of several files have
        the columns ``file`` and ``row``.
    overwrite : bool, default=False
        Replace an earlier output, once the new one is complete.
    storage_options : dict, optional
        For fsspec, at ``path``. Those of ``X`` go to ``read``.
    verbose : bool, default=False
        Show a progress bar.

    Returns
    -------
    n_rows : int
        The rows written.

    Examples
    --------
    >>> import pandas as pd, tempfile
    >>> from dkmeans import KMeans, write_labels
    >>> table = pd.DataFrame({"no": ["007", "008", "009"], "spend": [1.0, 3.0, 50.0]})
    >>> model = KMeans(2, random_state=0).fit(table[["spend"]])
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     n_rows = write_labels(model, table, f"{folder}/labels.parquet", id="no")
    ...     pd.read_parquet(f"{folder}/labels.parquet")
        no  cluster  distance
    0  007        0       1.0
    1  008        0       1.0
    2  009        1       0.0
    """
    output, form = _checked_output(path, overwrite, storage_options)
    with staging(output) as folder:
        blocks, assign = assigner(model, _with_id(X, id, model))
        _refuse_clashes(output, blocks)
        form.check(blocks)
        returned = (blocks.n_rows or 0) <= RETURNED_ROWS and (
            blocks.n_rows is not None or blocks.n_pieces <= 16
        )
        keep = partial(_keep, form, Origins.of(blocks), output, None if returned else folder)
        with Runner(blocks.results(assign, ASSIGNED, JOINED_VALUES), verbose, keep=False) as runner:
            parts = runner.reduce(keep, "Labelling")
        staged = folder.child("output")
        with writing(output):
            form.assemble(parts, staged, blocks)
        _checked_output(path, overwrite, storage_options)
        publish(staged, output)
    return runner.n_rows


def check_output(
    path: str | os.PathLike[str],
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Raise now what `write_labels` would raise about `path`, before any long work."""
    with staging(_checked_output(path, overwrite, storage_options)[0]):
        pass


def _checked_output(path: Any, overwrite: bool, storage_options: Any) -> tuple[File, Format]:
    output = locate(path, storage_options)
    form = next((form for end, form in FORMATS.items() if output.path.lower().endswith(end)), None)
    if form is None:
        raise ValueError(f"The name of {output} gives no format. End it in {', '.join(FORMATS)}.")
    check_name(output, overwrite)
    fs = output.fs
    if fs.isdir(output.path) and fs.ls(output.path):
        is_store = any(fs.exists(output.child(name).path) for name in ZARR_METADATA)
        if not (is_store and form is FORMATS[".zarr"]):
            raise FileExistsError(f"{output} is a folder of other files. Choose another name.")
    return output, form


def _refuse_clashes(output: File, blocks: Blocks) -> None:
    for name in set(ASSIGNED).intersection(getattr(blocks, "id_names", ())):
        raise ValueError(f"The output has its own column {name!r}. Rename the id column.")

    def spelt(file: File) -> str:
        return f"{os.path.realpath(file.path) if file.is_local else file}/"

    inside = spelt(output)
    inputs = [*getattr(blocks, "files", ()), *getattr(blocks, "id_files", ())]
    for file in inputs if output.fs.exists(output.path) else ():
        if spelt(file).startswith(inside):
            raise ValueError(f"{output} is the input, and would be lost. Choose another name.")


def _with_id(X: Any, id: Any, model: Any) -> Any:
    if id is None:
        return X
    if not isinstance(X, Blocks):
        names = getattr(steps_of(model)[0], "feature_names_in_", None)
        wanted = None if names is None else list(names)
        request = Request(wanted, as_names(id), numeric=takes_only_numbers(model))
        return open_source(X, Options(request))
    if list(map(loose, getattr(X, "id_names", ()))) != list(map(loose, as_names(id))):
        raise ValueError(f"X has no id column {id!r}. Give a table, or read(..., id={id!r}).")
    return X


def _keep(
    form: Format, origins: Origins | None, output: File, folder: File | None, block: Block
) -> list[LabelPart]:
    ids = origins.at(block.positions) if origins else block.extras.get("id", pa.table({}))
    columns = {
        name: values.cast(values.type.value_type) if pa.types.is_dictionary(values.type) else values
        for name, values in zip(ids.column_names, ids.columns, strict=True)
    }
    table = pa.table(columns | {name: pa.array(block.extras[name]) for name in ASSIGNED})
    content = form.encode(table)
    part = LabelPart(
        len(table), table.schema, {n for n in columns if columns[n].null_count}, content
    )
    if folder is None:
        return [part]
    if not folder.fs.exists(folder.child("open").path):
        raise FileNotFoundError(
            f"A worker cannot see the folder of {output}. Write the labels to storage that all workers share."
        )
    # A task that runs twice makes two files, and only the one in its result is used.
    file = folder.child(uuid.uuid4().hex)
    with writing(output):
        file.fs.pipe_file(file.path, bytes(content))
    return [part._replace(content=file)]
