"""Behaviour cloning: an agent starts from the logged policy, where that is better than acting at random."""

from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy

from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.evaluation.returns import DEFAULT_TIME_LIMIT, imagine
from worldmodels.model.world_model import WorldModel

_LEAST_UPDATES, _STEPS_AN_UPDATE, _MOST_UPDATES = 600, 500, 3000
_BATCH, _RATE = 256, 3e-3
_ENTROPY = 0.2  # keeps a choice open that the log never varied
_EPISODES, _CLEAR = 64, 1.0  # standard deviations of a random episode's return


def is_log_good(model: WorldModel, seed: int) -> bool:
    """Whether the logged episodes did clearly better at the model's task than random actions do in the model."""
    experience, lenient = model.experience, model.with_task(unknown="flag")
    reward = lenient.sample_unchecked(*experience.examples[:2], np.random.default_rng(seed)).reward.mean()
    limit = min(experience.longest or DEFAULT_TIME_LIMIT, DEFAULT_TIME_LIMIT)
    length = min(experience.transitions / max(experience.terminations, 1), limit)
    random = imagine(None, model, _EPISODES, limit, seed).returns
    return bool(reward * length > random.mean() + _CLEAR * random.std())


def can_clone(algorithm: type[BaseAlgorithm]) -> bool:
    """Recurrent, masked and off-policy agents have no plain distribution of actions for an observation."""
    return algorithm.policy_aliases.get("MlpPolicy") is ActorCriticPolicy


def clone(policy: ActorCriticPolicy, obs: Batch, action: np.ndarray, steps: int) -> None:
    """Fit the policy to the logged actions by likelihood, for a time that suits a run of `steps`.

    A Gaussian keeps its spread, with which it will explore.
    """
    updates = min(max(_LEAST_UPDATES, steps // _STEPS_AN_UPDATE), _MOST_UPDATES)
    optimiser = torch.optim.Adam([each for name, each in policy.named_parameters() if name != "log_std"], _RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, updates)
    for rows in torch.randint(len(action), (updates, _BATCH)).numpy():
        drawn: Any = policy.get_distribution(policy.obs_to_tensor(batches.take(obs, rows))[0])
        loss = -drawn.log_prob(torch.as_tensor(action[rows], device=policy.device)) - _ENTROPY * drawn.entropy()
        optimiser.zero_grad()
        loss.mean().backward()
        optimiser.step()
        schedule.step()
