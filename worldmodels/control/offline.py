"""`train_agent`: an agent from a model alone, with no real env to correct it."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from tqdm.auto import tqdm

from worldmodels.control.agents import AgentTrainer, branching_from
from worldmodels.control.callbacks import Progress
from worldmodels.control.cloning import is_log_good
from worldmodels.control.disagreement import Disagreement
from worldmodels.control.settings import choose_algorithm, imagined_steps_for
from worldmodels.control.uncertainty import CutOff
from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.data.randomness import spawn_seeds
from worldmodels.model.world_model import WorldModel

_FEW_STARTS = 100
_STEPS_AN_UPDATE, _MOST_UPDATES = 300, 1500  # of the agent, for one of the networks that vouch for it


def train_agent(
    model: WorldModel,
    algorithm: type[BaseAlgorithm] | Literal["auto"] = "auto",
    *,
    steps: int | None = None,
    seed: int | None = None,
    options: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> BaseAlgorithm:
    """Train an agent wholly inside `model`. It takes the env's raw observations, and acts in the env's units.

    It starts from the logged behaviour if that is good, and is kept to steps that the data can vouch for.
    `steps` is 300,000 by default, and more in a world of many measurements.
    On Ctrl-C, the exception carries the agent so far as `partial`.
    """
    if not (steps is None or steps >= 1):
        raise ValueError(f"steps must be at least 1, got {steps!r}.")
    trainer = AgentTrainer(choose_algorithm(algorithm), model, model.experience.action_range, options)
    steps, logged = steps or imagined_steps_for(model, trainer.algorithm), _logged_steps(model)
    log_seed, agent_seed = spawn_seeds(seed, 2)
    # A few starts, none seen twice, are a thin sample of the real ones, and an agent would learn only those.
    counts = model.experience.start_counts
    is_thin = len(counts) < _FEW_STARTS and counts.max() == 1
    name = trainer.algorithm.__name__
    with tqdm(total=steps, desc=name, unit="step", unit_scale=True, disable=not progress, leave=False) as bar:
        try:
            return trainer.train(
                model,
                steps,
                agent_seed,
                callback=Progress(bar),
                cut_off=_cut_off(model, logged, steps, log_seed),
                imitated=logged[:2] if Disagreement.suits(model) and is_log_good(model, log_seed) else None,
                start_fn=branching_from(model.logged_states, model) if is_thin else None,
            )
        except KeyboardInterrupt as interrupt:
            interrupt.partial = trainer.agent  # type: ignore[attr-defined]
            raise


def _logged_steps(model: WorldModel) -> tuple[Batch, Batch, Batch]:
    """As many as the model has kept."""
    experience = model.experience
    if (runs := experience.stretches) is None:
        return experience.examples
    steps = batches.concatenate([(runs.obs, runs.action, runs.next_obs), experience.examples])
    return batches.take(steps, np.random.default_rng(0).permutation(batches.size(steps)))


def _cut_off(model: WorldModel, logged: tuple[Batch, Batch, Batch], steps: int, seed: int) -> CutOff | None:
    """No real step will ever test a doubtful one, so it is treated as the model treats an unknown one."""
    if model.unknown != "pessimistic" or not Disagreement.suits(model):
        return None
    disagreement = Disagreement()
    disagreement.learn(model, *logged, updates=min(steps // _STEPS_AN_UPDATE + 1, _MOST_UPDATES), seed=seed)
    return CutOff(model.lowest_reward, float(model.lowest_reward >= 0), disagreement)
