"""Line up arrays that hold states and no next states, as the rows of a table are."""

from typing import Any

import numpy as np

from worldmodels.data import batches
from worldmodels.data.clock import RowError
from worldmodels.data.episodes import Links, Log, blank_rows, finite_rows, link_rows
from worldmodels.data.inference import number_by_appearance


def link_arrays(arrays: dict[str, Any]) -> tuple[dict[str, Any], Links]:
    """The steps in `arrays`, each with the next row as its next state. Those of steps may be one row short."""
    given = {name: batches.map_leaves(np.asarray, batch) for name, batch in arrays.items() if batch is not None}
    count, ids = batches.size(given["obs"]), given.pop("episode", None)
    lengths = {name: batches.size(batch) for name, batch in given.items()} | (
        {} if ids is None else {"episode": len(ids)}
    )
    if not set(lengths.values()) <= {count, count - 1} or count < 2:
        raise ValueError(f"Without next_obs, pass two rows or more, and as many of each array; got lengths {lengths}.")
    short = {name for name, length in lengths.items() if length < count}
    padding = np.arange(count).clip(max=count - 2)
    given |= {name: batches.take(given[name], padding) for name in short & set(given)}
    step = batches.leaves(given.get("action", given.get("reward")))
    has_step = finite_rows(count, *batches.leaves(given.get("action")), given.get("reward"))
    no_step, flags = blank_rows(count, *step), {}
    if short:
        has_step[-1], no_step[-1] = False, True
    for name in {"terminated", "truncated"} & set(given):
        has_step &= np.isin(given[name], (0, 1))
        flags[name] = (given[name] == 1) & ((np.arange(count) < count - 1) | (name not in short))
    log = Log(
        obs=given["obs"],
        reward=given.get("reward"),
        has_state=finite_rows(count, *batches.leaves(given["obs"])),
        has_step=has_step,
        no_step=no_step,
        episode=None if ids is None else number_by_appearance(ids[padding] if "episode" in short else ids),
        terminated=flags.get("terminated"),
        truncated=flags.get("truncated"),
    )
    try:
        links = link_rows(log, "truncated")
    except RowError as error:
        raise ValueError(
            f"Row {error.row} holds a NaN, an infinity or a flag that is not 0 or 1. Remove or replace it."
        ) from None
    steps = {name: batches.take(batch, links.rows) for name, batch in given.items()}
    steps |= {"terminated": links.terminated, "truncated": links.truncated, "episode": links.chain}
    for name in {"obs", "action_mask"} & set(given):
        steps.setdefault(f"next_{name}", batches.take(given[name], links.next_rows))
    return steps, links
