"""Text and spreadsheets as plain UTF-8 rows for DuckDB, with their header found by the wanted columns."""

import csv
import gzip
import io
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

_MOST_TITLE_ROWS = 500
_SEPARATORS = (",", ";", "\t", "|", " ")


class ObservationLayout(NamedTuple):
    header: list[str]  # empty for an empty file
    separator: str


def bare(name: str) -> str:
    return re.sub(r"[\s_\ufeff]+|^[#\ufeff]+", "", name).casefold()


def open_text(path: Path, encoding: str) -> IO[str]:
    if ".gz" in (path.suffix.lower(), path.resolve().suffix.lower()):
        return gzip.open(path, "rt", encoding=encoding)
    return path.open(encoding=encoding)


def copy_text(file: IO[str], out: IO[str], start: str) -> None:
    out.write(start)
    shutil.copyfileobj(file, out)


def copy_delimited(file: IO[str], out: IO[str], wanted: Sequence[str], separator: str | None) -> ObservationLayout:
    """Write the rows below the header, on the lines that they had, so that DuckDB's errors name the right one."""
    top = list(islice(file, _MOST_TITLE_ROWS))
    marks = [separator.replace("\\t", "\t")] if separator else _SEPARATORS
    # numpy.savetxt writes its header as a comment.
    lines = [re.sub(r"^\ufeff?(# +)?", "", line) for line in top]
    headers = [(place, mark, _split(line, mark)) for mark in marks for place, line in enumerate(lines) if line.strip()]
    if not headers:
        return ObservationLayout([], ",")
    place, mark, header = max(headers, key=lambda found: _rank(found[2], wanted, spaced=found[1] == " "))
    body = top[place + 1 :]
    if top[place].startswith("#") and body and len(_split(body[0], mark)) == 1:  # its header is free text
        mark = next((other for other in marks if len(_split(body[0], other)) == len(header)), mark)
    out.write("\n" * (place + 1))
    if mark == " ":
        csv.writer(out, lineterminator="\n").writerows(_aligned(chain(body, file)))
        return ObservationLayout(header, ",")
    copy_text(file, out, "".join(body))
    return ObservationLayout(header, mark)


def copy_workbook(
    path: Path, out: IO[str], wanted: Sequence[str], sheet: str | None, decimal: str | None
) -> ObservationLayout:
    """Write the rows of the one sheet that has the wanted columns."""
    try:
        from python_calamine import CalamineError, CalamineWorkbook
    except ImportError as error:
        raise ImportError("Reading .xlsx needs its reader. Install it with: pip install python-calamine") from error

    def text(cell: Any) -> str:
        return repr(cell).removesuffix(".0").replace(".", decimal or ".") if isinstance(cell, float) else str(cell)

    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(path.read_bytes()))
        if sheet is not None and sheet not in book.sheet_names:
            raise ValueError(f"{path} has no sheet {sheet!r}. Choose one of {book.sheet_names}.")
        names = [sheet] if sheet else book.sheet_names
        sheets = {name: book.get_sheet_by_name(name, load_merged_cells=False).to_python() for name in names}
    except CalamineError as error:
        raise ValueError(f"{path} is damaged or not a workbook ({error}). Save it again.") from error
    headers = [
        (name, place, [text(cell).strip() for cell in row])
        for name, rows in sheets.items()
        for place, row in enumerate(rows[:_MOST_TITLE_ROWS])
    ]
    if not headers:
        return ObservationLayout([], ",")
    name, place, header = max(headers, key=lambda found: _rank(found[2], wanted))
    if len(fitting := sorted({found[0] for found in headers if {*map(bare, wanted)} <= {*map(bare, found[2])}})) > 1:
        raise ValueError(f"The sheets {fitting} of {path} all have these columns. Choose one with sheet= (--sheet).")
    csv.writer(out, lineterminator="\n").writerows(map(text, row) for row in sheets[name][place + 1 :])
    return ObservationLayout(header, ",")


def _rank(cells: list[str], wanted: Sequence[str], *, spaced: bool = False) -> tuple[int, float]:
    """The header names the most wanted columns. A title may name some too, but only spaces set its words apart."""
    words = sum(bool(re.match(r"\W*[^\W\d]", cell)) for cell in cells)
    return len(set(map(bare, cells)) & set(map(bare, wanted))), min(words, 1.5) if spaced else words


def _split(line: str, mark: str) -> list[str]:
    try:
        rows = (
            _aligned([line])
            if mark == " "
            else csv.reader([line.replace(mark, "\x1f")], delimiter="\x1f", skipinitialspace=True)
        )
        return [cell.replace("\x1f", mark).strip() for cell in next(rows, [])]
    except csv.Error:  # a cell too long to be a name
        return []


def _aligned(lines: Iterable[str]) -> Iterator[list[str]]:
    return csv.reader(
        (line.strip().replace("\t", " ") for line in lines), delimiter=" ", skipinitialspace=True, strict=True
    )
