"""Dyna with unmodified Stable-Baselines3 agents: collect, fit, train in the model, and repeat."""

import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from tqdm.auto import tqdm

from worldmodels.control.agents import AgentTrainer
from worldmodels.control.dyna_result import DynaResult
from worldmodels.control.learner import Learner
from worldmodels.control.real_steps import RealSteps
from worldmodels.control.rounds import Plan
from worldmodels.control.settings import choose_algorithm
from worldmodels.data import batches
from worldmodels.data.collect import opened
from worldmodels.data.policies import RawAgent
from worldmodels.data.randomness import spawn_seeds
from worldmodels.data.spaces import require_same_spaces
from worldmodels.data.transitions import Transitions
from worldmodels.evaluation.diagnosis import AIMLESS, ModelWarning, gross_faults, lacks_a_goal, self_check
from worldmodels.fitting import check_family
from worldmodels.model.experience import value_range

_STUCK = 100  # steps of one action, from which that is no chance


def dyna(
    algorithm: type[BaseAlgorithm] | Literal["auto"],
    env: str | gym.Env,
    *,
    real_steps: int,
    model: str = "auto",
    algorithm_options: Mapping[str, Any] | None = None,
    model_options: Mapping[str, Any] | None = None,
    seed: int | None = None,
    imagined_steps: int | None = None,
    rollout_length: int = 200,
    data: Transitions | None = None,
    checkpoint: str | Path | None = None,
    logger: Logger | None = None,
    callback: Callable[[DynaResult], bool | None] | None = None,
    progress: bool = True,
) -> DynaResult:
    """Train an SB3 agent on at most `real_steps` steps of `env`. "auto" picks the class.

    Each round collects with the current agent, goes on fitting the model, and trains the agent for `imagined_steps`
    on rollouts that branch from visited states. They last until the model is unsure, or for `rollout_length`.
    `callback` sees the result after each round, and stops the run by returning True.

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
        chosen = choose_algorithm(algorithm)
        trainer = AgentTrainer(chosen, real, value_range(data.action) if data else None, algorithm_options, logger)
        plan = Plan.for_budget(real_steps, imagined_steps, on_policy=issubclass(chosen, OnPolicyAlgorithm))
        learner = Learner(trainer, model, dict(model_options or {}), plan, rollout_length)
        log = RealSteps(real, real_steps, data, checkpoint)
        try:
            with tqdm(total=real_steps, initial=len(log), desc="dyna", unit="real step", disable=not progress) as bar:
                result = None
                while result is None or len(log) < real_steps:
                    # Seeds follow the step count, so a resumed run does not replay the episodes that it has.
                    collect_seed, learn_seed = spawn_seeds(None if seed is None else seed * 1_000_003 + len(log), 2)
                    real_return = None
                    if result is not None or not len(log):
                        count = min(plan.real_steps, real_steps - len(log))
                        agent = RawAgent(trainer.agent, real) if result else None
                        # Every other round shows the model what the agent does when it is not exploring.
                        plainly = result is not None and len(result.rounds) % 2 == 0 and not lacks_a_goal(result.model)
                        real_return = log.extend(count, agent, collect_seed, deterministic=plainly)
                        bar.update(count)
                    result = learner.improve(result, log.data, real_return, learn_seed)
                    bar.set_postfix(imagined_return=f"{result.rounds[-1].imagined_return:.4g}")
                    if callback is not None and callback(result):
                        break
        except (Exception, KeyboardInterrupt) as error:
            error.partial = log.data  # type: ignore[union-attr]
            error.add_note(f"All {len(log):,} real steps are in this exception's `partial`; go on with dyna(data=...).")
            raise
    for text in _collection_faults(result) + gross_faults(self_check(result.model, np.random.default_rng(0))):
        warnings.warn(f"This agent is not to be trusted: {text}.", ModelWarning, stacklevel=2)
    return result


def _collection_faults(result: DynaResult) -> list[str]:
    latest = batches.take(result.data.action, slice(len(result.data) // 2, None))
    is_stuck = batches.size(latest) >= _STUCK and len(batches.distinct(latest)[0]) == 1
    stuck = (
        "the agent took one action throughout the later half of the run; raise its ent_coef, or give more real steps"
    )
    return [AIMLESS] * lacks_a_goal(result.model) + [stuck] * bool(is_stuck)
