"""The cells of a table's chosen columns, as numbers."""

import re
import unicodedata
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from worldmodels.data.inference import MAX_DISCRETE_SPAN
from worldmodels.data.readers.table_file import TableFile
from worldmodels.storage.container import MAX_ARRAY_BYTES

Role = Literal["value", "number", "flag", "id", "time"]  # a value may be a number, a list of numbers or a text label

_SAMPLE = 5000
_BYTES_A_NUMBER = 32  # a number is held about four times on its way into a data set
_LIST = re.compile(r"(array|tensor)?[\[(]([-+\d\s.\[(]|np\.|true|false|nan).*", re.IGNORECASE | re.DOTALL)
_COMMA_NUMBER = re.compile(r"[-+]?[\d.]*\d,\d[\d,.]*([eE][-+]?\d+)?")
_PLAIN_NUMBER = re.compile(rf"[-+]?\d*\.?\d*([eE][-+]?\d+)?|{_COMMA_NUMBER.pattern}")
# Wider than what can be read, so that "12 %" is refused as a bad number and not taken for a label.
_NUMBER_LIKE = re.compile(r"[-+−(]?[$€£]?[\d.,'\s]*\d[\d.,]*(e[-+]?\d+)?\s*[-%$€£)]?|true|false", re.IGNORECASE)


@dataclass
class Cells:
    """One array (rows, width) a column, with NaN for a cell that is blank or unreadable."""

    values: dict[str, np.ndarray] = field(default_factory=dict)
    labels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    lists: dict[str, int] = field(default_factory=dict)  # the length of each list column's cells


def read_cells(table: TableFile, roles: dict[str, Role], twins: dict[str, str]) -> Cells:
    """`twins` maps each next-state column to its state column, whose kind and labels it shares."""
    sample = table.run(f"SELECT {', '.join(map(table.cell, roles))} FROM {table.rows} LIMIT {_SAMPLE}").fetchall()
    if not sample:
        raise ValueError(f"{table.path} has a header and no rows. Check that the log was written.")
    seen = {name: list(filter(None, texts)) for name, texts in zip(roles, zip(*sample, strict=True), strict=True)}
    cells, dialect = Cells(), table.dialect
    expressions: list[str] = []
    parameters: dict[str, Any] = {}
    for name, role in roles.items():
        owner, cell, parameter = twins.get(name, name), table.cell(name), f"p{len(expressions)}"
        family = [other for other in roles if twins.get(other, other) == owner]
        examples = [text for other in family for text in seen[other]]
        if role == "id":
            expressions.append(f"CASE WHEN {cell} IS NOT NULL THEN (hash({cell}) >> 11)::DOUBLE END")
        elif role == "value" and examples and _mostly(_LIST, examples):
            usual = table.db.execute(f"SELECT mode(len({_list('t')})) FROM unnest($1) u(t)", [examples[:100]])
            cells.lists[name] = max(1, usual.fetchall()[0][0])
            expressions.append(_list(cell))
        elif role == "value" and (owner in dialect.labels or not _mostly(_NUMBER_LIKE, examples)):
            cells.labels[name] = cells.labels.get(owner) or _labels(table, family)
            parameters[parameter] = list(cells.labels[name])
            expressions.append(f"(list_position(${parameter}, nfc_normalize({cell})) - 1)::DOUBLE")
        elif role == "time" and dialect.time_format:
            parameters[parameter] = dialect.time_format
            expressions.append(f"epoch(try_strptime({cell}, ${parameter}))")
        elif role == "time" and not _mostly(_PLAIN_NUMBER, examples):
            # Only year-first dates are read unasked: 01/02/2024 has two meanings.
            year_first = f"regexp_matches({cell}, '^[0-9]{{4}}[-/]')"
            expressions.append(f"epoch(CASE WHEN {year_first} THEN TRY_CAST({cell} AS TIMESTAMPTZ) END)")
        else:
            expressions.append(_number(table, name, role, examples))
    _fetch(table, cells, dict(zip(roles, expressions, strict=True)), parameters)
    return cells


