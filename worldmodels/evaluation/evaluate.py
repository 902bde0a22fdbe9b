"""How wrong a model is."""

from pathlib import Path
from typing import overload

import gymnasium as gym
import numpy as np

from worldmodels.data.arguments import require_count
from worldmodels.data.collect import opened
from worldmodels.data.randomness import spawn_seeds
from worldmodels.data.transitions import Transitions
from worldmodels.evaluation.exact import ExactReport, evaluate_exact
from worldmodels.evaluation.held_out import HeldOutReport, evaluate_held_out
from worldmodels.model.world_model import WorldModel, as_model


@overload
def evaluate(
    model: WorldModel | str | Path, reference: Transitions, *, seed: int | None = 0, draws: int | None = None
) -> HeldOutReport: ...
@overload
def evaluate(
    model: WorldModel | str | Path, reference: gym.Env | str, *, seed: int | None = 0, draws: int | None = None
) -> ExactReport: ...
def evaluate(
    model: WorldModel | str | Path,
    reference: Transitions | gym.Env | str,
    *,
    seed: int | None = 0,
    draws: int | None = None,
) -> ExactReport | HeldOutReport:
    """Score `model` against an env with exact dynamics (our grids, or a toy-text `P`), or on held-out transitions.

    `draws` is the number of outcomes sampled for each (state, action): by default 10,000, or 32 on held-out data.
    """
    require_count("draws", draws, least=2)
    model, rng = as_model(model), np.random.default_rng(spawn_seeds(seed, 1)[0])
    if isinstance(reference, Transitions):
        return evaluate_held_out(model, reference, draws=draws or 32, rng=rng)
    with opened(reference) as env:
        return evaluate_exact(model, env, draws=draws or 10_000, rng=rng)
