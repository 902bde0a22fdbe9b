"""Which actions are legal: looked up for the observations that were seen, and predicted for any other."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np

from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.data.masks import chosen, mask_parts
from worldmodels.model.counts import RowIndex
from worldmodels.storage.manifest import stored

_LIMIT = 30.0  # standard deviations; keeps the network finite on any input
_VALUES_A_PASS = 1 << 22


@stored("mask inputs")
@dataclass(frozen=True, eq=False)
class MaskInputs:
    """An observation as standardised numbers, then flags for single values, then a 0 that pads a grid."""

    columns: np.ndarray
    centre: np.ndarray
    scale: np.ndarray
    flag_columns: np.ndarray
    flag_values: np.ndarray
    patches: np.ndarray  # (cells, inputs): the places of the inputs around each cell of a grid, if there is one

    @property
    def width(self) -> int:
        return len(self.columns) + len(self.flag_columns) + 1

    def __call__(self, obs: Batch) -> np.ndarray:
        values = batches.as_matrix(obs)
        inputs = np.zeros((len(values), self.width), np.float32)
        inputs[:, : len(self.columns)] = ((values[:, self.columns] - self.centre) / self.scale).clip(-_LIMIT, _LIMIT)
        inputs[:, len(self.columns) : -1] = values[:, self.flag_columns] == self.flag_values
        return inputs


def mask_logits(weights: Mapping[str, Any], inputs: Any, patches: Any, xp: Any = np) -> Any:
    """[B, inputs] to [B, choices]. `xp` is torch in training, and otherwise NumPy, whose calls cost far less.

    The linear term suits an action that hangs on one cell or number. The convolution, pooled over a grid, finds a
    pattern such as "a wall north of the agent" wherever it is.
    """
    hidden = inputs @ weights["input"] + weights["input_bias"]
    if len(patches):
        pooled = xp.amax(inputs[:, patches] @ weights["patch"], 1) + weights["patch_bias"]
        hidden = hidden + pooled.clip(0) @ weights["pooled"]
    hidden = (hidden.clip(0) @ weights["hidden"] + weights["hidden_bias"]).clip(0)
    return hidden @ weights["output"] + inputs @ weights["linear"] + weights["output_bias"]


@stored("masks")
@dataclass(frozen=True, kw_only=True, eq=False)
class ActionMasks:
    """Masks are bool (rows, choices), as in `Transitions`. Each leaves every part of the action a legal choice."""

    action_space: gym.Space
    states: Batch  # distinct observations: all that were seen or, of very many, at least those that the network misses
    visits: np.ndarray
    legal: np.ndarray  # (states, choices): in how many of those visits each was legal
    tried: np.ndarray  # the choices that the data took even where they were illegal
    inputs: MaskInputs
    weights: dict[str, np.ndarray]
    sure: float = -4.0  # the logit below which a choice is illegal beyond doubt

    def __call__(self, obs: Batch) -> np.ndarray:
        place = self._index(obs)
        masks: np.ndarray = self._seen.take(place, axis=0, mode="clip")
        if len(unseen := (place == self._index.count).nonzero()[0]):
            masks[unseen] = self._as_masks(self.predicted(batches.take(obs, unseen)))
        return masks

    def untried(self, obs: Batch, action: Batch) -> np.ndarray:
        """The steps whose action is surely illegal, and of a kind whose effect the data never shows."""
        place = self._index(obs)
        ruled_out = self.legal.take(place, axis=0, mode="clip") == 0
        if len(unseen := (place == self._index.count).nonzero()[0]):
            logits = self.predicted(batches.take(obs, unseen))
            ruled_out[unseen] = (logits < self.sure) & ~self._as_masks(logits)
        return np.asarray(chosen(self.action_space, ruled_out & ~self.tried, action).any(axis=1))

    def predicted(self, obs: Batch) -> np.ndarray:
        """The network's logits."""
        step = max(1, _VALUES_A_PASS // (self.inputs.width + self.inputs.patches.size))
        parts = (self.inputs(batches.take(obs, slice(row, row + step))) for row in range(0, batches.size(obs), step))
        return np.concatenate([mask_logits(self.weights, part, self.inputs.patches) for part in parts])

    def _as_masks(self, logits: np.ndarray) -> np.ndarray:
        masks = logits >= 0
        for part in self._parts:
            masks[np.arange(len(masks)), part.start + logits[:, part].argmax(axis=1)] = True
        return masks

    @cached_property
    def _seen(self) -> np.ndarray:
        """Where an observation hides what its mask hangs on, the commoner answer holds."""
        return self._as_masks(self.legal / self.visits[:, None] - 0.5)

    @cached_property
    def _index(self) -> RowIndex:
        return RowIndex(self.states)

    @cached_property
    def _parts(self) -> list[slice]:
        return mask_parts(self.action_space)
