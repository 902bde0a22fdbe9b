"""Unmodified Stable-Baselines3 agents, trained inside a model."""

import copy
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecMonitor
from tqdm.auto import tqdm

from worldmodels.control.settings import N_ENVS, require_suitable, settings_for
from worldmodels.control.units import ActionUnits, InAgentUnits, measure_observations, reward_units
from worldmodels.data import batches
from worldmodels.data.adapters import ActionAdapter, ObservationAdapter
from worldmodels.data.randomness import seeded_globals, spawn_seeds
from worldmodels.model.rollout import Rollout, StartFunction
from worldmodels.model.state import State
from worldmodels.model.world_model import WorldModel
from worldmodels.simulation.sb3 import LearnedVecEnv
from worldmodels.training.torch_state import standard_torch

ALGORITHMS: dict[str, type[BaseAlgorithm]] = {"ppo": PPO, "dqn": DQN, "sac": SAC}
_TRUE_STARTS = 0.25  # the share of branching rollouts that begin where real episodes do
_FEW_STARTS = 100


def train_agent(
    model: WorldModel,
    algorithm: type[BaseAlgorithm] = PPO,
    *,
    steps: int = 300_000,
    seed: int | None = None,
    options: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> BaseAlgorithm:
    """Train an agent wholly inside `model`. It takes the env's raw observations, and acts in the env's units.

    On Ctrl-C, the exception carries the agent so far as `partial`.
    """
    if not steps >= 1:
        raise ValueError(f"steps must be at least 1, got {steps!r}.")
    trainer = AgentTrainer(algorithm, model, model.experience.action_range, options)
    # A few starts, none seen twice, are a thin sample of the real ones, and an agent would learn only those.
    counts = model.experience.start_counts
    is_thin = len(counts) < _FEW_STARTS and counts.max() == 1
    start_fn = branching_from(model.logged_states, model) if is_thin else None
    bar = tqdm(total=steps, desc=algorithm.__name__, unit="step", unit_scale=True, disable=not progress, leave=False)
    with bar:
        try:
            return trainer.train(model, steps, seed, callback=_Progress(bar), start_fn=start_fn)
        except KeyboardInterrupt as interrupt:
            interrupt.partial = trainer.agent  # type: ignore[attr-defined]
            raise


def branching_from(visited: State, model: WorldModel) -> StartFunction:
    """Starts that are mostly states in `visited`, and otherwise the model's own."""

    def draw(count: int, rng: np.random.Generator) -> State:
        starts = model.start_states(count, rng)
        branching = rng.random(count) >= _TRUE_STARTS
        starts.put(branching, visited.take(rng.integers(batches.size(visited), size=branching.sum())))
        return starts

    return draw


class AgentTrainer:
    """Trains one agent, in one model after another. It learns in units of its own, and is left in the env's."""

    def __init__(
        self,
        algorithm: type[BaseAlgorithm],
        env: Any,
        logged: np.ndarray | None,
        options: Mapping[str, Any] | None,
        logger: Logger | None = None,
    ) -> None:
        """`env` is anything with the real spaces. `logged` is the range of the actions in the data, if there is any."""
        require_suitable(algorithm, env.action_space)
        self.algorithm, self.options, self.logger = algorithm, dict(options or {}), logger
        self.agent: BaseAlgorithm | None = None
        self._observations = ObservationAdapter(copy.deepcopy(env.observation_space), default_extractor=False)
        self._actions = ActionAdapter(copy.deepcopy(env.action_space), logged)
        self._units = None
        if isinstance(self._actions.space, gym.spaces.Box):
            # A squashed policy spans its bounds whatever the units. Any other should start out where the data is.
            squashes = (self.options.get("policy_kwargs") or {}).get("squash_output")
            is_gaussian = issubclass(algorithm, OnPolicyAlgorithm) and not squashes
            self._units = ActionUnits.spanning(self._actions.space, logged if is_gaussian else None)

    def train(
        self, model: WorldModel, steps: int, seed: int | None, callback: BaseCallback | None = None, **episodes: Any
    ) -> BaseAlgorithm:
        """Learn for `steps` more steps. `episodes` may hold `max_episode_steps` and `start_fn`."""
        agent_seed, env_seed, reward_seed = spawn_seeds(seed, 3)
        with seeded_globals(agent_seed), standard_torch():
            learned = LearnedVecEnv(Rollout(model, N_ENVS, **episodes), adapters=(self._observations, self._actions))
            learned.seed(env_seed)
            rewards = reward_units(model, np.random.default_rng(reward_seed))
            env = InAgentUnits(VecMonitor(learned), rewards, self._units)
            agent, is_new = self._agent_in(env, steps, agent_seed), self.agent is None
            self.agent, (obs, _, next_obs) = agent, model.experience.examples
            try:
                measure_observations(agent, self._observations(batches.concatenate([obs, next_obs])))
                return agent.learn(steps, callback=callback, reset_num_timesteps=is_new)
            finally:
                if self._units is not None:
                    actions = self._actions
                    env.actions, env.action_space = None, actions.space if actions.reshapes else actions.original
                    self._units.apply_to(agent, env.action_space)

    def _agent_in(self, env: InAgentUnits, steps: int, seed: int) -> BaseAlgorithm:
        if self.agent is None:
            agent = self.algorithm(env=env, seed=seed, **settings_for(self.algorithm, env, steps, self.options))
            if self.logger is not None:
                agent.set_logger(self.logger)
            return agent
        if self._units is not None:
            self._units.inverse().apply_to(self.agent, env.action_space)
        self.agent.set_env(env)
        return self.agent


class _Progress(BaseCallback):
    def __init__(self, bar: Any) -> None:
        super().__init__()
        self.bar = bar

    def _on_step(self) -> bool:
        self.bar.update(min(self.num_timesteps, self.bar.total) - self.bar.n)
        return True
