"""One step of the paper's network, which draws raw pixels."""

from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import torch

from worldmodels.codecs.pixels import as_frames, nearest_valid_obs, pixel_batch
from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.model.dynamics import Outcome
from worldmodels.model.step import NetworkStep
from worldmodels.nets.samplers import DeduplicatingSampler

_ROWS_A_PASS = 256


@dataclass(frozen=True)
class PixelStep(NetworkStep):
    action_space: gym.Space

    def sample(
        self, obs: Batch, action: Batch, row_of_draw: np.ndarray, rng: np.random.Generator, attempt: int = 0
    ) -> Outcome:
        codec, draws = self.codec, DeduplicatingSampler(np.arange(len(row_of_draw)), rng)
        obs, action = batches.take((obs, action), row_of_draw)
        now, inputs, condition = codec.read(obs, action)
        next_obs = nearest_valid_obs(codec, self.raw(obs, action, rng))
        after = codec.layout.parse(next_obs)
        choices = codec.encode(condition, inputs, after)[0]
        cells, columns = torch.from_numpy(after.cells), torch.from_numpy(after.columns)
        ends, reward = self.payoff(condition, inputs, choices, cells, columns, draws)[1].numpy()[draws.node_of_draw].T
        return Outcome(next_obs, reward, ends > 0, self.known(condition, inputs).numpy() & now.familiar)

    def raw(self, obs: Batch, action: Batch, rng: np.random.Generator) -> Batch:
        """Next observations as float32, in the data's units and not yet made legal."""
        config, result = self.generator.config, np.empty(obs.shape, np.float32)
        low, high = config.pixel_range
        for part in (slice(start, start + _ROWS_A_PASS) for start in range(0, len(obs), _ROWS_A_PASS)):
            rows = pixel_batch(obs[part], batches.take(action, part), obs[part], self.action_space, config.frames)
            noise = torch.from_numpy(rng.standard_normal((len(rows.obs), config.noise_size), np.float32))
            frames = as_frames(result[part], stacked=config.frames > 1)
            frames[:, :-1] = rows.obs[:, 1:].numpy()
            frames[:, -1] = low + (high - low) * self.generator(rows, noise * self.stochastic)[0].numpy()
        return result
