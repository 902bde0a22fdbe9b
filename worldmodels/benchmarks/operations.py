"""Small worlds made of what operations and engineering data hold: rare losses, amounts, angles, clocks and counts."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from scipy import stats

Rng = np.random.Generator
Rule = Callable[[np.ndarray, Any, Rng], tuple[Any, float, bool]]  # (obs, action, rng) to (next obs, reward, ends)


class World(gym.Env):
    """An env from a start function and a rule."""

    def __init__(self, start: Callable[[Rng], Any], rule: Rule, space: gym.Space, actions: int, limit: int) -> None:
        self.start, self.rule, self.max_episode_steps = start, rule, limit
        self.observation_space, self.action_space = space, gym.spaces.Discrete(actions)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.state, self.steps = self.start(self.np_random), 0
        return self._observed(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.state, reward, ends = self.rule(self.state, action, self.np_random)
        self.steps += 1
        return self._observed(), float(reward), bool(ends), self.steps >= self.max_episode_steps, {}

    def _observed(self) -> Any:
        space = self.observation_space
        return int(self.state) if isinstance(space, gym.spaces.Discrete) else np.array(self.state, space.dtype)


def _reals(count: int) -> gym.Space:
    return gym.spaces.Box(-np.inf, np.inf, (count,), np.float32)


def rare_loss(loss: float, chance: float, noise: float) -> World:
    """The reward is about 1, or about -`loss`. The second column shows the same for a second, independent line."""

    def amount(rng: Rng) -> float:
        return rng.normal(-loss, noise * loss / 10) if rng.random() < chance else rng.normal(1, noise)

    def rule(obs: np.ndarray, action: int, rng: Rng) -> Any:
        return [0.9 * obs[0] + rng.normal(action - 0.5, 0.3), amount(rng)], amount(rng), False

    return World(lambda rng: [rng.normal(), 1.0], rule, _reals(2), 2, 200)


def amounts(demand: float, sigma: float, sun: float) -> World:
    """The hour, a demand cut off at 0, a lognormal price and sunshine. The reward is a lognormal cost."""

    def rule(obs: np.ndarray, action: int, rng: Rng) -> Any:
        hour = (obs[0] + 1) % 24
        shine = max(0.0, np.sin((hour - 6) * np.pi / 12) - 1e-9) * sun * rng.beta(4, 2)
        wanted = max(0.0, rng.normal(demand * (0.4 + 0.3 * action) + 0.3 * obs[1], demand))
        price = np.exp(0.6 * np.log(obs[2]) + rng.normal(0, 0.8 * sigma))
        return [hour, wanted, price, shine], -rng.lognormal(action / 2, sigma), False

    return World(lambda rng: [0.0, demand, 1.0, 0.0], rule, _reals(4), 2, 240)


def coupled(correlation: float, scale: float) -> World:
    """Two columns whose noise is correlated, and two tanks that exchange water and keep their sum."""

    def rule(obs: np.ndarray, action: int, rng: Rng) -> Any:
        first, own = rng.normal(size=2)
        second = correlation * first + np.sqrt(1 - correlation**2) * own
        flow = np.clip(0.2 * np.tanh(obs[2] - obs[3]) + rng.normal(0.3 * (action - 0.5), 0.2), -obs[3], obs[2])
        return [0.8 * obs[0] + first, 0.8 * obs[1] + scale * second, obs[2] - flow, obs[3] + flow], 0.0, False

    return World(lambda rng: [0.0, 0.0, *rng.uniform(1, 5, 2)], rule, _reals(4), 2, 100)


def wheel(low: float, period: float, noise: float) -> World:
    """An angle that wraps, and its speed in radians a step."""

    def rule(obs: np.ndarray, action: int, rng: Rng) -> Any:
        speed = 0.9 * obs[1] + 0.1 * (action - 1) + 0.03 * np.sin(2 * np.pi * obs[0] / period)
        angle = obs[0] + period / (2 * np.pi) * rng.normal(speed, noise)
        return [low + (angle - low) % period, speed], 0.0, False

    return World(lambda rng: [low + period * rng.random(), rng.normal(0, 0.2)], rule, _reals(2), 3, 100)


def deadline(steps: int, hazard: float) -> World:
    """A walk and the share of its time that has passed. It ends when that reaches 1, or earlier by `hazard`."""

    def rule(obs: np.ndarray, action: int, rng: Rng) -> Any:
        time = round(obs[1] * steps) + 1
        return [obs[0] + rng.normal(action - 0.5, 0.5), time / steps], 1.0, time == steps or rng.random() < hazard

    return World(lambda rng: [0.0, 0.0], rule, _reals(2), 2, 10 * steps)


class Inventory(World):
    """Order, then sell to a Poisson demand. Orders beyond the capacity are paid for and lost. `P` is its table."""

    def __init__(self, capacity: int, orders: int, demand: float, price: float, fixed_cost: float) -> None:
        def outcome(stock: int, order: int, wanted: int) -> tuple[int, float, bool]:
            held = min(capacity, stock + order)
            left = max(0, held - wanted)
            return left, price * (held - left) - order - fixed_cost * (order > 0) - 0.25 * left, False

        def rule(stock: Any, order: int, rng: Rng) -> Any:
            return outcome(stock, order, rng.poisson(demand))

        super().__init__(lambda rng: 0, rule, gym.spaces.Discrete(capacity + 1), orders, 100)
        chances = np.diff(np.r_[0, stats.poisson.cdf(np.arange(capacity), demand), 1])
        self.P = {
            stock: {a: [(p, *outcome(stock, a, d)) for d, p in enumerate(chances)] for a in range(orders)}
            for stock in range(capacity + 1)
        }


def slide(board: np.ndarray, action: int) -> tuple[np.ndarray, int]:
    """A board of 2048's exponents after a move and before the new tile, and the points that the move scored."""
    turned, points = np.rot90(board, action).copy(), 0
    for row in turned:
        tiles, merged = [int(tile) for tile in row if tile], []
        while tiles:
            tile = tiles.pop(0)
            if tiles and tiles[0] == tile:
                tile, points = tiles.pop(0) + 1, points + 2 ** (tile + 1)
            merged.append(tile)
        row[:] = merged + [0] * (len(row) - len(merged))
    return np.rot90(turned, -action), points


def game_2048(side: int, fours: float) -> World:
    """A move that changes nothing adds no tile. The game ends when no move would."""

    def with_tile(board: np.ndarray, rng: Rng) -> np.ndarray:
        board = board.copy()
        board.flat[rng.choice(np.flatnonzero(board == 0))] = 1 + (rng.random() < fours)
        return board

    def rule(board: np.ndarray, action: int, rng: Rng) -> Any:
        moved, points = slide(board, action)
        moved = board if (moved == board).all() else with_tile(moved, rng)
        return moved, points, moved.all() and np.diff(moved, axis=0).all() and np.diff(moved, axis=1).all()

    space, empty = gym.spaces.Box(0, 15, (side, side), np.int64), np.zeros((side, side), np.int64)
    return World(lambda rng: with_tile(with_tile(empty, rng), rng), rule, space, 4, 1000)
