"""What an agent in training makes of the model's uncertainty: it stops there, or seeks it out."""

from typing import Any, NamedTuple

import numpy as np

from worldmodels.control.disagreement import Disagreement
from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.model.dynamics import Outcome
from worldmodels.model.rollout import Rollout
from worldmodels.model.world_model import WorldModel


class CutOff(NamedTuple):
    """What takes the place of a step that the data cannot vouch for."""

    reward: float
    hazard: float  # the probability that it terminates; otherwise it is truncated, and the agent's own value goes on
    disagreement: Disagreement | None


class CutOffRollout(Rollout):
    """A doubtful step goes nowhere, and is the last of its episode."""

    def __init__(self, model: WorldModel, count: int, cut_off: CutOff, **options: Any) -> None:
        super().__init__(model, count, **options)
        self.cut_off = cut_off

    def step(
        self, action: Batch, rng: np.random.Generator, rows: np.ndarray | None = None
    ) -> tuple[Outcome, np.ndarray]:
        assert rows is None  # SB3 steps every copy
        (reward, hazard, disagreement), obs = self.cut_off, self.obs
        outcome, truncated = super().step(action, rng)
        cut = ~outcome.known
        if disagreement is not None:  # doubt is no escape from an end that the model foresees
            cut |= disagreement.doubtful(obs, action) & ~outcome.terminated
        batches.put(outcome.next_obs, cut, batches.take(obs, cut))
        outcome.reward[cut], outcome.terminated[cut] = reward, rng.random(np.count_nonzero(cut)) < hazard
        return outcome, truncated | cut


def curious(model: WorldModel) -> WorldModel:
    """A model in which a step pays for how little data lies behind it."""
    return model.with_task(
        reward_fn=lambda obs, action, _: np.log1p(model.dynamics.novelty(obs, action)), unknown="flag"
    )
