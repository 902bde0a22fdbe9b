"""A data set as the signals of a plant: outputs to predict, and inputs that drive them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from worldmodels.codecs.channels import MOST_SIGNALS, Channels
from worldmodels.codecs.domain import ColumnDomain, spread
from worldmodels.data.spaces import leaf_spaces
from worldmodels.data.transitions import Transitions
from worldmodels.memory.windows import Record
from worldmodels.model.memory import Steps
from worldmodels.nets.state_space import FAR

_PILE = 5  # an extreme value is a limit if it occurs this many times as often as those next to it
_REWARDED_ACTIONS = 3
_STRETCHES, _STRETCH = 20, 5000
_EXACT, _SURE_FLAG = 2e-3, 0.03  # errors below these shares of a step's spread, and of a flag, are no better


@dataclass(frozen=True, eq=False)
class Signals:
    """Any outputs of the record beyond `outputs` come from the reward. The filter never sees those."""

    data: Transitions  # all of it, or long stretches from all over a very large set
    steps: Steps
    domain: ColumnDomain
    outputs: Channels
    inputs: Channels
    record: Record

    @classmethod
    def of(cls, data: Transitions, channels: tuple[Channels, Channels] | None = None) -> Self | None:
        """None for a picture, or for a world of too many numbers or ids."""
        spaces = [leaf_spaces(space).values() for space in (data.observation_space, data.action_space)]
        if any(len(leaf.shape) > 2 or np.prod(leaf.shape) > MOST_SIGNALS for leaves in spaces for leaf in leaves):
            return None
        if len(data) > _STRETCHES * _STRETCH:
            data = data[
                (
                    np.linspace(0, len(data) - _STRETCH, _STRETCHES).astype(np.int64)[:, None] + np.arange(_STRETCH)
                ).ravel()
            ]
        (domain, actions) = (ColumnDomain.joined(list(map(ColumnDomain.of, each))) for each in spaces)
        steps = Steps.of(data)
        own, sample = steps.obs.shape[1] - data.description.given, slice(None, None, len(data) // 20_000 + 1)
        drivers = np.c_[steps.action, steps.obs[:, own:], steps.next_obs[:, own:]]
        given = ColumnDomain(*(part[own:] for part in domain))
        outputs, inputs = channels or (
            Channels.fit(steps.obs[sample], steps.next_obs[sample], domain, np.arange(own)),
            Channels.fit(
                drivers[sample],
                np.roll(drivers, -1, axis=0)[sample],
                ColumnDomain.joined([actions, given, given]),
                np.arange(drivers.shape[1]),
            ),
        )
        if not outputs or inputs is None:
            return None
        record = Record(outputs(steps.obs), inputs(drivers), outputs(steps.next_obs), steps.chain, steps.at_start)
        return cls(data, steps, domain, outputs, inputs, record)

    def with_reward(self, actions: int = _REWARDED_ACTIONS) -> Self:
        """Also its products with a few actions: what was seen may only decide which action pays."""
        record, signals = self.record, self.record.inputs[:, self.of_action][:, :actions]
        rewards = (self.data.reward - np.median(self.data.reward))[:, None] * np.c_[np.ones(len(record)), signals]
        rewards = (rewards - rewards.mean(axis=0)) / spread(rewards)
        outputs, next_outputs = np.c_[record.outputs, 0 * rewards], np.c_[record.next_outputs, rewards]
        return replace(self, record=replace(record, outputs=outputs, next_outputs=next_outputs))

    @property
    def of_action(self) -> np.ndarray:
        """Which inputs come from the action."""
        return self.inputs.sources < self.steps.action.shape[1]

    @property
    def observed(self) -> np.ndarray:
        return (np.arange(self.record.outputs.shape[1]) < len(self.outputs)).astype(float)

    @cached_property
    def column_limits(self) -> np.ndarray:
        """(2, columns): the space's bounds, or tighter ones where an amount piles up at its extreme."""
        limits = np.stack([self.domain.low, self.domain.high])
        for column in self.outputs.amounts:
            values, counts = np.unique(self.steps.next_obs[:, column], return_counts=True)
            for side, inward in enumerate((np.s_[:], np.s_[::-1])):
                if counts[inward][0] >= _PILE * counts[inward][1 : _PILE + 1].max(initial=1):
                    limits[side, column] = values[inward][0]
        return limits

    @property
    def limits(self) -> np.ndarray:
        """(2, outputs): the same for the signals."""
        limits, count = np.full((2, self.record.outputs.shape[1]), FAR) * [[-1], [1]], len(self.outputs.amounts)
        centre, scale = self.outputs.centre[:count], self.outputs.scale[:count]
        limits[:, :count] = (
            self.column_limits[:, self.outputs.amounts].clip(centre - FAR * scale, centre + FAR * scale) - centre
        ) / scale
        return limits

    @property
    def floor(self) -> np.ndarray:
        change = (self.record.next_outputs - self.record.outputs).std(axis=0)
        is_number = np.arange(len(change)) < len(self.outputs) - len(self.outputs.values)
        return np.where(is_number, _EXACT * change.clip(1e-6), _SURE_FLAG) ** 2
