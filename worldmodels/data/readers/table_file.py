"""A table file opened by DuckDB, with its wanted columns found.

Users' names and text reach SQL only as quoted identifiers and parameters.
"""

import glob
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_BLANKS = "('', 'nan', 'na', 'n/a', '#n/a', 'null', '<na>')"
_MOST_TITLE_ROWS = 50
# DuckDB's lenient mode would read these two, but it also drops a row's surplus cells without a word.
_LINES_HINT = "Every row needs as many cells as the header: no line of only spaces, and no mix of LF and CRLF."
_DECIMAL_HINT = "With decimal commas, pass separator=';' and decimal=',' (--separator, --decimal)."


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """What a file cannot say for itself."""

    separator: str | None = None
    decimal: str | None = None
    time_format: str | None = None
    labels: Sequence[str] = ()  # columns to read as text labels even though most cells are numbers

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', got {self.decimal!r}.")


class TableFile:
    def __init__(self, path: Path, wanted: Sequence[str], dialect: Dialect) -> None:
        try:
            import duckdb
        except ImportError as error:
            raise ImportError('Reading tables needs DuckDB. Install it with: pip install "duckdb>=1.3"') from error
        if not path.is_file():
            raise FileNotFoundError(f"There is no table at {path}. Check the path.")
        self.path, self.dialect, self._error = path, dialect, duckdb.Error
        self.db = duckdb.connect(config={"autoinstall_known_extensions": False, "temp_directory": ""})
        self.db.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'")
        self._parameters: dict[str, Any] = {"path": glob.escape(str(path.resolve()))}
        suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
        self.kind = (
            "parquet"
            if suffixes & {".parquet", ".pq"}
            else "json"
            if suffixes & {".jsonl", ".ndjson", ".json"}
            else "csv"
        )
        settings = {
            "parquet": "",
            "json": ", sample_size = -1, maximum_depth = 1",
            "csv": ", header = false, all_varchar = true, comment = ''",
        }[self.kind]
        if self.kind == "csv" and dialect.separator:
            settings, self._parameters["separator"] = settings + ", delim = $separator", dialect.separator
        self.source = f"read_{self.kind}($path, hive_partitioning = false{settings})"
        columns = [row[0] for row in self.run(f"DESCRIBE FROM {self.source}").fetchall()]
        quoted = ['"' + column.replace('"', '""') + '"' for column in columns]
        filled = " OR ".join(f"{self._text(column)} <> ''" for column in quoted)
        self.rows = f"(FROM {self.source} WHERE {filled})"  # the data rows, empty ones left out
        if self.kind == "csv":
            columns = self._take_header(wanted)
        self.columns = {name: quoted[self._find(name, columns)] for name in wanted}

    def close(self) -> None:
        self.db.close()

    def cell(self, name: str) -> str:
        """SQL for a column's trimmed text, or NULL where it is blank."""
        text = self._text(self.columns[name])
        return f"(CASE WHEN lower({text}) NOT IN {_BLANKS} THEN {text} END)"

    def text_at(self, name: str, row: int) -> str:
        found = self.run(f"SELECT {self._text(self.columns[name])} FROM {self.rows} LIMIT 1 OFFSET {row}").fetchall()
        return str(found[0][0] or "")

    def run(self, query: str, **parameters: Any) -> Any:
        """Run a query that reads `rows` or `source`."""
        try:
            return self.db.execute(query, self._parameters | parameters)
        except self._error as error:
            cause = " ".join(str(error).split("Possible")[0].split())[:300]
            raise ValueError(
                f"Cannot read {self.path} as a table ({cause}). It must be Parquet, or UTF-8 CSV, TSV or JSON Lines. "
                f"{_LINES_HINT} {_DECIMAL_HINT}"
            ) from error

    def _take_header(self, wanted: Sequence[str]) -> list[str]:
        """The header is the row that names the most wanted columns: a spreadsheet pads its titles to look like rows."""
        top = self.run(f"FROM {self.rows} LIMIT {_MOST_TITLE_ROWS}").fetchall()
        if not top:
            raise ValueError(f"{self.path} is empty. Check that the log was written.")
        texts = [[(cell or "").strip() for cell in row] for row in top]
        header = max(texts, key=lambda row: len(set(map(_bare, row)) & set(map(_bare, wanted))))
        self.rows = f"(FROM {self.rows} OFFSET {texts.index(header) + 1})"
        return header

    def _find(self, name: str, columns: list[str]) -> int:
        matches = [index for index, column in enumerate(columns) if column == name]
        matches = matches or [index for index, column in enumerate(columns) if _bare(column) == _bare(name)]
        if len(matches) > 1:
            numbers = ", ".join(str(index + 1) for index in matches)
            raise ValueError(f"{name!r} could be any of the columns {numbers} in {self.path}. Rename one of them.")
        if not matches:
            listed = ", ".join(repr(column[:60]) for column in columns[:50])
            misread = len(columns) == 1 or any(re.search(r"[;\t]|^[-\d.]+$", column) for column in columns)
            hint = f" The header may be missing, or the separator misread. {_LINES_HINT} {_DECIMAL_HINT}"
            raise ValueError(f"{self.path} has no column {name!r}. Found: {listed}.{hint * misread}")
        return matches[0]

    def _text(self, column: str) -> str:
        return f"trim(to_json({column}) ->> '$')" if self.kind == "json" else f"trim({column}::VARCHAR)"


def _bare(name: str) -> str:
    return re.sub(r"[\s_]+", "", name).casefold()
