"""A table file or a data frame opened by DuckDB, with its wanted columns found.

Users' names and text reach SQL only as quoted identifiers and parameters.
"""

import contextlib
import csv
import glob
import os
import re
import tempfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from worldmodels.data.readers import table_text
from worldmodels.data.readers.table_text import bare

KINDS = {".parquet": "parquet", ".pq": "parquet", ".jsonl": "json", ".ndjson": "json", ".json": "json", ".xlsx": "xlsx"}
EMPTY = 1
ROW_FAULTS = {
    2: "it has fewer cells than the header",
    3: "it has more cells than the header",
    4: "it is a row of totals",
    5: "it is not valid JSON",
}
_BLANKS = "('', 'nan', 'na', 'n/a', '#n/a', 'null', '<na>')"


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """What a file cannot say for itself."""

    encoding: str = "utf-8"
    sheet: str | None = None
    separator: str | None = None
    decimal: str | None = None
    time_format: str | None = None
    labels: Sequence[str] = ()  # columns to read as text labels even though most cells are numbers
    missing: Sequence[float] | None = None  # the numbers that stand for a blank

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', got {self.decimal!r}.")


class EmptyTable(ValueError):
    """A table with no rows, which one of several may be."""


@contextlib.contextmanager
def workspace() -> Iterator[tuple[Any, Path]]:
    """A database, and a folder for decoded text."""
    try:
        import duckdb
    except ImportError as error:
        raise ImportError('Reading tables needs DuckDB. Install it with: pip install "duckdb>=2.0"') from error
    # With more threads, DuckDB keeps the order of the rows only for some of the plans that it may choose.
    config: dict[str, Any] = {"autoinstall_known_extensions": False, "temp_directory": "", "threads": 1}
    with tempfile.TemporaryDirectory() as folder, duckdb.connect(config=config) as db:
        # The type of a pandas column of objects must not be guessed from a sample.
        db.execute("SET disabled_optimizers = 'common_subexpressions,in_clause'")  # both run slow paths for every cell
        db.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'; SET pandas_analyze_sample = 1000000000")
        yield db, Path(folder)


