"""The cells of the chosen columns of one or more tables, as numbers."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from worldmodels.data.inference import EXACT_FLOATS, MAX_DISCRETE_SPAN, MAX_ID_SPAN
from worldmodels.data.readers.table_file import EMPTY, Dialect, Table
from worldmodels.storage.container import MAX_ARRAY_BYTES

Role = Literal["value", "number", "flag", "id", "time"]  # a value may be a number, a list of numbers or a text label
Kind = Literal["number", "flag", "id", "list", "label", "date", "time of day"]

_SAMPLE = 5000
_BYTES_A_NUMBER = 32  # a number is held about four times on its way into a data set
_FEW_LABELS = 10
_LIST = re.compile(r"(array|tensor)?[\[(]([-+\d\s.\[(]|np\.|true|false|nan).*", re.IGNORECASE | re.DOTALL)
COMMA_NUMBER = re.compile(r"[-+]?[\d.]*\d,\d[\d,.]*([eE][-+]?\d+)?")
_PLAIN_NUMBER = re.compile(rf"[-+]?\d*\.?\d*([eE][-+]?\d+)?|{COMMA_NUMBER.pattern}")
# Wider than what can be read, so that "12 %" is refused as a bad number and not taken for a label.
_NUMBER_LIKE = re.compile(r"[-+−(]?[$€£]?[\d.,'\s]*\d[\d.,]*(e[-+]?\d+)?\s*[-%$€£)]?|true|false", re.IGNORECASE)
_MEASUREMENT = re.compile(r"([<>~≈$€£]|[A-Z]{3} )?\s*[-+−]?\d[\d.,]*(e[-+]?\d+)?\s*(\D{1,12}[23]?(/\D+)?)?")
_TIME_OF_DAY = re.compile(r"\d+:\d\d(:\d\d(\.\d+)?)?")
_NUMERIC_TYPE = re.compile(r"\w*INT(EGER)?|FLOAT|DOUBLE|DECIMAL\(.*\)|BOOLEAN")


@dataclass
class Column:
    kind: Kind
    width: int = 1
    labels: tuple[str, ...] = ()
    examples: list[str] = field(default_factory=list)
    values: np.ndarray = field(init=False)  # (rows, width), with NaN for a cell that is blank or unreadable
    lost_digits: np.ndarray | None = None  # what `values` lacks of integers that are too long for a float


@dataclass
class Cells:
    """The rows of all the tables, one after another. Times are in seconds, unless they are plain numbers."""

    tables: Sequence[Table]
    columns: dict[str, Column]
    starts: list[int] = field(default_factory=list)  # each table's first row
    rows: int = 0
    empty_rows: int = 0

    def locate(self, row: int) -> tuple[Table, int]:
        index = int(np.searchsorted(self.starts, row, "right")) - 1
        return self.tables[index], row - self.starts[index]

    def place(self, row: int) -> str:
        table, own = self.locate(row)
        return f"{table.name}, data row {own + 1}"

    def find(self, name: str, pattern: str) -> str:
        """Words for the first cell of a column that matches a pattern, or nothing."""
        for table, start in zip(self.tables, self.starts, strict=True):
            cells = f"SELECT row_number() OVER () AS number, {table.cell(name)} AS cell FROM {table.rows}"
            query = f"FROM ({cells}) WHERE regexp_full_match(cell, $pattern) LIMIT 1"
            for number, text in table.fetch(query, pattern=pattern):
                return f"{self.place(start + number - 1)}, column {name!r} holds {text!r}"
        return ""

    def text_at(self, name: str, row: int) -> tuple[str, int]:
        table, own = self.locate(row)
        return table.text_at(name, own)


def read_cells(tables: Sequence[Table], roles: dict[str, Role], twins: dict[str, str], dialect: Dialect) -> Cells:
    """`twins` maps each next-state column to its state column, whose kind and labels it shares."""
    size = max(100, _SAMPLE // len(tables))
    queries = (
        (t, f"SELECT {', '.join(map(t.cell, roles))} FROM {t.rows} WHERE fault = 0 LIMIT {size}") for t in tables
    )
    sample = [row for table, query in queries for row in table.fetch(query)]
    seen = {name: [row[index] for row in sample if row[index]] for index, name in enumerate(roles)}
    cells = Cells(tables, {})
    codes: dict[str, dict[str, float]] = {}
    for name, role in roles.items():
        family = [other for other in roles if twins.get(other, other) == twins.get(name, name)]
        examples = [text for other in family for text in seen[other]]
        forced = any(other in dialect.labels for other in family)
        column = cells.columns[name] = Column(_kind(role, examples, forced, dialect), examples=seen[name])
        if column.kind == "list":
            usual = tables[0].db.execute(f"SELECT mode(len({_list('t')})) FROM unnest($1) u(t)", [examples[:100]])
            column.width = max(1, usual.fetchall()[0][0])
        elif column.kind == "label":
            codes[name] = codes.get(family[0]) or _labels(tables, family, forced)
            column.labels = tuple(codes[name])
            column.kind = "label" if column.labels else "number"
    _fetch(cells, dialect)
    for name, column in cells.columns.items():
        if column.kind == "label":
            _number_labels(column.values, np.array(list(codes[name].values())))
        elif column.kind in ("number", "list") and roles[name] != "number":
            column.lost_digits = _lost_digits(cells, name, dialect)
        if column.kind in ("number", "list") and dialect.missing:
            column.values[np.isin(column.values, dialect.missing)] = np.nan
    return cells


def _kind(role: Role, examples: list[str], forced: bool, dialect: Dialect) -> Kind:
    if role == "id" or role == "flag":
        return role
    if role == "value" and examples and _mostly(_LIST, examples) and not forced:
        return "list"
    if role == "value" and (forced or not _mostly(_NUMBER_LIKE, examples)):
        return "label"
    if role == "time" and dialect.time_format:
        return "date" if re.search(r"%-?[deYyjcxaAw]", dialect.time_format) else "time of day"
    if role == "time" and not _mostly(_PLAIN_NUMBER, examples):
        return "time of day" if _mostly(_TIME_OF_DAY, examples) else "date"
    return "number"


def _fetch(cells: Cells, dialect: Dialect) -> None:
    most = MAX_ARRAY_BYTES // (_BYTES_A_NUMBER * sum(column.width for column in cells.columns.values()))
    parts: dict[str, list[np.ndarray]] = {name: [] for name in cells.columns}
    for table in cells.tables:
        too_large = ValueError(f"{table.name} has over {most:,} rows, the limit for these columns. Import it in parts.")
        # Parquet knows its length without a scan, and is the format in which a small file can hold the most.
        if table.types and cells.rows + table.fetch(f"SELECT count(*) FROM {table.all_rows}")[0][0] > most:
            raise too_large
        expressions = [_expression(table, name, column, dialect) for name, column in cells.columns.items()]
        selected = ", ".join(f"{expression} AS v{index}" for index, expression in enumerate(expressions))
        parameters = {"format": dialect.time_format} if "$format" in selected else {}
        query = (
            f"CREATE TABLE cells AS SELECT {selected}, fault::TINYINT AS fault FROM {table.all_rows} LIMIT {most + 1}"
        )
        if cells.rows + (count := table.fetch(query, **parameters)[0][0]) > most:
            raise too_large
        for index, (name, column) in enumerate(cells.columns.items()):
            value = _flattened(f"CASE WHEN fault = 0 THEN v{index} END", column)
            query = f"SELECT coalesce(v, 'nan') AS v FROM (SELECT {value} AS v FROM cells WHERE fault <> {EMPTY})"
            parts[name].append(table.db.execute(query).fetchnumpy()["v"].reshape(-1, column.width))
        # DuckDB holds on to the table's memory until a limit makes it let go.
        table.db.execute("DROP TABLE cells; SET memory_limit = '64MB'; RESET memory_limit")
        cells.starts.append(cells.rows)
        cells.rows += len(parts[name][-1])
        cells.empty_rows += count - len(parts[name][-1]) - table.added_rows
    for name, column in cells.columns.items():
        column.values = np.concatenate(parts.pop(name)) if len(cells.tables) > 1 else parts.pop(name)[0]


def _expression(table: Table, name: str, column: Column, dialect: Dialect, to: str = "DOUBLE") -> str:
    """SQL for a column's numbers."""
    cell, own_type = table.cell(name), table.types.get(name, "VARCHAR")
    if column.kind in ("id", "label"):
        return _hash(cell if column.kind == "id" and _mostly(_PLAIN_NUMBER, column.examples) else _tidied(cell))
    if column.kind == "list":
        plain = own_type.endswith("]") and _NUMERIC_TYPE.fullmatch(own_type.rpartition("[")[0])
        return f"TRY_CAST({table.columns[name]} AS {to}[])" if plain else _list(cell, to)
    if column.kind in ("date", "time of day"):
        if dialect.time_format and not re.match("TIME|DATE|INTERVAL", own_type):
            return f"epoch(try_strptime({cell}, $format))"
        if column.kind == "time of day" or own_type == "INTERVAL":
            return f"epoch(TRY_CAST({cell} AS INTERVAL))"
        # Only year-first dates are read unasked: 01/02/2024 has two meanings.
        return f"epoch(CASE WHEN regexp_matches({cell}, '^[0-9]{{4}}[-/]') THEN TRY_CAST({cell} AS TIMESTAMPTZ) END)"
    direct = f"TRY_CAST({table.columns[name]} AS {to})"
    if _NUMERIC_TYPE.fullmatch(own_type):
        return direct
    flag = column.kind == "flag"
    word = f"TRY_CAST({cell} AS BOOLEAN)" if flag else f"(MAP {{'true': 1, 'false': 0}})[lower({cell})]"
    if (decimal := dialect.decimal) is None:
        return f"coalesce({direct}, TRY_CAST(replace({cell}, '−', '-') AS {to}), {word}::{to})"
    thousands = "." if decimal == "," else ","
    # A thousands mark counts only between groups of three, so that 0.5 under decimal=',' is refused and not 5.
    grouped = f"regexp_full_match({cell}, '[-+]?[1-9][0-9]{{0,2}}([{thousands}][0-9]{{3}})+([{decimal}][0-9]*)?')"
    digits = f"CASE WHEN {grouped} OR NOT contains({cell}, '{thousands}') THEN replace({cell}, '{thousands}', '') END"
    return f"coalesce(TRY_CAST(replace(replace({digits}, ',', '.'), '−', '-') AS {to}), {word}::{to})"


