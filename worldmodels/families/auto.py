"""Choosing between counting and a network, on held-out data."""

import dataclasses

import gymnasium as gym
import numpy as np

from worldmodels.codecs.atoms import are_sparse_ids
from worldmodels.data.inference import VERY_MANY_IDS
from worldmodels.data.transitions import Transitions
from worldmodels.families.base import Family, FitOptions
from worldmodels.families.density import Density
from worldmodels.families.tabular import Tabular, is_countable
from worldmodels.training.job import Job

TABLE, NETWORK = Tabular(), Density()
_RARELY, _OFTEN = 1e-3, 0.05  # shares of held-out steps that a table fails to foresee
_MANY_IDS = 1000
_FLOOR = np.log(1e-4)  # in a comparison, no one step costs more than this


def is_one_of_many_ids(data: Transitions) -> bool:
    if not isinstance(data.observation_space, gym.spaces.Discrete):
        return False
    changes, states = (len(np.unique(values)) for values in (data.next_obs - data.obs, data.next_obs))
    return states > _MANY_IDS and (states > VERY_MANY_IDS or are_sparse_ids(data.next_obs) or changes > _MANY_IDS)


def choose_family(data: Transitions, options: FitOptions, job: Job) -> tuple[Family, str]:
    """The family, and the reason for it."""
    if not is_countable(data):
        return NETWORK, "the observations or actions are continuous, so there is nothing to count"
    if options != FitOptions():
        return NETWORK, "the options given are those of a network"
    if is_one_of_many_ids(data):
        return TABLE, "the state is one of many ids, among which a network has nothing to share"
    if len(data) < 10:
        return TABLE, f"{len(data)} transitions are too few to train a network"
    rest, held_out = data.split(0.2, seed=job.seed)
    step, trial = (held_out.obs, held_out.action, held_out.next_obs), dataclasses.replace(job, path=None, states={})
    counted = np.full(len(held_out), -np.inf)
    if is_countable(rest):
        counted = TABLE.fit(rest, options, trial, None).log_prob(*step)
    missed = float(np.isinf(counted).mean())
    if missed <= _RARELY:
        return TABLE, f"a table foresaw {1 - missed:.2%} of held-out steps, so counting is enough"
    if missed > _OFTEN:
        return NETWORK, f"a table had never seen {missed:.0%} of held-out steps, so the model must generalise"
    learned = NETWORK.fit(rest, options, trial, None).log_prob(*step)
    job.interrupt = trial.interrupt
    table, network = (np.maximum(scores, _FLOOR).mean() for scores in (counted, learned))
    scores = f"held-out log-likelihood a step is {table:.3f} for a table and {network:.3f} for a network"
    return TABLE if table >= network else NETWORK, scores
