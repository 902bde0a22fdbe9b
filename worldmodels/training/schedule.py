"""How long a network trains: until its held-out score stops improving, within a cap on steps."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

_FEWEST_STEPS, _MOST_STEPS, _STEPS_A_CUBE_ROOT = 1000, 30_000, 150
_PATIENCE = 2.0  # a plateau is a run this many times as long as it was at its last clear gain
_COOL_DOWN = 0.5  # the steps after a plateau, over those before it


class Budget(NamedTuple):
    least: int  # no plateau is declared sooner; equal to `most` for a run of fixed length
    most: int
    batch_size: int

    @classmethod
    def for_rows(
        cls, rows: float, batch_size: int, *, steps: int | None, effort: float = 1, least: float = 0.2
    ) -> Self:
        """Exactly `steps` if given. Otherwise the cap grows with the cube root of the distinct rows."""
        most = round(effort * min(max(_STEPS_A_CUBE_ROOT * rows ** (1 / 3), _FEWEST_STEPS), _MOST_STEPS))
        return cls(steps or round(least * most), steps or most, batch_size)


@dataclass
class Schedule:
    """Early stopping. The learning rate's decay is planned for the cap, and a plateau shortens what is left of it."""

    least: int
    most: int
    plateau: int  # the step from which the decay is shortened
    end: int
    step: int = 0
    improved: int = 0  # the step of the last clear gain
    checked: int = 0

    @property
    def finished(self) -> bool:
        return self.step >= self.end

    @property
    def progress(self) -> float:
        if self.step <= self.plateau:
            return self.step / self.most
        return 1 - (1 - self.plateau / self.most) * (self.end - self.step) / (self.end - self.plateau)

    @property
    def check_is_due(self) -> bool:
        """Checks are dense early on, when small data overfits."""
        return self.finished or self.step - self.checked >= max(self.most / 50, min(self.checked / 3, self.most / 10))

    def note_check(self, improved: bool) -> None:
        self.checked = self.step
        if improved:
            self.improved = self.step
        elif self.end == self.most and self.step >= max(self.least, _PATIENCE * self.improved):
            self.plateau, self.end = self.step, min(self.most, math.ceil((1 + _COOL_DOWN) * self.step))