def _lost_digits(cells: Cells, name: str, dialect: Dialect) -> np.ndarray | None:
    """Read again, as integers, a column of whole numbers that are too long for a float, such as nanoseconds."""
    column = cells.columns[name]
    largest = max(np.fmax.reduce(column.values, axis=None), -np.fmin.reduce(column.values, axis=None))
    if not EXACT_FLOATS <= largest < 2**63 or any(re.search(r"[.e]", text) for text in column.examples):
        return None
    parts = []
    for table in cells.tables:
        value = _flattened(_expression(table, name, column, dialect, "BIGINT"), column)
        lost = "coalesce(v - TRY_CAST(v::DOUBLE AS BIGINT), 0)::SMALLINT AS lost"
        with table.naming_errors():
            query = f"SELECT {lost} FROM (SELECT {value} AS v FROM {table.rows})"
            parts.append(table.db.execute(query, table.parameters).fetchnumpy()["lost"])
    return np.concatenate(parts).reshape(-1, column.width)


def _labels(tables: Sequence[Table], names: list[str], forced: bool) -> dict[str, float]:
    """The hash of each label, in alphabetical order. Nothing if the cells are measurements, spoiled by text."""
    most = MAX_ID_SPAN if forced else MAX_DISCRETE_SPAN
    found: dict[str, float] = {}
    for table in tables:
        cells = f"SELECT unnest([{', '.join(map(table.cell, names))}]) AS cell FROM {table.rows} WHERE fault = 0"
        labels = f"SELECT DISTINCT {_tidied('cell')} AS label FROM ({cells}) WHERE cell IS NOT NULL"
        found.update(table.fetch(f"SELECT label, {_hash('label')} FROM ({labels}) ORDER BY 1 LIMIT {most + 1}"))
    hashes, where = dict(sorted(found.items())), f"Column {names[0]!r} of {', '.join(t.name for t in tables[:3])}"
    numbers = [] if forced else list(filter(_MEASUREMENT.fullmatch, hashes))
    varied = len(numbers) > _FEW_LABELS or any(re.search(r"\d[.,]\d", text) for text in numbers)
    if varied and 2 * len(numbers) >= len(hashes):
        return {}
    if len(hashes) > most:
        remedy = (
            "Leave it out" if forced else f"Leave it out, or if they are ids, pass labels=[{names[0]!r}] (--labels)"
        )
        raise ValueError(f"{where} holds text such as {min(hashes)[:40]!r}, with over {most:,} values. {remedy}.")
    spellings: dict[str, str] = {}
    for label in () if forced else hashes:
        other = spellings.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip(".") or label, label)
        if other != label:
            raise ValueError(
                f"{where} holds both {other!r} and {label!r}. If they are one label, spell them alike; if two, pass "
                f"labels=[{names[0]!r}] (--labels)."
            )
    return hashes


