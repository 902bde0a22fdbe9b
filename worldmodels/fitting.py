"""`fit`: from transitions to a `WorldModel` of any family."""

import dataclasses
import sys
import warnings
from pathlib import Path
from typing import Any, Literal

import joblib
import numpy as np
import torch

from worldmodels.data import batches
from worldmodels.data.given import held_still
from worldmodels.data.inference import widen
from worldmodels.data.matching import matched_to
from worldmodels.data.randomness import spawn_seeds
from worldmodels.data.spaces import assemble, bounds, leaf_spaces
from worldmodels.data.transitions import Transitions
from worldmodels.evaluation.diagnosis import ModelWarning, gross_faults, self_check
from worldmodels.families import FAMILIES
from worldmodels.families.auto import NETWORK, choose_family
from worldmodels.families.base import SHAPE_OPTIONS, Family, FitOptions
from worldmodels.families.mask_fit import fit_masks
from worldmodels.memory.choice import need_for_memory, readable
from worldmodels.memory.fit import fit_memory
from worldmodels.model.experience import Experience
from worldmodels.model.replay import Replay
from worldmodels.model.world_model import WorldModel, as_model
from worldmodels.training.job import Job

_LEAST_TO_SCORE = 200
_NO_TABLE = "a table cannot remember"
_OF_FIT = "init", "memory", "seed"


class SmallDataWarning(UserWarning):
    """There is too little data to tell how good the model is."""


def fit(
    data: Transitions,
    model: str = "auto",
    *,
    seed: int | None = None,
    device: str = "auto",
    progress: bool = True,
    init: WorldModel | str | Path | None = None,
    checkpoint: str | Path | None = None,
    memory: bool | Literal["auto"] = "auto",
    online: bool = False,
    **options: Any,
) -> WorldModel:
    """Fit a family to `data`: "sgan", "gp-wgan", "deterministic", "tabular" or "density".

    "auto" picks "tabular" or "density" on held-out data, and `WorldModel.reason` says why. `init` continues from
    a model: a table adds the new counts to its own, and a network starts from its weights and learns `data`.
    `options` are the fields of `FitOptions`. On Ctrl-C, the exception carries the model so far as `partial`.
    The model gets a memory if the past explains its errors on held-out rows; `memory` may say so either way.
    `online` is for the log of an improving agent, in order: a network then gives its latest rows more weight.
    With `checkpoint`, training is kept in that file until it ends, and after a kill the same call goes on from there.
    """
    previous = None if init is None else as_model(init)
    name = previous.family if previous and model == "auto" else model
    _check_request(data, name, options, previous)
    family, config = check_family(name, options)
    data = _inside_space(_continuing(previous, data) if previous else data)
    start, earlier = (previous.dynamics, previous.memory) if previous else (None, None)
    signals, path = readable(data, family, config, memory, earlier), None if checkpoint is None else Path(checkpoint)
    fingerprint = (
        _fingerprint(data, name, config, memory, online, seed, getattr(start, "weights", None)) if path else ""
    )
    job, reason = Job(spawn_seeds(seed, 1)[0], _device(device, config), progress, path, fingerprint, online), ""
    still, rng = held_still(data), np.random.default_rng(job.seed)
    if family is None:
        family, reason = (NETWORK, _NO_TABLE) if memory is True else choose_family(still, config, job)
    if len(data) < _LEAST_TO_SCORE and not family.accumulates:
        warnings.warn(
            f"{len(data)} transitions are too few to score a model on held-out data, so its odds are unchecked.",
            SmallDataWarning,
            stacklevel=2,
        )
    dynamics = family.fit(still, config, job, start)
    need = need_for_memory(signals, dynamics, memory, earlier, job) if signals and not job.interrupt else None
    if need and family.accumulates:
        family, dynamics, reason = NETWORK, NETWORK.fit(still, config, job, None), _NO_TABLE
    reason = "; ".join(filter(None, [reason, need and need.reason]))
    if progress and reason:
        print(f"fit chose {family.name!r}: {reason}.", file=sys.stderr)
    experience = Experience.of(data, rng, previous.experience if previous else None)
    if previous and family.accumulates and (table := dynamics.outcomes()):
        experience = experience.added_to(previous.experience, table, data.action_space, rng)
    fitted = WorldModel(
        dynamics=dynamics,
        observation_space=data.observation_space,
        action_space=data.action_space,
        time_limit=data.time_limit,
        description=data.description,
        experience=experience,
        masks=fit_masks(
            data, job, previous.masks if previous else None, steps=config.steps, keep_all=family.accumulates
        ),
        replay=Replay.of(data) if data.description.given else None,
        reason=reason,
    )
    if need and not job.interrupt:
        fitted = dataclasses.replace(fitted, memory=fit_memory(fitted, need.signals, family, config, job, earlier))
    if job.interrupt:
        job.interrupt.partial = fitted  # type: ignore[attr-defined]
        job.interrupt.add_note("The model so far is in this exception's `partial`; continue with fit(data, init=...).")
        raise job.interrupt
    if path:
        path.unlink(missing_ok=True)
    for text in gross_faults(self_check(fitted, rng)):
        warnings.warn(f"This model is not to be trusted: {text}.", ModelWarning, stacklevel=2)
    return fitted


