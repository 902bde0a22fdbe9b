"""What makes a planner usable wherever an SB3 agent is."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from worldmodels.data import batches
from worldmodels.data.adapters import as_obs_batch
from worldmodels.data.batches import Batch
from worldmodels.data.masks import as_masks
from worldmodels.data.spaces import single
from worldmodels.model.world_model import WorldModel


class Planner(ABC):
    def __init__(self, model: WorldModel, gamma: float) -> None:
        if not 0 < gamma <= 1:
            raise ValueError(f"gamma must be above 0 and at most 1, got {gamma}.")
        self.model, self.gamma = model, gamma

    @abstractmethod
    def act(self, obs: Batch, masks: np.ndarray | None = None) -> Batch:
        """An action for each row, among those that `masks` allow, or else the model's own masks."""

    def act_after(self, obs: Batch, masks: np.ndarray | None, state: Any, episode_start: Any) -> tuple[Batch, Any]:
        """`act`, with the state of a planner that remembers."""
        return self.act(obs, masks), None

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = True,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        """The action for one observation, or the actions for a batch, as in SB3. Given masks overrule the model's."""
        obs, is_single = as_obs_batch(self.model.observation_space, observation)
        masks = None if action_masks is None else as_masks(self.model.action_space, action_masks, batches.size(obs))
        action, state = self.act_after(obs, masks, state, episode_start)
        return (single(self.model.action_space, action) if is_single else action), state
