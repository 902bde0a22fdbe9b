"""What a model keeps of the past, and how it steps with it.

A filter predicts the next observation. A network of the model's family then draws the step from that prediction, as a
memoryless one does from the observation, so modes, bounds, rewards and ends are handled as they are everywhere else.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import gymnasium as gym
import numpy as np

from worldmodels.codecs.channels import Channels
from worldmodels.codecs.layout import ObservationLayout
from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.data.spaces import leaf_spaces
from worldmodels.model.dynamics import Outcome
from worldmodels.model.neural import NeuralDynamics
from worldmodels.nets.state_space import SETTLED, StateSpace
from worldmodels.storage.manifest import stored

DRIFT_RATES = np.array([1, 1 / 4, 1 / 16, 1 / 64])
_ONE, _AT_START, _MEMBER, _AGE = -4, -3, -2, -1
# By age and start: the octave of the age, and a value of its own for an episode's first step.
_YOUTH = np.r_[0, 0, 0, -1, np.log2(np.arange(2, SETTLED + 1)).round().repeat(2)][:, None]


class Steps(NamedTuple):
    """Logged steps in order, as matrices."""

    obs: np.ndarray
    action: np.ndarray
    next_obs: np.ndarray
    chain: np.ndarray  # rows that share a number follow each other
    at_start: np.ndarray

    @classmethod
    def of(cls, log: Any) -> Self:
        return cls(*map(batches.as_matrix, (log.obs, log.action, log.next_obs)), log.episode, log.is_start)  # type: ignore[call-arg]


class Question(NamedTuple):
    """What the network is shown of a step, and what goes with it."""

    obs: np.ndarray  # with predictions in the place of its numbers, less `origin`
    action: Batch  # the action, and the rest of the filter's state
    following: np.ndarray  # the filter's next state
    origin: Any  # what the network's next observation is measured from


@stored("filter")
@dataclass(frozen=True, kw_only=True, eq=False)
class Filter:
    """Its state is one row of numbers for each copy, and sums up all that came before the present observation.

    The row holds the state-space model's state, running means of the innovations, what rounding took off a drawn
    observation, a 1, whether the copy began at
    an episode's start, the member of the ensemble that it follows, and its age.
    """

    outputs: Channels  # of the observation
    inputs: Channels  # of the action, the given columns and their next values
    given: int
    model: StateSpace
    readout: np.ndarray  # [members, states + 1, features]: each member's hidden state, in terms that all share
    drift: np.ndarray  # [rates * outputs, outputs]: what lately missed predictions say of the next miss
    usual_miss: np.ndarray  # [outputs]: the largest innovation of a settled filter
    predicted: np.ndarray  # which of the outputs' numbers a step is drawn around
    warm_up: int  # the steps of a log that are read to know the state at its end

    def begin(self, obs: np.ndarray, at_start: np.ndarray, member: np.ndarray) -> np.ndarray:
        memory = np.zeros((len(obs), len(self._carry)))
        memory[:, : self.model.states] = self.model.first_state(self._signals(obs), at_start, member)
        memory[:, _ONE], memory[:, _MEMBER], memory[:, _AT_START] = 1, member, at_start
        return memory

    def advance(self, memory: np.ndarray, obs: np.ndarray, action: np.ndarray, next_given: Any) -> np.ndarray:
        """The state after seeing `obs` and taking `action`."""
        model, states, (member, age) = self.model, self.model.states, memory[:, _MEMBER:].T.astype(np.intp)
        innovation = self.innovation(memory, obs)
        inputs = self.inputs(
            np.concatenate([action, obs[:, -self.given :], next_given], axis=1) if self.given else action
        )
        following = memory @ self._carry
        following[:, :states] = model.step(memory[:, :states], inputs, innovation, age, member).next_state
        following[:, self._means] += np.minimum(np.maximum(innovation, -self.usual_miss), self.usual_miss) @ self._gains
        return following

    def innovation(self, memory: np.ndarray, obs: np.ndarray) -> np.ndarray:
        return (
            self._signals(obs) + memory[:, self._means.stop : _ONE] - memory[:, : self.model.outputs]
        ) * self.model.observed

    def is_surprised(self, memory: np.ndarray, obs: np.ndarray) -> np.ndarray:
        """Whether `obs` is too far from what a settled filter expects to be of the same episode."""
        miss = np.abs(self.innovation(memory, obs)) > np.maximum(3 * self.usual_miss, 0.05)
        return miss.any(axis=1) & (memory[:, _AGE] > 2)

    def recall(self, steps: Steps, rows: np.ndarray, member: np.ndarray) -> np.ndarray:
        """The state at each of `rows`. Rows that are near each other and share a member share one pass."""
        first = np.searchsorted(steps.chain, steps.chain.take(rows, mode="clip"))
        begin = first + ((rows - first) // self.warm_up - 1).clip(0) * self.warm_up
        (begins, members), lane = np.unique(np.stack([begin, member]), axis=1, return_inverse=True)
        memory, lane = self.begin(steps.obs[begins], steps.at_start[begins], members), lane.ravel()
        result, order = np.empty((len(rows), memory.shape[1])), np.argsort(rows - begin, kind="stable")
        for age, due in enumerate(np.split(order, np.bincount(rows - begin).cumsum()[:-1])):
            result[due], at = memory[lane[due]], np.minimum(begins + age, len(steps.chain) - 1)
            memory = self.advance(memory, steps.obs[at], steps.action[at], self.given_of(steps.next_obs[at]))
        return result

    def question(
        self, following: np.ndarray, obs: np.ndarray, action: Batch, next_given: Any, relative: np.ndarray
    ) -> Question:
        at_start, member, age = following[:, _AT_START:].T.astype(np.intp)
        signals = self.model.product(following, self._prediction, member)
        numbers, expected = self.outputs.numbers(signals).take(self.predicted, axis=1), obs.copy()
        expected[:, self.columns] = numbers
        features = [
            numbers - obs.take(self.columns, axis=1),
            signals.take(self._other_signals, axis=1),
            _YOUTH.take(np.minimum(age, SETTLED) * 2 + at_start, axis=0),
            *([next_given] if self.given else []),
        ]
        origin: Any = 0.0
        if len(relative):
            origin = np.zeros_like(expected)
            origin[:, relative], expected[:, relative] = expected[:, relative], 0
        return Question(expected, (action, np.concatenate(features, axis=1)), following, origin)

    def note_rounding(self, memory: np.ndarray, drawn: np.ndarray, shown: np.ndarray) -> None:
        """A draw holds the sensor's rounding as noise already. Rounded again, it would bias a plant that integrates."""
        memory[:, self._means.stop : _ONE] = self._signals(drawn) - self._signals(shown)

    def parts(self, memory: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The state-space model's state, the running means, and the age."""
        return memory[:, : self.model.states], memory[:, self._means], memory[:, _AGE]

    def given_of(self, obs: np.ndarray) -> np.ndarray:
        return obs[:, obs.shape[1] - self.given :]

    def of_member(self, member: int) -> Self:
        return replace(self, model=self.model.member(member), readout=self.readout[[member]])

    @cached_property
    def columns(self) -> np.ndarray:
        return self.outputs.numeric[self.predicted]

    def _signals(self, obs: np.ndarray) -> np.ndarray:
        signals = self.outputs(obs)
        unseen = self.model.outputs - signals.shape[1]
        return np.concatenate([signals, np.zeros((len(obs), unseen))], axis=1) if unseen else signals

    @cached_property
    def _means(self) -> slice:
        return slice(self.model.states, self.model.states + len(self.drift))

    @cached_property
    def _other_signals(self) -> np.ndarray:
        amounts = self.predicted[self.predicted < len(self.outputs.amounts)]
        return np.setdiff1d(np.arange(self.model.outputs + self.readout.shape[2]), amounts)

    @cached_property
    def _gains(self) -> np.ndarray:
        return np.kron(DRIFT_RATES, np.eye(self.model.outputs))

    @cached_property
    def _carry(self) -> np.ndarray:
        """What of a row lasts to the next step: the means fade, and the age grows."""
        carry = np.diag(
            np.r_[
                np.zeros(self.model.states), 1 - self._gains.sum(axis=0), np.zeros(self.model.outputs), np.ones(-_ONE)
            ]
        )
        carry[_ONE, _AGE] = 1
        return carry

    @cached_property
    def _prediction(self) -> np.ndarray:
        """From a row to the predicted outputs and the shared features, for all members side by side."""
        model = self.model
        weights = np.zeros((len(self._carry), model.members, model.outputs + self.readout.shape[2]))
        weights[: self._means.stop, :, : model.outputs] = np.r_[np.eye(model.states, model.outputs), self.drift][
            :, None
        ]
        weights[[*range(model.states), _ONE], :, model.outputs :] = self.readout.swapaxes(0, 1)
        return weights.reshape(len(weights), -1)


@stored("memory")
@dataclass(frozen=True, eq=False)
class Memory:
    filter: Filter
    network: NeuralDynamics  # its observation is a flat prediction, and its action is (action, features)
    observation_space: gym.Space
    limits: np.ndarray  # (2, columns): the space's bounds, or tighter ones at which the data piles up
    ticks: np.ndarray  # how many of a sensor's values lie in one unit of each column, or 0 if any may
    relative: np.ndarray  # the columns that integrate, so that the network need not know their level

    def sample(
        self, memory: np.ndarray, obs: Batch, action: Batch, next_given: Any, rng: np.random.Generator
    ) -> tuple[Outcome, np.ndarray]:
        expected, features, following, origin = self.ask(memory, obs, action, next_given)
        drawn, *rest = self.network.sample(expected, features, rng)
        if len(self.relative):
            drawn = self._within_limits(drawn + origin)
        if self._grids:
            exact = drawn.copy()
            for column, ticks in self._grids:
                drawn[:, column] = np.rint(drawn[:, column] * ticks) / ticks
            self.filter.note_rounding(following, exact, drawn := self._within_limits(drawn))
        return Outcome(self._layout.write(drawn), *rest), following

    def ask(self, memory: np.ndarray, obs: Batch, action: Batch, next_given: Any) -> Question:
        now = batches.as_matrix(obs)
        following = self.filter.advance(memory, now, batches.as_matrix(action), next_given)
        return self.filter.question(following, now, action, next_given, self.relative)

    def resampled(self, rng: np.random.Generator) -> Self:
        member = int(rng.integers(self.filter.model.members))
        return replace(self, filter=self.filter.of_member(member), network=self.network.resampled(rng))

    def _within_limits(self, values: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(values, self.limits[0]), self.limits[1])

    @cached_property
    def _grids(self) -> list[tuple[int, float]]:
        return [(column, ticks) for column, ticks in enumerate(self.ticks.tolist()) if ticks]

    @cached_property
    def _layout(self) -> ObservationLayout:
        return ObservationLayout(self.observation_space, [None] * len(leaf_spaces(self.observation_space)))
