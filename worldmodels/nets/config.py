"""The shape of a generator. A model's file holds all of it, so a new default never changes a saved model."""

import math
from dataclasses import dataclass

from worldmodels.storage.manifest import stored


@stored("calibration")
@dataclass(frozen=True)
class Calibration:
    """A correction of a trained mixture, with one entry for each real value.

    Its mean becomes `origin + mean_share * (mean - origin)`, and all distances from it grow by `spread_gain`.
    """

    origin: list[float]
    mean_share: list[float]
    spread_gain: list[float]


@stored("generator")
@dataclass(frozen=True, kw_only=True)
class GeneratorConfig:
    width: int
    depth: int
    components: int  # Gaussians in the mixture over real values
    window_cells: int  # the most cells around a site that its move may depend on
    # Weights must move faster than means, or a critic drags a component across the gap between two modes.
    logit_gain: float = 5.0
    log_std_gain: float = 0.4
    correlation_gain: float = 3.0
    log_std_range: tuple[float, float] = (math.log(1e-4), math.log(5.0))
    calibration: Calibration | None = None

    def __post_init__(self) -> None:
        for name, most in {"width": 2048, "depth": 16, "components": 64, "window_cells": 1024}.items():
            if not 1 <= getattr(self, name) <= most:
                raise ValueError(f"{name} must lie between 1 and {most}, got {getattr(self, name)}.")
