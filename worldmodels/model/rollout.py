"""The one way in which a model is rolled forward, for envs, planners, scores and pictures alike."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import gymnasium as gym
import numpy as np

from worldmodels.data import batches
from worldmodels.data.arguments import require_count
from worldmodels.data.batches import Batch
from worldmodels.data.policies import PolicyRunner
from worldmodels.data.spaces import as_batch, one_row
from worldmodels.model.dynamics import Outcome
from worldmodels.model.state import State, advance, begin

if TYPE_CHECKING:
    from worldmodels.model.world_model import WorldModel

_MOST_COPIES = 100_000_000
_ONE = np.array(1)  # NumPy takes longer to convert a Python number than to add it
StartFunction = Callable[[int, np.random.Generator], Batch | State]


class Turn(NamedTuple):
    """What `Rollout.run` shows of the copies that have yet to end."""

    index: int  # type: ignore[assignment]
    rows: np.ndarray  # which copies these are
    obs: Batch
    masks: np.ndarray | None  # their legal actions, if the model has masks


def following(policy: PolicyRunner, count: int) -> Callable[[Turn], Batch]:
    """`policy` as the `act` of `Rollout.run`, for `count` copies that all begin an episode."""

    def act(turn: Turn) -> Batch:
        if not turn.index:
            return policy(turn.obs, starts=np.ones(count, bool), masks=turn.masks)
        return policy(turn.obs, np.bincount(turn.rows, minlength=count) > 0, masks=turn.masks)

    return act


class Rollout:
    """Any number of copies of a learned env. What each carries from step to step is private to this class.

    Callers own the random generator, and decide when to reset.
    """

    def __init__(
        self,
        model: WorldModel,
        count: int,
        *,
        max_episode_steps: int | None = None,
        start_fn: StartFunction | None = None,
    ) -> None:
        self.model = model
        require_count("The number of envs or episodes", count, most=_MOST_COPIES)
        if max_episode_steps is not None and max_episode_steps < 1 and max_episode_steps != -1:
            raise ValueError(f"max_episode_steps must be at least 1, or -1 for no limit; got {max_episode_steps}.")
        self.count, self.start_fn = count, start_fn
        self.time_limit = None if max_episode_steps == -1 else max_episode_steps or self.model.time_limit
        self._limit = np.array(self.time_limit or np.iinfo(np.int64).max)
        self._state: State | None = None
        self._masks: np.ndarray | None = None  # those of `obs`, once they have been asked for
        self._elapsed = np.zeros(count, np.int64)

    @classmethod
    def starting_at(cls, model: WorldModel, state: State, *, steps: int | None) -> Self:
        """One copy for each row of `state`, which lasts for at most `steps`."""
        rollout = cls(model, batches.size(state), max_episode_steps=steps)
        rollout._state = batches.copy(state)
        return rollout

    @property
    def state(self) -> State:
        if self._state is None:
            raise gym.error.ResetNeeded("The env has no state yet. Call reset() before step() or render().")
        return self._state

    @property
    def obs(self) -> Batch:
        return self.state.obs

    def masks(self) -> Any:
        """Each copy's legal actions, as bool (count, choices) that callers must not change. None without masks."""
        if self._masks is None and self.model.masks is not None:
            self._masks = self.model.masks(self.obs)
        return self._masks

    def reset(self, rng: np.random.Generator, rows: np.ndarray | None = None, start: Any = None) -> None:
        """Begin new episodes in the masked `rows`, or in all: from the one observation `start`, or as the data did."""
        if rows is not None and self._state is None:
            raise gym.error.ResetNeeded("Some copies have no state yet. Call reset() without a mask first.")
        state = self._starts(self.count if rows is None else int(np.count_nonzero(rows)), start, rng)
        if rows is None:
            self._state, self._elapsed, self._masks = state, np.zeros(self.count, np.int64), None
        else:
            self._put(rows, state)
            self._elapsed[rows] = 0

    def step(
        self, action: Batch, rng: np.random.Generator, rows: np.ndarray | None = None
    ) -> tuple[Outcome, np.ndarray]:
        """Advance the masked `rows`, or all, given an action for every copy. Returns their outcomes and `truncated`."""
        action = as_batch(self.model.action_space, action, "action")
        if batches.size(action) != self.count:
            raise ValueError(f"Pass one action for each of the {self.count} envs, not {batches.size(action)}.")
        return self._advance(action if rows is None else batches.take(action, rows), rng, rows)

    def run(
        self, act: Callable[[Turn], Batch], rng: np.random.Generator, given: np.ndarray | None = None
    ) -> Iterator[tuple[Turn, Outcome]]:
        """Play every copy to the end of its episode. `act` must give a valid action for each copy that it is shown.

        `given`, as (copies, steps, columns), takes the place of the replay of the given columns.
        """
        turn = Turn(0, np.arange(self.count), self.obs, self.masks())
        while len(turn.rows):
            rows = None if len(turn.rows) == self.count else turn.rows
            supplied = None if given is None else given[turn.rows, turn.index]
            outcome, truncated = self._advance(act(turn), rng, rows, supplied)
            yield turn, outcome
            going_on = ~(outcome.terminated | truncated)
            rows, obs = batches.take((turn.rows, outcome.next_obs), going_on)
            turn = Turn(turn.index + 1, rows, obs, None if turn.masks is None else self.masks()[rows])

    def _starts(self, count: int, start: Any, rng: np.random.Generator) -> State:
        space = self.model.observation_space
        if start is not None:
            obs = batches.repeat(as_batch(space, one_row(space, start), "options['obs']"), count)
        elif self.start_fn is None:
            return self.model.start_states(count, rng)
        elif isinstance(obs := self.start_fn(count, rng), State):
            return obs
        elif batches.size(obs := as_batch(space, obs, "start_fn's result", bounded=False)) != count:
            raise ValueError(f"start_fn must return the {count} starts asked for, not {batches.size(obs)}.")
        return begin(self.model, batches.copy(obs), rng, at_start=True)

    def _advance(
        self, action: Batch, rng: np.random.Generator, rows: np.ndarray | None, given: np.ndarray | None = None
    ) -> tuple[Outcome, np.ndarray]:
        if rows is None:
            outcome, self._state = advance(self.model, self.state, action, rng, self._masks, given)
            self._masks = None
            self._elapsed += _ONE
            return outcome, self._elapsed >= self._limit
        masks = None if self._masks is None else self._masks[rows]
        outcome, state = advance(self.model, self.state.take(rows), action, rng, masks, given)
        self._put(rows, state)
        self._elapsed[rows] = elapsed = self._elapsed[rows] + _ONE
        return outcome, elapsed >= self._limit

    def _put(self, rows: np.ndarray, state: State) -> None:
        self.state.put(rows, state)
        if self._masks is not None and self.model.masks is not None:
            self._masks = self._masks.copy()  # a `Turn` may still hold the old ones
            self._masks[rows] = self.model.masks(state.obs)