class Table:
    """`all_rows` and `rows` are SQL for the rows with and without the empty ones; `fault` is 0 for a sound row."""

    def __init__(
        self, source: Any, name: str, roles: Mapping[str, str], dialect: Dialect, db: Any, scratch: Path
    ) -> None:
        self.name, self.db, self.separator, self.added_rows = name, db, "", 0
        self.parameters: dict[str, Any] = {}
        self.types: dict[str, str] = {}  # of the wanted columns, unless the file holds only text
        self._roles, self._wanted, self._fault = roles, list(roles), "0"
        if not isinstance(source, Path):
            self._open_frame(source, f"frame{scratch.name}")
        elif not source.is_file():
            raise FileNotFoundError(f"There is no table at {name}. Check the path.")
        elif (kind := _kind(source)) == "parquet":
            self._open_parquet(source)
        else:
            self._open_text(source, kind, dialect, scratch)
        self.all_rows = f"(SELECT *, {self._fault} AS fault FROM {self._relation})"
        self.rows = f"(FROM {self.all_rows} WHERE fault <> {EMPTY})"
        if not self.fetch(f"SELECT 1 FROM {self.rows} LIMIT 1"):
            raise EmptyTable(f"{name} has a header and no rows. Check that the log was written.")

    def cell(self, name: str) -> str:
        """SQL for a column's trimmed text, or NULL where it is blank."""
        text = self._text(name)
        return f"(CASE WHEN lower({text}) NOT IN {_BLANKS} THEN {text} END)"

    def text_at(self, name: str, row: int) -> tuple[str, int]:
        """A cell's text, and its row's fault."""
        text, fault = self.fetch(f"SELECT {self._text(name)}, fault FROM {self.rows} LIMIT 1 OFFSET {row}")[0]
        return text or "", fault

    def fetch(self, query: str, **parameters: Any) -> list[Any]:
        """Run a query that reads `rows` or `all_rows`."""
        with self.naming_errors():
            return list(self.db.execute(query, self.parameters | parameters).fetchall())

    @contextlib.contextmanager
    def naming_errors(self) -> Iterator[None]:
        import duckdb

        try:
            yield
        except duckdb.Error as error:
            cause = re.sub(r' in file "[^"]*"', "", " ".join(str(error).split("Possible")[0].split()))
            cause = re.sub(r"Expected Number of Columns.*", "It has more cells than the header.", cause)
            raise ValueError(
                f"Cannot read {self.name} as a table ({cause[:300]}). Mend that place. A file must be whole, and "
                "CSV, TSV, JSON Lines, Parquet or .xlsx, as its name says."
            ) from error

    def _open_text(self, path: Path, kind: str, dialect: Dialect, scratch: Path) -> None:
        try:
            with scratch.open("w", encoding="utf-8", newline="") as out:
                if kind == "xlsx":
                    layout = table_text.copy_workbook(path, out, self._wanted, dialect.sheet, dialect.decimal)
                else:
                    with table_text.open_text(path, dialect.encoding) as file:
                        if kind == "json":
                            table_text.copy_text(file, out, file.read(1).lstrip("\ufeff"))
                        else:
                            layout = table_text.copy_delimited(file, out, self._wanted, dialect.separator)
                if kind != "json":
                    # An open quote would swallow the rest of the file unseen, but is an error at this empty row.
                    out.write('\n"\f"\n')
                    self.added_rows = 1
        except (UnicodeError, LookupError) as error:
            raise ValueError(
                f"{self.name} is not {dialect.encoding} text ({getattr(error, 'reason', error)}). Pass its encoding, "
                "such as encoding='cp1252' or encoding='utf-16' (--encoding)."
            ) from error
        except (OSError, EOFError, zlib.error, csv.Error) as error:
            raise ValueError(f"Cannot read {self.name} ({error}). Check that it is whole and readable.") from error
        self.parameters["path"] = glob.escape(str(scratch))
        if kind == "json":
            self._open_json(scratch)
        else:
            self._open_csv(layout)

    def _open_csv(self, layout: table_text.ObservationLayout) -> None:
        if not any(layout.header):
            raise EmptyTable(f"{self.name} is empty. Check that the log was written.")
        # A spare column catches surplus cells, and only a cell that the row lacks is NULL.
        columns = [f"c{index}" for index in range(len(layout.header) + 1)]
        last = max(index for index, name in enumerate(layout.header) if name)
        self.separator = self.parameters["separator"] = layout.separator
        self._relation = (
            f"read_csv($path, columns = {dict.fromkeys(columns, 'VARCHAR')}, delim = $separator, quote = '\"', "
            "escape = '\"', header = false, auto_detect = false, hive_partitioning = false, null_padding = true, "
            "nullstr = chr(1), parallel = false)"
        )
        self._choose(layout.header, columns)
        # A spreadsheet's totals would pass for a step, but a state or an action may be labelled "total".
        is_value = any(self.columns[name] == "c0" for name, role in self._roles.items() if role == "value")
        totals = "c0 >= 'A' AND regexp_full_match(c0, '(?i)(grand |sub)?totals?:? *')"
        self._fault = (
            f"CASE WHEN (CASE WHEN c0 >= '!' THEN false ELSE regexp_full_match(concat({', '.join(columns)}), '\\s*') "
            f"END) THEN {EMPTY} WHEN c{last} IS NULL THEN 2 WHEN trim({columns[-1]}) <> '' THEN 3 "
            f"WHEN {'false' if is_value else totals} THEN 4 ELSE 0 END"
        )

    def _open_json(self, scratch: Path) -> None:
        """Keys are looked up in each object, because DuckDB's column names ignore case."""
        with scratch.open(encoding="utf-8") as file:
            by_line = re.fullmatch(r"\s*\{.*\}\s*", file.readline(1 << 24))
        # Only where each line is a row can a broken one be told apart from the others. It is then NULL.
        layout = "format = 'newline_delimited', ignore_errors = true" if by_line else "format = 'auto'"
        objects = f"read_json_objects($path, {layout}, hive_partitioning = false)"
        self._fault = "CASE WHEN cells IS NULL THEN 5 ELSE 0 END"
        keys = [row[0] for row in self.fetch(f"SELECT DISTINCT unnest(json_keys(json)) FROM {objects}")]
        if not keys:
            raise EmptyTable(f"{self.name} holds no JSON objects. Check that the log was written.")
        keys.sort()
        found = [keys[self._find(name, keys)] for name in self._wanted]
        self.parameters["keys"] = ["/" + key.replace("~", "~0").replace("/", "~1") for key in found]
        self._relation = f"(SELECT json_extract_string(json, $keys) AS cells FROM {objects})"
        self.columns = {name: f"cells[{index}]" for index, name in enumerate(self._wanted, 1)}

    def _open_parquet(self, path: Path) -> None:
        self.parameters["path"] = glob.escape(str(path.resolve()))
        if os.fsencode(path.resolve()).decode(errors="replace") != str(path.resolve()):
            raise ValueError(f"The path of {self.name} is not UTF-8, which DuckDB needs. Rename it.")
        self._relation = "read_parquet($path, hive_partitioning = false)"
        # DuckDB renames columns that differ only in case, so the names come from the schema, a flattened tree.
        names, nested = [], 0
        for name, children in self.fetch("SELECT name, num_children FROM parquet_schema($path)")[1:]:
            names += [] if nested else [name]
            nested += (children or 0) - bool(nested)
        self._choose_typed(names)

    def _open_frame(self, frame: Any, alias: str) -> None:
        if is_pandas := hasattr(frame, "iloc"):
            levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
            frame = frame.reset_index(levels) if levels else frame
        elif hasattr(frame, "collect"):
            frame = frame.collect()
        places = [self._find(name, list(map(str, frame.columns))) for name in self._wanted]
        if is_pandas:
            chosen = frame.iloc[:, places].set_axis([f"c{index}" for index in range(len(places))], axis=1)
            for column in chosen.columns:
                if len(chosen) and np.ndim(chosen[column].iloc[0]) > 1:  # DuckDB takes only flat arrays
                    chosen[column] = chosen[column].map(np.ravel, na_action="ignore")
        else:
            frame = frame.select(**{f"c{index}": frame[:, place] for index, place in enumerate(places)})
            chosen = SimpleNamespace(__arrow_c_stream__=frame.__arrow_c_stream__)  # which needs no PyArrow
        with self.naming_errors():
            self.db.register(alias, chosen)
        self._relation = alias
        self._choose_typed(list(self._wanted))

    def _choose_typed(self, names: list[str]) -> None:
        types = [row[1] for row in self.fetch(f"DESCRIBE FROM {self._relation}")]
        columns = [f"c{index}" for index in range(len(types))]
        self._relation = f"(FROM {self._relation} AS t({', '.join(columns)}))"
        self._choose(names, columns)
        self.types = {name: types[columns.index(column)] for name, column in self.columns.items()}

    def _choose(self, names: list[str], columns: list[str]) -> None:
        self.columns = {name: columns[self._find(name, names)] for name in self._wanted}

    def _find(self, name: str, columns: list[str]) -> int:
        matches = [index for index, column in enumerate(columns) if column == name]
        matches = matches or [index for index, column in enumerate(columns) if bare(column) == bare(name)]
        if len(matches) > 1:
            numbers = ", ".join(str(index + 1) for index in matches)
            raise ValueError(f"{name!r} could be any of the columns {numbers} in {self.name}. Rename one of them.")
        if not matches:
            listed = ", ".join(repr(column[:60]) for column in columns[:50])
            hint = "Name one of those."
            if self.separator and (len(columns) == 1 or any(re.search(r"\0|^[-\d.]+$", text) for text in columns)):
                hint = "The header may be missing, or the file may need separator= or encoding=."
            raise ValueError(f"{self.name} has no column {name!r}. Found: {listed}. {hint}")
        return matches[0]

    def _text(self, name: str) -> str:
        text = f"trim({self.columns[name]}::VARCHAR)"
        # One blank turns a frame's whole numbers into floats.
        return rf"regexp_replace({text}, '\.0$', '')" if self.types.get(name) in ("FLOAT", "DOUBLE") else text


def _kind(path: Path) -> str:
    """By the file's name, or else by that of the file which it links to."""
    suffixes = [suffix.lower() for name in (path, path.resolve()) for suffix in name.suffixes[-2:]]
    return next((KINDS[suffix] for suffix in suffixes if suffix in KINDS), "csv")
