"""What is done to an SB3 agent while it learns."""

from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

_LEAST_LOG_STD = -0.8, -1.5  # for the first half of a run, and at its end
_LAST_ENTROPY = 0.1  # of the first bonus


class Pause(BaseCallback):
    """Stops `learn` after `steps`, once the agent has been updated on them."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.steps, self.is_due = steps, False

    def _on_training_start(self) -> None:
        self.steps += self.model.num_timesteps

    def _on_rollout_start(self) -> None:
        self.is_due = self.model.num_timesteps >= self.steps

    def _on_step(self) -> bool:
        return not self.is_due


class FadingExploration(BaseCallback):
    """Keeps a policy exploring for half of the run, and then lets it sharpen.

    Left alone, a Gaussian one settles on the first gait that an early model allows.
    """

    def __init__(self, ent_coef: float) -> None:
        super().__init__()
        self.ent_coef = ent_coef

    def _on_rollout_start(self) -> None:
        agent: Any = self.model
        late = max(0.0, 1 - 2 * agent._current_progress_remaining)
        agent.ent_coef = self.ent_coef * max(1 - 2 * late, _LAST_ENTROPY)
        if hasattr(agent.policy, "log_std") and not agent.use_sde:
            agent.policy.log_std.data.clamp_(min=float(np.interp(late, (0, 1), _LEAST_LOG_STD)))

    def _on_step(self) -> bool:
        return True


class Progress(BaseCallback):
    def __init__(self, bar: Any) -> None:
        super().__init__()
        self.bar = bar

    def _on_step(self) -> bool:
        self.bar.update(min(self.num_timesteps, self.bar.total) - self.bar.n)
        return True
