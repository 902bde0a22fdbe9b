"""Public logs: how well `fit` does on them with no options. docs/benchmarks.md names their sources."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from worldmodels.benchmarks.runner import Case, Result, run_cases, timed
from worldmodels.data import batches
from worldmodels.data.collect import collect
from worldmodels.data.readers.minari import read_minari
from worldmodels.data.readers.table import read_table
from worldmodels.data.transitions import Transitions
from worldmodels.evaluation.features import Features
from worldmodels.fitting import fit
from worldmodels.model.world_model import WorldModel
from worldmodels.scores import energy_score
from worldmodels.simulation.vector import LearnedTransitionVectorEnv

FOLDER_VARIABLE = "WORLDMODELS_DATA"
_DRAWS = 16

READERS: dict[str, Callable[[Path], Transitions]] = {
    "bus": lambda folder: read_table(
        folder / "rust_bus_group4.csv",
        obs="state",
        action="action",
        next_obs="next_state",
        episode="bus_id",
        time="month",
    ),
    "acrobot": lambda folder: read_table(
        folder / "coach_acrobot.csv",
        obs=[f"state_feature_{index}" for index in range(6)],
        action="action",
        reward="reward",
        episode="episode_id",
        ends="terminated",
    ),
    "cartpole": lambda folder: read_table(
        folder / "cartpole_numpy_cells.csv",
        obs="observation",
        action="action",
        reward="reward",
        next_obs="next_observation",
        ends="terminated",
    ),
    "door": lambda folder: read_minari(folder / "minari/D4RL/door/human-v2"),
}


def data_folder() -> Path:
    if FOLDER_VARIABLE not in os.environ:
        raise FileNotFoundError(f"Set {FOLDER_VARIABLE} to the folder that holds the public logs.")
    return Path(os.environ[FOLDER_VARIABLE])


def read(name: str) -> Transitions:
    return READERS[name](data_folder())


def bus_moves(model: WorldModel, data: Transitions, rng: np.random.Generator) -> np.ndarray:
    """The shares of moves by 0, 1 and 2, drawn from the logged states in which the engine was kept."""
    obs = data.obs[data.action == 0].repeat(100)
    moves = model.sample(obs, np.zeros_like(obs), rng).next_obs - obs
    return np.array([np.mean(moves == move) for move in range(3)])


def bus(seed: int) -> Result:
    data, rng = read("bus"), np.random.default_rng(seed)
    model = fit(data, seed=seed, progress=False)
    shares, replaced = bus_moves(model, data, rng), data.obs[data.action == 1].repeat(100)
    rest, held_out = data.split(0.25, seed=seed)
    unseen = bus_moves(fit(rest, seed=seed, progress=False), held_out, rng)
    return {
        **{f"moves by {move}": share for move, share in enumerate(shares)},
        "any other way": 1 - shares.sum(),
        "replaced to 0": np.mean(model.sample(replaced, np.ones_like(replaced), rng).next_obs == 0),
        **{f"held-out buses by {move}": share for move, share in enumerate(unseen)},
    }


def continuous(name: str, seed: int) -> Result:
    """Held-out energy scores, beside least squares with Gaussian noise of the residuals' full covariance."""
    rng = np.random.default_rng(seed)
    data, held_out = read(name).split(0.2, seed=seed)
    model, seconds = timed(fit, data, seed=seed, progress=False)
    features = Features(held_out)

    def score(draws: np.ndarray) -> float:
        return float(
            energy_score(features(draws).reshape(len(held_out), _DRAWS, -1), features(held_out.next_obs)).mean()
        )

    def design(obs: np.ndarray, action: np.ndarray) -> np.ndarray:
        acts = action[:, None] == np.unique(data.action) if action.ndim == 1 else action
        return np.hstack([obs, acts, np.ones((len(obs), 1))])

    weights = np.linalg.lstsq(design(data.obs, data.action), data.next_obs, rcond=None)[0]
    covariance = np.cov((data.next_obs - design(data.obs, data.action) @ weights).T)
    obs, action = batches.repeat((held_out.obs, held_out.action), _DRAWS)
    linear = design(obs, action) @ weights + rng.multivariate_normal(np.zeros(len(covariance)), covariance, len(obs))
    ours = model.with_task(unknown="flag").sample(obs, action, rng)  # as `evaluate` does
    return {
        "energy score": score(ours.next_obs),
        "linear": score(linear),
        "nothing changes": score(obs),
        "unknown": 1 - ours.known.mean(),
        "fit (s)": seconds,
    }


def pole_falls(seed: int) -> Result:
    data = read("cartpole")
    env = LearnedTransitionVectorEnv(fit(data, seed=seed, progress=False), 8)
    imagined = collect(env, 20_000, seed=seed, progress=False)
    return {"imagined length": len(imagined) / imagined.is_start.sum(), "logged": len(data) / data.is_start.sum()}


CASES: dict[str, Case] = {
    "bus": bus,
    **{f"energy-{name}": partial(continuous, name) for name in ("acrobot", "cartpole", "door")},
    "pole-falls": pole_falls,
}


def run(out: Path, *, rows: Sequence[str] = (), seeds: Sequence[int] = (0, 1, 2, 3, 4), workers: int = 1) -> str:
    return run_cases(CASES, out / "logs.json", rows, seeds, workers)[1]
