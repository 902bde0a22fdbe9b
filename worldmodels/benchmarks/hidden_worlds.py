"""Simulated plants that hide part of their state, with the exact filter where there is one."""

from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from scipy import linalg, signal

from worldmodels.data.transitions import Transitions

STACKED_PPO: dict[str, Any] = {
    "n_steps": 64,
    "batch_size": 512,
    "n_epochs": 6,
    "learning_rate": 2e-3,
    "gae_lambda": 0.9,
}


def pushed_mass(steps: int, seed: int) -> Transitions:
    """95 kg with dry and viscous friction at 1 kHz, under forces held for 0.1 to 0.6 s, and read to 50 µm."""
    rng, position, speed, positions = np.random.default_rng(seed), 0.0, 0.0, []
    forces = rng.uniform(-60, 60, steps // 100 + 1).repeat(rng.integers(100, 600, steps // 100 + 1))[: steps + 1]
    for force in forces:
        positions.append(5e-5 * round(position / 5e-5))
        speed += 1e-3 * (force - 20 * np.tanh(speed / 0.002) - 200 * speed) / 95
        position += 1e-3 * speed
    return Transitions.from_arrays(obs=np.c_[positions], action=forces[:, None])


@dataclass(frozen=True)
class LateAction:
    """x' = pole * x + gain * (the action of `delay` steps before) + noise, read by a noisy sensor."""

    delay: int = 8
    pole: float = 0.9
    gain: float = 0.5
    noise: float = 0.1
    sensor: float = 0.3

    def log(self, steps: int, seed: int) -> Transitions:
        rng = np.random.default_rng(seed)
        action = rng.uniform(-1, 1, steps + 1)
        state = self._response(action) + signal.lfilter([0, self.noise], [1, -self.pole], rng.normal(size=steps + 1))
        return Transitions.from_arrays(
            obs=np.c_[state + self.sensor * rng.normal(size=steps + 1)], action=action[:, None]
        )

    def kalman_forecast(self, log: Transitions, origins: np.ndarray, steps: int) -> tuple[np.ndarray, float]:
        """The mean of the observation `steps` after each origin, and its standard deviation."""
        response = self._response(np.r_[log.action[:, 0], 0])
        before = linalg.solve_discrete_are([[self.pole]], [[1]], [[self.noise**2]], [[self.sensor**2]]).item()
        gain, fade = before / (before + self.sensor**2), self.pole**steps
        filtered = signal.lfilter([gain], [1, (gain - 1) * self.pole], log.obs[:, 0] - response[:-1])
        variance = fade**2 * (1 - gain) * before + self.noise**2 * (1 - fade**2) / (1 - self.pole**2) + self.sensor**2
        return response[origins + steps] + fade * filtered[origins], float(np.sqrt(variance))

    def _response(self, action: np.ndarray) -> np.ndarray:
        return np.asarray(signal.lfilter([0] * (self.delay + 1) + [self.gain], [1, -self.pole], action))


@dataclass(frozen=True)
class NoisyChain:
    """Two hidden states that seldom switch, and a symbol that tells them apart only a little."""

    stay: float = 0.95
    emission: tuple[tuple[float, ...], ...] = ((0.7, 0.2, 0.1), (0.15, 0.25, 0.6))

    def log(self, steps: int, seed: int) -> Transitions:
        rng = np.random.default_rng(seed)
        edges = np.cumsum(self.emission, axis=1)[np.cumsum(rng.random(steps + 1) > self.stay) % 2]
        return Transitions.from_arrays(obs=(rng.random((steps + 1, 1)) > edges).sum(axis=1))

    def log_likelihood(self, log: Transitions) -> float:
        """By the forward algorithm, for each step."""
        belief, emission, chances = np.full(2, 0.5), np.array(self.emission), []
        for symbol in np.r_[log.obs[0], log.next_obs]:
            belief = belief * emission[:, symbol]
            chances.append(belief.sum())
            belief = (self.stay * belief + (1 - self.stay) * belief[::-1]) / chances[-1]
        return float(np.log(chances[1:]).mean())


def cartpole_positions() -> gym.Env:
    env = gym.make("CartPole-v1")
    space: Any = env.observation_space
    return gym.wrappers.TransformObservation(env, lambda obs: obs[::2], gym.spaces.Box(space.low[::2], space.high[::2]))


class PDController:
    """Balances the pole from positions alone. Its state is the observation before."""

    def predict(self, obs: np.ndarray, state: Any = None, episode_start: Any = None) -> tuple[np.ndarray, np.ndarray]:
        before = obs if state is None else np.where(episode_start[:, None], obs, state)
        return (obs @ [0.03, 1.0] + (obs - before) @ [3.0, 12.0] > 0).astype(np.int64), obs.copy()
