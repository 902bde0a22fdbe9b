"""Turn transitions from a Gymnasium env, a log or a video into a learned env whose randomness is right."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gymnasium

if TYPE_CHECKING:
    from worldmodels.control.dyna import dyna
    from worldmodels.control.mpc import MPC
    from worldmodels.control.offline import train_agent
    from worldmodels.control.value_iteration import ValueIteration
    from worldmodels.data.collect import collect
    from worldmodels.data.policies import RawAgent
    from worldmodels.data.readers.minari import read_minari
    from worldmodels.data.readers.table import read_table
    from worldmodels.data.readers.video import read_video
    from worldmodels.data.transitions import Transitions
    from worldmodels.evaluation.compare import compare
    from worldmodels.evaluation.diagnosis import ModelWarning
    from worldmodels.evaluation.evaluate import evaluate
    from worldmodels.evaluation.returns import estimate_return
    from worldmodels.fitting import fit
    from worldmodels.model.forecast import Forecast
    from worldmodels.model.world_model import Outcome, WorldModel, load_model
    from worldmodels.simulation.env import LearnedTransitionEnv
    from worldmodels.simulation.sb3 import make_sb3_env
    from worldmodels.simulation.vector import LearnedTransitionVectorEnv

__version__ = "0.1.0"
__all__ = [
    "MPC",
    "Forecast",
    "LearnedTransitionEnv",
    "LearnedTransitionVectorEnv",
    "ModelWarning",
    "Outcome",
    "RawAgent",
    "Transitions",
    "ValueIteration",
    "WorldModel",
    "collect",
    "compare",
    "dyna",
    "estimate_return",
    "evaluate",
    "fit",
    "load_model",
    "make_sb3_env",
    "read_minari",
    "read_table",
    "read_video",
    "train_agent",
]

# Names load on first use, so that importing the package costs no torch, SB3 or OpenCV.
_HOMES = {
    "Forecast": "model.forecast",
    "LearnedTransitionEnv": "simulation.env",
    "LearnedTransitionVectorEnv": "simulation.vector",
    "MPC": "control.mpc",
    "Outcome": "model.world_model",
    "RawAgent": "data.policies",
    "Transitions": "data.transitions",
    "ValueIteration": "control.value_iteration",
    "WorldModel": "model.world_model",
    "collect": "data.collect",
    "compare": "evaluation.compare",
    "dyna": "control.dyna",
    "ModelWarning": "evaluation.diagnosis",
    "estimate_return": "evaluation.returns",
    "evaluate": "evaluation.evaluate",
    "fit": "fitting",
    "load_model": "model.world_model",
    "make_sb3_env": "simulation.sb3",
    "read_minari": "data.readers.minari",
    "read_table": "data.readers.table",
    "read_video": "data.readers.video",
    "train_agent": "control.offline",
}

_PACKAGE = Path(__file__).parent
if not (_PACKAGE / "envs").is_dir():
    __path__.append(str(_PACKAGE.parent))  # in a clone, `envs/` stands beside the package

if not TYPE_CHECKING:  # a visible __getattr__ would hide users' typos from their type checker

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _register() -> None:
    for name in ("Grid1D", "Grid2D", "Grid2DObstacle", "Grid2DRandomBackground"):
        gymnasium.register(f"SGAN{name}-v0", f"worldmodels.envs.grid:{name}", max_episode_steps=100)
    gymnasium.register("SGANMarble-v0", "worldmodels.envs.marble:Marble")
    gymnasium.register(
        "LearnedTransition-v0",
        entry_point="worldmodels.simulation.env:LearnedTransitionEnv",
        vector_entry_point="worldmodels.simulation.vector:LearnedTransitionVectorEnv",
    )
    gymnasium.register(
        "SGANGrid2DLearned-v0",
        entry_point="worldmodels.simulation.shipped:LearnedGrid2D",
        vector_entry_point="worldmodels.simulation.shipped:LearnedGrid2DVector",
        max_episode_steps=100,
    )


_register()
