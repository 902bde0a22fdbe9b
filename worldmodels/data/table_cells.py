"""The chosen columns of a table file, as numbers. DuckDB does all the reading."""

import glob
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from worldmodels.data.container import MAX_ARRAY_BYTES
from worldmodels.data.inference import MAX_DISCRETE_SPAN

Role = Literal["value", "number", "flag", "id", "time"]  # a value may be a number, a list of numbers or a text label

_SAMPLE = 5000
_BLANKS = "('', 'nan', 'na', 'n/a', '#n/a', 'null', '<na>')"
_LIST = re.compile(r"\s*(array|tensor)?\s*[\[(][-+\d\s.\[(]|\s*\[(np\.|true|false|nan)", re.IGNORECASE)
_COMMA_NUMBER = re.compile(r"[-+]?[\d.]*\d,\d[\d,.]*([eE][-+]?\d+)?")
_LOOKS_NUMERIC = re.compile(r"[-+−(]?\s*[$€£]?\s*[\d.,' \u00a0\u202f]*\d[\d.,]*([eE][-+]?\d+)?\s*[%$€£)]?|true|false", re.IGNORECASE)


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


@dataclass
class Cells:
    """One array (rows, width) a column, with NaN for a cell that is blank or unreadable."""

    path: Path
    values: dict[str, np.ndarray] = field(default_factory=dict)
    labels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    lists: set[str] = field(default_factory=set)


