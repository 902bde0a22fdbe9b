"""What makes a planner usable wherever an SB3 agent is."""

from abc import ABC, abstractmethod
from typing import Any

from worldmodels.data.adapters import as_obs_batch
from worldmodels.data.batches import Batch
from worldmodels.data.spaces import single
from worldmodels.model.world_model import WorldModel


class Planner(ABC):
    def __init__(self, model: WorldModel, gamma: float) -> None:
        if not 0 < gamma <= 1:
            raise ValueError(f"gamma must be above 0 and at most 1, got {gamma}.")
        self.model, self.gamma = model, gamma

    @abstractmethod
    def act(self, obs: Batch) -> Batch:
        """An action for each row."""

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = True
    ) -> tuple[Any, None]:
        """The action for one observation, or the actions for a batch, as in SB3."""
        obs, is_single = as_obs_batch(self.model.observation_space, observation)
        action = self.act(obs)
        return (single(self.model.action_space, action) if is_single else action), None
