"""Dyna with unmodified Stable-Baselines3 agents: collect, fit, train in the model, and repeat."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from tqdm.auto import tqdm

from worldmodels.control.agents import AgentTrainer, branching_from
from worldmodels.control.real_steps import RealSteps
from worldmodels.data.collect import opened
from worldmodels.data.policies import RawAgent
from worldmodels.data.randomness import spawn_seeds
from worldmodels.data.spaces import require_same_spaces
from worldmodels.data.time_limits import time_limit_of
from worldmodels.data.transitions import Transitions
from worldmodels.evaluation.diagnosis import AIMLESS, ModelWarning, gross_faults, is_aimless, self_check
from worldmodels.evaluation.returns import DEFAULT_TIME_LIMIT, imagine
from worldmodels.fitting import check_family, refit
from worldmodels.model.experience import value_range
from worldmodels.model.state import recall
from worldmodels.model.world_model import WorldModel


class Round(NamedTuple):
    real_steps: int
    real_return: float | None  # of the real episodes that ran their course in this round's collection
    imagined_return: float  # of the agent after this round's training


@dataclass
class DynaResult:
    """`agent` acts on the env's raw observations; `agent.agent` is the SB3 object itself."""

    data: Transitions
    model: WorldModel
    agent: RawAgent
    rounds: list[Round] = field(default_factory=list)


def dyna(
    algorithm: type[BaseAlgorithm],
    env: str | gym.Env,
    *,
    real_steps: int,
    model: str = "auto",
    algorithm_options: Mapping[str, Any] | None = None,
    model_options: Mapping[str, Any] | None = None,
    seed: int | None = None,
    imagined_steps: int | None = None,
    rollout_length: int = 50,
    data: Transitions | None = None,
    checkpoint: str | Path | None = None,
    logger: Logger | None = None,
    callback: Callable[[DynaResult], bool | None] | None = None,
    progress: bool = True,
) -> DynaResult:
    """Train an SB3 agent on at most `real_steps` steps of `env`, spread over four to eight rounds.

    Each round collects with the current agent, refits from the last model, and trains the agent for
    `imagined_steps` on rollouts of `rollout_length` that branch from visited states. `callback` sees the result
    after each round, and stops the run by returning True.

    `data` holds real steps already taken, which count towards the budget. Any exception carries those taken so
    far as `partial`. With `checkpoint` they are also kept in that file, from which the same call goes on.
    """
    if not isinstance(real_steps, int | np.integer) or real_steps < 1:
        raise ValueError(f"real_steps must be a whole number of at least 1, got {real_steps!r}.")
    check_family(model, dict(model_options or {}))
    if checkpoint is not None and Path(checkpoint).exists():
        if data is not None:
            raise ValueError(f"Both data and {checkpoint} hold earlier steps. Pass one, or add them up and save that.")
        data = Transitions.load(checkpoint)
    with opened(env) as real:
        if not isinstance(real, gym.Env):
            raise TypeError("dyna needs a single env or its id, not a vector env.")
        if data is not None:
            require_same_spaces(data, real, "the earlier data", "the env")
        trainer = AgentTrainer(algorithm, real, value_range(data.action) if data else None, algorithm_options, logger)
        steps = imagined_steps or (150_000 if issubclass(algorithm, OnPolicyAlgorithm) else 80_000)
        learner = _Learner(trainer, model, dict(model_options or {}), steps, rollout_length)
        log = RealSteps(data, checkpoint)
        # A round should be long enough to play an episode out, or the late parts of one are never seen.
        per_round = math.ceil(max(real_steps / 8, min(time_limit_of(real) or 0, real_steps / 4)))
        try:
            with tqdm(total=real_steps, initial=len(log), desc="dyna", unit="real step", disable=not progress) as bar:
                result = None
                while result is None or len(log) < real_steps:
                    # Seeds follow the step count, so a resumed run does not replay the episodes that it has.
                    collect_seed, learn_seed = spawn_seeds(None if seed is None else seed * 1_000_003 + len(log), 2)
                    real_return = None
                    if result is not None or not len(log):
                        count = min(per_round, real_steps - len(log))
                        agent, whole = result.agent if result else None, len(log) // per_round % 3 == 1
                        real_return = log.extend(real, count, agent, collect_seed, whole_episodes=whole)
                        bar.update(count)
                    result = learner.improve(result, log.data, real_return, learn_seed, math.ceil(len(log) / per_round))
                    bar.set_postfix(imagined_return=f"{result.rounds[-1].imagined_return:.4g}")
                    if callback is not None and callback(result):
                        break
        except (Exception, KeyboardInterrupt) as error:
            error.partial = log.data  # type: ignore[union-attr]
            error.add_note(f"All {len(log):,} real steps are in this exception's `partial`; go on with dyna(data=...).")
            raise
    for text in [AIMLESS] * is_aimless(result.model) + gross_faults(self_check(result.model, np.random.default_rng(0))):
        warnings.warn(f"This agent is not to be trusted: {text}.", ModelWarning, stacklevel=2)
    return result


@dataclass(frozen=True)
class _Learner:
    trainer: AgentTrainer
    family: str
    model_options: dict[str, Any]
    imagined_steps: int
    rollout_length: int

    def improve(
        self, last: DynaResult | None, data: Transitions, real_return: float | None, seed: int, round_number: int
    ) -> DynaResult:
        fit_seed, agent_seed, score_seed = spawn_seeds(seed, 3)
        model = refit(data, last.model if last else None, self.family, seed=fit_seed, **self.model_options)
        visited = branching_from(recall(model, data, np.arange(len(data)), np.random.default_rng(fit_seed)), model)
        length = min(self.rollout_length, model.time_limit or DEFAULT_TIME_LIMIT)
        # A resumed run has a new agent, which makes up for the rounds that it missed.
        steps = self.imagined_steps * (1 if last else min(round_number, 4))
        agent = self.trainer.train(model, steps, agent_seed, max_episode_steps=length, start_fn=visited)
        imagined = imagine(agent, model, 32, model.time_limit or DEFAULT_TIME_LIMIT, score_seed)
        summary = Round(len(data), real_return, float(imagined.returns.mean()))
        for name, value in summary._asdict().items():
            if value is not None:
                agent.logger.record(f"dyna/{name}", value)
        agent.logger.dump(agent.num_timesteps)
        return DynaResult(data, model, RawAgent(agent, model), [*(last.rounds if last else []), summary])
