"""Where the table is in a CSV file. DuckDB finds the dialect, from the top of the file."""

import csv
import io
import os
import tempfile
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from dkmeans.inputs.columns import check_unique
from dkmeans.inputs.files.paths import File, reading
from dkmeans.inputs.options import CsvOptions
from dkmeans.inputs.written_numbers import as_arrow, classify, decimal_marks

_TOP_RECORDS, _TOP_CHARACTERS = 200, 2**20


class Dialect(NamedTuple):
    separator: str
    quote: str = '"'
    escape: str | None = None  # where a quote is not escaped by doubling it


class CsvLayout(NamedTuple):
    dialect: Dialect
    n_lines: int  # above the first row of data
    names: list[str]
    readings: str  # see `NumberColumn`


class _Record(NamedTuple):
    cells: list[str]
    line: int  # lines above it
    next_line: int

    @property
    def n_filled(self) -> int:
        return sum(map(bool, map(str.strip, self.cells)))


def open_text(file: File, encoding: str) -> Any:
    """The file's text, without a byte-order mark. Every line ends as it was saved."""
    from fsspec.utils import infer_compression

    stream = file.fs.open(file.path, compression=infer_compression(file.name))
    is_utf8 = encoding.lower().replace("-", "") == "utf8"
    return io.TextIOWrapper(stream, "utf-8-sig" if is_utf8 else encoding, newline="")


def squeezed(text: str) -> str:
    """Lines whose columns are aligned with spaces, with one space between cells."""
    return "".join(" ".join(line.split()) + "\n" for line in text.splitlines())


def not_text(file: File, encoding: str) -> ValueError:
    return ValueError(
        f"{file} is not {encoding} text. Save it as UTF-8, or name its encoding, as in "
        "encoding='cp1252' or 'utf-16' (--encoding)."
    )


def find_layout(file: File, options: CsvOptions, known: dict[str, Dialect]) -> CsvLayout | None:
    """The layout of a CSV file, or None if it is blank. `known` has dialects by their first line."""
    skipped = options.skip_rows or 0
    try:
        with reading(file), open_text(file, options.encoding) as text:
            for _ in islice(text, skipped):
                pass
            lines = text.readlines(_TOP_CHARACTERS)
            lines += islice(text, max(20 - len(lines), 0))
    except OSError as error:
        if isinstance(error.__cause__, UnicodeError):
            raise not_text(file, options.encoding) from None
        raise
    if not any(line.strip() for line in lines):
        return None
    dialect = known.get(lines[0]) or _dialect(lines, options)
    records = _records(lines, dialect)
    if not records:
        return None
    if options.skip_rows is None:
        records = _below_title(records, file, options)
    top, width = records[0], len(records[0].cells)
    below = [record.cells for record in records[1:] if len(record.cells) == width]
    if options.header or (options.header is None and _is_header(top.cells, below, file)):
        names = [cell.strip() or f"Unnamed: {place}" for place, cell in enumerate(top.cells)]
        n_lines = top.next_line
    else:
        names, n_lines = [f"column{place}" for place in range(width)], top.line
        below.append(top.cells)
    check_unique(names, file)
    if top.line == 0 and width > 1:
        known[lines[0]] = dialect
    # A cell with several points may be a date or an address.
    cells = [cell for cells in below for cell in cells if "," in cell or cell.count(".") == 1]
    marks = "".join(sorted(decimal_marks(as_arrow(cells))))
    # Semicolons separate columns where commas are decimal, and points group the thousands.
    readings = marks or (".," if dialect.separator == ";" else "")
    return CsvLayout(
        dialect,
        skipped + n_lines,
        names,
        "" if marks == ",." and dialect.separator != ";" else readings,
    )


def _records(lines: list[str], dialect: Dialect) -> list[_Record]:
    """The first records that are not empty."""
    reader = csv.reader(
        map(squeezed, lines) if dialect.separator == " " else lines,
        delimiter=dialect.separator,
        quotechar=dialect.quote,
        escapechar=dialect.escape,
    )
    records: list[_Record] = []
    line = 0
    try:
        for cells in reader:
            if (record := _Record(cells, line, reader.line_num)).n_filled:
                records.append(record)
            if len(records) == _TOP_RECORDS:
                break
            line = reader.line_num
    except csv.Error:
        pass  # A cell too long for the csv module ends the sample.
    return records


def _usual_width(records: list[_Record]) -> int:
    """The commonest number of cells. Later records win a tie, since titles come first."""
    widths = [len(record.cells) for record in reversed(records)]
    return max(widths, key=widths.count, default=0)


