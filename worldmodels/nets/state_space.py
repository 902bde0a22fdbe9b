"""A nonlinear state-space model in innovations form, which is a simulator and its own filter.

    state' = state + [features, tanh(features @ hidden)] @ output
    features = [state, inputs, 1, innovation, early * innovation]

The first entries of the state are the predicted outputs, and the innovation is what was observed less those. With no
innovation the model runs free. It is written in NumPy and float64: the products are too small to pay for a torch call,
and a plant that integrates needs the digits.
"""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple, Self

import numpy as np

from worldmodels.storage.manifest import stored

FAR = 1000.0  # standard deviations; keeps a state finite under any input
SETTLED = 32  # the age from which the filter's gain is constant
_WEIGHTS = "initial", "hidden", "output", "limits"
_EARLY = np.r_[0, 1 / np.arange(1, SETTLED + 1) - 1 / SETTLED][:, None]


_firsts = lru_cache(512)(lambda rows, members: members * np.arange(rows))
_ones = lru_cache(512)(lambda rows: np.ones((rows, 1)))


class Trace(NamedTuple):
    """A step, with what its derivatives are made of."""

    next_state: np.ndarray  # [B, states]
    features: np.ndarray  # [B, features + units], with the hidden units last


@stored("state space")
@dataclass(frozen=True, eq=False)
class StateSpace:
    """The weights have the member of an ensemble as their first axis."""

    initial: np.ndarray  # [members, 2 * (outputs + 1), states]: from a first output, in mid-episode and at a start
    hidden: np.ndarray  # [members, features, units]
    output: np.ndarray  # [members, features + units, states]
    limits: np.ndarray  # [members, 2, states]: where a state saturates, as a full tank or a sticking shaft does
    observed: np.ndarray  # [outputs]: 1, or 0 for one that is predicted and never shown to the filter

    @cached_property
    def members(self) -> int:
        return len(self.output)

    @cached_property
    def outputs(self) -> int:
        return len(self.observed)

    @cached_property
    def states(self) -> int:
        return len(self.limits.T)

    def first_features(self, outputs: np.ndarray, at_start: np.ndarray) -> np.ndarray:
        values = np.concatenate([outputs * self.observed, _ones(len(outputs))], axis=1)
        return np.concatenate([values * ~at_start[:, None], values * at_start[:, None]], axis=1)

    def first_state(self, outputs: np.ndarray, at_start: np.ndarray, member: np.ndarray | None = None) -> np.ndarray:
        """The state of which only one observation is known."""
        state = self.product(self.first_features(outputs, at_start), self._side_by_side[0], member)
        state[:, : self.outputs] = np.where(self.observed, outputs, state[:, : self.outputs])
        return state

    def step(
        self,
        state: np.ndarray,
        inputs: np.ndarray,
        innovation: np.ndarray,
        age: np.ndarray,
        member: np.ndarray | None = None,
    ) -> Trace:
        """`age` counts the steps since the first state."""
        _, hidden, output = self._side_by_side
        features = np.concatenate([state, inputs, _ones(len(state)), innovation, self.early(age) * innovation], axis=1)
        units = np.tanh(self.product(features, hidden, member), dtype=np.float32)  # several times as fast
        features = np.concatenate([features, units], axis=1)
        following = state + self.product(features, output, member)
        low, high = self.limits[0] if member is None else self.limits.take(member, axis=0).swapaxes(0, 1)
        return Trace(np.minimum(np.maximum(following, low), high), features)

    @staticmethod
    def early(age: np.ndarray) -> np.ndarray:
        """A filter that has seen little trusts each observation more."""
        return _EARLY.take(age, axis=0, mode="clip")

    @property
    def weights(self) -> np.ndarray:
        """Those of a single member, as one vector."""
        return np.concatenate([getattr(self, name).ravel() for name in _WEIGHTS])

    def with_weights(self, weights: np.ndarray) -> Self:
        shapes = [getattr(self, name).shape for name in _WEIGHTS]
        parts = np.split(weights, np.cumsum(np.prod(shapes, axis=1))[:-1])
        return type(self)(*map(np.reshape, parts, shapes, strict=True), self.observed)  # type: ignore[call-arg]

    def member(self, index: int) -> Self:
        return replace(self, **{name: getattr(self, name)[[index]] for name in _WEIGHTS})

    @classmethod
    def ensemble(cls, members: list[Self]) -> Self:
        """The members must have one size."""
        return replace(members[0], **{name: np.concatenate([getattr(m, name) for m in members]) for name in _WEIGHTS})

    def product(self, values: np.ndarray, weights: np.ndarray, member: np.ndarray | None) -> np.ndarray:
        """One product with all members' weights is quicker than one for each member's rows."""
        products: np.ndarray = values @ weights
        if member is None or self.members == 1:
            return products
        rows = _firsts(len(values), self.members) + member
        return products.reshape(len(values) * self.members, weights.shape[1] // self.members).take(rows, axis=0)

    @cached_property
    def _side_by_side(self) -> list[np.ndarray]:
        return [np.concatenate(weights, axis=1) for weights in (self.initial, self.hidden, self.output)]
