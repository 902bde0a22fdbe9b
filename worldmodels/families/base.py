"""What a family is, and the options that `fit` passes to it."""

import dataclasses
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from worldmodels.data.transitions import Transitions
from worldmodels.model.dynamics import Dynamics
from worldmodels.training.job import Job

SHAPE_OPTIONS = {"width", "depth", "components", "members", "recipe", "latents"}  # which a continued model has fixed


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """The keyword options of `fit`. None means "choose from the data"."""

    steps: int | None = None  # generator updates; given, there are exactly this many
    batch_size: int | None = None
    learning_rate: float | None = None
    width: int | None = None
    depth: int = 3
    components: int | None = None  # Gaussians in the mixture over real columns
    members: int = 1  # networks in the ensemble
    branches: int = 8  # outcomes of each condition that a loss is taken over
    recipe: Literal["fast", "paper"] = "fast"
    latents: int = 15  # the most numbers that may stand for one camera frame
    autoencoder_steps: int = 3000

    def __post_init__(self) -> None:
        if self.recipe not in ("fast", "paper"):
            raise ValueError(f"recipe must be 'fast' or 'paper', got {self.recipe!r}.")
        for name, value in dataclasses.asdict(self).items():
            kind, noun = (int | float, "number") if name == "learning_rate" else (int | np.integer, "whole number")
            if name != "recipe" and value is not None and not (isinstance(value, kind) and 0 < value < math.inf):
                raise ValueError(f"{name} must be a positive {noun}, got {value!r}.")


class Family(ABC):
    name: str
    accumulates = False  # whether a continued model keeps its old data, so that it must be given only the new

    @abstractmethod
    def fit(self, data: Transitions, options: FitOptions, job: Job, previous: Any) -> Dynamics:
        """`previous` is None, or dynamics of this family to go on from."""

    def option_names(self, recipe: str) -> list[str]:
        """The options that have an effect."""
        return []
