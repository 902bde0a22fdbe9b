"""The seam between a `WorldModel` and the family inside it."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from worldmodels.data.batches import Batch
from worldmodels.model.step_cost import StepCost

if TYPE_CHECKING:
    from worldmodels.model.counts import Counts


class Outcome(NamedTuple):
    """One sampled step for each row of a batch. A row's fields belong together."""

    next_obs: Batch
    reward: np.ndarray
    terminated: np.ndarray
    known: np.ndarray  # false where the model has no ground for its prediction


class Listing(NamedTuple):
    """Every outcome of some rows of a batch."""

    row: np.ndarray
    probability: np.ndarray
    outcome: Outcome


class Dynamics(Protocol):
    """A fitted family. Its inputs have been checked, and its outputs are fresh arrays."""

    @property
    def family(self) -> str: ...

    @property
    def has_likelihood(self) -> bool: ...

    def sample(self, obs: Batch, action: Batch, rng: np.random.Generator) -> Outcome: ...

    def outcomes(self) -> Counts | None:
        """The table from which steps are drawn, if there is one."""

    def listed(self, obs: Batch, action: Batch) -> Iterator[Listing]:
        """The exact distributions of those rows that have one. The others can only be drawn."""

    @property
    def step_cost(self) -> StepCost: ...

    def raw(self, obs: Batch, action: Batch, rng: np.random.Generator) -> Batch:
        """The next observations as the model itself puts them out, before they are made legal."""

    def novelty(self, obs: Batch, action: Batch) -> np.ndarray:
        """How little data lies behind each step: above 1 where it is less than behind 99% of the data's own."""

    def resampled(self, rng: np.random.Generator) -> Dynamics:
        """Other dynamics that would explain the data about as well: a member of an endless ensemble."""

    def log_prob(self, obs: Batch, action: Batch, next_obs: Batch) -> np.ndarray: ...
