"""How wrong a model is."""

import contextlib
from pathlib import Path
from typing import Any, overload

import gymnasium as gym
import numpy as np

from worldmodels.data.arguments import require_count
from worldmodels.data.collect import collect, opened
from worldmodels.data.policies import PolicyRunner
from worldmodels.data.randomness import seeded_globals, spawn_seeds
from worldmodels.data.spaces import require_same_spaces
from worldmodels.data.transitions import Transitions
from worldmodels.evaluation.exact import ExactReport, evaluate_exact
from worldmodels.evaluation.exact_dynamics import NoExactDynamics
from worldmodels.evaluation.held_out import HeldOutReport, evaluate_held_out
from worldmodels.model.world_model import WorldModel, as_model

Model = WorldModel | str | Path
_PLAYED_STEPS = 5000


@overload
def evaluate(
    model: Model, reference: Transitions, *, seed: int | None = 0, draws: int | None = None
) -> HeldOutReport: ...
@overload
def evaluate(
    model: Model,
    reference: gym.Env | str,
    *,
    policy: Any = None,
    steps: int | None = None,
    seed: int | None = 0,
    draws: int | None = None,
) -> ExactReport | HeldOutReport: ...
def evaluate(
    model: Model,
    reference: Transitions | gym.Env | str,
    *,
    policy: Any = None,
    steps: int | None = None,
    seed: int | None = 0,
    draws: int | None = None,
) -> ExactReport | HeldOutReport:
    """Score `model` on held-out transitions, or against any env.

    An env with exact dynamics (our grids, or a toy-text `P`) is scored against those. Any other, or any env if `policy`
    or `steps` is given, is played for `steps` fresh steps (5,000), by `policy` or at random.
    `draws` is the number of outcomes sampled for each (state, action): by default 10,000, or 32 on played steps.
    """
    require_count("draws", draws, least=2)
    model, (draw_seed, env_seed, policy_seed) = as_model(model), spawn_seeds(seed, 3)
    rng = np.random.default_rng(draw_seed)
    if isinstance(reference, Transitions):
        if policy is not None or steps is not None:
            raise ValueError("policy and steps say how to play an env, and this reference is data. Leave them out.")
        return evaluate_held_out(model, reference, draws=draws or 32, rng=rng)
    with opened(reference) as env:
        if policy is None and steps is None and isinstance(env, gym.Env):
            with contextlib.suppress(NoExactDynamics):
                return evaluate_exact(model, env, draws=draws or 10_000, rng=rng)
        runner = PolicyRunner(policy, env, seed=policy_seed, deterministic=False)
        require_same_spaces(model, runner, "the model", "the env")
        played = collect(env, steps or _PLAYED_STEPS, policy=policy, seed=env_seed, progress=False)
    with seeded_globals(policy_seed):
        return evaluate_held_out(model, played, draws=draws or 32, rng=rng, policy=runner)
