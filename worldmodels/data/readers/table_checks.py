"""Cells that cannot be read, and numbers that can but do not mean what they say."""

import re

import numpy as np

from worldmodels.data.readers.table_cells import COMMA_NUMBER, Cells
from worldmodels.data.readers.table_file import ROW_FAULTS

_DROP = "skip such rows with drop_bad_rows=True (--drop-bad-rows)."
# What loggers write for no reading: a row of nines, or the end of an integer or float type.
_MISSING_CODE = re.compile(
    r"-?9{3,}(\.(9+|25))?|-99(\.9+)?|-?3276[78]|65535|-?214748364[78]|4294967295|.*e\+([3-9]\d|\d{3})"
)
_FAR = 5.0  # times the range of the other values
_GROUPED = r"[-+]?(0|[1-9][0-9]{0,2}(\.[0-9]{3})*)"


def describe_bad_row(cells: Cells, row: int, roles: dict[str, str]) -> str:
    def is_bad(name: str) -> bool:
        column = cells.columns[name]
        return not (
            np.isin(column.values[row], (0, 1)) if column.kind == "flag" else np.isfinite(column.values[row])
        ).all()

    # A row may lack its step and still be a final state, so the cells that every row needs come first.
    name = min(filter(is_bad, cells.columns), key=lambda name: roles[name] not in ("obs", "episode", "time"))
    column, (text, fault) = cells.columns[name], cells.text_at(name, row)
    if fault:
        return f"{cells.place(row)}: {ROW_FAULTS[fault]}. Mend it, or {_DROP}"
    expected = {
        "flag": "0, 1, True or False",
        "id": "an episode id",
        "label": "a label",
        "list": f"a list of {column.width} numbers",
    }.get(column.kind, "a number")
    remedy = f"Mend it, or {_DROP}"
    if roles[name] == "time":
        expected = "a number or a year-first date (for other dates pass time_format, such as '%d/%m/%Y')"
    elif column.kind == "number" and text:
        remedy = f"Make it a plain number with no unit, or {_DROP}"
        if roles[name] != "reward" and not (column.values > np.floor(column.values)).any():
            remedy += f" If the column holds categories, pass labels=[{name!r}] (--labels)."
    found = repr(text[:60]) if text else "a blank"
    return f"{cells.place(row)}, column {name!r}: expected {expected}, found {found}. {remedy}"


def require_no_missing_codes(cells: Cells, name: str) -> None:
    for values in cells.columns[name].values.T:
        ends = np.fmin.reduce(values), np.fmax.reduce(values)
        # Eight digits would show that a code was stored as a float32.
        codes = [end for end in ends if any(_MISSING_CODE.fullmatch(f"{end:.{digits}g}") for digits in (7, 15))]
        rest = values[np.isfinite(values) & ~np.isin(values, codes)] if codes else values[:0]
        for code in codes if len(rest) else ():
            low, high = rest.min(), rest.max()
            if max(low - code, code - high) > _FAR * (high - low) > 0:
                raise ValueError(
                    f"{cells.place(int((values == code).argmax()))}, column {name!r}: {code:.15g} among values from "
                    f"{low:.6g} to {high:.6g} looks like a code for a missing value. Pass missing=[{code:.17g}] and "
                    "drop_bad_rows=True to skip such rows, or missing=[] if it is real (--missing)."
                )


def require_one_meaning_of_marks(cells: Cells, name: str) -> None:
    column = cells.columns[name]
    if any(map(COMMA_NUMBER.fullmatch, column.examples)):
        raise ValueError(
            f"{cells.find(name, COMMA_NUMBER.pattern)}, where the comma may mark decimals or thousands. "
            "Pass decimal=',' or decimal='.' (--decimal)."
        )
    if _may_group_by_points(cells, name):
        cell = cells.find(name, r".*\..*")
        raise ValueError(
            f"{cell}, where the point may mark decimals or thousands. "
            "Pass decimal='.', or decimal=',' if it marks thousands (--decimal)."
        )


def _may_group_by_points(cells: Cells, name: str) -> bool:
    """1.010 is a fraction, unless all the column could be grouped and it has 980 too, or the file is a European one."""
    column = cells.columns[name]
    if not all(re.fullmatch(_GROUPED, text) for text in column.examples):
        return False
    size = np.abs(column.values[:, 0])
    fractional = size > np.floor(size)
    if not fractional.any():
        return False
    crosses = np.fmax.reduce(size[~fractional], initial=0) > 10 * size[fractional].min()
    for table in cells.tables:
        if table.types.get(name, "VARCHAR") == "VARCHAR" and (crosses or table.separator == ";"):
            cell = table.cell(name)
            grouped, some_points, all_points = table.fetch(
                f"SELECT bool_and(regexp_full_match({cell}, '{_GROUPED}')), bool_or(contains({cell}, '.')), "
                f"bool_and(contains({cell}, '.')) FROM {table.rows}"
            )[0]
            if grouped and some_points and (not all_points or table.separator == ";"):
                return True
    return False
