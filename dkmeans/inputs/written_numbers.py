"""Numbers written as text: decimal marks, digit groups, missing values and stray words."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

#: Cells that stand for a missing number, in lower case.
MISSING = r"^(|na|n/a|#n/a|<na>|-?nan|null|none|\\n)$"

_SPACE = r" '’\x{a0}\x{202f}"  # noqa: RUF001
_EXPONENT = r"(e[+-]?\d+)?"


def _written_with(mark: str, group: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{group}{_SPACE}]\d{{3}})+)"
    return rf"^[+-]?({whole}([{mark}]\d*)?|[{mark}]\d+){_EXPONENT}$|^[+-]?inf(inity)?$"


_NUMBER = {".": _written_with(".", ","), ",": _written_with(",", ".")}
#: "1.234" and "1,234" are numbers with either decimal mark.
_TWO_READINGS = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
#: Amounts such as "$5", "(1.50)" and "12%" are refused, but their column is not text.
_AMOUNT = rf"^[(+-]*\p{{Sc}}?\s*-?\d[\d{_SPACE},]*(\.\d+|(\.\d{{3}})+,\d+)?\s*[%\p{{Sc}}]?[)-]?$"
_LIKE_A_NUMBER = "|".join([*_NUMBER.values(), _AMOUNT, "^(true|false)$"])


def _tidy(text: Any) -> Any:
    return pc.replace_substring(pc.utf8_lower(pc.utf8_trim_whitespace(text)), "\u2212", "-")


def _matches(text: Any, pattern: str) -> Any:
    return pc.match_substring_regex(text, pattern)


def _contains(text: Any, character: str) -> bool:
    # One search of all the cells' bytes is far quicker than a search of each cell.
    cells = text.buffers()[2] if isinstance(text, pa.StringArray) else None
    if cells is not None and character.encode() not in cells.to_pybytes():
        return False
    return bool(pc.any(pc.match_substring(text, character)).as_py())


def _first(text: Any, where: Any) -> str | None:
    found = text.filter(where)
    return found[0].as_py() if len(found) else None


def as_arrow(cells: list[str]) -> pa.Array:
    """`pa.array`, without its import of pandas."""
    encoded = [cell.encode() for cell in cells]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    return pa.StringArray.from_buffers(
        len(cells), pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))
    )


def classify(cells: list[str]) -> list[bool | None]:
    """For each cell: True if it looks like a number, False for other text, None if it is missing."""
    text = _tidy(as_arrow(cells))
    missing, numbers = (
        _matches(text, pattern).to_pylist() for pattern in (MISSING, _LIKE_A_NUMBER)
    )
    return [None if gap else number for gap, number in zip(missing, numbers, strict=True)]


def decimal_marks(text: Any) -> set[str]:
    """The decimal marks that some cells cannot be read without."""
    text = _tidy(text)
    point, comma = (_matches(text, _NUMBER[mark]) for mark in ".,")
    needed = {".": pc.and_not(point, comma), ",": pc.and_not(comma, point)}
    return {mark for mark, cells in needed.items() if pc.any(cells).as_py()}


class NumberColumn:
    """Reads one column of text, batch by batch, as numbers, unless it proves to hold words.

    Parameters
    ----------
    mark : str, optional
        The decimal mark, if the user gave it.
    readings : str
        The decimal marks that the file allows, for cells such as "1.234" in a column that does not
        show its own. With both, such a cell is refused. With none, a point is decimal.
    required : bool
        Refuse words, however many there are.
    categories : bool
        A few numbers and a word, as in 2, 3, 4, "more", are text rather than an error. So are
        codes with leading zeros.
    """

    def __init__(
        self,
        name: str,
        file: Any,
        mark: str | None = None,
        readings: str = "",
        required: bool = False,
        categories: bool = False,
    ) -> None:
        self.name, self.file, self.mark, self.readings = name, file, mark, readings
        self.required, self.categories = required, categories
        self.is_text = self.has_numbers = False
        self.only_flags = True  # No cell so far has been a number other than "true" or "false".

    def parse(self, text: Any, first_row: int) -> Any:
        """float64 values with null for missing ones, or None once the column is text."""
        if self.is_text:
            return None
        if not self.has_numbers and not self.required and self._holds_words(text):
            self.is_text = True
            return None
        if self.mark is None and (_contains(text, ".") or _contains(text, ",")):
            self._find_mark(text)
        numbers = self._plain(text)
        if numbers is None:
            numbers = self._spelt_out(text, first_row)
        elif numbers.null_count < len(numbers):
            self.only_flags = False
        if numbers is not None and not self.has_numbers:
            self.has_numbers = bool(pc.any(pc.invert(pc.is_nan(numbers))).as_py())
        return numbers

    def _plain(self, text: Any) -> Any:
        """The quick way, for cells that hold nothing but digits and a decimal mark."""
        if self.mark == ",":
            if _contains(text, "."):
                return None
            text = pc.replace_substring(text, ",", ".")
        with suppress(pa.ArrowInvalid):
            return text.cast(pa.float64())
        with suppress(pa.ArrowInvalid):
            text = pc.ascii_trim_whitespace(text)
            gaps = pc.is_in(text, as_arrow(["", "NA", "N/A", "null", "NULL"]))
            return pc.if_else(gaps, pa.nulls(len(text), pa.string()), text).cast(pa.float64())
        return None

    def _holds_words(self, text: Any) -> bool:
        if self.categories and pc.any(_matches(text, r"^0\d+$")).as_py():
            return True
        with suppress(pa.ArrowInvalid):
            text.cast(pa.float64())
            return False
        cells = _tidy(text)
        cells = cells.filter(pc.invert(_matches(cells, MISSING)))[:10_000]
        numbers = cells.filter(_matches(cells, _LIKE_A_NUMBER))
        if self.categories and len(numbers) < len(cells) and len(pc.unique(numbers)) <= 20:
            return True
        # A placeholder such as "?" may fill most of a column of numbers.
        kinds = len(pc.unique(cells)), len(pc.unique(numbers))
        return bool(2 * len(numbers) < len(cells) and 2 * kinds[1] <= kinds[0])

    def _find_mark(self, text: Any) -> None:
        marks = decimal_marks(text[:100]) or decimal_marks(text)
        if marks:
            self.mark = self.readings if len(marks) > 1 and len(self.readings) == 1 else max(marks)
        elif (cell := _first(text, _matches(_tidy(text), _TWO_READINGS))) is not None:
            self.mark = self.readings or "."
            if len(self.readings) > 1 or (not self.readings and "," in cell):
                raise ValueError(
                    f"{self.file} has {cell!r} in column {self.name!r}, which may be a decimal or "
                    "a number in the thousands. Say which mark is decimal: decimal=',' or "
                    "decimal='.' (--decimal)."
                )

    def _spelt_out(self, text: Any, first_row: int) -> Any:
        mark, cells = self.mark or ".", _tidy(text)
        if self.only_flags:
            self.only_flags = pc.all(_matches(cells, f"^(true|false)$|{MISSING}")).as_py()
        for word, digit in (("^true$", "1"), ("^false$", "0"), (MISSING, "nan")):
            cells = pc.replace_substring_regex(cells, word, digit, max_replacements=1)
        stray = pc.invert(_matches(cells, f"{_NUMBER[mark]}|^nan$"))
        if (cell := _first(text, stray)) is not None:
            if self.categories and not self.has_numbers and len(pc.unique(text)) <= 20:
                self.is_text = True
                return None
            row = first_row + pc.indices_nonzero(stray)[0].as_py() + 1
            raise ValueError(
                f"{self.file} has {cell!r} in column {self.name!r} (data row {row:,}), which is "
                "not a plain number. Correct the value or empty the cell, or leave the column "
                "out with columns (--columns)."
            )
        cells = pc.replace_substring_regex(cells, f"[{'.,'.replace(mark, '')}{_SPACE}]", "")
        numbers = pc.replace_substring(cells, ",", ".").cast(pa.float64())
        return pc.if_else(pc.is_nan(numbers), pa.nulls(len(text), pa.float64()), numbers)


def refuse_stray_value(name: Any, files: Iterable[tuple[Any, Iterable[Any]]]) -> None:
    """One stray word makes pandas keep a whole column of numbers as text. Name that word.

    `files` has each file with its batches of the column. Reading stops once the column holds words.
    """
    has_numbers = False
    for file, batches in files:
        column, first_row = NumberColumn(name, file, required=has_numbers), 0
        for text in batches:
            column.parse(text.cast(pa.string()), first_row)
            first_row += len(text)
            if column.is_text:
                return
        has_numbers |= column.has_numbers
