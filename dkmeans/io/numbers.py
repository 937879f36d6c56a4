"""Numbers written as text: decimal marks, digit groups, missing values and stray words."""

from typing import Any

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


def _first(text: Any, where: Any) -> str | None:
    found = text.filter(where)
    return found[0].as_py() if len(found) else None


def as_arrow(cells: list[str]) -> pa.Array:
    """`pa.array`, without its import of pandas."""
    import numpy as np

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
    likely_mark : str, optional
        The mark to assume for cells such as "1.234" if the column itself does not show its own.
    required : bool
        Refuse words, however many there are.
    categories : bool
        A few numbers and a word, as in 2, 3, 4, "more", are text rather than an error.
    """

    def __init__(
        self,
        name: str,
        file: Any,
        mark: str | None = None,
        likely_mark: str | None = ".",
        required: bool = False,
        categories: bool = False,
    ) -> None:
        self.name, self.file, self.mark, self.likely_mark = name, file, mark, likely_mark
        self.required, self.categories = required, categories
        self.is_text = self.has_numbers = False

    def parse(self, text: Any, first_row: int) -> Any:
        """float64 values with null for missing ones, or None once the column is text."""
        if self.is_text:
            return None
        numbers = self._plain(text) if self.has_numbers else None
        if numbers is None:
            if not self.has_numbers and not self.required and self._holds_words(text):
                self.is_text = True
                return None
            numbers = self._plain(text)
        if numbers is None:
            numbers = self._spelt_out(text, first_row)
        self.has_numbers = self.has_numbers or (
            numbers is not None and numbers.null_count < len(text)
        )
        return numbers

    def _plain(self, text: Any) -> Any:
        """The quick way, for cells that hold nothing but digits and a known decimal mark."""
        if self.mark == ",":
            if pc.any(pc.match_substring(text, ".")).as_py():
                return None
            text = pc.replace_substring(text, ",", ".")
        try:
            numbers = text.cast(pa.float64())
        except pa.ArrowInvalid:
            return None
        if self.mark is None and pc.any(pc.match_substring(text, ".")).as_py():
            self._find_mark(text)
        return numbers

    def _holds_words(self, text: Any) -> bool:
        cells = _tidy(text.drop_null()[:10_000])
        cells = cells.filter(pc.invert(_matches(cells, MISSING)))
        numbers = cells.filter(_matches(cells, _LIKE_A_NUMBER))
        if self.categories and len(numbers) < len(cells) and len(pc.unique(numbers)) <= 20:
            return True
        # A placeholder such as "?" may fill most of a column of numbers.
        kinds = len(pc.unique(cells)), len(pc.unique(numbers))
        return bool(2 * len(numbers) < len(cells) and 2 * kinds[1] <= kinds[0])

    def _find_mark(self, text: Any) -> None:
        marks = decimal_marks(text[:100]) or decimal_marks(text)
        if marks:
            self.mark = self.likely_mark if len(marks) > 1 and self.likely_mark else max(marks)
        elif (cell := _first(text, _matches(_tidy(text), _TWO_READINGS))) is not None:
            self.mark = self.likely_mark
            if self.mark is None or (self.mark == "." and "," in cell):
                raise ValueError(
                    f"{self.file} has {cell!r} in column {self.name!r}, which may be a decimal or "
                    "a number in the thousands. Say which mark is decimal: decimal=',' or "
                    "decimal='.' (--decimal)."
                )

    def _spelt_out(self, text: Any, first_row: int) -> Any:
        if self.mark is None:
            self._find_mark(text)
        mark, cells = self.mark or ".", _tidy(text)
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
        return (
            numbers
            if pc.any(pc.invert(pc.is_nan(numbers))).as_py()
            else pa.nulls(len(text), pa.float64())
        )
