"""How a Dyna run is divided into rounds, which follows from its budget of real steps."""

import math
from dataclasses import dataclass
from typing import Self

_FEWEST_ROUNDS, _ROUNDS_A_ROOT, _MOST_ROUNDS = 8, 0.28, 100
_BASE_IMAGINED, _IMAGINED_A_REAL_STEP = 700_000, 700  # in the whole run
_LEAST_IMAGINED, _MOST_IMAGINED = 1_300_000, 60_000_000
_FIRST_HORIZON, _HORIZON = 30, 100
_GROWTH_WITH_ENDS, _GROWTH_WITHOUT = 400_000, 7_350_000  # imagined steps until the horizon is full
_FRESH_STARTS, _STEPS_TO_RELEARN = (0.2, 0.4, 0.6), 2_500_000  # shares of the run; imagined steps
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
        imagined = min(max(_LEAST_IMAGINED, _BASE_IMAGINED + _IMAGINED_A_REAL_STEP * budget), _MOST_IMAGINED) // rounds
        updates = min(max(_LEAST_UPDATES, round(_UPDATES_A_REAL_STEP * real)), _MOST_UPDATES)
        return cls(budget, real, imagined_steps or imagined // (1 if on_policy else _OFF_POLICY_COST), updates)

    @property
    def rounds(self) -> int:
        return self.number(self.budget)

    @property
    def ensemble_updates(self) -> int:
        return min(max(_LEAST_UPDATES // 3, self.real_steps * 4 // 5), _MOST_UPDATES)

    def horizon(self, taken: int, *, can_end: bool) -> float:
        """How many steps ahead the agent looks. A near-sighted one learns faster, but would not see an end coming."""
        short_for = (_GROWTH_WITH_ENDS if can_end else _GROWTH_WITHOUT) / self.imagined_steps
        return max(_FIRST_HORIZON, _HORIZON * min(self.number(taken) / short_for, 1))

    def starts_afresh(self, number: int) -> bool:
        """Whether this round gives up the agent's weights, which only a run with the time to learn again can do."""
        has_time = _FRESH_STARTS[0] * self.rounds * self.imagined_steps >= _STEPS_TO_RELEARN
        return has_time and number - 1 in [round(share * self.rounds) for share in _FRESH_STARTS]

    def number(self, taken: int) -> int:
        """That of the round which ends with `taken` real steps, from 1."""
        return math.ceil(taken / self.real_steps)