def _number_labels(values: np.ndarray, hashes: np.ndarray) -> None:
    """Replace each hash by its place among `hashes`."""
    order, filled = hashes.argsort(), ~np.isnan(values)
    values[filled] = order[hashes[order].searchsorted(values[filled])]


def _tidied(text: str) -> str:
    """SQL for text without the differences that nobody can see."""
    return rf"nfc_normalize(trim(regexp_replace({text}, '[\s\pZ\x00]+', ' ', 'g')))"


def _hash(text: str) -> str:
    """Text travels as a number that a float holds exactly, and so never as millions of Python strings."""
    return f"CASE WHEN {text} IS NOT NULL THEN (hash({text}) >> 11)::DOUBLE END"


def _list(cell: str, to: str = "DOUBLE") -> str:
    """SQL for the numbers in a cell as JSON, Python or NumPy print them, flattened."""
    bare = rf"regexp_replace(lower({cell}), 'dtype=[\w.]+|np\.\w+|array|tensor', '', 'g')"
    words = rf"regexp_extract_all(replace(replace({bare}, 'true', '1'), 'false', '0'), '[^\s,\[\]()]+')"
    return f"TRY_CAST({words} AS {to}[])"


def _flattened(value: str, column: Column) -> str:
    """SQL for `width` numbers a row."""
    if column.kind != "list":
        return value
    return f"unnest(CASE WHEN len({value}) = {column.width} THEN {value} ELSE list_resize([NULL], {column.width}) END)"


def _mostly(pattern: re.Pattern[str], examples: list[str]) -> bool:
    return 2 * sum(bool(pattern.fullmatch(text)) for text in examples) >= len(examples)
