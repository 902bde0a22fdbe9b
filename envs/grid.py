"""The paper's grid worlds, as Markov chains or as tasks, with their exact outcome distributions."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

Cell = tuple[int, int]

BLOCK = 4  # pixels along one side of a cell
STEP_REWARD, GOAL_REWARD, PIT_REWARD = -0.02, 1.0, -1.0
VALID_TOLERANCE = 0.1  # the paper's limit on any pixel's distance from a legal state
COMPASS: tuple[Cell, ...] = ((-1, 0), (0, 1), (1, 0), (0, -1))  # north, east, south, west

# The chance of turning by 0, 1, 2 and 3 right angles from the intended move.
SLIPS = {"russell-norvig": (0.8, 0.1, 0.0, 0.1), "uniform": (0.25, 0.25, 0.25, 0.25)}


class ExactOutcome(NamedTuple):
    probability: float
    next_obs: Any
    reward: float
    terminated: bool


class GridWorld(gym.Env):
    """One agent on a grid whose moves slip. A blocked move stays in place.

    Observation: float32 with agent 1, floor 0 and obstacle 0.5, as a picture of 4×4 blocks or a flat vector.
    As a task (`controlled=True`) the action picks the intended move. A step pays -0.02, except that
    the goal pays 1 and the pit -1, and both end the episode. Neither shows in the observation.
    As a chain (`controlled=False`) there is one action, which intends the first move; the start is
    uniform, and there is no reward and no end.
    """

    metadata = {"render_modes": ["rgb_array", "ansi"], "render_fps": 4}  # noqa: RUF012

    def __init__(
        self,
        *,
        walls: np.ndarray,
        moves: Sequence[Cell],
        slip: Sequence[float],
        start: Cell,
        end_rewards: Mapping[Cell, float],
        observation: str,
        controlled: bool,
        render_mode: str | None,
    ) -> None:
        _require_choice("observation", observation, ["image", "vector"])
        _require_choice("render_mode", render_mode, [None, *self.metadata["render_modes"]])
        self.walls, self.moves, self.slip, self.start = walls, moves, slip, start
        self.end_rewards = dict(end_rewards) if controlled else {}
        self.observation, self.controlled, self.render_mode = observation, controlled, render_mode
        self.agent: Cell | None = None
        self.action_space = gym.spaces.Discrete(len(moves) if controlled else 1)
        self.observation_space = gym.spaces.Box(0.0, 1.0, self._observe(start, walls).shape, np.float32)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.agent, self.walls = self._draw_start(self.np_random, anywhere=not self.controlled)
        return self._observe(self.agent, self.walls), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if self.agent is None:
            raise gym.error.ResetNeeded("The env has no state yet. Call reset() before step().")
        if not self.action_space.contains(action):
            raise ValueError(f"Action {action!r} is outside {self.action_space}. Pass one that the space contains.")
        landings = self._landings(self.agent, self.walls, int(action))
        index = np.searchsorted(np.cumsum(list(landings.values()))[:-1], self.np_random.random(), side="right")
        self.agent = list(landings)[index]
        return self._observe(self.agent, self.walls), *self._payoff(self.agent), False, {}

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        marks = np.where(self.walls, "#", ".")
        for cell, reward in self.end_rewards.items():
            marks[cell] = "G" if reward > 0 else "X"
        if self.agent is not None:
            marks[self.agent] = "A"
        if self.render_mode == "ansi":
            return "\n".join("".join(row) for row in marks) + "\n"
        colours = {".": (0, 0, 0), "#": (128,) * 3, "A": (255,) * 3, "G": (40, 160, 70), "X": (200, 50, 40)}
        cells = np.array([[colours[mark] for mark in row] for row in marks], np.uint8)
        return cells.repeat(32, axis=0).repeat(32, axis=1)

    def outcomes(self, obs: np.ndarray, action: int) -> list[ExactOutcome]:
        """The exact distribution of one step from `obs`. `step` draws from the same table."""
        agent, walls = self._locate(obs)
        return [
            ExactOutcome(probability, self._observe(cell, walls), *self._payoff(cell))
            for cell, probability in self._landings(agent, walls, action).items()
        ]

    def states(self, rng: np.random.Generator) -> np.ndarray:
        """The observations that a model is scored on: every one from which an episode can go on."""
        return np.stack([self._observe(cell, self.walls) for cell in self._open_cells(self.walls)])

    def legal_states(self, obs: np.ndarray) -> np.ndarray:
        """Every observation with one agent and the obstacles of `obs`."""
        _, walls = self._locate(obs)
        return np.stack([self._observe((row, column), walls) for row, column in np.argwhere(~walls).tolist()])

    def _landings(self, agent: Cell, walls: np.ndarray, action: int) -> dict[Cell, float]:
        landings: dict[Cell, float] = {}
        for turn, probability in enumerate(self.slip):
            if probability > 0:
                cell = _moved(agent, self.moves[(action + turn) % len(self.moves)], walls)
                landings[cell] = landings.get(cell, 0.0) + probability
        return landings

    def _payoff(self, cell: Cell) -> tuple[float, bool]:
        return self.end_rewards.get(cell, STEP_REWARD if self.controlled else 0.0), cell in self.end_rewards

    def _open_cells(self, walls: np.ndarray) -> list[Cell]:
        return [(row, column) for row, column in np.argwhere(~walls).tolist() if (row, column) not in self.end_rewards]

    def _draw_start(self, rng: np.random.Generator, *, anywhere: bool) -> tuple[Cell, np.ndarray]:
        cells = self._open_cells(self.walls) if anywhere else [self.start]
        return cells[rng.integers(len(cells))], self.walls

    def _layers(self, agent: Cell, walls: np.ndarray) -> np.ndarray:
        """One value per cell and channel: (rows, columns, channels)."""
        layers: np.ndarray = np.float32(0.5) * walls[..., None]
        layers[agent] = 1.0
        return layers

    def _observe(self, agent: Cell, walls: np.ndarray) -> np.ndarray:
        layers = self._layers(agent, walls)
        return layers.ravel() if self.observation == "vector" else layers.repeat(BLOCK, axis=0).repeat(BLOCK, axis=1)

    def _locate(self, obs: np.ndarray) -> tuple[Cell, np.ndarray]:
        layers = obs.reshape(*self.walls.shape, -1) if self.observation == "vector" else obs[::BLOCK, ::BLOCK]
        row, column = divmod(int(layers[..., 0].argmax()), self.walls.shape[1])
        return (row, column), (layers[..., 1] > 0.5 if layers.shape[2] > 1 else self.walls)


class Grid1D(GridWorld):
    """A hallway. Action 0 intends right and 1 left, which happens with chance 2/3. The goal is the right end."""

    def __init__(
        self, size: int = 5, observation: str = "vector", controlled: bool = True, render_mode: str | None = None
    ) -> None:
        _require_size(size, 2)
        super().__init__(
            walls=np.zeros((1, size), bool),
            moves=((0, 1), (0, -1)),
            slip=(2 / 3, 1 / 3),
            start=(0, 0),
            end_rewards={(0, size - 1): GOAL_REWARD},
            observation=observation,
            controlled=controlled,
            render_mode=render_mode,
        )


class Grid2D(GridWorld):
    """A square room. Actions 0 to 3 intend north, east, south and west.

    The task starts in the south-west corner and ends in the south-east one, with the pit midway between them.
    """

    def __init__(
        self,
        size: int = 5,
        dynamics: str = "russell-norvig",
        observation: str = "image",
        controlled: bool = True,
        render_mode: str | None = None,
    ) -> None:
        _require_size(size, 3)
        _require_choice("dynamics", dynamics, list(SLIPS))
        self.goal, self.pit = (size - 1, size - 1), (size - 1, size // 2)
        super().__init__(
            walls=self._fixed_walls(size),
            moves=COMPASS,
            slip=SLIPS[dynamics],
            start=(size - 1, 0),
            end_rewards={self.goal: GOAL_REWARD, self.pit: PIT_REWARD},
            observation=observation,
            controlled=controlled,
            render_mode=render_mode,
        )

    def _fixed_walls(self, size: int) -> np.ndarray:
        return np.zeros((size, size), bool)


class Grid2DObstacle(Grid2D):
    """`Grid2D` with an impassable centre cell."""

    def _fixed_walls(self, size: int) -> np.ndarray:
        walls = super()._fixed_walls(size)
        walls[size // 2, size // 2] = True
        return walls


class Grid2DRandomBackground(Grid2D):
    """`Grid2D` with new fences at each reset, each cell with chance 0.5. Channel 0 is the agent, channel 1 the fences.

    As a task, the fences always leave a path to the goal that avoids the pit.
    """

    def states(self, rng: np.random.Generator) -> np.ndarray:
        """A sample of 100 observations, each on a fresh background: there are too many to list."""
        return np.stack([self._observe(*self._draw_start(rng, anywhere=True)) for _ in range(100)])

    def _draw_start(self, rng: np.random.Generator, *, anywhere: bool) -> tuple[Cell, np.ndarray]:
        cells = self._open_cells(np.zeros_like(self.walls)) if anywhere else [self.start]
        agent = cells[rng.integers(len(cells))]
        walls = rng.random(self.walls.shape) < 0.5
        walls[agent] = False
        if self.controlled:
            walls[self.goal] = False
            self._clear_a_path(agent, walls, rng)
        return agent, walls

    def _clear_a_path(self, agent: Cell, walls: np.ndarray, rng: np.random.Generator) -> None:
        """Flood outwards from the agent, and take down one fence at the flood's edge whenever it is stuck."""
        reached, frontier = {agent, self.pit}, [agent]
        edge: list[Cell] = []
        unfenced = np.zeros_like(walls)
        while self.goal not in reached:
            if not frontier:
                nearest = max(map(sum, edge))  # the goal is the far corner
                choices = [cell for cell in edge if sum(cell) == nearest]
                opened = choices[rng.integers(len(choices))]
                edge.remove(opened)
                walls[opened] = False
                frontier.append(opened)
            here = frontier.pop()
            for cell in (_moved(here, move, unfenced) for move in COMPASS):
                if cell not in reached:
                    reached.add(cell)
                    (edge if walls[cell] else frontier).append(cell)

    def _layers(self, agent: Cell, walls: np.ndarray) -> np.ndarray:
        layers = np.zeros((*walls.shape, 2), np.float32)
        layers[(*agent, 0)] = 1.0
        layers[..., 1] = walls
        return layers


def _moved(cell: Cell, move: Cell, walls: np.ndarray) -> Cell:
    row, column = cell[0] + move[0], cell[1] + move[1]
    inside = 0 <= row < walls.shape[0] and 0 <= column < walls.shape[1]
    return (row, column) if inside and not walls[row, column] else cell


def _require_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"Unknown {name} {value!r}. Choose one of: {', '.join(map(repr, choices))}.")


def _require_size(size: int, least: int) -> None:
    if not isinstance(size, int | np.integer) or size < least:
        raise ValueError(f"size must be a whole number of at least {least}, got {size!r}.")