def _fetch(table: TableFile, cells: Cells, expressions: dict[str, str], parameters: dict[str, Any]) -> None:
    most = MAX_ARRAY_BYTES // (_BYTES_A_NUMBER * sum(cells.lists.get(name, 1) for name in expressions))
    too_large = ValueError(f"{table.path} has over {most:,} rows, the limit for these columns. Import it in parts.")
    # Parquet knows its length without a scan, and is the format in which a small file can hold the most.
    if table.kind == "parquet" and table.run(f"SELECT count(*) FROM {table.source}").fetchall()[0][0] > most:
        raise too_large
    selected = ", ".join(f"{expression} AS c{index}" for index, expression in enumerate(expressions.values()))
    created = table.run(f"CREATE TABLE cells AS SELECT {selected} FROM {table.rows} LIMIT {most + 1}", **parameters)
    if created.fetchall()[0][0] > most:
        raise too_large
    for index, name in enumerate(expressions):
        column, width = f"c{index}", cells.lists.get(name, 1)
        if name in cells.lists:
            column = f"unnest(CASE WHEN len({column}) = {width} THEN {column} ELSE list_resize([NULL], {width}) END)"
        array = table.db.execute(f"SELECT {column} AS v FROM cells").fetchnumpy()["v"]
        cells.values[name] = np.ma.filled(array, np.nan).reshape(-1, width)
    table.db.execute("DROP TABLE cells")


def _number(table: TableFile, name: str, role: Role, examples: list[str]) -> str:
    cell, decimal = table.cell(name), table.dialect.decimal
    if decimal is None and (comma := next(filter(_COMMA_NUMBER.fullmatch, examples), None)):
        raise ValueError(
            f"{table.path} has {comma!r} in column {name!r}, where the comma may mark decimals or thousands. "
            "Pass decimal=',' or decimal='.' (--decimal)."
        )
    word = f"TRY_CAST({cell} AS BOOLEAN)" if role == "flag" else f"(MAP {{'true': 1, 'false': 0}})[lower({cell})]"
    if decimal is None:
        return f"coalesce(TRY_CAST({table.columns[name]} AS DOUBLE), TRY_CAST({cell} AS DOUBLE), {word}::DOUBLE)"
    thousands = "." if decimal == "," else ","
    # A thousands mark counts only between groups of three, so that 0.5 under decimal=',' is refused and not 5.
    grouped = f"regexp_full_match({cell}, '[-+]?[1-9][0-9]{{0,2}}([{thousands}][0-9]{{3}})+([{decimal}][0-9]*)?')"
    digits = f"CASE WHEN {grouped} OR NOT contains({cell}, '{thousands}') THEN replace({cell}, '{thousands}', '') END"
    return f"coalesce(TRY_CAST(replace({digits}, ',', '.') AS DOUBLE), {word}::DOUBLE)"


def _labels(table: TableFile, names: list[str]) -> tuple[str, ...]:
    cells = f"SELECT unnest([{', '.join(map(table.cell, names))}]) AS label FROM {table.rows}"
    query = f"SELECT DISTINCT nfc_normalize(label) FROM ({cells}) WHERE label IS NOT NULL ORDER BY 1"
    labels = tuple(row[0] for row in table.run(query).fetchmany(MAX_DISCRETE_SPAN + 1))
    if len(labels) > MAX_DISCRETE_SPAN:
        raise ValueError(
            f"Column {names[0]!r} of {table.path} holds text such as {labels[0][:40]!r}, with over "
            f"{MAX_DISCRETE_SPAN:,} different values. Make its cells plain numbers, or leave it out."
        )
    spellings: dict[str, str] = {}
    for label in labels if names[0] not in table.dialect.labels else ():
        other = spellings.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip(".\0") or label, label)
        if other != label:
            raise ValueError(
                f"Column {names[0]!r} of {table.path} holds both {other!r} and {label!r}. If they are one label, spell "
                f"them alike; if two, pass labels=[{names[0]!r}] (--labels)."
            )
    return labels


def _list(cell: str) -> str:
    """SQL for the numbers in a cell as JSON, Python or NumPy print them, flattened."""
    bare = rf"regexp_replace(lower({cell}), 'dtype=[\w.]+|np\.\w+|array|tensor', '', 'g')"
    words = rf"regexp_extract_all(replace(replace({bare}, 'true', '1'), 'false', '0'), '[^\s,\[\]()]+')"
    return f"TRY_CAST({words} AS DOUBLE[])"


def _mostly(pattern: re.Pattern[str], examples: list[str]) -> bool:
    return 2 * sum(bool(pattern.fullmatch(text)) for text in examples) >= len(examples)
