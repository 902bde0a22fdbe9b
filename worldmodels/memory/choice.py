"""Whether a model can have a memory, and whether its data calls for one."""

from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from worldmodels.codecs.channels import MOST_SIGNALS
from worldmodels.data import batches
from worldmodels.data.names import value_names
from worldmodels.data.transitions import Transitions
from worldmodels.families.base import Family, FitOptions
from worldmodels.memory.probe import probe
from worldmodels.memory.signals import Signals
from worldmodels.model.dynamics import Dynamics
from worldmodels.model.memory import Memory
from worldmodels.training.job import Job

_LEAST_ROWS, _LEAST_TO_JUDGE, _LEAST_STEPS = 50, 150, 100
_PROBED_ROWS, _LEAST_PROBED_ROWS, _PROBED_VALUES, _DRAWS = 10_000, 2000, 60_000, 8


class Need(NamedTuple):
    """A reason for a memory."""

    signals: Signals
    reason: str = ""


def readable(
    data: Transitions, family: Family | None, options: FitOptions, wanted: Any, earlier: Memory | None
) -> Signals | None:
    """The data as a filter would read it, unless the model is to have no memory. `wanted` is `fit`'s argument."""
    if not (isinstance(wanted, bool) or wanted == "auto"):
        raise ValueError(f"memory must be 'auto', True or False, got {wanted!r}.")
    is_required = wanted is True or earlier is not None
    # The errors of a very short fit say nothing of the world.
    if wanted is False or (not is_required and (options.steps or _LEAST_STEPS) < _LEAST_STEPS):
        return None
    if (family and family.accumulates) or options.recipe == "paper":
        cause = "a table and the paper's recipe have none; fit 'density' with the default recipe"
    elif (signals := Signals.of(data, (earlier.filter.outputs, earlier.filter.inputs) if earlier else None)) is None:
        cause = (
            f"it takes at most {MOST_SIGNALS} numbers or categories that vary, and no pictures; stack frames instead"
        )
    elif np.count_nonzero(signals.record.behind) < _LEAST_ROWS or signals.record.usual_length < 2:
        cause = f"it needs at least {_LEAST_ROWS} steps that follow another in their episode; log longer runs, in order"
    else:
        return signals
    if is_required:
        raise ValueError(f"This model cannot have a memory: {cause}. Or pass memory=False.")
    return None


def need_for_memory(signals: Signals, dynamics: Dynamics, wanted: Any, earlier: Memory | None, job: Job) -> Need | None:
    """`dynamics` are those fitted without one. The filter learns the reward too if only that shows what is hidden."""
    if earlier is not None:
        return Need(signals.with_reward() if earlier.filter.model.outputs > len(signals.outputs) else signals)
    if not (explained := _explained_by_the_past(signals, dynamics, job)):
        return Need(signals) if wanted is True else None
    column, share = max(explained.items(), key=lambda entry: entry[1])
    reason = f"it has a memory, since the past explains {share:.0%} of the error in {column or 'the reward'}"
    return Need(signals.with_reward() if list(explained) == [None] else signals, f"{reason} on held-out steps")


def _explained_by_the_past(signals: Signals, dynamics: Dynamics, job: Job) -> dict[str | None, float]:
    """The share of each column's error, where that matters. Columns go by name, and None is the reward."""
    data, outputs, rng = signals.data, signals.outputs, np.random.default_rng(job.seed)
    if len(data) < _LEAST_TO_JUDGE:
        return {}
    record = (signals.with_reward(actions=0) if np.ptp(data.reward) else signals).record
    count = np.clip(
        _PROBED_VALUES // (record.outputs.shape[1] + record.inputs.shape[1]), _LEAST_PROBED_ROWS, _PROBED_ROWS
    )
    rows = np.unique(np.linspace(0, len(data) - 1, count).astype(np.int64))
    drawn = dynamics.sample(*batches.take((data.obs, data.action), rows.repeat(_DRAWS)), rng)
    reward = (drawn.reward - data.reward.mean()) / (data.reward.std() or 1)
    expected = np.c_[outputs(batches.as_matrix(drawn.next_obs)), reward].reshape(len(rows), _DRAWS, -1).mean(axis=1)
    errors = record.next_outputs[rows] - expected[:, : record.outputs.shape[1]]
    is_news = signals.inputs.sources >= signals.steps.action.shape[1] + data.description.given
    with threadpool_limits(1, "blas"):
        evidence = probe(record, rows, errors, is_news, rng)
    names = data.description.obs_names or value_names(data.observation_space, "obs")
    named: list[str | None] = [*(names[column] for column in outputs.sources), None]
    # An online model lags behind its agent, and the past foretells much of that error even where nothing is hidden.
    found = evidence.is_glaring if job.online else evidence.matters
    return {named[index]: float(evidence.of_error[index]) for index in np.flatnonzero(found)}
