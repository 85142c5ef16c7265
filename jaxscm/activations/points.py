"""Reading the points of a measured activation from a CSV file, as people save one.

Python's `csv` splits the cells. What it cannot tell is which lines are points. Only a comment, or a
line above the table that cannot be a point, is passed over. Every other line is read or is named in
an error.
"""

import csv
import math
import re
from collections.abc import Sequence
from pathlib import Path

from jaxscm.activations.headings import Row, chosen_columns, width_of

MAX_POINTS = 100_000
MAX_BYTES = 20 * 2**20
_MINUSES = str.maketrans(dict.fromkeys("−–‒‐‑﹣－", "-"))
_NUMBER = re.compile(r"[+-]?((\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|nan|inf|infinity)", re.I | re.A)
_DATE = re.compile(r"\d{1,4}([-/.])\d\d?\1\d{2,4}|\d\d?:\d\d(:\d\d)?")
_COMMENT = re.compile("#(?![A-Z#¡¿])")  # A spreadsheet's errors, such as #DIV/0!, are no comments.


def read_points(path: Path, columns: Sequence[int | str] | None) -> tuple[list[float], list[float]]:
    if not path.is_file() and path.exists():
        raise ValueError(f"{path} is a folder or a device; give a CSV file.")
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is past the limit of {MAX_BYTES >> 20} MiB for a table.")
    try:
        # Numbers are ASCII, so a heading in another encoding does no harm.
        return _parse(path.read_text("utf-8-sig", errors="replace"), columns)
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from None