def _dialect(lines: list[str], options: CsvOptions) -> Dialect:
    dialect = _sniff(lines, options.separator)
    if options.separator is None and dialect.separator == ",":
        # Decimal commas can outnumber the true separators.
        top = "".join(lines[: 2 * _TOP_RECORDS])
        for separator in (s for s in ";\t" if s in top):
            records = _records(lines, Dialect(separator))
            header = next(
                (r for r in records if classify(r.cells).count(True) or len(r.cells) > 1), None
            )
            if header and len(header.cells) == _usual_width(records) > 1:
                return _sniff(lines, separator)
    if options.separator is None and _usual_width(_records(lines, dialect)) == 1:
        cells = lines[min(len(lines) - 1, 5)].split()
        if len(cells) > 1 and all(classify(cells)):
            return Dialect(" ")  # As numpy.savetxt writes them.
    return dialect


@cache
def _database(pid: int) -> Any:
    """One for each process, since opening it takes longer than parsing a small file."""
    import duckdb

    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    return duckdb.connect(config=offline | {"threads": 1})


def _sniff(lines: list[str], separator: str | None) -> Dialect:
    import duckdb

    query = (
        "SELECT Delimiter, Quote, Escape FROM sniff_csv($path, all_varchar = true, "
        f"ignore_errors = true{', delim = $separator' if separator else ''})"
    )
    with tempfile.TemporaryDirectory() as folder, _database(os.getpid()).cursor() as db:
        top = Path(folder, "top.csv")
        top.write_text(
            "".join(line.rstrip("\r\n") + "\n" for line in lines[: 2 * _TOP_RECORDS]), "utf-8"
        )
        parameters = {"path": str(top)} | ({"separator": separator} if separator else {})
        try:
            found, quote, escape = db.execute(query, parameters).fetchall()[0]
        except duckdb.InvalidInputException:
            return Dialect(separator or ",")
    dialect = Dialect(found, quote if len(quote) == 1 else '"', escape if escape == "\\" else None)
    if dialect.quote == "'" and any(r.next_line > r.line + 1 for r in _records(lines, dialect)):
        return Dialect(found)  # Two apostrophes would swallow the rows between them.
    return dialect


def _below_title(records: list[_Record], file: File, options: CsvOptions) -> list[_Record]:
    """Leave out the lines above the table, which spreadsheets pad with separators."""
    width = _usual_width(records)
    fullest = max(record.n_filled for record in records if len(record.cells) == width)
    start = next(place for place, record in enumerate(records) if len(record.cells) == width)
    for place, record in enumerate(records[start:], start):
        kinds = classify(record.cells)
        if True in kinds and (record.n_filled > 1 or width == 1):
            break
        if len(record.cells) == width and 2 * record.n_filled > fullest:
            start = place
            break
    for record in records[:start]:
        if record.n_filled > 1 and False not in classify(record.cells):
            raise _unclear_start(file, record, records[start])
    top = records[start]
    if start and options.header is None and False not in classify(top.cells):
        raise _unclear_start(file, records[start - 1], top)
    return records[start:]


def _unclear_start(file: File, above: _Record, top: _Record) -> ValueError:
    return ValueError(
        f"In {file}, line {above.line + 1} has {len(above.cells)} cells, and line {top.line + 1} "
        f"has {len(top.cells)}. If the lines above the table are a title, say skip_rows={top.line} "
        "(--skip-rows). If the commas are decimal, say separator=';' (--separator)."
    )


def _is_header(top: list[str], below: list[list[str]], file: File) -> bool:
    """Whether the first record names the columns: whether it has words above numbers."""
    kinds = classify([cell for cells in (top, *below[:50]) for cell in cells])
    columns = [kinds[place :: len(top)] for place in range(len(top))]
    heads = [column[0] for column in columns if column[1:].count(True) > column[1:].count(False)]
    if False in heads or (not heads and True not in kinds[: len(top)]):
        return True
    numbers = [cell.strip() for cell, kind in zip(top, kinds, strict=False) if kind]
    if len(numbers) < 2 or not all(cell.isdecimal() for cell in numbers):
        return False
    first = int(numbers[0])
    if [int(cell) - first for cell in numbers] != list(range(len(numbers))):
        return False
    whole = all(cell.strip().isdecimal() for cells in below for cell in cells[-len(numbers) :])
    if first == 0 and (not whole or not top[0].strip()):
        return True  # pandas numbers the columns of a frame that was made from an array.
    if first == 0 or 1900 <= first <= 2100 or (first == 1 and not whole):
        raise ValueError(
            f"The first row of {file} has {', '.join(numbers[:5])}, which may be names or data. "
            "Say header=True or header=False (--header, --no-header)."
        )
    return False
