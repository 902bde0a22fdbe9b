"""How a Dyna run is divided into rounds, which follows from its budget of real steps."""

import math
from dataclasses import dataclass
from typing import Self

_FEWEST_ROUNDS, _ROUNDS_A_ROOT, _MOST_ROUNDS = 8, 0.28, 100
_LEAST_IMAGINED, _IMAGINED_A_REAL_STEP, _MOST_IMAGINED = 700_000, 700, 60_000_000  # in the whole run
_FIRST_FORESIGHT = 0.15
_OFF_POLICY_COST = 12  # of an imagined step, over that for an on-policy agent
_LEAST_UPDATES, _UPDATES_A_REAL_STEP, _MOST_UPDATES = 300, 1, 2000  # of the model, in a round


@dataclass(frozen=True)
class Plan:
    """What each round does."""

    budget: int
    real_steps: int
    imagined_steps: int
    model_updates: int

    @classmethod
    def for_budget(cls, budget: int, imagined_steps: int | None, *, on_policy: bool) -> Self:
        rounds = min(max(_FEWEST_ROUNDS, round(_ROUNDS_A_ROOT * math.sqrt(budget))), _MOST_ROUNDS)
        real = math.ceil(budget / rounds)
        imagined = min(_LEAST_IMAGINED + _IMAGINED_A_REAL_STEP * budget, _MOST_IMAGINED) // rounds
        updates = min(max(_LEAST_UPDATES, round(_UPDATES_A_REAL_STEP * real)), _MOST_UPDATES)
        return cls(budget, real, imagined_steps or imagined // (1 if on_policy else _OFF_POLICY_COST), updates)

    @property
    def rounds(self) -> int:
        return self.number(self.budget)

    @property
    def ensemble_updates(self) -> int:
        return min(max(_LEAST_UPDATES // 3, self.real_steps * 4 // 5), _MOST_UPDATES)

    def foresight(self, taken: int) -> float:
        """The share of its horizon that the agent looks ahead. One that is far-sighted from the start plays safe."""
        return min(1.0, _FIRST_FORESIGHT + 2 * (1 - _FIRST_FORESIGHT) * taken / self.budget)

    def number(self, taken: int) -> int:
        """That of the round which ends with `taken` real steps, from 1."""
        return math.ceil(taken / self.real_steps)