def _parse(text: str, columns: Sequence[int | str] | None) -> tuple[list[float], list[float]]:
    if "\0" in text:
        raise ValueError("This is UTF-16, or no text at all; save it as CSV in UTF-8.")
    lines = [line.strip(" \xa0") for line in text.translate(_MINUSES).split("\n")]
    uncommented = ["" if _COMMENT.match(line) else line for line in lines]
    filled = [line for line in uncommented if re.search(r"\d", line)] or [""]
    if len(filled) > 2 * MAX_POINTS:
        raise ValueError(f"It is far past the limit of {MAX_POINTS:,} points; give fewer.")
    separator = next((x for x in ";\t," if x in filled[len(filled) // 2]), " ")
    rows = _split(uncommented, separator)
    first = _first_point(rows)
    titles = rows[:first]
    rows = rows[first:]
    _require_equal_widths(rows, separator)

    comments = [
        Row(n, _cells_of(line.lstrip("# "), separator), is_comment=True)
        for n, line in enumerate(lines[: rows[0].line - 1], 1)
        if _COMMENT.match(line)
    ]
    chosen = chosen_columns(rows, sorted(titles + comments), separator, columns)
    cells = [[_cell(row, n) for row in rows] for n in chosen]
    _require_one_decimal_mark([*cells[0], *cells[1]], separator)
    x, y = ([float(cell.replace(",", ".")) for cell in column] for column in cells)
    is_bare = not any(len(row.cells) > 1 for row in titles + comments)
    if is_bare and _may_be_numbered_heading(rows[0], x, y):
        raise ValueError(
            f"Line {rows[0].line} may be a heading or a point; delete it if it is a heading, or "
            "else write x,y above it."
        )
    return x, y


def _split(lines: list[str], separator: str) -> list[Row]:
    """Without the empty rows."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = []
    line = 1
    for cells in reader:
        swallowed = lines[line : reader.line_num]  # A quoted heading may well take two lines.
        if any(_may_be_a_point(_cells_of(x, separator)) for x in swallowed):
            raise ValueError(f"Line {line} opens a quote and does not close it; mend it.")
        cells = [cell.strip() for cell in cells]
        if any(cells):
            rows.append(Row(line, cells))
        line = reader.line_num + 1
    return rows


def _cells_of(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _first_point(rows: list[Row]) -> int:
    first = next((n for n, row in enumerate(rows) if _may_be_a_point(row.cells)), None)
    if first is None:
        raise ValueError("No row holds numbers; give x and g(x) in two columns.")
    while first and not _may_be_a_heading(rows[first - 1], rows[: first - 1]):
        first -= 1
    return first


def _is_numeral(cell: str) -> bool:
    """A number however it is written, such as (4.0) or 4.0-, but with no word in it."""
    rest = re.sub(r"(?<=[\d.])[eEdD][+-]?\d", "", _DATE.sub("", cell))
    is_bare = re.search(r"\d", rest) and not re.search(r"[^\W\d_]", rest)
    return bool(is_bare or _NUMBER.fullmatch(cell))


def _may_be_a_point(cells: list[str]) -> bool:
    """A title such as "Temperature,25" cannot be one, and "-4 V,n/a" can."""
    filled = [cell for cell in cells if cell] or [""]
    begins_like_a_number = re.match(r"\W*\d", _DATE.sub("", filled[0])) and len(filled) > 1
    return bool(begins_like_a_number or _is_numeral(filled[0]) or sum(map(_is_numeral, filled)) > 1)


def _may_be_a_heading(row: Row, above: list[Row]) -> bool:
    """A row such as "V1,I2" may be one, but neither "x=-4.0,y=-1.0" nor one of several alike."""

    def all_hold(pattern: str, cells: list[str]) -> bool:
        return len(cells) > 1 and all(re.search(pattern, cell) for cell in cells if cell)

    if any(map(_is_numeral, row.cells)) or all_hold(r"\.\d", row.cells):
        return False
    is_repeated = bool(above) and _pattern(above[-1]) == _pattern(row)
    return not (is_repeated and all_hold(r"\d", row.cells))


def _pattern(row: Row) -> list[str]:
    return [re.sub(r"[\d.,+-]+", "0", cell) for cell in row.cells]


def _require_equal_widths(rows: list[Row], separator: str) -> None:
    """A decimal comma, or a gap between spaces, would move a number into another column."""
    if separator not in ", ":
        return

    def numbers_end(row: Row) -> int:
        return max((n + 1 for n, x in enumerate(row.cells) if _NUMBER.fullmatch(x)), default=0)

    usual = rows[len(rows) // 2]
    for row in rows:
        if len(row.cells) != len(usual.cells) and 0 < numbers_end(row) != numbers_end(usual):
            raise ValueError(
                f"Line {row.line} shows {width_of([row])} columns and line {usual.line} shows "
                f"{width_of([usual])}; give every row the same. With decimal commas, put "
                "semicolons between the columns."
            )


def _cell(row: Row, column: int) -> str:
    cell = "".join(row.cells[column : column + 1])
    if not (_NUMBER.fullmatch(cell) and math.isfinite(float(cell.replace(",", ".")))):
        found = repr(cell[:30]) if cell else "nothing"
        raise ValueError(
            f"Line {row.line} has {found} where a finite number belongs; mend it, or put '# ' "
            "before it if it is no point."
        )
    return cell


def _require_one_decimal_mark(cells: list[str], separator: str) -> None:
    commas = [cell for cell in cells if "," in cell]
    grouped = all(re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", cell) for cell in commas)
    if commas and (any("." in cell for cell in cells) or (grouped and separator != ";")):
        raise ValueError(
            f"The comma in {commas[0]!r} may mark decimals or thousands; use one decimal mark "
            "throughout, and no mark for thousands."
        )
    are_whole = all(re.fullmatch(r"[+-]?\d+", cell) for cell in cells)
    if separator == "," and are_whole and any(re.fullmatch(r"0\d+", cell) for cell in cells):
        raise ValueError(
            "This looks like one column with decimal commas; give x and g(x) in two columns, with "
            "semicolons between them."
        )


def _may_be_numbered_heading(first: Row, x: list[float], y: list[float]) -> bool:
    """pandas heads unnamed columns with 0,1. As a point, that would have to suit the next ones."""
    if first.cells != ["0", "1"] or len(x) < 4:
        return False
    return x[1] <= 0 or abs(y[1] - y[0]) > 3 * (abs(y[2] - y[1]) + abs(y[3] - y[2]))
