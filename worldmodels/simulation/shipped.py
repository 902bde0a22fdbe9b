"""`SGANGrid2D-v0` as learned by the SGAN that ships with the package. `make checkpoint` rebuilds it."""

from pathlib import Path
from typing import Any

from worldmodels.simulation.env import LearnedTransitionEnv
from worldmodels.simulation.vector import LearnedTransitionVectorEnv

CHECKPOINT = Path(__file__).parents[1] / "checkpoints" / "grid2d.wm"


class LearnedGrid2D(LearnedTransitionEnv):
    def __init__(self, **options: Any) -> None:
        super().__init__(CHECKPOINT, max_episode_steps=-1, **options)  # `gym.make` adds the time limit


class LearnedGrid2DVector(LearnedTransitionVectorEnv):
    def __init__(self, num_envs: int, **options: Any) -> None:
        super().__init__(CHECKPOINT, num_envs, **options)
