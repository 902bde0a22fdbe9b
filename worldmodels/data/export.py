"""A data set as the columns of a data frame."""

import importlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.data.names import value_names


def to_frame(data: Any, library: str) -> Any:
    if library not in ("pandas", "polars"):
        raise ValueError(f"library must be 'pandas' or 'polars', got {library!r}.")
    try:
        module = importlib.import_module(library)
    except ImportError as error:
        raise ImportError(f"This frame needs {library}. Install it with: pip install {library}") from error
    columns: dict[str, np.ndarray] = {}
    for name, values in _columns(data):
        while name in columns:
            name += "_"
        columns[name] = values.copy()
    return module.DataFrame(columns)


def _columns(data: Any) -> Iterator[tuple[str, np.ndarray]]:
    about = data.description

    def named(names: tuple[str, ...], batch: Batch) -> Iterator[tuple[str, np.ndarray]]:
        columns = (column for leaf in batches.leaves(batch) for column in batches.flat(leaf).T)
        for name, column in zip(names, columns, strict=False):
            yield name, np.array(about.labels[name])[column.astype(np.int64)] if name in about.labels else column

    obs_names = about.obs_names or value_names(data.observation_space, "obs")
    yield from named(obs_names, data.obs)
    yield from named(about.action_names if about.obs_names else value_names(data.action_space, "action"), data.action)
    rest = [("reward", data.reward), *((f"next_{name}", column) for name, column in named(obs_names, data.next_obs))]
    rest += [(name, getattr(data, name)) for name in ("terminated", "truncated", "episode")]
    for name in ("action_mask", "next_action_mask") if data.action_mask is not None else ():
        rest += [(f"{name}[{index}]", column) for index, column in enumerate(getattr(data, name).T)]
    for name, column in rest:
        yield about.column_names.get(name, name), column
