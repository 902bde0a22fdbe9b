"""A table of the actions to come, and of the given columns that are expected with them."""

from pathlib import Path
from typing import Any

import numpy as np

from worldmodels.data.readers.table_cells import Cells, read_cells
from worldmodels.data.readers.table_checks import require_one_meaning_of_marks
from worldmodels.data.readers.table_file import Dialect, Table, workspace
from worldmodels.data.summary import printable


def read_plan(path: Path, model: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """The actions and the given columns, under the names that the model's log had.

    A row holds an action and the given values of the observation that it leads to.
    """
    about = model.description
    if not about.action_names:
        raise ValueError(
            "This model's log had no named action columns, so a plan cannot name them. Use model.forecast."
        )
    given = about.obs_names[len(about.obs_names) - about.given :]
    names = [*about.action_names, *given]
    dialect = Dialect(labels=[name for name in about.labels if name in (*about.action_names, *given)])
    kinds: Any = dict.fromkeys(names, "value")
    with workspace() as (db, folder):
        cells = read_cells([Table(path, printable(path), kinds, dialect, db, folder / "0")], kinds, {}, dialect)
        values = np.stack([_column(cells, name, about.labels.get(name)) for name in names], axis=1)
    actions, supplied = np.split(values, [len(about.action_names)], axis=1)
    return actions.reshape(len(actions), *model.action_space.shape), supplied if given else None


def _column(cells: Cells, name: str, labels: tuple[str, ...] | None) -> np.ndarray:
    column = cells.columns[name]
    if not (finite := np.isfinite(column.values[:, 0])).all():
        raise ValueError(
            f"{cells.place(int(finite.argmin()))}, column {name!r}: the cell is blank or unreadable. Fill it in."
        )
    if column.kind == "number":
        require_one_meaning_of_marks(cells, name)
    if unseen := sorted(set(column.labels) - set(labels or ())):
        raise ValueError(
            f"Column {name!r} of the plan holds {unseen[0]!r}, which the model has never seen. Correct it."
        )
    return (
        np.array([labels.index(text) for text in column.labels])[column.values[:, 0].astype(int)]
        if labels
        else column.values[:, 0]
    )
