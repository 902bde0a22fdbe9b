"""Worlds unlike the paper's, on which the defaults must hold as well."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from worldmodels.envs.grid import COMPASS, Cell, GridWorld


class PaintedGrid(GridWorld):
    """A chain on a grid of any shape, drawn with random sprites for floor, wall and agent.

    With `wrap` the edges join up. `wind` is the chance, in the middle column only, of being blown two cells east.
    """

    def __init__(
        self,
        shape: tuple[int, int],
        sprite: tuple[int, int, int],
        dtype: Any,
        slip: Sequence[float],
        *,
        walls: Sequence[Cell] = (),
        wrap: bool = False,
        wind: float = 0.0,
        controlled: bool = False,
    ) -> None:
        self.sprites = np.random.default_rng(0).integers(0, 120, (3, *sprite)).astype(dtype)
        self.wrap, self.wind = wrap, wind
        blocked = np.zeros(shape, bool)
        for cell in walls:
            blocked[cell] = True
        super().__init__(
            walls=blocked,
            moves=COMPASS,
            slip=slip,
            start=(0, 0),
            end_rewards={},
            observation="image",
            controlled=controlled,
            render_mode=None,
        )
        self.observation_space = gym.spaces.Box(0, 127, self.observation_space.shape, dtype)

    def _landings(self, agent: Cell, walls: np.ndarray, action: int) -> dict[Cell, float]:
        if self.wrap:
            height, width = walls.shape
            moves = (self.moves[(action + turn) % 4] for turn in range(4))
            cells = [((agent[0] + down) % height, (agent[1] + right) % width) for down, right in moves]
            return dict(zip(cells, self.slip, strict=True))
        landings = super()._landings(agent, walls, action)
        if self.wind and agent[1] == walls.shape[1] // 2:
            return {cell: (1 - self.wind) * p for cell, p in landings.items()} | {(agent[0], agent[1] + 2): self.wind}
        return landings

    def _observe(self, agent: Cell, walls: np.ndarray) -> np.ndarray:
        kinds = walls.astype(np.int64)
        kinds[agent] = 2
        rows, columns, channels = self.sprites.shape[1:]
        return self.sprites[kinds].swapaxes(1, 2).reshape(len(kinds) * rows, kinds.shape[1] * columns, channels)

    def _locate(self, obs: np.ndarray) -> tuple[Cell, np.ndarray]:
        cells = self._open_cells(self.walls)
        return next(cell for cell in cells if np.array_equal(self._observe(cell, self.walls), obs)), self.walls


class Jumps(gym.Env):
    """A point that shrinks towards 0 and then jumps to one of a few separated modes, by odds that the action sets."""

    JUMPS = np.array([[-1.0, 0.0], [1.0, 0.5], [0.0, -1.0]])
    SPREADS = np.array([0.05, 0.1, 0.07])
    SHRINK = 0.8

    def __init__(self, modes: int, dimensions: int) -> None:
        self.jumps, self.spreads = self.JUMPS[:modes, :dimensions], self.SPREADS[:modes]
        self.odds = np.array([[0.5, 0.3, 0.2], [0.2, 0.2, 0.6]] if modes == 3 else [[0.7, 0.3], [0.35, 0.65]])
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (dimensions,), np.float32)
        self.action_space = gym.spaces.Discrete(2)
        self.point = np.zeros(dimensions)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.point = self.np_random.uniform(-2, 2, len(self.point))
        return self.point.astype(np.float32), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        mode = self.np_random.choice(len(self.jumps), p=self.odds[action])
        self.point = self.np_random.normal(self.SHRINK * self.point + self.jumps[mode], self.spreads[mode])
        return self.point.astype(np.float32), 0.0, False, False, {}
