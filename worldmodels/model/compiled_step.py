"""A network's step as a pure function of its inputs and noise, handed to the runtime."""

from functools import lru_cache
from threading import get_ident
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.model.dynamics import Outcome
from worldmodels.model.step import NetworkStep
from worldmodels.nets.samplers import FixedNoiseSampler
from worldmodels.runtime.compiled import MOST_ROWS, Call, CompiledFunction

_SINGLE = np.dtype(np.float32)
_PLENTY = 1 << 16


class _Views(NamedTuple):
    """The first rows of a call's arrays."""

    call: Call
    slots: list[np.ndarray]  # the parts of the input columns, in the shapes of the arrays that fill them
    cells: np.ndarray
    exponential: np.ndarray
    normal: np.ndarray
    next_columns: np.ndarray
    next_cells: np.ndarray
    known: np.ndarray
    ends: np.ndarray
    reward: np.ndarray


class CompiledStep:
    def __init__(self, step: NetworkStep) -> None:
        self.step, self._layout, self._sites = step, step.codec.layout, step.support.most_sites(step.codec)
        self._is_plain = not any(self._layout.parts)
        example = [step.codec.inputs.centre[None].copy(), np.zeros((1, step.codec.signature.cells), np.uint8)]
        noise = FixedNoiseSampler(torch.ones(1, _PLENTY), torch.ones(1, _PLENTY))
        self._plain(
            torch.from_numpy(example[0]), torch.from_numpy(example[1]), noise
        )  # to count the noise that a step takes
        example += [
            np.linspace(0.1, 2, used, dtype=_SINGLE)[None] for used in (noise.exponentials_used, noise.normals_used)
        ]
        self._function = CompiledFunction(self.plain, example)
        self._views = lru_cache(2 * MOST_ROWS)(self._make_views)

    def plain(self, inputs: Tensor, cells: Tensor, exponential: Tensor, normal: Tensor) -> list[Tensor]:
        """The next columns and cells, `known`, and the payoff."""
        return self._plain(inputs, cells, FixedNoiseSampler(exponential, normal))

    def sample(self, obs: Batch, action: Batch, rng: np.random.Generator) -> Outcome | None:
        """None where the runtime cannot take this step."""
        rows = batches.size(action)
        if rows > MOST_ROWS:
            parts = (slice(start, start + MOST_ROWS) for start in range(0, rows, MOST_ROWS))
            outcomes = [self.sample(*batches.take((obs, action), part), rng) for part in parts]
            return batches.concatenate(outcomes) if all(outcomes) else None
        if (views := self._views(get_ident(), rows)) is None:
            return None
        if self._is_plain:
            self._run(views, batches.leaves(obs) + batches.leaves(action), rng)
            next_obs, known = self._layout.write(views.next_columns), views.known.copy()
        else:
            now = self._layout.parse(obs) if self._layout.lossless else self._layout.parse_distinct(obs)
            views.cells[:] = now.cells
            self._run(views, [now.columns, now.history, *batches.leaves(action)], rng)
            next_obs = self._layout.write(views.next_columns, views.next_cells, obs, np.arange(rows))
            known = views.known & now.familiar
        return Outcome(next_obs, views.reward.copy(), views.ends.astype(bool), known)

    def _plain(self, inputs: Tensor, cells: Tensor, noise: FixedNoiseSampler) -> list[Tensor]:
        condition = self.step.codec.condition(cells, inputs, self._sites)
        drawn = self.step(condition, inputs, noise)
        return [
            drawn.columns,
            drawn.cells,
            self.step.known(condition, inputs),
            drawn.payoff,
        ]

    def _make_views(self, thread: int, rows: int) -> _Views | None:
        if (call := self._function.call(thread, rows)) is None:
            return None
        _, *arrays, payoff = (array[:rows] for array in (*call.inputs, *call.outputs))
        return _Views(call, [], *arrays, *payoff.T)

    @staticmethod
    def _run(views: _Views, given: list[np.ndarray], rng: np.random.Generator) -> None:
        if not (slots := views.slots):
            edges = np.cumsum([array[0].size for array in given])[:-1]
            parts = np.split(views.call.inputs[0][: len(given[0])], edges, axis=1)
            slots += [part.reshape(array.shape, copy=False) for part, array in zip(parts, given, strict=True)]
        for index, array in enumerate(given):
            slots[index][...] = array
        rng.standard_exponential(dtype=_SINGLE, out=views.exponential)
        rng.standard_normal(dtype=_SINGLE, out=views.normal)
        views.call.run()
