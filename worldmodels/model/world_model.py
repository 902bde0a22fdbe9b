"""A fitted model of an env: dynamics of any family, plus what is needed to run episodes in them."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self, get_args

import gymnasium as gym
import numpy as np

from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.data.masks import chosen
from worldmodels.data.spaces import as_batch
from worldmodels.data.transitions import Description
from worldmodels.model.counts import Counts
from worldmodels.model.dynamics import Dynamics, Outcome
from worldmodels.model.experience import Experience
from worldmodels.model.forecast import Forecast
from worldmodels.model.forecasting import forecast
from worldmodels.model.masks import ActionMasks
from worldmodels.model.memory import Memory
from worldmodels.model.neural import NeuralDynamics
from worldmodels.model.replay import Replay
from worldmodels.model.state import State, begin, recall
from worldmodels.model.step_cost import FILTER_COST, StepCost
from worldmodels.storage import container

__all__ = ["Outcome", "UnknownStateError", "WorldModel", "as_model", "load_model"]

_FEW_EPISODES = 10
_TRIES = 2  # other actions for each logged state, in the search for a task's lowest reward
StepFunction = Callable[[Batch, Batch, Batch], Any]
UnknownRule = Literal["pessimistic", "flag", "raise"]


class UnknownStateError(RuntimeError):
    """A step that the model has no ground for, under `unknown="raise"`."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class WorldModel:
    """A learned env without its episode state. Get one from `fit` or `load_model`."""

    dynamics: Dynamics
    observation_space: gym.Space
    action_space: gym.Space
    time_limit: int | None
    description: Description
    experience: Experience
    masks: ActionMasks | None = None  # if the real env had them
    memory: Memory | None = None  # if the past matters; `dynamics` then gives the best answer without it
    replay: Replay | None = None  # if the data had given columns
    reason: str = ""  # why `fit` chose this family, and memory, where it was left to choose
    unknown: UnknownRule = "pessimistic"
    reward_fn: StepFunction | None = None
    termination_fn: StepFunction | None = None

    def __post_init__(self) -> None:
        if self.unknown not in get_args(UnknownRule):
            raise ValueError(f"unknown must be one of {get_args(UnknownRule)}, got {self.unknown!r}.")

    @property
    def family(self) -> str:
        return self.dynamics.family

    @property
    def step_cost(self) -> StepCost:
        if self.memory is None:
            return self.dynamics.step_cost
        return StepCost(*map(sum, zip(self.memory.network.step_cost, FILTER_COST, strict=True)))

    def sample(self, obs: Batch, action: Batch, rng: np.random.Generator) -> Outcome:
        """Draw one step for each row of `obs` and `action`. All randomness comes from `rng`.

        It knows nothing of the past, and holds given columns still. Envs and `forecast` do neither.
        """
        if not isinstance(rng, np.random.Generator):
            raise TypeError(f"rng must be a numpy.random.Generator, such as np.random.default_rng(0); got {rng!r}.")
        return self.sample_unchecked(*self._checked(obs, action), rng)

    def sample_unchecked(
        self, obs: Batch, action: Batch, rng: np.random.Generator, masks: np.ndarray | None = None
    ) -> Outcome:
        """`sample`, for batches that are known to have their spaces' structure, dtypes and values."""
        return self.under_task(obs, action, self.dynamics.sample(obs, action, rng), masks)

    def under_task(self, obs: Batch, action: Batch, outcome: Outcome, masks: np.ndarray | None = None) -> Outcome:
        """Apply the task and the rule for unknown steps to an outcome of the dynamics, in place.

        `masks` are those of `obs`, which a caller may pass to save work.
        """
        next_obs, reward, terminated, known = outcome
        if self.masks is not None and (masks is None or not chosen(self.action_space, masks, action).all()):
            known &= ~self.masks.untried(obs, action)  # a network would answer as if the action were legal
        if self.reward_fn is not None:
            reward[:] = _per_row(self.reward_fn, "reward_fn", (obs, action, next_obs))
        if self.termination_fn is not None:
            terminated[:] = _per_row(self.termination_fn, "termination_fn", (obs, action, next_obs))
        if self.unknown != "flag" and np.count_nonzero(known) < len(known):
            if self.unknown == "raise":
                row = int(known.argmin())
                raise UnknownStateError(
                    f"The model has no data near row {row}, whose action is {batches.take(action, row)}. "
                    "Collect data there, or use with_task(unknown='pessimistic')."
                )
            batches.put(next_obs, ~known, batches.take(obs, ~known))
            # A task may charge more out here than anywhere in the data.
            lowest = np.minimum(self.lowest_reward, 0.0 if self.reward_fn is None else reward[~known])
            reward[~known], terminated[~known] = lowest, lowest >= 0
        return outcome

    def action_masks(self, obs: Batch) -> np.ndarray:
        """The legal actions at each row of `obs`, as bool (rows, choices)."""
        if self.masks is None:
            raise TypeError("This model has no action masks. Fit it on data from an env that has them.")
        return self.masks(as_batch(self.observation_space, obs, "obs", bounded=False))

    def sample_starts(self, count: int, rng: np.random.Generator) -> Batch:
        """Observations that episodes began with, as often as they did."""
        tickets = rng.random(count)
        return batches.take(self.experience.starts, self._start_edges.searchsorted(tickets, side="right"))

    def start_states(self, count: int, rng: np.random.Generator) -> State:
        """Where episodes begin. A few long logs with given columns have no telling starts, so any step will do."""
        if self.replay is not None and self.experience.episodes < _FEW_EPISODES:
            return self.logged_states.take(rng.integers(batches.size(self.logged_states), size=count))
        return begin(self, self.sample_starts(count, rng), rng, at_start=True)

    @cached_property
    def logged_states(self) -> State:
        """A fair sample of the states in the data."""
        stretches = self.experience.stretches
        if stretches is None or not (self.memory or self.replay):
            return State(self.experience.examples[0])
        return recall(self, stretches, np.arange(len(stretches.reward)), np.random.default_rng(0))

    def resampled(self, rng: np.random.Generator) -> Self:
        """Another model that would explain the data about as well."""
        if self.memory is not None:
            return dataclasses.replace(self, memory=self.memory.resampled(rng))
        return dataclasses.replace(self, dynamics=self.dynamics.resampled(rng))

    def forecast(
        self, past: Any, actions: Batch, *, given: Any = None, draws: int = 200, seed: int | None = None
    ) -> Forecast:
        """Draw what follows `past` under `actions`, a batch over the steps to come.

        `past` is the latest `Transitions` of one episode, or one observation. `given` holds the given columns of each
        observation to come; left out, logged stretches stand in. Steps with no ground in the data are flagged in
        `known`, and still predicted.
        """
        return forecast(self.with_task(unknown="flag"), past, actions, given, draws, seed)

    def sample_raw(self, obs: Batch, action: Batch, rng: np.random.Generator) -> Batch:
        """Next observations as the network puts them out, such as the deterministic family's blur."""
        return self.dynamics.raw(*self._checked(obs, action), rng)

    def log_prob(self, obs: Batch, action: Batch, next_obs: Batch) -> np.ndarray:
        """log p(next_obs | obs, action): a probability over discrete parts, a density in their own units over reals."""
        if not self.dynamics.has_likelihood:
            raise TypeError(
                f"This {self.family} model has no likelihood. 'tabular' has one, and so has 'density' except on "
                "camera frames; evaluate(model, held_out) scores any family."
            )
        next_obs = as_batch(self.observation_space, next_obs, "next_obs", bounded=False)
        return self.dynamics.log_prob(*self._checked(obs, action, next_obs), next_obs)

    def with_task(
        self,
        *,
        reward_fn: StepFunction | None = None,
        termination_fn: StepFunction | None = None,
        unknown: UnknownRule | None = None,
    ) -> Self:
        """The same dynamics under another task. The functions take batched `(obs, action, next_obs)`.

        `unknown` says what becomes of a step that the model has no ground for. "pessimistic": it stays in place
        at the task's lowest reward if that is negative, and otherwise ends the episode with reward 0.
        "flag": only `known` shows it. "raise": `UnknownStateError`.
        """
        changes: dict[str, Any] = {"reward_fn": reward_fn, "termination_fn": termination_fn, "unknown": unknown}
        return dataclasses.replace(self, **{name: value for name, value in changes.items() if value is not None})

    def save(self, path: str | Path) -> None:
        """Write one file, atomically, that is enough to simulate with no real env and no data."""
        content = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        if [content.pop(name) for name in ("reward_fn", "termination_fn")] != [None, None]:
            raise ValueError(
                f"Cannot save a model with task functions to {path}, because files hold no code. "
                "Save the model that fit returned, and call with_task after loading it."
            )
        container.write(path, "model", content)

    def __repr__(self) -> str:
        spaces = " ".join(f"{self.observation_space}, {self.action_space}".split())
        kind = self.family + " with memory" * bool(self.memory)
        return f"WorldModel({kind}, from {self.experience.transitions:,} transitions; {spaces})"

    def _checked(self, obs: Batch, action: Batch, *others: Batch) -> tuple[Batch, Batch]:
        obs = as_batch(self.observation_space, obs, "obs", bounded=False)
        action = as_batch(self.action_space, action, "action", bounded=False)
        lengths = [len(leaf) for leaf in batches.leaves((obs, action, *others))]
        if len(set(lengths)) > 1 or not lengths[0]:
            raise ValueError(f"The batches need the same number of rows, and at least one; got {lengths}.")
        return obs, action

    @cached_property
    def _start_edges(self) -> np.ndarray:
        edges: np.ndarray = self.experience.start_counts.cumsum() / self.experience.start_counts.sum()
        return edges

    @cached_property
    def lowest_reward(self) -> float:
        """Under a new task of costs, ending the episode for free would make ignorance pay, however rare they are."""
        experience = self.experience
        if self.reward_fn is None:
            return experience.lowest_reward
        obs, action, _ = logged = batches.concatenate([experience.examples, experience.extremes])
        # The dynamics also go where the data did not, so every logged state is tried with other actions too.
        rng = np.random.default_rng(0)
        obs, action = batches.repeat(obs, _TRIES), batches.repeat(action, _TRIES)
        action = batches.take(action, rng.permutation(batches.size(action)))
        drawn = self.dynamics.sample(obs, action, rng)
        steps = [logged, batches.take((obs, action, drawn.next_obs), drawn.known)]
        if (table := self.dynamics.outcomes()) is not None:
            steps.append(table.rows()[:3])
        rewards = _per_row(self.reward_fn, "reward_fn", batches.concatenate(steps))
        return min(float(rewards.min()), experience.lowest_reward)


def load_model(path: str | Path) -> WorldModel:
    def build(content: dict[str, Any]) -> WorldModel:
        if not isinstance(content["dynamics"], NeuralDynamics | Counts):
            raise ValueError("it holds no dynamics")
        return WorldModel(**content)

    return container.read(path, "model", build)


def as_model(model: WorldModel | str | Path) -> WorldModel:
    if isinstance(model, str | Path):
        return load_model(model)
    if not isinstance(model, WorldModel):
        raise TypeError(f"Expected a WorldModel from fit, or the path of a saved one; got {type(model).__name__}.")
    return model


def _per_row(function: StepFunction, name: str, step: tuple[Batch, Batch, Batch]) -> np.ndarray:
    values, rows = np.asarray(function(*step)), batches.size(step)
    if values.shape != (rows,):
        raise ValueError(f"{name} gets batches and must return shape ({rows},), one value a row; got {values.shape}.")
    if not np.isfinite(values).all():
        raise ValueError(f"{name} returned a NaN or an infinity. It must be finite for every step.")
    return values
