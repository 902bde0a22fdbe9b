"""`train_agent`: an agent from a model alone, with no real env to correct it."""

import sys
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from tqdm.auto import tqdm

from worldmodels.control.agent_files import copy_of
from worldmodels.control.agents import AgentTrainer, branching_from
from worldmodels.control.callbacks import Progress
from worldmodels.control.cloning import is_log_good
from worldmodels.control.disagreement import Disagreement
from worldmodels.control.settings import choose_algorithm, imagined_steps_for, is_long_run
from worldmodels.control.uncertainty import CutOff
from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.data.randomness import spawn_seeds
from worldmodels.evaluation.returns import DEFAULT_TIME_LIMIT, imagine
from worldmodels.model.world_model import WorldModel

_FEW_STARTS = 100
_REFINING_STEPS, _REFINING_RATE = 1_500_000, 2e-4  # more of either finds the faults of the model
_JUDGED_EPISODES, _CLEAR = 64, 3  # standard errors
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

    It is kept to steps that the data can vouch for. If the logged behaviour is good, it starts from that, and goes
    back to it unless training has clearly done better.
    `steps` is 300,000 by default, and more in a world of many measurements.
    On Ctrl-C, the exception carries the agent so far as `partial`.
    """
    if not (steps is None or steps >= 1):
        raise ValueError(f"steps must be at least 1, got {steps!r}.")
    trainer = AgentTrainer(choose_algorithm(algorithm), model, model.experience.action_range, options)
    logged, (log_seed, agent_seed) = _logged_steps(model), spawn_seeds(seed, 2)
    imitates = trainer.can_imitate and Disagreement.suits(model) and is_log_good(model, log_seed)
    steps = steps or min(imagined_steps_for(model, trainer.algorithm), _REFINING_STEPS if imitates else sys.maxsize)
    refines = imitates and is_long_run(trainer.algorithm, steps)
    if refines:
        trainer.options.setdefault("learning_rate", _REFINING_RATE)
    # A few starts, none seen twice, are a thin sample of the real ones, and an agent would learn only those.
    counts = model.experience.start_counts
    is_thin = len(counts) < _FEW_STARTS and counts.max() == 1
    name = trainer.algorithm.__name__
    with tqdm(total=steps, desc=name, unit="step", unit_scale=True, disable=not progress, leave=False) as bar:
        try:
            cloned = copy_of(trainer.train(model, 0, log_seed, later=steps, imitated=logged[:2])) if imitates else None
            agent = trainer.train(
                model,
                steps,
                agent_seed,
                callback=Progress(bar),
                cut_off=_cut_off(model, logged, steps, log_seed, strict=refines),
                start_fn=branching_from(model.logged_states, model) if is_thin else None,
            )
            if cloned is not None and not _is_clearly_better(agent, cloned, model, log_seed):
                agent.policy.load_state_dict(cloned.policy.state_dict())
            return agent
        except KeyboardInterrupt as interrupt:
            interrupt.partial = trainer.agent  # type: ignore[attr-defined]
            raise


def _is_clearly_better(agent: BaseAlgorithm, rival: BaseAlgorithm, model: WorldModel, seed: int) -> bool:
    limit = model.time_limit or DEFAULT_TIME_LIMIT
    new, old = (imagine(each, model, _JUDGED_EPISODES, limit, seed).returns for each in (agent, rival))
    return bool(new.mean() - old.mean() > _CLEAR * np.sqrt((new.var() + old.var()) / _JUDGED_EPISODES))


def _logged_steps(model: WorldModel) -> tuple[Batch, Batch, Batch]:
    """As many as the model has kept."""
    experience = model.experience
    if (runs := experience.stretches) is None:
        return experience.examples
    steps = batches.concatenate([(runs.obs, runs.action, runs.next_obs), experience.examples])
    return batches.take(steps, np.random.default_rng(0).permutation(batches.size(steps)))


def _cut_off(
    model: WorldModel, logged: tuple[Batch, Batch, Batch], steps: int, seed: int, *, strict: bool
) -> CutOff | None:
    """No real step will ever test a doubtful one, so it is treated as the model treats an unknown one."""
    if model.unknown != "pessimistic" or not Disagreement.suits(model):
        return None
    disagreement = Disagreement(strict=strict)
    disagreement.learn(model, *logged, updates=min(steps // _STEPS_AN_UPDATE + 1, _MOST_UPDATES), seed=seed)
    return CutOff(model.lowest_reward, float(model.lowest_reward >= 0), disagreement)
