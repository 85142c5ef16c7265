"""Telling which columns of a table hold x and g(x), from the lines above it."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from jaxscm._core.inputs import unknown

_ARGUMENTS = "x", "in", "input", "vin"
_VALUES = "y", "out", "output", "vout", "iout"
# A heading in a comment need not have the table's separator. A space before a unit is none.
_OTHER_SEPARATORS = r"\s*[;\t,]\s*", r"\s+(?![(\[])"


class Row(NamedTuple):
    line: int  # In the file, from 1.
    cells: list[str]
    is_comment: bool = False


def width_of(rows: list[Row]) -> int:
    """Up to the last column that holds anything."""
    return max(n + 1 for row in rows for n, cell in enumerate(row.cells) if cell)


def chosen_columns(
    rows: list[Row], above: list[Row], separator: str, columns: Sequence[int | str] | None
) -> list[int]:
    """`above` holds the titles, the headings and the comments before the `rows`."""
    width = width_of(rows)
    candidates = (_as_heading(row, width, separator) for row in reversed(above))
    headings = [heading for heading in candidates if heading is not None]
    if columns is None:
        return _in_order(_the_only_two(rows), headings)
    if isinstance(columns, str) or not isinstance(columns, Sequence) or len(columns) != 2:
        raise ValueError(f"columns must be two names or two numbers from 0, got {columns!r}.")
    if not headings and above and any(isinstance(column, str) for column in columns):
        raise ValueError(
            f"Line {above[-1].line} does not name each of the table's {width} columns; mend it, or "
            "choose the columns by their numbers from 0."
        )
    chosen = [_place(column, headings) for column in columns]
    if chosen[0] == chosen[1]:
        raise ValueError(f"columns names one column twice, in {columns!r}; give two.")
    return chosen


def _as_heading(row: Row, width: int, separator: str) -> Row | None:
    """With a name over each column, or None if its cells do not line up with them."""
    cells = [*row.cells] or [""]
    cells[0] = cells[0].lstrip("#%/* ")
    if separator != " " and len(cells) >= width:
        return row._replace(cells=cells)
    for pattern in _OTHER_SEPARATORS:
        names = re.split(pattern, separator.join(cells).strip())
        if len(names) == width:
            return row._replace(cells=names)
    return None


def _the_only_two(rows: list[Row]) -> list[int]:
    used = sorted({n for row in rows for n, cell in enumerate(row.cells) if cell})
    if len(used) == 1:
        raise ValueError("Only one column holds anything; give x and g(x) in two columns.")
    if len(used) != 2:
        line = next(row.line for row in rows if any(row.cells[used[-1] :]))
        raise ValueError(
            f"Line {line} shows {len(used)} columns, where x and g(x) are two; choose them with "
            "`columns`. With decimal commas, put semicolons between the columns."
        )
    return used


def _in_order(used: list[int], headings: list[Row]) -> list[int]:
    """The first is x, unless the nearest heading that tells says otherwise."""
    for heading in headings:
        first, second = (_stem(heading.cells[n]) for n in used)
        if first in _ARGUMENTS:
            return used
        is_value = first in (*_VALUES, "g", "f")
        # A comment such as "# against x" may be a sentence.
        if second in _ARGUMENTS and (is_value or not heading.is_comment):
            return used[::-1]
        if second in _ARGUMENTS or (first in _VALUES and second not in (*_VALUES, "g", "f")):
            where = "The comment in line" if heading.is_comment else "Line"
            raise ValueError(
                f"{where} {heading.line} may say that x is the second column; choose them with "
                "`columns`."
            )
    return used


def _stem(name: str) -> str:
    """Without a unit or an argument, as in "V_in (mV)" or "g(x)"."""
    return re.sub(r"[\s_]", "", re.split(r"[(\[/=]", name)[0].lower())


def _place(column: object, headings: list[Row]) -> int:
    if type(column) is int and column >= 0:
        return column
    for heading in headings:
        names = [name.lower() for name in heading.cells]
        places = [n for n, name in enumerate(names) if name == str(column).strip().lower()]
        if len(places) > 1:
            raise ValueError(
                f"Line {heading.line} names {len(places)} columns {column!r}; choose them by their "
                "numbers from 0."
            )
        if places:
            return places[0]
    if not headings:
        raise ValueError(f"No heading names a column {column!r}; choose by numbers from 0.")
    raise unknown("column", column, [name for heading in headings for name in heading.cells])
