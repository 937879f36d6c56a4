"""Which columns of a table are read, and one type for each across all of its files."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple

import pyarrow as pa

from dkmeans.inputs.columns import (
    Choice,
    check_unique,
    choose,
    loose,
    match,
    only_vector,
    whole_vectors,
)
from dkmeans.inputs.options import Request
from dkmeans.inputs.tables.numbers import (
    float_for,
    is_number,
    is_text,
    is_vector,
    wraps_vector,
)
from dkmeans.inputs.tables.parts import Part
from dkmeans.messages import Message, Option

#: Rows to look at in one step of a search for a stray value.
_SEARCH_ROWS = 2**14


class Columns(NamedTuple):
    """The columns in use, in the spelling of the first part."""

    choice: Choice
    kinds: dict[str, pa.DataType]
    spellings: list[dict[str, str]]  # for each part, its own name for a column where that differs


def settle(parts: Sequence[Part], request: Request) -> Columns:
    """Choose the columns, and check that every part has them."""
    parts = _with_empty_columns_typed(parts)
    first = parts[0]
    choice = choose_columns(first, request)
    kinds = {name: first.schema.field(name).type for name in choice.used}
    spellings: list[dict[str, str]] = [{}]
    for before, part in pairwise(parts):
        if part.schema.equals(before.schema):
            spellings.append(spellings[-1])
            continue
        check_unique(part.schema.names, part.where)
        own = dict(zip(choice.used, match(choice.used, part.schema.names, part.where), strict=True))
        spellings.append({name: spelt for name, spelt in own.items() if name != spelt})
        for name, spelt in own.items():
            other = part.schema.field(spelt).type
            kinds[name] = _common_type(name, kinds[name], other, part, first)
        theirs = choose_columns(part, request)
        if extra := sorted({*theirs.features, *theirs.kept} - set(own.values())):
            for name in extra:
                _refuse_stray_value(name, parts)
            raise ValueError(
                Message(
                    f"{part.where} has the columns {extra}, which {first.where} lacks or does not "
                    "hold as numbers. Choose the columns that they share with ",
                    Option("columns"),
                    ".",
                )
            )
    _check_types(parts, choice, kinds, request)
    return Columns(choice, kinds, spellings)


def choose_columns(part: Part, request: Request) -> Choice:
    names = part.schema.names
    check_unique(names, part.where)
    if request.columns is not None:
        request = request._replace(columns=whole_vectors(request.columns, names))
    return choose(names, request, partial(_usable, part, request), part.where)


def _aside(part: Part) -> set[str]:
    index = (part.schema.pandas_metadata or {}).get("index_columns", [])
    return {*part.aside, *(name for name in index if isinstance(name, str))}


def _usable(part: Part, request: Request, names: list[str]) -> list[str]:
    """The features, where the user named none."""
    aside = _aside(part)
    kinds = {name: part.schema.field(name).type for name in names if name not in aside}
    if not request.picks_numbers:
        return [name for name, kind in kinds.items() if request.whole or not _is_nested(kind)]
    checked = {kind: (is_vector(kind), is_number(kind)) for kind in set(kinds.values())}
    vectors = only_vector([name for name, kind in kinds.items() if checked[kind][0]], part.where)
    return vectors or [name for name, kind in kinds.items() if request.whole or checked[kind][1]]


def _is_nested(kind: pa.DataType) -> bool:
    return bool(pa.types.is_nested(getattr(kind, "storage_type", kind)))


def _with_empty_columns_typed(parts: Sequence[Part]) -> Sequence[Part]:
    """Writers guess the type of a column that has no value. The other files know better."""
    if all(part.schema.equals(parts[0].schema) for part in parts):
        return parts
    known: dict[str, pa.DataType] = {}
    for field in {field for part in parts for field in part.schema}:
        name = loose(field.name)
        if not pa.types.is_null(field.type) and (name not in known or is_text(known[name])):
            known[name] = field.type

    def typed(part: Part, field: pa.Field) -> pa.Field:
        kind = known.get(loose(field.name), field.type)
        empty = pa.types.is_null(field.type) or (
            is_text(field.type)
            and (is_number(kind) or is_vector(kind))
            and field.name not in part.aside
            and all(c.null_count == len(c) for c in part.column(field.name, _SEARCH_ROWS))
        )
        return field.with_type(kind) if empty else field

    return [
        part._replace(schema=pa.schema([typed(part, f) for f in part.schema], part.schema.metadata))
        for part in parts
    ]


def _refuse_stray_value(name: str, parts: Sequence[Part]) -> None:
    """Search a column in the files that hold it as text."""
    files = (
        (part.where, part.column(own, _SEARCH_ROWS))
        for part in parts
        for own in ([name] if name in part.schema.names else part.schema.names)
        if loose(own) == loose(name) and is_text(part.schema.field(own).type)
    )
    if first := next(files, None):
        from dkmeans.inputs.written_numbers import refuse_stray_value

        refuse_stray_value(name, chain([first], files))


def _check_types(
    parts: Sequence[Part], choice: Choice, kinds: dict[str, pa.DataType], request: Request
) -> None:
    first = parts[0]
    if (
        request.columns is None
        and request.picks_numbers
        and not is_vector(kinds[choice.features[0]])
    ):
        passed_over = _aside(first).union(choice.id, match(request.exclude, first.schema.names))
        for name in choice.left_out:
            if name not in passed_over and is_text(first.schema.field(name).type):
                _refuse_stray_value(name, parts)
            elif name not in passed_over and wraps_vector(kind := first.schema.field(name).type):
                raise ValueError(
                    Message(
                        f"Column {name!r} of {first.where} has vectors inside {kind}. Save them as "
                        "a column of their own, or name the other columns with ",
                        Option("columns"),
                        ".",
                    )
                )
    features = set(choice.features)
    for name, kind in kinds.items():
        plain = kind.value_type if pa.types.is_dictionary(kind) and not request.whole else kind
        if name == choice.weight:
            allowed = is_number(plain)
        elif name in features and request.numeric:
            allowed = is_number(plain) or is_vector(kind)
        else:
            allowed = not _is_nested(kind) or (name not in features and name not in choice.id)
        if not allowed:
            _refuse_stray_value(name, parts)
            what = "numbers" if name == choice.weight or request.numeric else "values"
            raise ValueError(
                f"Column {name!r} of {first.where} holds {kind} values, which are not plain "
                f"{'values' if name in choice.id else what}. Encode it, or leave it out."
            )


def _common_type(
    name: str, kind: pa.DataType, other: pa.DataType, part: Part, first: Part
) -> pa.DataType:
    """A type that holds a column's values from both files."""
    kind, other = (t.value_type if pa.types.is_dictionary(t) else t for t in (kind, other))
    if kind == other:
        return kind
    if is_vector(kind) and is_vector(other):
        return pa.list_(pa.from_numpy_dtype(float_for([kind, other])))
    if is_text(kind) and is_text(other):
        return pa.large_string()
    try:
        schemas = [pa.schema([(name, kind)]), pa.schema([(name, other)])]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        if is_number(kind) and is_number(other):
            return pa.float64()
    if is_number(kind) or is_number(other):
        _refuse_stray_value(name, [first, part])
    raise ValueError(
        Message(
            f"Column {name!r} is {other} in {part.where}, but {kind} in {first.where}. "
            "Give it one type, or leave it out with ",
            Option("columns"),
            ".",
        )
    )


def batches_of(parts: Sequence[Part], columns: Columns, name: str) -> Iterator[pa.ChunkedArray]:
    """A column through all the parts, a few rows at a time."""
    for part, spelling in zip(parts, columns.spellings, strict=True):
        yield from part.column(spelling.get(name, name), 256)
