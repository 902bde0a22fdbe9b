"""What a Dyna run hands back."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from worldmodels.data.policies import RawAgent
from worldmodels.data.transitions import Transitions
from worldmodels.drawing import MODEL_COLOUR, REAL_COLOUR, save_figure
from worldmodels.evaluation.returns import ReturnEstimate, estimate_return
from worldmodels.model.world_model import WorldModel


class Round(NamedTuple):
    real_steps: int
    real_return: float | None  # of the real episodes that ran their course in this round's collection
    imagined_return: float  # of the agent after this round's training


@dataclass
class DynaResult:
    """`agent` is the best one found. It acts on the env's raw observations; `agent.agent` is the SB3 object itself."""

    data: Transitions
    model: WorldModel
    agent: RawAgent
    rounds: list[Round] = field(default_factory=list)

    @cached_property
    def estimate(self) -> ReturnEstimate:
        """The agent's return as the last model sees it, with an interval and any warnings."""
        return estimate_return(self.agent, self.model)

    def plot(self, path: str | Path | None = None) -> Figure:
        """The learning curve: real and imagined returns against real steps."""
        figure = Figure(figsize=(6.5, 4), layout="constrained")
        ax, (steps, real, imagined) = figure.subplots(), np.array(self.rounds, float).T
        ax.plot(steps, imagined, ".--", color=MODEL_COLOUR, label="imagined, after each round")
        ax.plot(steps[~np.isnan(real)], real[~np.isnan(real)], "o-", color=REAL_COLOUR, label="real, while collecting")
        ax.set(xlabel="real steps", ylabel="return", xlim=(0, None))
        ax.grid(alpha=0.25)
        ax.legend(frameon=False)
        if path is not None:
            save_figure(figure, path)
        return figure
