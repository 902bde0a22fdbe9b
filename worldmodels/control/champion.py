"""The best agent of a Dyna run, judged with no real steps of its own."""

import statistics
from typing import NamedTuple

from stable_baselines3.common.base_class import BaseAlgorithm

from worldmodels.control.agent_files import copy_of
from worldmodels.evaluation.returns import DEFAULT_TIME_LIMIT, imagine
from worldmodels.model.world_model import WorldModel

_EPISODES, _RECENT = 32, 3


class _Entry(NamedTuple):
    agent: BaseAlgorithm
    imagined_return: float


class Champion:
    """An agent looks best in the model that it was trained in. The next model has seen it act, and judges it fairly.

    The newest agent has no such judge, so its return is marked down by what those before it lost to theirs.
    """

    def __init__(self) -> None:
        self._proven: _Entry | None = None
        self._newest: _Entry | None = None
        self._optimism: list[float] = []

    def consider(self, agent: BaseAlgorithm, model: WorldModel, worst: float, seed: int) -> tuple[BaseAlgorithm, float]:
        """The best agent so far, and the return of `agent` in `model`, in which it has just been trained.

        `worst` is the least return of a real episode.
        """

        def judged(agent: BaseAlgorithm) -> _Entry:
            played = imagine(agent, model, _EPISODES, model.time_limit or DEFAULT_TIME_LIMIT, seed)
            # One episode that leaves the data may pay the least reward a thousand times, and outweigh all the others.
            known = played.returns[played.unknown == 0]
            return _Entry(agent, float(played.returns.clip(known.min(initial=worst)).mean()))

        if self._newest is not None:
            rivals = [judged(entry.agent) for entry in (self._newest, self._proven) if entry]
            self._optimism.append(max(0.0, self._newest.imagined_return - rivals[0].imagined_return))
            self._proven = max(rivals, key=lambda entry: entry.imagined_return)
        self._newest = newest = judged(copy_of(agent))
        expected = newest.imagined_return - statistics.median_low(self._optimism[-_RECENT:] or [0.0])
        best = self._proven if self._proven and self._proven.imagined_return > expected else newest
        return best.agent, newest.imagined_return
