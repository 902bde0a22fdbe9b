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
from stable_baselines3.common.vec_env import VecEnv, VecMonitor

from worldmodels.control.callbacks import FadingExploration, Pause
from worldmodels.control.cloning import can_clone, clone
from worldmodels.control.settings import envs_for, is_long_run, require_suitable, settings_for
from worldmodels.control.shortcuts import BatchedBootstrap, shortcuts
from worldmodels.control.uncertainty import CutOff, CutOffRollout
from worldmodels.control.units import ActionUnits, InAgentUnits, measure_observations, reward_units
from worldmodels.data import batches
from worldmodels.data.adapters import ActionAdapter, ObservationAdapter
from worldmodels.data.batches import Batch
from worldmodels.data.randomness import seeded_globals, spawn_seeds
from worldmodels.model.rollout import Rollout, StartFunction
from worldmodels.model.state import State
from worldmodels.model.world_model import WorldModel
from worldmodels.simulation.sb3 import LearnedVecEnv
from worldmodels.training.torch_state import standard_torch

ALGORITHMS: dict[str, Any] = {"auto": "auto", "ppo": PPO, "dqn": DQN, "sac": SAC}
_TRUE_STARTS = 0.25  # the share of branching rollouts that begin where real episodes do
_LEAST_UNITS_SHARE, _LONG_RUN_REWARDS = 0.15, 10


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
        self._exploration: FadingExploration | None = None
        self._units, self._rewards, self._rounds, self._steps = None, np.zeros(2), 0, 0
        if isinstance(self._actions.space, gym.spaces.Box):
            # A squashed policy spans its bounds whatever the units. Any other should start out where the data is.
            squashes = (self.options.get("policy_kwargs") or {}).get("squash_output")
            is_gaussian = issubclass(algorithm, OnPolicyAlgorithm) and not squashes
            self._units = ActionUnits.spanning(self._actions.space, logged if is_gaussian else None)

    @property
    def can_imitate(self) -> bool:
        return can_clone(self.algorithm) and not self._actions.reshapes and "policy" not in self.options

    def train(
        self,
        model: WorldModel,
        steps: int,
        seed: int | None,
        callback: BaseCallback | None = None,
        later: int = 0,
        horizon: float | None = None,
        cut_off: CutOff | None = None,
        imitated: tuple[Batch, Any] | None = None,
        **episodes: Any,
    ) -> BaseAlgorithm:
        """Learn for `steps` more steps. Schedules run on over the `later` steps of calls to come.

        `horizon` is how many steps a PPO looks ahead in a long run, unless its options give `gamma`.
        `imitated` holds observations and actions that the policy first learns to repeat, if it `can_imitate`.
        `episodes` are options of the `Rollout`.
        """
        agent_seed, env_seed, reward_seed = spawn_seeds(seed, 3)
        self._steps = self._steps or steps + later
        count, is_long = envs_for(self.algorithm, self._steps), is_long_run(self.algorithm, self._steps)
        with seeded_globals(agent_seed), standard_torch():
            rollout = CutOffRollout(model, count, cut_off, **episodes) if cut_off else Rollout(model, count, **episodes)
            learned = LearnedVecEnv(rollout, adapters=(self._observations, self._actions))
            learned.seed(env_seed)
            # Units follow the data slowly, since each change unsettles what the agent has learned.
            self._rounds += 1
            share = max(1 / self._rounds, _LEAST_UNITS_SHARE)
            self._rewards += share * (reward_units(model, np.random.default_rng(reward_seed)) - self._rewards)
            # Returns, not rewards, should be about 1 to 10 in size where the agent looks far ahead.
            offset, scale = self._rewards * [1, _LONG_RUN_REWARDS if is_long else 1]
            scaled = InAgentUnits(VecMonitor(learned), (offset, scale), self._units)
            env = BatchedBootstrap(scaled)
            agent, is_new = self._agent_in(env, steps + later, agent_seed), self.agent is None
            if horizon and is_long and "gamma" not in self.options:
                agent.gamma = agent.rollout_buffer.gamma = 1 - 1 / horizon  # type: ignore[attr-defined]
            self.agent, (obs, _, next_obs) = agent, model.experience.examples
            try:
                measure_observations(agent, self._observations(batches.concatenate([obs, next_obs])), share)
                if imitated:
                    action = self._units.inverse()(imitated[1]) if self._units else imitated[1]
                    clone(agent.policy, self._observations(imitated[0]), action, self._steps)  # type: ignore[arg-type]
                with shortcuts(agent, env):
                    callbacks = [*filter(None, [callback, Pause(steps) if later else None, self._exploration])]
                    return agent.learn(steps + later, callback=callbacks, reset_num_timesteps=is_new)
            finally:
                if self._units is not None:
                    actions = self._actions
                    scaled.actions = None
                    env.action_space = scaled.action_space = actions.space if actions.reshapes else actions.original
                    self._units.apply_to(agent, env.action_space)

    def forget(self) -> None:
        """Let the next call begin from the first weights. Schedules run on."""
        self._rounds = 0

    def _agent_in(self, env: VecEnv, steps: int, seed: int) -> BaseAlgorithm:
        if self.agent is None:
            agent = self.algorithm(env=env, seed=seed, **settings_for(self.algorithm, env, steps, self.options))
            if self.logger is not None:
                agent.set_logger(self.logger)
            is_set = "ent_coef" in self.options or "log_std_init" in (self.options.get("policy_kwargs") or {})
            if is_long_run(self.algorithm, steps) and not is_set:
                self._exploration = FadingExploration(agent.ent_coef)  # type: ignore[attr-defined]
            self._first_parameters = copy.deepcopy(agent.get_parameters())
            return agent
        if self._units is not None:
            self._units.inverse().apply_to(self.agent, env.action_space)
        if self._rounds == 1:
            self.agent.set_parameters(copy.deepcopy(self._first_parameters))  # type: ignore[arg-type]
            if buffer := getattr(self.agent, "replay_buffer", None):
                buffer.reset()
        self.agent.set_env(env)
        return self.agent