def refit(data: Transitions, last: WorldModel | None, model: str, *, seed: int, **options: Any) -> WorldModel:
    """A model of all the data so far, which goes on from the last one where that saves work."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", SmallDataWarning)
        warnings.simplefilter("ignore", ModelWarning)  # early models are poor, and more data is on its way
        if last is None or FAMILIES[last.family].accumulates:  # a table is counted afresh, and may have been outgrown
            return fit(data, model, seed=seed, progress=False, online=True, **options)
        options = {name: value for name, value in options.items() if name not in SHAPE_OPTIONS}
        return fit(data, init=last, seed=seed, progress=False, online=True, **options)


def check_family(name: str, options: dict[str, Any]) -> tuple[Family | None, FitOptions]:
    """The family, or None for "auto", and its options. An option of None counts as left out."""
    if name not in (*FAMILIES, "auto"):
        raise ValueError(f"Unknown model family {name!r}. Choose one of: auto, {', '.join(FAMILIES)}.")
    given = {key: value for key, value in options.items() if value is not None and key != "memory"}
    recipe = options.get("recipe") or "fast"
    valid = FAMILIES.get(name, NETWORK).option_names(recipe)
    if unknown := [key for key in given if key not in valid]:
        owner = f"{name!r} with recipe='paper'" if recipe == "paper" else repr(name)
        raise ValueError(f"Unknown option {unknown[0]!r} for {owner}. Valid options: {', '.join([*valid, *_OF_FIT])}.")
    return FAMILIES.get(name), FitOptions(**given)


def _check_request(data: Transitions, name: str, options: dict[str, Any], previous: WorldModel | None) -> None:
    if not isinstance(data, Transitions):
        raise TypeError(f"fit needs Transitions, from collect or Transitions.load; got {type(data).__name__}.")
    if not len(data):
        raise ValueError("The data set is empty, so there is nothing to fit. Collect some transitions first.")
    if previous:
        if FAMILIES.get(previous.family) is not FAMILIES.get(name):
            raise ValueError(f"init is a {previous.family!r} model and cannot become {name!r}. Leave one of them out.")
        if fixed := sorted(key for key in SHAPE_OPTIONS if options.get(key) is not None):
            raise ValueError(f"init fixes the shape of the networks, so {fixed[0]} cannot be set. Leave it out.")


def _fingerprint(data: Transitions, *request: Any) -> str:
    rows = data.obs, data.action, data.next_obs, data.reward, data.terminated, data.episode, data.action_mask
    return str(joblib.hash((request, rows, data.description.given)))


def _continuing(previous: WorldModel, data: Transitions) -> Transitions:
    """`data` in the model's terms, with the names and the time limit that it lacks."""
    data, old = matched_to(previous, data, "the data"), previous.description
    names = "obs_names", "action_names", "labels", "column_names", "given"
    kept: Any = {name: getattr(data.description, name) or getattr(old, name) for name in names}
    changes: Any = {"time_limit": data.time_limit or previous.time_limit}
    if FAMILIES[previous.family].accumulates:  # the old steps stay, so a short or narrow log must not cut them off
        changes = {"time_limit": previous.time_limit and max(previous.time_limit, data.time_limit or 0)}
        for name in ("observation_space", "action_space"):
            changes[name] = widen(getattr(previous, name), getattr(data, name))
    return dataclasses.replace(data, description=dataclasses.replace(data.description, **kept), **changes)


def _device(name: str, config: FitOptions) -> torch.device:
    if name == "auto":
        # The default networks are so small that a step is bound by Python, and a GPU's launches only add to that.
        name = "cuda" if config.recipe == "paper" and torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"Cannot train on device {name!r} ({str(error).splitlines()[0]}). Use 'auto'.") from error
    return device


def _inside_space(data: Transitions) -> Transitions:
    """A learned env must keep to its observation space, even where the real one does not."""
    limits = [bounds(leaf) for leaf in leaf_spaces(data.observation_space).values()]
    for name in ("obs", "next_obs"):
        arrays = list(zip(batches.leaves(getattr(data, name)), limits, strict=True))
        if any((array.min(axis=0) < low).any() or (array.max(axis=0) > high).any() for array, (low, high) in arrays):
            warnings.warn(f"Some {name} lie outside {data.observation_space} and are clipped to it.", stacklevel=3)
            clipped: Any = {name: assemble(data.observation_space, (array.clip(*limit) for array, limit in arrays))}
            data = dataclasses.replace(data, **clipped)
    return data