class Table:
    """An open table file. Users' names and text reach SQL only as quoted identifiers and parameters."""

    def __init__(self, path: Path, dialect: Dialect) -> None:
        try:
            import duckdb
        except ImportError as error:
            raise ImportError('Reading tables needs DuckDB. Install it with: pip install "duckdb>=1.3"') from error
        if not path.is_file():
            raise FileNotFoundError(f"There is no table at {path}. Check the path.")
        self.path, self.dialect, self._error = path, dialect, duckdb.Error
        self._db = duckdb.connect(config={"autoinstall_known_extensions": False, "temp_directory": ""})
        self._db.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'")
        self._parameters: dict[str, Any] = {"path": glob.escape(str(path.resolve()))}
        kinds = {suffix.lower() for suffix in path.suffixes[-2:]}
        if kinds & {".parquet", ".pq"}:
            self._source = "read_parquet($path, hive_partitioning = false)"
        elif kinds & {".jsonl", ".ndjson", ".json"}:
            self._source = "read_json($path, hive_partitioning = false, sample_size = -1, maximum_depth = 1)"
        else:
            self._source = "read_csv($path, hive_partitioning = false, header = true, all_varchar = true, comment = ''"
            self._source += ", delim = $separator)" if dialect.separator else ")"
            self._parameters |= {"separator": dialect.separator} if dialect.separator else {}
        self.columns: list[str] = [row[0] for row in self._run(f"DESCRIBE FROM {self._source}").fetchall()]
        filled = " OR ".join(f"{self._text(name)} <> ''" for name in self.columns)
        self._rows = f"(FROM {self._source} WHERE {filled})"

    def close(self) -> None:
        self._db.close()

    def read(self, roles: dict[str, Role], twins: dict[str, str]) -> Cells:
        """`twins` maps each next-state column to its state column, whose kind and labels it shares."""
        cells, found = Cells(self.path), {name: self._find(name) for name in roles}
        texts = ", ".join(self._cell(column) for column in found.values())
        sample = self._run(f"SELECT {texts} FROM {self._rows} LIMIT {_SAMPLE}").fetchall()
        if not sample:
            raise ValueError(f"{self.path} has a header and no rows. Check that the log was written.")
        seen = {name: [text for text in texts if text] for name, texts in zip(roles, zip(*sample, strict=True), strict=True)}
        expressions, widths, parameters = {}, {}, {}
        for index, (name, role) in enumerate(roles.items()):
            owner, cell = twins.get(name, name), self._cell(found[name])
            family = [other for other in roles if twins.get(other, other) == owner]
            examples = [text for other in family for text in seen[other]]
            widths[name] = 1
            if role == "id":
                expressions[name] = f"CASE WHEN {cell} IS NOT NULL THEN (hash({cell}) >> 11)::DOUBLE END"
            elif role == "value" and _mostly(_LIST.match, examples):
                expressions[name] = _list_expression(cell)
                lengths = self._db.execute(f"SELECT mode(len({_list_expression('t')})) FROM unnest($1) u(t)", [examples[:100]])
                widths[name] = max(1, lengths.fetchall()[0][0])
                cells.lists.add(name)
            elif role == "value" and (owner in self.dialect.labels or not _mostly(_LOOKS_NUMERIC.fullmatch, examples)):
                cells.labels[name] = cells.labels.get(owner) or self._labels(owner, [found[other] for other in family])
                parameters[f"p{index}"] = list(cells.labels[name])
                expressions[name] = f"(list_position($p{index}, {cell}) - 1)::DOUBLE"
            elif role == "time" and (self.dialect.time_format or not _mostly(_is_float_or_comma_number, examples)):
                parsed = f"try_strptime({cell}, $p{index})" if self.dialect.time_format else _iso_time(cell)
                parameters |= {f"p{index}": self.dialect.time_format} if self.dialect.time_format else {}
                expressions[name] = f"epoch({parsed})"
            else:
                expressions[name] = self._number(name, found[name], role, examples)
        most = MAX_ARRAY_BYTES // (32 * sum(widths.values()))
        if self._source.startswith("read_parquet") and self._run(f"SELECT count(*) FROM {self._source}").fetchall()[0][0] > most:
            raise ValueError(f"{self.path} has over {most:,} rows, the limit for these columns. Import it in parts.")
        selected = ", ".join(f"{expression} AS c{index}" for index, expression in enumerate(expressions.values()))
        self._run(f"CREATE TABLE cells AS SELECT {selected} FROM {self._rows} LIMIT {most + 1}", **parameters)
        for index, (name, width) in enumerate(widths.items()):
            column = f"c{index}"
            if name in cells.lists:
                column = f"unnest(CASE WHEN len({column}) = {width} THEN {column} ELSE list_resize([NULL], {width}) END)"
            array = self._db.execute(f"SELECT {column} AS v FROM cells").fetchnumpy()["v"]
            cells.values[name] = np.ma.filled(array, np.nan).reshape(-1, width)
            if len(cells.values[name]) > most:
                raise ValueError(f"{self.path} has over {most:,} rows, the limit for these columns. Import it in parts.")
        self._db.execute("DROP TABLE cells")
        return cells

    def text_at(self, name: str, row: int) -> str:
        text: str | None = self._run(f"SELECT {self._text(self._find(name))} FROM {self._rows} LIMIT 1 OFFSET {row}").fetchall()[0][0]
        return text or ""

    def _find(self, name: str) -> str:
        def bare(text: str) -> str:
            return re.sub(r"[\s_]+", "", text).casefold()

        matches = [name] if name in self.columns else [column for column in self.columns if bare(column) == bare(name)]
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise ValueError(f"{name!r} could be any of the columns {matches} in {self.path}. Give its exact name.")
        listed = ", ".join(repr(column[:60]) for column in self.columns[:50])
        misread = len(self.columns) == 1 or any(re.search(r"[;\t]|^column\d+$|^[-\d.]+$", c) for c in self.columns)
        hint = (
            " The separator or header may have been misread, which decimal commas and uneven rows cause: "
            "pass separator=';' and decimal=',' (--separator, --decimal), or mend the rows."
        )
        raise ValueError(f"{self.path} has no column {name!r}. Found: {listed}.{hint * misread}")

    def _number(self, name: str, column: str, role: Role, examples: list[str]) -> str:
        cell, decimal = self._cell(column), self.dialect.decimal
        if decimal is None and (comma := next(filter(_COMMA_NUMBER.fullmatch, examples), None)):
            raise ValueError(
                f"{self.path} has {comma!r} in column {name!r}, where the comma may mark decimals or thousands. "
                "Pass decimal=',' or decimal='.' (--decimal)."
            )
        word = f"TRY_CAST({cell} AS BOOLEAN)" if role == "flag" else f"(MAP {{'true': 1, 'false': 0}})[lower({cell})]"
        if decimal is None:
            return f"coalesce(TRY_CAST({_quoted(column)} AS DOUBLE), TRY_CAST({cell} AS DOUBLE), {word}::DOUBLE)"
        thousands = "." if decimal == "," else ","
        # A thousands mark counts only between groups of three, so that 0.5 under decimal=',' is refused and not 5.
        grouped = f"regexp_full_match({cell}, '[-+]?[1-9][0-9]{{0,2}}([{thousands}][0-9]{{3}})+([{decimal}][0-9]*)?')"
        digits = f"CASE WHEN {grouped} OR NOT contains({cell}, '{thousands}') THEN replace({cell}, '{thousands}', '') END"
        return f"coalesce(TRY_CAST(replace({digits}, ',', '.') AS DOUBLE), {word}::DOUBLE)"

    def _labels(self, name: str, columns: list[str]) -> tuple[str, ...]:
        cells = f"SELECT unnest([{', '.join(map(self._cell, columns))}]) AS label FROM {self._rows}"
        query = f"SELECT DISTINCT label FROM ({cells}) WHERE label IS NOT NULL ORDER BY 1 LIMIT {MAX_DISCRETE_SPAN + 1}"
        labels = tuple(row[0] for row in self._run(query).fetchall())
        if len(labels) > MAX_DISCRETE_SPAN:
            raise ValueError(
                f"Column {name!r} of {self.path} holds text such as {labels[0][:40]!r}, with over "
                f"{MAX_DISCRETE_SPAN:,} different values. Make its cells plain numbers, or leave it out."
            )
        return labels

    def _text(self, column: str) -> str:
        cast = f"{_quoted(column)} ->> '$'" if self._source.startswith("read_json") else f"{_quoted(column)}::VARCHAR"
        return f"trim({cast})"

    def _cell(self, column: str) -> str:
        return f"(CASE WHEN lower({self._text(column)}) NOT IN {_BLANKS} THEN {self._text(column)} END)"

    def _run(self, query: str, **parameters: Any) -> Any:
        try:
            return self._db.execute(query, self._parameters | parameters)
        except self._error as error:
            cause = " ".join(str(error).split("Possible")[0].split())[:300]
            raise ValueError(
                f"Cannot read {self.path} as a table ({cause}). It must be UTF-8 CSV, TSV or JSON Lines, or Parquet, with "
                "even rows. With decimal commas, pass separator=';' and decimal=',' (--separator, --decimal)."
            ) from error


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _list_expression(cell: str) -> str:
    """The numbers in a cell as JSON, Python or NumPy print them, flattened."""
    bare = rf"regexp_replace(lower({cell}), 'dtype=[\w.]+|np\.\w+|array|tensor', '', 'g')"
    words = rf"regexp_extract_all(replace(replace({bare}, 'true', '1'), 'false', '0'), '[^\s,\[\]()]+')"
    return f"TRY_CAST({words} AS DOUBLE[])"


def _iso_time(cell: str) -> str:
    """Only year-first dates are read unasked: 01/02/2024 has two meanings."""
    return f"CASE WHEN regexp_matches({cell}, '^[0-9]{{4}}[-/]') THEN TRY_CAST({cell} AS TIMESTAMPTZ) END"


def _is_float_or_comma_number(text: str) -> bool:
    return bool(re.fullmatch(r"[-+]?\d*\.?\d*([eE][-+]?\d+)?", text) or _COMMA_NUMBER.fullmatch(text))


def _mostly(test: Any, examples: list[str]) -> bool:
    return 2 * sum(bool(test(text)) for text in examples) >= max(1, len(examples)) or (not examples and test is not _LIST.match)
