"""`fit`: from transitions to a `WorldModel` of any family."""

import dataclasses
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from worldmodels.data import batches
from worldmodels.data.matching import matched_to
from worldmodels.data.randomness import spawn_seeds
from worldmodels.data.spaces import assemble, bounds, leaf_spaces
from worldmodels.data.transitions import Transitions
from worldmodels.models.experience import Experience
from worldmodels.models.neural import Neural
from worldmodels.models.neural_fit import fit_neural
from worldmodels.models.outcome import Dynamics
from worldmodels.models.recipes import NeuralConfig
from worldmodels.models.tabular import Tabular, is_countable
from worldmodels.models.world_model import WorldModel, as_model

FAMILIES = ("sgan", "gp-wgan", "deterministic", "tabular", "density")
SHAPE_OPTIONS = {"width", "depth", "components", "members", "recipe", "latents", "autoencoder_steps"}
_RARELY = 1e-3  # the share of held-out steps that a table may fail to foresee and still be chosen outright
_FLOOR = np.log(1e-4)  # in a comparison, no one step costs more than this
_LEAST_TO_SCORE = 200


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
    **options: Any,
) -> WorldModel:
    """Fit a family to `data`: "sgan", "gp-wgan", "deterministic", "tabular" or "density".

    "auto" picks "tabular" or "density" on held-out data, and `WorldModel.reason` says why. `init` continues from
    a model: a table adds the new counts to its own, and a network starts from its weights and learns `data`.
    `options` are the fields of `NeuralConfig`. On Ctrl-C, the exception carries the model so far as `partial`.
    """
    previous = None if init is None else as_model(init)
    family = previous.family if previous and model == "auto" else model
    _check_request(data, family, options, previous)
    config, data = NeuralConfig(**options), _inside_space(matched_to(previous, data, "the data") if previous else data)
    if len(data) < _LEAST_TO_SCORE and family != "tabular":
        warnings.warn(
            f"{len(data)} transitions are too few to score a model on held-out data, so its odds are unchecked.",
            SmallDataWarning,
            stacklevel=2,
        )
    fit_seed, choice_seed, sample_seed = spawn_seeds(seed, 3)

    def fit_family(name: str, rows: Transitions, start: Any) -> Dynamics:
        if name == "tabular":
            return Tabular.fit(rows, start)
        return fit_neural(
            rows, name, config, seed=fit_seed, device=_device(device, config), progress=progress, previous=start
        )

    def as_world_model(dynamics: Dynamics, reason: str = "") -> WorldModel:
        return WorldModel(
            dynamics=dynamics,
            observation_space=data.observation_space,
            action_space=data.action_space,
            time_limit=data.time_limit,
            description=data.description,
            experience=Experience.of(
                data, np.random.default_rng(sample_seed), previous.experience if previous else None
            ),
            reason=reason,
        )

    start, reason = previous.dynamics if previous else None, ""
    try:
        if family == "auto":
            family, reason = _choose(data, choice_seed, lambda rows: fit_family("density", rows, None))
            if progress:
                print(f"fit chose {family!r}: {reason}.", file=sys.stderr)
        return as_world_model(fit_family(family, data, start), reason)
    except KeyboardInterrupt as interrupt:
        if isinstance(partial := getattr(interrupt, "partial", None), Neural):
            interrupt.partial = as_world_model(partial)  # type: ignore[attr-defined]
            interrupt.add_note("The model so far is in this exception's `partial`; continue with fit(data, init=...).")
        raise


def check_family(family: str, options: dict[str, Any]) -> None:
    if family not in (*FAMILIES, "auto"):
        raise ValueError(f"Unknown model family {family!r}. Choose one of: auto, {', '.join(FAMILIES)}.")
    valid = [] if family == "tabular" else [field.name for field in dataclasses.fields(NeuralConfig)]
    if unknown := [name for name in options if name not in valid]:
        raise ValueError(
            f"Unknown option {unknown[0]!r} for {family!r}. Valid options: {', '.join([*valid, 'init', 'seed'])}."
        )
    NeuralConfig(**options)


def _check_request(data: Transitions, family: str, options: dict[str, Any], previous: WorldModel | None) -> None:
    if not isinstance(data, Transitions):
        raise TypeError(f"fit needs Transitions, from collect or Transitions.load; got {type(data).__name__}.")
    check_family(family, options)
    if not len(data):
        raise ValueError("The data set is empty, so there is nothing to fit. Collect some transitions first.")
    if previous:
        if previous.family != family:
            raise ValueError(
                f"init is a {previous.family!r} model and cannot become {family!r}. Leave one of them out."
            )
        if fixed := sorted(SHAPE_OPTIONS & set(options)):
            raise ValueError(f"init fixes the shape of the networks, so {fixed[0]} cannot be set. Leave it out.")


def _device(name: str, config: NeuralConfig) -> torch.device:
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


def _choose(data: Transitions, seed: int, fit_density: Any) -> tuple[str, str]:
    if not is_countable(data):
        return "density", "the observations or actions are continuous, so there is nothing to count"
    if len(data) < 10:
        return "tabular", f"{len(data)} transitions are too few to train a network"
    rest, held_out = data.split(0.2, seed=seed)
    step = held_out.obs, held_out.action, held_out.next_obs
    counted = Tabular.fit(rest).log_prob(*step) if is_countable(rest) else np.full(len(held_out), -np.inf)
    missed = float(np.isinf(counted).mean())
    if missed <= _RARELY:
        return "tabular", f"a table foresaw {1 - missed:.2%} of held-out steps, so counting is enough"
    if missed > 0.05:
        return "density", f"a table had never seen {missed:.0%} of held-out steps, so the model must generalise"
    table, network = (np.maximum(scores, _FLOOR).mean() for scores in (counted, fit_density(rest).log_prob(*step)))
    scores = f"held-out log-likelihood a step is {table:.3f} for a table and {network:.3f} for a network"
    return "tabular" if table >= network else "density", scores
